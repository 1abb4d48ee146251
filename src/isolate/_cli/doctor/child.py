"""Runs one of our modules in a process of its own, follows its events, and leaves no process or file behind."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from isolate._diagnosis.procfs import wait_until
from isolate._diagnosis.text import last_lines, signal_name

from .location import Location, locate_crash, locate_hang, record_files
from .threads import ThreadState
from .watch import Watch, process_tree

Event = dict[str, Any]

_POLL_SECONDS = 0.02
_LOOK_SECONDS = 0.25
_EXIT_SECONDS = 5.0


@dataclass
class Ending:
    """How a child ended. "done" means that it sent the event "done", and "exit" that it exited without that event."""

    how: Literal["done", "signal", "exit", "deadlock", "silence"] = "done"
    #: A signal's name, an exit status, or how long the silence was.
    detail: str = ""
    events: list[Event] = field(default_factory=list)
    #: The last lines that the child and its workers printed.
    output: list[str] = field(default_factory=list)
    location: Location = field(default_factory=Location)
    #: The child's id. After a hang, the threads of the child and of its stuck workers, by process.
    pid: int = 0
    threads: dict[int, list[ThreadState]] = field(default_factory=dict)

    def all(self, name: str) -> list[Event]:
        return [event for event in self.events if event["event"] == name]

    def last(self, name: str) -> Event | None:
        return next((event for event in reversed(self.events) if event["event"] == name), None)


def run(
    python: str,
    variables: Mapping[str, str],
    module: str,
    arguments: Mapping[str, Any],
    *,
    allowed_silence: Callable[[Event | None], float],
    tick: Callable[[Event | None], None],
    see_deadlocks: bool = True,
) -> Ending:
    """`allowed_silence` gives the seconds that may follow an event. `tick` is called often with the last event."""
    ending = Ending()
    with tempfile.TemporaryDirectory(prefix="isolate-") as name:
        folder = Path(name)
        (folder / "arguments").write_text(json.dumps(arguments))
        (folder / "events").touch()
        with _started([python, "-m", module, name], variables, folder / "output") as pid:
            ending.pid = pid
            deadlocked = _follow(pid, folder, ending, allowed_silence, tick, see_deadlocks)
            output = _tail(folder / "output")
            ending.output = [line.strip("\0 ") for line in last_lines(output) if line.strip("\0 ")]
            done = ending.last("done")
            if ending.how in ("deadlock", "silence"):
                stuck = [deadlocked] if deadlocked else [member.pid for member in process_tree(pid)]
                ending.location, ending.threads = locate_hang(folder, stuck)
                if pid not in stuck:
                    ending.threads |= locate_hang(folder, [pid])[1]
            elif not done or "died" in done:
                ending.location = locate_crash(folder, output)
            elif not done.get("abruptly"):
                # The user's exit handlers get time to run.
                wait_until(lambda: _status(pid) is not None, _EXIT_SECONDS, _POLL_SECONDS)
    return ending


@contextlib.contextmanager
def _started(command: list[str], variables: Mapping[str, str], output: Path) -> Iterator[int]:
    reader, writer = os.pipe()
    try:
        with output.open("ab") as log:
            process = subprocess.Popen(
                command,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                pass_fds=[reader],
            )
        try:
            # If we are killed, the pipe's writing end closes, and the kernel sends the child's group a SIGKILL.
            # That also ends workers that are too stuck to notice our death themselves.
            fcntl.fcntl(reader, fcntl.F_SETOWN, -process.pid)
            fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
            yield process.pid
        finally:
            members = process_tree(process.pid)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # The leader is not reaped yet, so the id is still ours.
            for member in members:
                with contextlib.suppress(OSError):
                    os.kill(member.pid, signal.SIGKILL)
            process.wait()
            wait_until(lambda: not process_tree(process.pid), _EXIT_SECONDS, _POLL_SECONDS)
    finally:
        os.close(reader)
        os.close(writer)


def _follow(
    pid: int,
    folder: Path,
    ending: Ending,
    allowed_silence: Callable[[Event | None], float],
    tick: Callable[[Event | None], None],
    see_deadlocks: bool,
) -> int | None:
    """Fills in `ending`. Returns the deadlocked process, if there is one."""
    watch = Watch(pid)
    next_look = time.monotonic() + _LOOK_SECONDS
    unread = b""
    with (folder / "events").open("rb") as events:
        while True:
            status = _status(pid)  # before the events are read, so that a dead child's last events are not missed
            *lines, unread = (unread + events.read()).split(b"\n")
            new_events = [json.loads(line) for line in lines]
            ending.events += new_events
            latest = ending.events[-1] if ending.events else None
            tick(latest)
            if any(event["event"] == "done" for event in new_events):
                return None
            if status is not None:
                ending.how, ending.detail = status
                return None
            if new_events:
                watch.reset()
                next_look = time.monotonic() + _LOOK_SECONDS
            elif time.monotonic() >= next_look:
                next_look = time.monotonic() + _LOOK_SECONDS
                # Only the child and its workers can count as deadlocked: other descendants may wait for ever by design.
                if deadlocked := watch.look(record_files(folder) if see_deadlocks else ()):
                    ending.how = "deadlock"
                    return deadlocked
                if watch.silent_seconds > allowed_silence(latest):
                    state = "computing" if watch.busy else "waiting"
                    ending.how, ending.detail = "silence", f"still {state} after {watch.silent_seconds:.0f} s"
                    return None
            time.sleep(_POLL_SECONDS)


def _status(pid: int) -> tuple[Literal["signal", "exit"], str] | None:
    result = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | os.WNOHANG)
    if result is None:
        return None
    if result.si_code == os.CLD_EXITED:
        return "exit", f"exit status {result.si_status}"
    return "signal", signal_name(result.si_status)


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4096))
        return file.read()
