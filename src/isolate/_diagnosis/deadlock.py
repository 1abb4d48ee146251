"""The rule by which /proc tells a process that can never wake from one that is slow or asleep.

A process is deadlocked when every thread sleeps on a private futex with no deadline, no thread has been woken for a
while, and no timer, alarm or child process could wake one. Looser rules condemn healthy processes.

/proc shows neither alarms nor, everywhere, a process's children, so the user of the rule excludes those two: a
sandbox's watchdog asks the sandbox, and `doctor` looks at the signal handlers and the process table.
"""

from __future__ import annotations

import platform
from typing import Literal

from isolate._diagnosis import procfs

#: "hidden"   /proc does not show what the threads wait for
#: "active"   some thread may go on
#: "waiting"  every thread waits for another, but not yet for long enough, or a timer may end the wait
#: "stuck"    deadlocked, unless an alarm or a child process can wake it
State = Literal["hidden", "active", "waiting", "stuck"]

_FUTEX = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221, "s390x": 238}.get(platform.machine())
_PRIVATE = 128
_WAITS = (0, 9)  # FUTEX_WAIT and FUTEX_WAIT_BITSET
_STILL_SECONDS_AFTER_A_THREAD_DIED = 2.0


class DeadlockDetector:
    """Follows one process, whose threads must stay asleep for `still_seconds` before it counts as stuck."""

    def __init__(self, still_seconds: float) -> None:
        self._still_seconds = still_seconds
        self.reset()

    def reset(self) -> None:
        self._blocked: list[tuple[int, int]] | None = None
        self._still = 0.0

    def observe(self, pid: int, elapsed: float, a_thread_died: bool = False) -> State:
        """Call it now and then, with the seconds since the last call."""
        before, self._blocked = self._blocked, None
        main_call = procfs.system_call(pid, pid)
        if _futex_wait(main_call) != "endless":
            is_hidden = not (main_call and _FUTEX) and procfs.state(pid) == "S"
            return "hidden" if is_hidden else "active"
        self._blocked = _blocked_threads(pid, ignore_timed_waits=a_thread_died)
        if not self._blocked:
            return "active"
        self._still = self._still + elapsed if self._blocked == before else 0.0
        needed = _STILL_SECONDS_AFTER_A_THREAD_DIED if a_thread_died else self._still_seconds
        return "waiting" if self._still < needed or procfs.read(f"/proc/{pid}/timers") else "stuck"


def _blocked_threads(pid: int, ignore_timed_waits: bool) -> list[tuple[int, int]] | None:
    """The id and the count of context switches of each thread, or None if some thread may go on.

    Once a thread has died of an exception, threads that wait on a lock with a deadline are ignored, since some do so
    for ever, as tqdm's monitor does. A thread that sleeps or reads may be working on the sample, and always counts.
    """
    threads = []
    for task in procfs.tasks(pid):
        wait = _futex_wait(procfs.system_call(pid, task.id)) if task.state == "S" else None
        if wait == "endless":
            threads.append((task.id, task.context_switches))
        elif not (wait and ignore_timed_waits):
            return None
    return threads


def _futex_wait(call: procfs.SystemCall | None) -> Literal["endless", "timed"] | None:
    """How a thread waits for another thread of its process. None if the thread does anything else."""
    if call is None or call.number != _FUTEX or len(call.arguments) < 4:
        return None
    _, operation, _, deadline = call.arguments[:4]
    if not operation & _PRIVATE or operation & 127 not in _WAITS:
        return None
    return "timed" if deadline else "endless"
