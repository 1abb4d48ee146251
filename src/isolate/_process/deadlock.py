"""Applies the deadlock rule to a sandbox, which can be asked about the alarms and children that /proc does not show."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Collection

from isolate._diagnosis import procfs
from isolate._diagnosis.deadlock import DeadlockDetector
from isolate._native import lib
from isolate._process.protocol import ANSWER, QUESTION

_STILL_SECONDS = 0.3
_has_warned = False


class DeadlockWatch:
    def __init__(self, progress: memoryview) -> None:
        self._progress = progress
        self._detector = DeadlockDetector(_STILL_SECONDS)
        self._asked = False

    def is_stuck(self, pid: int, elapsed: float, bystanders: Collection[int], can_answer: bool) -> bool:
        """Call it now and then, with the seconds since the last call. A sandbox can answer once it is ready."""
        state = self._detector.observe(pid, elapsed, bystanders)
        asked, self._asked = self._asked, False
        if state == "hidden":
            _warn_that_waits_are_hidden()
        elif asked and state != "active":
            self._detector.reset()
            return bool(self._progress[ANSWER] == lib.ISOLATE_NOTHING_PENDING)
        elif state == "stuck":
            if not can_answer:
                return True
            self._ask(pid)
        return False

    def _ask(self, pid: int) -> None:
        """The signal does no harm, because a wait without a deadline starts again after it."""
        if any(task.handles(QUESTION) for task in procfs.tasks(pid)):
            self._progress[ANSWER] = 0
            self._asked = True
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, QUESTION)


def _warn_that_waits_are_hidden() -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        logging.getLogger("isolate").warning(
            "isolate: /proc does not show what threads wait for here, so a deadlock will only end through timeout="
        )
