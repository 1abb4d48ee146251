"""The rule by which /proc tells a process that can never wake from one that is slow or asleep.

A process is deadlocked when every thread sleeps on a futex in its own memory with no deadline, no thread has been
woken for a while, and no timer, alarm or child process could wake one. Looser rules condemn healthy processes.

/proc shows neither alarms nor, everywhere, a process's children, so the user of the rule excludes those two: a
sandbox's watchdog asks the sandbox, and `doctor` looks at the signal handlers and the process table.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal

from isolate._diagnosis import procfs
from isolate._diagnosis.waits import FUTEX, thread_wait

#: "hidden"   /proc does not show what the threads wait for
#: "active"   some thread may go on
#: "waiting"  every thread waits for another, but not yet for long enough, or a timer may end the wait
#: "stuck"    deadlocked, unless an alarm or a child process can wake it
State = Literal["hidden", "active", "waiting", "stuck"]

_STILL_SECONDS_BESIDE_TIMED_WAITS = 35.0


class DeadlockDetector:
    """Follows one process, whose threads must stay asleep for `still_seconds` before it counts as stuck."""

    def __init__(self, still_seconds: float) -> None:
        self._still_seconds = still_seconds
        self.reset()

    def reset(self) -> None:
        self._blocked: list[tuple[int, int]] | None = None
        self._still = 0.0

    def observe(self, pid: int, elapsed: float, bystanders: Collection[int] = ()) -> State:
        """Call it now and then, with the seconds since the last call.

        `bystanders` are the threads that were there when another died of an exception. Some wait with a deadline for
        ever, as tqdm's monitor does, and must not hide that the rest wait for the dead one. That is no proof, so it
        takes much longer.
        """
        before, self._blocked = self._blocked, None
        main_call = procfs.system_call(pid, pid)
        if thread_wait(pid, main_call) != "endless":
            is_hidden = not (main_call and FUTEX) and procfs.state(pid) == "S"
            return "hidden" if is_hidden else "active"
        blocked, needed = [], self._still_seconds
        for task in procfs.tasks(pid):
            wait = thread_wait(pid, procfs.system_call(pid, task.id)) if task.state == "S" else None
            if wait == "endless":
                blocked.append((task.id, task.context_switches))
            elif wait and task.id in bystanders:
                needed = _STILL_SECONDS_BESIDE_TIMED_WAITS
            else:
                return "active"
        if not blocked:
            return "active"
        self._blocked, self._still = blocked, self._still + elapsed if blocked == before else 0.0
        return "waiting" if self._still < needed or procfs.read(f"/proc/{pid}/timers") else "stuck"
