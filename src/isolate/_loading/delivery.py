"""One pass over the tasks: keeps the workers busy, and gives their batches out in order."""

from __future__ import annotations

import collections
import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from isolate import _torch_internals
from isolate._loading.pending import PendingBatch
from isolate._loading.pool import Pool
from isolate._loading.source import BATCH, ENDED
from isolate._loading.tasks import Task
from isolate._options import Options


class Epoch:
    """Tasks go to the workers in turn, as torch's do, so that each worker's random draws are the same.

    The pass goes on after an error in one batch. After any other, it is over.
    """

    def __init__(
        self, pool: Pool, tasks: Iterator[Task], prefetch: int, in_order: bool, timeout: float, is_last: bool
    ) -> None:
        self._pool = pool
        self._tasks = tasks
        self._with_spares: Callable[[Task], Task] | None = getattr(tasks, "with_spares", None)
        self._in_order = in_order
        self._timeout = timeout
        self._is_last = is_last
        self._tickets: collections.deque[PendingBatch] = collections.deque()
        self._active = [True] * len(pool.posts)
        self._turns = itertools.cycle(range(len(pool.posts)))
        for _ in range(prefetch * len(pool.posts)):
            self._submit()

    def __iter__(self) -> Epoch:
        return self

    def __next__(self) -> Any:
        while self._tickets:
            ticket = self._await_one()
            if ticket.is_fatal:
                self._tickets.clear()
                self._pool.close()
            else:
                if ticket.outcome == ENDED:
                    self._active[ticket.worker] = False
                self._submit()
            if ticket.error:
                try:
                    raise ticket.error
                finally:
                    del ticket  # or the traceback would hold the error, and keep the workers until a collection
            if ticket.outcome == BATCH:
                return ticket.batch
        if self._is_last:
            self._pool.close()
        raise StopIteration

    def abandon(self) -> None:
        """Persistent workers finish what they were sent, as torch's do, before they start the next epoch."""
        for ticket in self._tickets:
            ticket.is_abandoned = True
        while self._tickets:
            self._await_one()

    def _await_one(self) -> PendingBatch:
        tickets, pool = self._tickets, self._pool
        answers, deadline = -1, 0.0
        while True:
            if tickets[0].is_done:
                return tickets.popleft()
            if not self._in_order and (ticket := next((one for one in tickets if one.is_done), None)):
                tickets.remove(ticket)
                return ticket
            if self._timeout and answers != pool.answers:  # torch's clock starts again with any worker's batch.
                answers, deadline = pool.answers, time.monotonic() + self._timeout
            elif self._timeout and time.monotonic() > deadline:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
            pool.wait()

    def _submit(self) -> None:
        if not any(self._active) or (task := next(self._tasks, None)) is None:
            return
        worker = next(worker for worker in self._turns if self._active[worker])
        if not self._in_order:
            posts = self._pool.posts
            candidates = [worker, *itertools.compress(range(len(posts)), self._active)]
            worker = min(candidates, key=lambda number: len(posts[number].tickets))
        self._tickets.append(ticket := PendingBatch(task, worker, self._with_spares))
        self._pool.submit(ticket)


def warn_if_ranks_may_drift(options: Options) -> None:
    if options.on_crash == "drop" and _torch_internals.world()[0] > 1:
        warnings.warn(
            'isolate: on_crash="drop" skips a batch whose samples are all bad, which leaves this rank a step behind '
            'and the others waiting. on_crash="replace" keeps the count.',
            RuntimeWarning,
            stacklevel=3,
        )
