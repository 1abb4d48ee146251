"""Where a child or one of its workers crashed or hangs.

Each of them keeps a file in the child's folder: a black box, as a sandbox does, or, where the C helper is not built for
its Python, only faulthandler's text.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from isolate._diagnosis import python_stacks

from .threads import ThreadState, thread_states, with_stacks

if TYPE_CHECKING:
    from isolate._diagnosis.blackbox import BlackBox
    from isolate._diagnosis.facts import Incident

_STACK_SIGNAL = signal.SIGUSR2


class Location(NamedTuple):
    #: A distribution with its version, or a system library's file.
    library: str | None = None
    #: The innermost line of the user's code.
    place: str | None = None
    heap_corruption: bool = False
    signal: str | None = None
    #: What is known about such a crash.
    hint: str | None = None
    #: The process that hangs.
    pid: int | None = None

    def __str__(self) -> str:
        """The text that follows a word such as "SIGSEGV" or "deadlock"."""
        heap = ", heap corruption noticed" * self.heap_corruption
        return heap + (f" in {self.library}" if self.library else "") + (f" at {self.place}" if self.place else "")


def record_crashes(folder: str) -> None:
    """Makes this process record its crash in the folder. A worker calls it again, since torch replaces the handlers."""
    try:
        from isolate._diagnosis.blackbox import BlackBox
    except ImportError:
        stacks = os.open(f"{folder}/{os.getpid()}.stacks", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.disable()
        faulthandler.enable(stacks)
        faulthandler.register(_STACK_SIGNAL, stacks)
        return
    with contextlib.closing(BlackBox()) as model:
        size = os.fstat(model.fd).st_size
    descriptor = os.open(f"{folder}/new-{os.getpid()}", os.O_RDWR | os.O_CREAT, 0o600)
    os.ftruncate(descriptor, size)
    BlackBox(descriptor).arm()
    os.rename(f"{folder}/new-{os.getpid()}", f"{folder}/{os.getpid()}.box")


def record_files(folder: Path) -> dict[int, Path]:
    """Each process's file by its id, the newest process first, so that workers come before the child."""
    paths = sorted(folder.glob("[0-9]*"), key=lambda path: int(path.stem), reverse=True)
    return {int(path.stem): path for path in paths}


def locate_crash(folder: Path, output: bytes) -> Location:
    locations = []
    for path in record_files(folder).values():
        if path.suffix == ".stacks":
            locations.append(_from_text(path))
            continue
        from isolate._diagnosis.examine import examine_exit

        with _opened(path) as box:
            incident = examine_exit(box, None, output)
        if incident.cause == "signal" or incident.exit_code:
            locations.append(_from_incident(incident))
    return _most_precise(locations)


def locate_hang(folder: Path, pids: Collection[int]) -> tuple[Location, dict[int, list[ThreadState]]]:
    """Also gives each process's threads. Taking the stacks stops them for good, so the caller must kill them next."""
    locations, threads = [], {}
    for pid, path in record_files(folder).items():
        if pid not in pids:
            continue
        if path.suffix == ".stacks":
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, _STACK_SIGNAL)
            time.sleep(0.3)
            locations.append(_from_text(path))
            continue
        from isolate._diagnosis.examine import examine_stuck

        states = thread_states(pid)
        with _opened(path) as box:
            incident = examine_stuck(box, pid, "timeout", None, b"")
            stacks = {record.id: record.addresses for record in box.stopped_threads(len(states))}
        threads[pid] = with_stacks(pid, states, stacks, incident.python_stack)
        locations.append(_from_incident(incident)._replace(pid=pid))
        # When threads do the loading, the main thread only waits for them.
        locations += [Location(place=place(thread.python_stack), pid=pid) for thread in incident.other_threads]
    return _most_precise(locations), threads


def place(stack: Sequence[str]) -> str | None:
    """The innermost line of the user's code, as "file:line". Code with no file, such as Cython's, does not count."""
    for frame in filter(python_stacks.is_yours, stack):
        where = python_stacks.place(frame)
        if os.path.isfile(where.rpartition(":")[0]):
            return os.path.basename(where)
    return None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BlackBox]:
    from isolate._diagnosis.blackbox import BlackBox

    with contextlib.closing(BlackBox(os.open(path, os.O_RDWR))) as box:
        yield box


def _from_incident(incident: Incident) -> Location:
    library = " ".join(filter(None, [incident.library, incident.library_version]))
    where = place(incident.python_stack)
    return Location(library or None, where, incident.heap_corruption, incident.signal, incident.hint)


def _from_text(path: Path) -> Location:
    threads = sorted(path.read_text(errors="replace").split("\n\n"), key=lambda text: "Current thread" not in text)
    return _most_precise(
        [Location(place=place(stack)) for text in threads for stack in python_stacks.parse(text).values()]
    )


def _most_precise(locations: list[Location]) -> Location:
    return max(locations, key=lambda location: (bool(location.place), bool(location.library)), default=Location())
