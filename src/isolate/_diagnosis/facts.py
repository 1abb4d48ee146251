"""What is known about one failure."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

Cause = Literal["signal", "exit", "deadlock", "timeout", "memory", "killed", "garbled", "listed", "exception"]


class Thread(NamedTuple):
    """Where one thread of a stuck process was. Frames are innermost first."""

    name: str
    native_stack: tuple[str, ...]
    python_stack: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Incident:
    """How one process ended, or what a sample has raised. Whatever could not be learned is None or empty."""

    cause: Cause
    #: More words on the cause, such as "after 5 s", "by the OOM killer", or an exception's type and message.
    detail: str | None = None
    signal: str | None = None
    address: int | None = None
    exit_code: int | None = None
    #: A distribution's name, or a system library's file.
    library: str | None = None
    library_version: str | None = None
    #: Frames, innermost first.
    native_stack: tuple[str, ...] = ()
    python_stack: tuple[str, ...] = ()
    #: What the code last passed to `isolate.note()`.
    note: dict[str, Any] = field(default_factory=dict)
    output: tuple[str, ...] = ()
    hint: str | None = None
    #: Equal for crashes at one place in the code, in any process.
    site: str | None = None
    #: The allocator found the heap damaged, so `library` only noticed it and the cause may lie in an earlier sample.
    heap_corruption: bool = False
    #: For a stuck process, its threads other than the one in `native_stack` and `python_stack`.
    other_threads: tuple[Thread, ...] = ()


def fields_of(incident: Incident) -> dict[str, Any]:
    """Those that go into a Failure."""
    return {one.name: getattr(incident, one.name) for one in fields(Incident)}


@dataclass(frozen=True, kw_only=True)
class Caught(Incident):
    """An exception that `catch=` has applied to, with what `remember=` needs to know of it."""

    #: The names of its class and of the bases.
    classes: tuple[str, ...] = ()
    #: Whether it tells of the system, such as a mount or the network, and not of what the record holds.
    is_outage: bool = False
    #: The file that it blames.
    filename: str | None = None


@dataclass(frozen=True, kw_only=True)
class FailureFacts(Incident):
    """An incident, and the sample that was being loaded: all the fields of a Failure."""

    #: The dataset's class, or the function.
    target: str
    #: The dataset's index as it was passed; None for a call that has none.
    index: Any = None
    #: What `describe=` said of the sample.
    description: str | None = None
    #: Set when the failure was not in a sample: "start", "setup", "worker_init_fn", "collate_fn", "iteration";
    #: or "trainer", for a crash outside any sandbox.
    stage: str | None = None
    #: "fork" or "fresh" if the sample failed again alone in such a process; None if it was not tried again.
    confirmed: str | None = None
    #: The sample passed alone and was delivered: one of `recent` may have damaged the heap.
    delivered: bool = False
    #: Indices that the process had served before, oldest first.
    recent: tuple[Any, ...] = ()
    #: Further sentences for the report, such as why a fresh interpreter could not be tried.
    remarks: tuple[str, ...] = ()
    #: What `on_crash` was: "raise", "replace", "drop" or "call".
    policy: str = "raise"
    rank: int | None = None
    worker: int | None = None
    bad_so_far: int = 0
    #: The report's file.
    report: str | None = None
    #: The interpreter that was running.
    python: str | None = None
    #: What `replay` needs to make it fail again: "report", "rerun" (perhaps the script too), or "no" if it cannot.
    replay: str = "report"
    #: Whether the options came from the flags of `python -m isolate run`.
    under_run: bool = False
    #: What `replay` needs, as JSON values.
    recipe: dict[str, Any] = field(default_factory=dict, repr=False)
