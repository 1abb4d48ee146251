"""The waits between the attempts at a sample that raises an exception which `catch=` names.

A wait lets a network error pass, but does nothing for a cut-off file, and a dataset may have thousands of those. The
two are told apart by where they are raised: at each place, the waits that prove useless have a budget.
"""

from __future__ import annotations

import collections
import math
import time
from typing import Any

from isolate._process.protocol import STEP

FIRST_SECONDS = 0.2
LONGEST_SECONDS = 10.0
#: The budget: the waits of so many samples, and this share of the time since the first.
_FREE_SAMPLES = 5
_SHARE = 0.05
#: Less than the watchdog's tick.
_SLICE = 0.01


class BackOff:
    def __init__(self, retries: int) -> None:
        self._allowance = _FREE_SAMPLES * sum(map(_seconds_after, range(min(retries, 100))))
        self._wasted: dict[str | None, float] = collections.defaultdict(float)
        self._began: dict[str | None, float] = {}

    def wait(self, site: str | None, attempt: int, progress: Any) -> float:
        """Returns how long it has waited. `attempt` counts from 0, and `progress` is the black box's."""
        now = time.monotonic()
        is_spent = self._wasted[site] >= self._allowance + _SHARE * (now - self._began.setdefault(site, now))
        seconds = 0.0 if is_spent else _seconds_after(attempt)
        for _ in range(math.ceil(seconds / _SLICE)):
            progress[STEP] += 1  # The watchdog starts its clock again.
            time.sleep(_SLICE)
        progress[STEP] += 1
        return seconds

    def note_wasted(self, site: str | None, seconds: float) -> None:
        self._wasted[site] += seconds


def _seconds_after(attempt: int) -> float:
    return min(LONGEST_SECONDS, FIRST_SECONDS * 2.0 ** min(attempt, 16))
