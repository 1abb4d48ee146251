"""Tells a stuck family of processes from a slow one, from outside.

A process is deadlocked when all its threads sleep in a private futex wait with no deadline, none has been switched to
for a while, and it has no child or timer: nothing is left that could wake it. Any other hang can only be timed out.
That clock stands still while a thread is ready to run but gets no core, so a busy machine does not run it down.
"""

from __future__ import annotations

import os
import platform
import signal
import time
from collections.abc import Container
from typing import NamedTuple

from isolate._diagnosis import procfs

_FUTEX = {"x86_64": "202", "aarch64": "98", "riscv64": "98", "ppc64le": "221", "s390x": "238"}.get(platform.machine())
_PRIVATE_FLAG = 128
_STILL_SECONDS = 1.0
_TICKS = os.sysconf("SC_CLK_TCK")


class Process(NamedTuple):
    pid: int
    parent: int
    session: int
    cpu_seconds: float


class Watch:
    """Call `look` now and then while nothing is heard from the family, and `reset` when something is."""

    def __init__(self, leader: int) -> None:
        self._leader = leader
        self.reset()

    def reset(self) -> None:
        self.silent_seconds = 0.0
        self.busy = False
        self._looked = time.monotonic()
        self._cpu: dict[int, float] = {}
        self._still: dict[int, tuple[list[str], float]] = {}

    def look(self, suspects: Container[int]) -> int | None:
        """Advances the clock. Returns the first of `suspects` that is deadlocked."""
        now = time.monotonic()
        elapsed, self._looked = min(now - self._looked, 1.0), now  # A longer gap means that we were suspended.
        members = family(self._leader)
        cpu = {member.pid: member.cpu_seconds for member in members}
        used = sum(seconds - self._cpu.get(pid, seconds) for pid, seconds in cpu.items())
        self._cpu = cpu
        states = {_stat(task)[0] for member in members for task in _tasks(member.pid)}
        self.busy = "R" in states
        self.silent_seconds += min(elapsed, used) if self.busy or "T" in states else elapsed

        parents = {member.parent for member in members}
        for pid in cpu:
            switches = _waits_for_ever(pid) if pid in suspects and pid not in parents else None
            if switches is None:
                self._still.pop(pid, None)
            elif pid not in self._still or self._still[pid][0] != switches:
                self._still[pid] = switches, now
            elif now - self._still[pid][1] >= _STILL_SECONDS:
                return pid
        return None


def family(leader: int) -> list[Process]:
    """The living processes in the leader's session, and their descendants."""
    everyone = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        fields = _stat(f"/proc/{name}")
        if fields[0] not in "ZX":
            cpu_seconds = (int(fields[11]) + int(fields[12])) / _TICKS
            everyone.append(Process(int(name), int(fields[1]), int(fields[3]), cpu_seconds))
    members = [process for process in everyone if process.session == leader]
    for member in members:  # It grows on the way.
        members += [process for process in everyone if process.parent == member.pid and process.session != leader]
    return members


def _waits_for_ever(pid: int) -> list[str] | None:
    """If every thread does, their counts of context switches."""
    switches = []
    for task in _tasks(pid):
        call = procfs.read(f"{task}/syscall").split()
        if len(call) < 5 or call[0] != _FUTEX or not int(call[2], 16) & _PRIVATE_FLAG or int(call[4], 16):
            return None
        status = procfs.status(task)
        # /proc does not show alarm(), but a handler for it is a sign of one.
        if (
            not status.get("State", "").startswith("S")
            or int(status.get("SigCgt", "0"), 16) >> (signal.SIGALRM - 1) & 1
        ):
            return None
        switches.append(f"{task} {status.get('voluntary_ctxt_switches')} {status.get('nonvoluntary_ctxt_switches')}")
    return switches if switches and not procfs.read(f"/proc/{pid}/timers") else None


def _tasks(pid: int) -> list[str]:
    try:
        return [f"/proc/{pid}/task/{thread}" for thread in sorted(os.listdir(f"/proc/{pid}/task"))]
    except OSError:
        return []


def _stat(folder: str) -> list[str]:
    """The fields of `stat` from the state on. One that has gone counts as dead."""
    return procfs.read(f"{folder}/stat").rpartition(")")[2].split() or ["X"]
