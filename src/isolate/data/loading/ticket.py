"""A task on its way, as the trainer keeps it."""

from __future__ import annotations

from typing import Any

from isolate.broker.ladder import Climb
from isolate.data.loading.job import EMPTY, Task


class Ticket:
    def __init__(self, task: Task, worker: int) -> None:
        self.task = task
        self.worker = worker
        self.is_done = False
        #: Nobody waits for it any more.
        self.is_abandoned = False
        self.outcome = EMPTY
        self.batch: Any = None
        self.error: BaseException | None = None
        #: Its tries, once a worker has died in it outside a sample.
        self.climb: Climb | None = None

    def fail(self, error: BaseException) -> None:
        self.is_done, self.error = True, error
