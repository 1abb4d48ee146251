"""Watches over a sandbox while its caller waits for it."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

from isolate._diagnosis import procfs
from isolate._diagnosis.facts import Cause
from isolate._diagnosis.slow import describe_slow
from isolate._diagnosis.text import plain
from isolate._process.clock import OwnClock
from isolate._process.deadlock import DeadlockWatch
from isolate._process.outcomes import Stalled
from isolate._process.protocol import REQUESTS, STEP
from isolate._startup.environment import run_options

TICK = 0.05
#: With no timeout, a sample that takes this many seconds is reported, once.
SLOW_SECONDS = 60.0
# Time is added up from tick to tick, and a long gap counts as this much: the job was suspended, or nobody was waiting.
_LONGEST_TICK = 0.25
_STOPPED_SECONDS = 1.0
#: A fork that has lost its threads may also spin, or wait with a deadline. It is suspected of that after so many
#: seconds: soon, unless it has served many requests and may only be pausing, and in any case later.
SUSPECT_SECONDS = (4.0, 60.0)
_FEW_REQUESTS = 32

#: What to do about a suspicion: let the fork run and ask again, suspend it, or end it because the cure is known.
Response = Literal["wait", "suspend", "end"]


class Limits(NamedTuple):
    name: Callable[[], str]
    timeout: float | None = None
    #: Whether it is the first work of its process.
    is_first: bool = False
    #: Called with the one of SUSPECT_SECONDS that has passed.
    on_suspicion: Callable[[float], Response] | None = None
    #: For a fresh interpreter on trial. It is ended once it has done no better than this fork.
    rival: Stalled | None = None
    #: Whether it is only the start of the process, and none of the user's work.
    is_start: bool = False


class Watchdog:
    """For one piece of work. Make a new one when the sandbox moves on."""

    def __init__(self, progress: memoryview, limits: Limits, waited: float = 0.0) -> None:
        self.clock = OwnClock(limits.is_first)
        self._limits = limits
        self._progress, self._step = progress, progress[STEP]
        self._is_early = progress[REQUESTS] <= _FEW_REQUESTS
        self._suspect_after = list(SUSPECT_SECONDS) if limits.on_suspicion else []
        self._deadlock = DeadlockWatch(progress)
        self._last = time.monotonic() - waited
        self._stopped = 0.0
        self._reported = False

    @property
    def work_seconds(self) -> float:
        return 0.0 if self._limits.is_start else self.clock.seconds

    def verdict(self, pid: int, ready: bool, bystanders: Collection[int] = ()) -> tuple[Cause, str] | Stalled | None:
        """Why the sandbox should be given up or suspended, if it should. `bystanders` are as for the deadlock rule."""
        now = time.monotonic()
        if now - self._last < TICK / 2:
            return None
        elapsed, self._last = min(now - self._last, _LONGEST_TICK), now
        _end_if_orphaned()
        state = procfs.state(pid)
        if state in ("T", "t", ""):  # Where /proc is hidden it may be stopped, and SIGCONT is harmless if not.
            self._stopped += elapsed
            if self._stopped >= _STOPPED_SECONDS:  # We run, so it is not the job that was suspended.
                self._stopped = 0.0
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
            if state:
                return None
        if self._deadlock.is_stuck(pid, elapsed, bystanders, can_answer=ready):
            return "deadlock", "every thread waits for another"
        if self._step != (step := self._progress[STEP]):  # Each attempt has its own time, and a back-off has none.
            self._step, self.clock = step, OwnClock(self._limits.is_first)
            return None
        clock, (name, timeout, _, _, rival, _) = self.clock, self._limits
        if ready or rival:
            clock.advance(pid, elapsed)
        if timeout is not None and clock.seconds >= timeout:
            return "timeout", f"no result after {round(timeout, 3):g} s"
        # While it computes, it does better than a fork that only waited.
        if rival and (clock.seconds if rival.was_busy else clock.blocked_seconds) >= rival.seconds:
            return "timeout", "it does no better than a fork"
        if timeout is None and clock.total >= SLOW_SECONDS and not self._reported:
            self._reported = True
            logging.getLogger("isolate").warning(
                "isolate: %s has run for %.0f s and is left to go on: %s. Set %s to end such samples.",
                plain(name()),
                clock.total,
                describe_slow(pid),
                "timeout=" if run_options() is None else "--timeout",
            )
        return self._suspicion(pid) if self._suspect_after else None

    def _suspicion(self, pid: int) -> tuple[Cause, str] | Stalled | None:
        clock, (seconds, *later) = self.clock, self._suspect_after
        # A healthy sample seldom has all its threads waiting for each other.
        needed = seconds / 2 if later and clock.occupation == "threads" else seconds
        is_due = (clock.unexplained_seconds if later else clock.quiet_seconds) >= needed
        if later and clock.quiet_seconds >= later[0]:
            self._suspect_after = later
        elif is_due and (not later or self._is_early or clock.occupation in ("threads", "computing")):
            if procfs.is_writing_a_file(pid):  # A trial would find half of the file, and that half would stay.
                clock.quiet_seconds = clock.unexplained_seconds = 0.0
                return None
            assert self._limits.on_suspicion
            if (response := self._limits.on_suspicion(seconds)) == "end":
                return "deadlock", f"no progress in {needed:g} s"
            if response == "suspend":
                self._suspect_after = later
                return Stalled(seconds, clock.was_busy, needed)
        return None


def _end_if_orphaned() -> None:
    """A stock worker looks for its trainer only between samples, so one that waits for us would outlive it."""
    parent = multiprocessing.parent_process()
    if parent is None or not multiprocessing.current_process().daemon:
        return
    # Later workers hold the pipe that is_alive() reads, so it is not enough alone.
    state = procfs.state(parent.pid)
    if not parent.is_alive() or state == "Z" or (not state and os.path.exists("/proc/self/stat")):
        os._exit(1)
