"""Where an exception came from: which sample, and which place in the code.

The process that runs a sample marks its exception with an Origin. The mark is taken off before the user gets it.
"""

from __future__ import annotations

import dataclasses
import errno
import os
import traceback
from typing import Any

from isolate._diagnosis import python_stacks
from isolate._diagnosis.facts import Caught, Incident
from isolate._diagnosis.text import plain, text_of
from isolate._diagnosis.wording import note_text

_MARK = "_isolate_origin"
_OF_ONE_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO)
#: Libraries' classes of these names need not derive from Python's, nor have an errno.
_OF_THE_SYSTEM = {
    *("ConnectionError", "TimeoutError", "FileNotFoundError", "PermissionError", "MemoryError"),
    *("URLError", "HTTPError", "RequestException"),
}


@dataclasses.dataclass
class Origin:
    #: Such as "Photos[2] (photo2.jpg)".
    sample: str | None = None
    #: Set if it is no sample's fault, so that it names none and `catch=` does not apply.
    is_exempt: bool = False
    #: Set for an IndexError that may only say that the dataset has ended. If it were caught, a loop would not end.
    may_be_end: bool = False
    #: Set if `catch=` has applied to it.
    incident: Incident | None = None
    further_lines: list[str] = dataclasses.field(default_factory=list)

    def sentence(self, note: dict[str, Any]) -> str | None:
        """`note` is what the sample has passed to `isolate.note()`."""
        if self.is_exempt or not self.sample:
            return None
        facts = f"; note: {plain(note_text(note), 600)}" if note else ""
        return "\n".join([f"isolate: raised by {self.sample}{facts}", *self.further_lines])


class SandboxTraceback(Exception):
    """The cause of an exception from a sandbox. Its text is the traceback there."""


def origin_of(error: BaseException) -> Origin:
    return vars(error).setdefault(_MARK, Origin())  # type: ignore[no-any-return]


def take_origin(error: BaseException) -> Origin:
    """The code may raise the same object again, for another sample."""
    return vars(error).pop(_MARK, None) or Origin()


def exempt(error: Exception) -> Exception:
    origin_of(error).is_exempt = True
    return error


def add_to_traceback(error: BaseException, line: str | None) -> None:
    """In the text of the cause, which leaves the exception as it was raised, and which Python 3.10 prints too."""
    if not line:
        return
    if origin := vars(error).get(_MARK):  # It has yet to leave its sandbox.
        origin.further_lines.append(line)
    elif not isinstance(cause := error.__cause__, SandboxTraceback):
        vars(error)["__notes__"] = [*vars(error).get("__notes__", []), line]
    elif line not in str(cause).splitlines():
        cause.args = (f"{cause}\n{line}",)


def summary_of(error: BaseException) -> str:
    return plain(": ".join(filter(None, [type(error).__name__, text_of(error)])), 600)


def _outage_behind(error: BaseException | None) -> BaseException | None:
    """Libraries wrap the system's errors in their own."""
    for _ in range(16):
        if error is None or (isinstance(error, OSError) and error.errno is not None):
            return error
        if any(base.__name__ in _OF_THE_SYSTEM for base in type(error).__mro__):
            return error
        error = error.__cause__ or error.__context__
    return None


def examine_exception(error: BaseException, note: dict[str, Any]) -> Incident:
    places = [
        (frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    stack = python_stacks.from_places(places[::-1])
    library, version = python_stacks.distribution_at(stack) or (None, None)
    outage = _outage_behind(error)
    path = outage.filename if isinstance(outage, OSError) and outage.errno in _OF_ONE_FILE else None
    return Caught(
        classes=tuple(base.__name__ for base in type(error).__mro__),
        is_outage=outage is not None,
        filename=os.path.abspath(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else None,
        cause="exception",
        detail=summary_of(error),
        library=library,
        library_version=version,
        python_stack=stack,
        note=note,
        site=" ".join([type(error).__name__, *map(python_stacks.place, stack[:1])]),
    )
