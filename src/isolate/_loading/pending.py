"""A task on its way, as the trainer keeps it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from isolate._loading.source import EMPTY
from isolate._loading.tasks import Task
from isolate._supervise.retry import Climb


class PendingBatch:
    is_done = False
    #: Nobody waits for it any more.
    is_abandoned = False
    outcome = EMPTY
    batch: Any = None
    error: BaseException | None = None
    #: The error is not that of this batch alone, so the pass cannot go on after it.
    is_fatal = False
    #: Its tries, once a worker has died in it outside a sample, and the stage of the first.
    climb: Climb | None = None
    stage = ""
    #: The workers have gone fresh for its sake.
    tries_fresh = False

    def __init__(self, task: Task, worker: int, with_spares: Callable[[Task], Task] | None) -> None:
        self.task = task
        self.worker = worker
        self._with_spares = with_spares

    def fail(self, error: BaseException, is_fatal: bool = False) -> None:
        self.is_done, self.error, self.is_fatal = True, error, is_fatal

    def take_care(self, **changes: Any) -> None:
        """Has each sample loaded in a further sandbox."""
        task = self._with_spares(self.task) if self._with_spares else self.task
        self.task = task._replace(per_sample=True, **changes)
