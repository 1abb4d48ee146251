"""One pass over the tasks: keeps the workers busy, and gives their batches out in order."""

from __future__ import annotations

import collections
import itertools
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import data

from isolate.data.loading.job import BATCH, ENDED, Task
from isolate.data.loading.pool import Pool
from isolate.data.loading.ticket import Ticket
from isolate.data.options import Options

_SPARES = 32


class Epoch:
    """Tasks go to the workers in turn, as torch's do, so that each worker's random draws are the same."""

    def __init__(self, pool: Pool, tasks: Iterator[Task], prefetch: int, in_order: bool, timeout: float) -> None:
        self._pool = pool
        self._tasks = tasks
        self._in_order = in_order
        self._timeout = timeout
        self._tickets: collections.deque[Ticket] = collections.deque()
        self._active = [True] * len(pool.posts)
        self._turns = itertools.cycle(range(len(pool.posts)))
        for post in pool.posts:
            post.given, post.position = 0, None
        for _ in range(prefetch * len(pool.posts)):
            self._submit()

    def next(self) -> Any:
        """Raises StopIteration at the end."""
        while self._tickets:
            ticket = self._await_one()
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
        raise StopIteration

    def abandon(self) -> None:
        """Persistent workers finish what they were sent, as torch's do, before they start the next epoch."""
        for ticket in self._tickets:
            ticket.is_abandoned = True
        while not all(ticket.is_done for ticket in self._tickets):
            self._pool.wait()
        self._tickets.clear()

    def _await_one(self) -> Ticket:
        tickets = self._tickets
        deadline = time.monotonic() + self._timeout if self._timeout else None
        while True:
            if tickets[0].is_done:
                return tickets.popleft()
            if not self._in_order and (ticket := next((one for one in tickets if one.is_done), None)):
                tickets.remove(ticket)
                return ticket
            if deadline and time.monotonic() > deadline:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
            self._pool.wait()

    def _submit(self) -> None:
        if not any(self._active) or (task := next(self._tasks, None)) is None:
            return
        worker = next(worker for worker in self._turns if self._active[worker])
        if not self._in_order:
            posts = self._pool.posts
            candidates = [worker, *itertools.compress(range(len(posts)), self._active)]
            worker = min(candidates, key=lambda number: len(posts[number].tickets))
        self._tickets.append(self._pool.submit(task, worker))


def tasks_for(batches: Iterator[Any], epoch: int, with_spares: bool, population: Any) -> Iterator[Task]:
    """`batches` gives lists of indices."""
    lately: collections.deque[Any] = collections.deque(maxlen=_SPARES)
    if with_spares and population is None:  # Even the first sample needs others that can replace it.
        first = []
        while len(lately) < _SPARES and (batch := next(batches, None)) is not None:
            first.append(list(batch))
            lately.extend(first[-1])
        batches = itertools.chain(first, batches)
    for number, batch in enumerate(batches):
        indices = list(batch)
        if with_spares:
            lately.extend(indices)
        yield Task(epoch, number, indices, list(lately))


def population_of(sampler: Iterable[Any] | None) -> Sequence[Any] | None:
    """All that one of torch's own samplers may draw."""
    if type(sampler) is data.BatchSampler:
        return population_of(sampler.sampler)
    if type(sampler) is data.SubsetRandomSampler:
        return sampler.indices
    if type(sampler) is data.SequentialSampler or type(sampler) is data.RandomSampler:
        return range(len(sampler.data_source))
    return range(len(sampler.dataset)) if type(sampler) is data.DistributedSampler else None  # type: ignore[arg-type]


def warn_if_ranks_may_drift(options: Options) -> None:
    distributed = torch.distributed
    together = distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    if options.on_crash == "drop" and together:
        warnings.warn(
            'isolate: on_crash="drop" skips a batch whose samples are all bad, which leaves this rank a step behind '
            'and the others waiting. on_crash="replace" keeps the count.',
            RuntimeWarning,
            stacklevel=3,
        )
