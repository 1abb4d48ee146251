"""One pass over the tasks: keeps the workers busy, and gives their batches out in order."""

from __future__ import annotations

import collections
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from isolate._errors import SandboxError
from isolate._loading.pending import PendingBatch
from isolate._loading.pool import Pool
from isolate._loading.resume.progress import Progress
from isolate._loading.source import BATCH, ENDED, as_error
from isolate._loading.tasks import Task, Tasks
from isolate._process.outcomes import Raised

#: A longer wait for the pool has gone into a trial, which must not count towards torch's timeout.
_LONGEST_WAIT = 0.25


class Delivery:
    """Tasks go to the workers in turn, as torch's do, so that each worker's random draws are the same.

    The pass goes on after an error in one batch. After any other error, it is over. With no `prefetch`, a task is drawn
    only when its batch is asked for. `closes_pool`: whether the pool is closed when the pass ends. `as_error`
    gives what is raised for a batch's exception. `progress` says where the pass begins, and is told how it goes.
    """

    def __init__(
        self,
        pool: Pool,
        tasks: Iterator[Task],
        prefetch: int,
        closes_pool: bool,
        in_order: bool = True,
        timeout: float = 0,
        as_error: Callable[[BaseException], BaseException] = as_error,
        progress: Progress | None = None,
    ) -> None:
        self.has_closed_pool = False
        self._as_error = as_error
        self._pool = pool
        self._tasks = tasks
        self._with_candidates = tasks.with_candidates if isinstance(tasks, Tasks) else lambda task: task
        self._prefetches = bool(prefetch)
        self._closes_pool = closes_pool
        self._in_order = in_order
        self._timeout = timeout
        self._pending: collections.deque[PendingBatch] = collections.deque()
        self._active = [True] * pool.size
        self._progress = progress
        self._turns = itertools.islice(itertools.cycle(range(pool.size)), progress.latest.turn if progress else 0, None)
        for _ in range(prefetch * pool.size):
            self._submit()

    def __iter__(self) -> Delivery:
        return self

    def __next__(self) -> Any:
        while pending := self._await_one() if self._prefetches else self._submit():
            if pending.is_fatal:
                self._pending.clear()
                self._active, self._progress = [], None
                self._pool.close()
            elif pending.status == ENDED:
                self._active[pending.worker] = False
            if self._prefetches:
                self._submit()
            if self._progress:
                self._progress.note_done(pending.task.number, pending.samples, pending.worker, pending.worker_state)
            if pending.raised:
                raise self._as_error(pending.raised.take())
            if pending.status == BATCH:
                return pending.batch
        if self._progress:
            self._progress.note_end()
        if self._closes_pool:
            self.has_closed_pool = True
            self._pool.close()
        raise StopIteration

    def await_prefetched(self) -> None:
        """It gives none of them out."""
        while any(map(self._pool.owed_by, range(self._pool.size))):
            self._pool.wait()

    def abandon(self) -> None:
        """Persistent workers finish what they were sent, as torch's do, before they start the next epoch."""
        self._progress = None
        for pending in self._pending:
            pending.is_abandoned = True
        while self._await_one():
            pass

    def _await_one(self) -> PendingBatch | None:
        queue, pool = self._pending, self._pool
        answers, deadline = -1, 0.0
        while queue:
            if queue[0].is_done:
                return queue.popleft()
            if not self._in_order and (pending := next((one for one in queue if one.is_done), None)):
                queue.remove(pending)
                return pending
            if queue[0] not in pool.owed_by(queue[0].worker):  # Ctrl-C came as it was being submitted or finished.
                queue[0].fail(Raised(SandboxError("the loader was interrupted")))
                continue
            if self._timeout and answers != pool.answers:  # torch's clock starts again with any worker's batch.
                answers, deadline = pool.answers, time.monotonic() + self._timeout
            elif self._timeout and time.monotonic() > deadline:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
            began = time.monotonic()
            pool.wait()
            deadline += max(0.0, time.monotonic() - began - _LONGEST_WAIT)
        return None

    def _submit(self) -> PendingBatch | None:
        if not any(self._active) or (task := next(self._tasks, None)) is None:
            return None
        worker = next(worker for worker in self._turns if self._active[worker])
        if not self._in_order:
            worker = min(
                [worker, *itertools.compress(itertools.count(), self._active)],
                key=lambda one: len(self._pool.owed_by(one)),
            )
        pending = PendingBatch(task, worker, self._with_candidates)
        if self._prefetches:
            self._pending.append(pending)
        self._pool.submit(pending)
        return pending
