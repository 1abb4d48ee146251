"""Tells from outside whether a child and its descendants are deadlocked, and for how long they have been silent.

A hang that is no deadlock can only be timed out. The clock for that stands still while a thread is ready to run but
gets no core, so a busy machine causes no timeout.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Container

from isolate._diagnosis import procfs
from isolate._diagnosis.deadlock import DeadlockDetector

_STILL_SECONDS = 1.0


class Watch:
    """Call `look` now and then while the child reports nothing, and `reset` when it reports something."""

    def __init__(self, leader: int) -> None:
        self._leader = leader
        self.reset()

    def reset(self) -> None:
        self.silent_seconds = 0.0
        self.busy = False
        self._looked = time.monotonic()
        self._cpu: dict[int, float] = {}
        self._detectors: dict[int, DeadlockDetector] = {}

    def look(self, candidates: Container[int]) -> int | None:
        """Advances the clock. Returns the first process among `candidates` that is deadlocked."""
        now = time.monotonic()
        elapsed, self._looked = min(now - self._looked, 1.0), now  # A longer gap means that we were suspended.
        members = process_tree(self._leader)
        cpu = {member.pid: member.cpu_seconds for member in members}
        used = sum(seconds - self._cpu.get(pid, seconds) for pid, seconds in cpu.items())
        self._cpu = cpu
        states = {task.state for pid in cpu for task in procfs.tasks(pid)}
        self.busy = "R" in states
        self.silent_seconds += min(elapsed, used) if self.busy or "T" in states else elapsed

        parents = {member.parent for member in members}
        self._detectors = {
            pid: self._detectors.get(pid) or DeadlockDetector(_STILL_SECONDS)
            for pid in cpu
            if pid in candidates and pid not in parents and not _may_have_alarm(pid)
        }
        return next((pid for pid, one in self._detectors.items() if one.observe(pid, elapsed) == "stuck"), None)


def process_tree(leader: int) -> list[procfs.Process]:
    """The living processes in the leader's session, and their descendants."""
    listed = (procfs.process(int(name)) for name in os.listdir("/proc") if name.isdigit())
    living = [process for process in listed if process and process.state not in "ZX"]
    members = [process for process in living if process.session == leader]
    for member in members:  # The list grows during the loop.
        members += [process for process in living if process.parent == member.pid and process.session != leader]
    return members


def _may_have_alarm(pid: int) -> bool:
    """/proc does not show alarm(), but a handler for SIGALRM is a sign of one."""
    return bool(int(procfs.status(f"/proc/{pid}").get("SigCgt", "0"), 16) >> (signal.SIGALRM - 1) & 1)
