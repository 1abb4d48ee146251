"""The counts behind a loader's `stats()`."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import Any, TypeVar

from isolate._supervise.restarts import this_thread

T = TypeVar("T")


@dataclasses.dataclass
class Stats:
    samples: int = 0
    batches: int = 0
    restarts: int = 0
    wait_seconds: float = 0.0

    def as_dict(self, bad_samples: int) -> dict[str, float]:
        return {**vars(self), "bad_samples": bad_samples}

    def waiting_for(self, work: Callable[..., T], *args: Any) -> T:
        """A loader acts on its workers only while the trainer waits for it, so that is when they are replaced."""
        began, restarts = time.perf_counter(), this_thread.restarts
        try:
            return work(*args)
        finally:
            self.wait_seconds += time.perf_counter() - began
            self.restarts += this_thread.restarts - restarts
