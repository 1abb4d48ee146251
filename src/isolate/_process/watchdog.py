"""Watches over a sandbox while its caller waits for it."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import signal
import time
from collections.abc import Callable

from isolate._diagnosis import procfs
from isolate._diagnosis.facts import Cause
from isolate._diagnosis.slow import describe_slow
from isolate._diagnosis.text import plain
from isolate._process.deadlock import DeadlockWatch

TICK = 0.05
#: With no timeout, a sample that takes this many seconds is reported, once.
SLOW_SECONDS = 60.0
# Time is added up from tick to tick, and a long gap counts as this much: the job was suspended, or nobody was waiting.
_LONGEST_TICK = 0.25
_STOPPED_SECONDS = 1.0


class Watchdog:
    """For one piece of work. Make a new one when the sandbox moves on."""

    def __init__(self, progress: memoryview, timeout: float | None, name: Callable[[], str], waited: float) -> None:
        self._timeout = timeout
        self._name = name
        self._deadlock = DeadlockWatch(progress)
        self._last = time.monotonic() - waited
        self._waited = 0.0
        self._stopped = 0.0
        self._reported = False

    def verdict(self, pid: int, ready: bool, a_thread_died: bool) -> tuple[Cause, str] | None:
        """Why the sandbox should be given up, if it should."""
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
        if self._deadlock.is_stuck(pid, elapsed, a_thread_died, can_answer=ready):
            return "deadlock", "every thread waits for another"
        if ready:
            self._waited += elapsed
        if self._timeout is not None:
            return ("timeout", f"no result after {self._timeout:g} s") if self._waited >= self._timeout else None
        if self._waited >= SLOW_SECONDS and not self._reported:
            self._reported = True
            logging.getLogger("isolate").warning(
                "isolate: %s has run for %.0f s and is left to go on: %s. Set timeout= to end such samples.",
                plain(self._name()),
                self._waited,
                describe_slow(pid),
            )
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
