"""Waits for, signals and reaps one child process. No wait is without a limit."""

from __future__ import annotations

import contextlib
import os
import signal
import time

from isolate import _atfork
from isolate._diagnosis import procfs
from isolate._process.watchdog import TICK

EXIT_SECONDS = 5.0


class Child:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        #: The process that serves. It differs from the child if that only stands in between.
        self.server = pid
        #: From waitpid. None until it has ended, or if someone else has reaped it.
        self.status: int | None = None
        self._reaped = False

    def is_served_by(self, pid: int) -> None:
        """Takes the process's word only for a descendant: we signal it, and the id may be from another namespace."""
        ancestor = pid
        while ancestor > 1 and ancestor != self._pid:
            ancestor = int(procfs.status(f"/proc/{ancestor}").get("PPid", 0))
        if ancestor == self._pid:
            self.server = pid

    def has_ended(self) -> bool:
        if not self._reaped:
            try:
                pid, status = os.waitpid(self._pid, os.WNOHANG)
            except ChildProcessError:  # The program ignores SIGCHLD, or reaps all its children itself.
                self._reaped = True
            else:
                if pid:
                    self._reaped, self.status = True, status
        return self._reaped

    def await_exit(self, seconds: float = EXIT_SECONDS) -> bool:
        deadline, pause = time.monotonic() + seconds, 0.0001
        while not self.has_ended():
            if time.monotonic() > deadline:
                return False
            if pause > 0.01:
                _signal(signal.SIGCONT, self._pid, self.server)
            time.sleep(pause)
            pause = min(pause * 1.2, TICK)
        return True

    def kill(self) -> None:
        if not self.has_ended():
            _signal(signal.SIGKILL, self.server)
            self.await_exit()  # A process that waits for a dead disk cannot be killed, and must not hold us up.

    def reap_later(self) -> None:
        """For one that is sure to die. The kernel takes as long to free a fork as to make one, so the two overlap."""
        _dying.append(self)


_dying: list[Child] = []


def reap_the_dying() -> None:
    with contextlib.suppress(IndexError):  # Other threads take from the list too.
        while True:
            _dying.pop().await_exit()


def _signal(number: int, *pids: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


_atfork.register("children", after_in_child=_dying.clear)
