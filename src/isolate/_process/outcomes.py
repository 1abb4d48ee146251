"""What can come of one request to a sandbox. Each outcome is returned as a value, and none is raised."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from isolate._diagnosis.facts import Incident

#: How a sandbox has gone.
Ending = Literal["left", "crashed", "killed"]


class Returned(NamedTuple):
    value: Any
    #: What the sandbox's handler reports beside the result, such as random generators that have moved.
    changes: Any = None


class Logged(Returned):
    """Some calls of a series have returned, and the next is under way. It has their values, and `changes` by place."""


class Raised:
    """An exception of the code in the sandbox, or isolate's own reason for not running that code."""

    def __init__(self, error: BaseException, changes: Any = None, incident: Incident | None = None) -> None:
        self.error = error
        self.changes = changes
        #: Set if `catch=` applies to it. The sandbox has then made its retries, and has undone their random draws.
        self.incident = incident

    def take(self) -> BaseException:
        """For `raise outcome.take()`. The traceback will hold the outcome, and if the outcome still held the error,
        that cycle would keep the sandbox alive until the next garbage collection.
        """
        return vars(self).pop("error")  # type: ignore[no-any-return]


class SharedDescriptor(NamedTuple):
    number: int
    inode: int
    #: Such as "the connection to 10.0.0.7 port 5432".
    description: str
    #: Whether data was waiting in it, so that it is a stream and does not only answer requests.
    has_data: bool = False

    @property
    def is_file(self) -> bool:
        return self.description.startswith("the file")


class Died(NamedTuple):
    """The sandbox is gone, and cleaned up."""

    incident: Incident
    #: Whether the sandbox had taken up the request. If not, no sample had a part in its death.
    began: bool
    #: The exception that ended one of its threads, if that may explain a hang.
    thread_error: Raised | None = None
    #: The black box's progress counters, as the sandbox left them.
    progress: tuple[int, ...] = ()
    #: Set if it was ended for using a descriptor that it shares with its caller. No sample is to blame for that.
    shared: SharedDescriptor | None = None


class Stalled(NamedTuple):
    """The sandbox is a fork that seems to make no progress. It has been suspended, and can be resumed."""

    #: The one of the watchdog's SUSPECT_SECONDS that applies.
    seconds: float
    #: Whether it has used the processor in that time, and not only waited.
    was_busy: bool
    #: For how long it has made no progress.
    waited: float = 0.0


class RequestUnreadable(NamedTuple):
    """The sandbox could not unpickle the request, and ran nothing."""

    reason: str


class ReplyUnreadable(NamedTuple):
    """The caller could not unpickle the reply, so the changes that came with the result are lost too."""

    reason: str
    cause: Raised | None


Outcome = Returned | Raised | Died | Stalled | RequestUnreadable | ReplyUnreadable
