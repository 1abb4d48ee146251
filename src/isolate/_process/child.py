"""Waits for, signals and reaps one child process. No wait is without a limit."""

from __future__ import annotations

import contextlib
import os
import signal
import time

from isolate import _atfork
from isolate._diagnosis import procfs
from isolate._process.watchdog import TICK

#: As long as torch waits for each of its workers.
EXIT_SECONDS = 5.0
_FLUSH_SECONDS = 0.5


class Child:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        #: The process that serves. It differs from the child if that only stands in between.
        self.server = pid
        #: From waitpid. None until it has ended, or if someone else has reaped it.
        self.status: int | None = None
        self._reaped = False
        #: The process that must run for this one to be reaped.
        self._between = pid

    def is_served_by(self, pid: int) -> None:
        """Accepts the id only if it is a descendant's: we will signal it, and it may be from another namespace."""
        ancestor = pid
        while ancestor > 1 and ancestor != self._pid:
            ancestor = int(procfs.status(f"/proc/{ancestor}").get("PPid", 0))
        if ancestor == self._pid:
            self.server = pid

    def has_ended(self) -> bool:
        if not self._reaped:
            self._poll()
        return self._reaped

    def note_ending(self, status: int | None) -> None:
        self._reaped, self.status = True, status

    def await_exit(self, seconds: float = EXIT_SECONDS) -> bool:
        deadline, pause = time.monotonic() + seconds, 0.0001
        while not self.has_ended():
            if time.monotonic() > deadline:
                return False
            if pause > 0.01:
                _signal(signal.SIGCONT, self._between, self.server)
            time.sleep(pause)
            pause = min(pause * 1.2, TICK)
        return True

    def send_signal(self, number: int) -> None:
        if not self.has_ended():
            _signal(number, self.server)

    def terminate(self) -> None:
        """A sandbox that is waiting for its threads then flushes its files and leaves."""
        self.send_signal(signal.SIGTERM)
        self.await_exit(_FLUSH_SECONDS)

    def kill(self) -> None:
        if not self.has_ended():
            _signal(signal.SIGKILL, self.server)
            self.await_exit()  # A process that waits for a dead disk cannot be killed, and must not hold us up.

    def reap_later(self) -> None:
        """For a process that is sure to die. Freeing a fork takes as long as making one, so the two overlap."""
        _dying.append(self)

    def _poll(self) -> None:
        try:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
        except ChildProcessError:  # The program ignores SIGCHLD, or reaps all its children itself.
            self.note_ending(None)
        else:
            if pid:
                self.note_ending(status)


_dying: list[Child] = []


def reap_the_dying(waits: bool = True) -> None:
    left = []
    with contextlib.suppress(IndexError):  # Other threads take from the list too.
        while child := _dying.pop():
            if waits:
                child.await_exit()
            elif not child.has_ended():
                left.append(child)
    _dying.extend(left)


def _signal(number: int, *pids: int) -> None:
    for pid in (pid for pid in pids if pid > 0):  # A template may not have told it yet.
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


_atfork.register("children", after_in_child=_dying.clear)
