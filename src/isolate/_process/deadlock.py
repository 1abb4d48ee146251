"""Tells, from /proc, a process that can never wake from one that is slow or asleep."""

from __future__ import annotations

import contextlib
import logging
import os
import platform
from typing import Literal

from isolate._diagnosis import procfs
from isolate._native import lib
from isolate._process.protocol import ANSWER, QUESTION

_FUTEX = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221, "s390x": 238}.get(platform.machine())
_PRIVATE = 128
_WAITS = (0, 9)  # FUTEX_WAIT and FUTEX_WAIT_BITSET
_STILL_SECONDS = 0.3
_STILL_SECONDS_AFTER_A_THREAD_DIED = 2.0
_told_of_blindness = False


class DeadlockWatch:
    """A deadlock is: every thread asleep on a private futex with no deadline, none of them woken for 0.3 s, and no
    timer or child process that could wake one. Looser rules condemn healthy processes.
    """

    def __init__(self, progress: memoryview) -> None:
        self._progress = progress
        self._switches: object = None
        self._still = 0.0
        self._asked = False

    def is_stuck(self, pid: int, elapsed: float, a_thread_died: bool, can_answer: bool) -> bool:
        """Call it now and then, with the seconds since the last call."""
        threads = _blocked_threads(pid, lenient=a_thread_died)
        if threads is None:
            self._switches, self._asked = None, False
            return False
        if self._asked:
            self._asked, self._switches = False, None
            return bool(self._progress[ANSWER] == lib.ISOLATE_NOTHING_PENDING)
        self._still = self._still + elapsed if threads == self._switches else 0.0
        self._switches = threads
        if self._still < (_STILL_SECONDS_AFTER_A_THREAD_DIED if a_thread_died else _STILL_SECONDS):
            return False
        if procfs.read(f"/proc/{pid}/timers"):
            return False
        if not can_answer:
            return True
        # /proc shows no alarms, so the sandbox is asked. A wait without a deadline starts again after a signal.
        if any(task.answers(QUESTION) for task in procfs.tasks(pid)):
            self._progress[ANSWER] = 0
            self._asked = True
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, QUESTION)
        return False


def _blocked_threads(pid: int, lenient: bool) -> list[tuple[int, str | None, str | None]] | None:
    """The context switches of each thread, or None if one of them may go on.

    Once a thread has died of an exception, those that wait on a lock with a deadline are passed over, as tqdm's monitor
    does for ever. One that sleeps or reads may be working on the sample.
    """
    if _wait_of(pid, pid) != "for ever":
        return None
    threads = []
    for task in procfs.tasks(pid):
        facts = procfs.status(f"/proc/{pid}/task/{task.id}")
        wait = _wait_of(pid, task.id) if task.state == "S" else None
        if wait == "for ever":
            threads.append((task.id, facts.get("voluntary_ctxt_switches"), facts.get("nonvoluntary_ctxt_switches")))
        elif not (wait and lenient):
            return None
    return threads or None


def _wait_of(pid: int, thread: int) -> Literal["for ever", "for a while"] | None:
    """How long a thread waits for another of its process. None if it does anything else."""
    words = procfs.read(f"/proc/{pid}/task/{thread}/syscall").split()
    if thread == pid and not (words and _FUTEX) and procfs.status(f"/proc/{pid}").get("State", "").startswith("S"):
        _say_that_we_are_blind()
    if len(words) < 5 or words[0] != str(_FUTEX):
        return None
    operation, deadline = int(words[2], 16), int(words[4], 16)
    if not operation & _PRIVATE or operation & 127 not in _WAITS:
        return None
    return "for a while" if deadline else "for ever"


def _say_that_we_are_blind() -> None:
    global _told_of_blindness
    if not _told_of_blindness:
        _told_of_blindness = True
        logging.getLogger("isolate").warning(
            "isolate: /proc does not show what threads wait for here, so a deadlock will only end through timeout="
        )
