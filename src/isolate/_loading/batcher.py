"""The processor hook for batch samplers."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch

from isolate._calls import function
from isolate._loading.batcher_source import ProcessorJob
from isolate._loading.batches import Batch, Batches, filled
from isolate._loading.delivery import Epoch, warn_if_ranks_may_drift
from isolate._loading.parts import loader_options, name_parts
from isolate._loading.pool import Pool
from isolate._loading.samplers import NamedSampler, seed_for, seeded_batches
from isolate._loading.tasks import Task, Tasks, population_of
from isolate._options import SharedOptions, whole_number
from isolate._state.snapshot import rngs_kept, rngs_of
from isolate.locks import locked

if TYPE_CHECKING:
    from typing_extensions import Unpack

#: Gives what came of a task that runs in this process.
_Pending = Callable[[], tuple[int, Any]]


class Batcher(Batches):
    """Gives batches whose slots are filled in place by `processor(dataset[index], options, out)`.

    The processor returns None or True to keep the sample, False to leave it out, or (True, extra).

    shape, dtype: of one sample. A dict of shapes gives several outputs, and `shape(batch_number)` one for each batch.
    sampler: a torch sampler, "linear", "permutation", "uniform", or with `labels`, "label-uniform",
        "label-permutation" or "label-distribution" (with `weights`).
    lock: a library's name. The processor then runs in threads, under that lock, and is not sandboxed.
    seed: with the epoch, it settles the order and the random draws. By default it is drawn from torch's generator.

    The further options are those of `isolate.sandboxed`, and `on_crash` may also be "drop".
    """

    def __init__(
        self,
        dataset: Any,
        processor: Callable[[Any, Any, Any], Any],
        *,
        shape: Any,
        dtype: Any = torch.float32,
        batch_size: int | None = None,
        sampler: str | Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        drop_last: bool = False,
        labels: Any = None,
        weights: Any = None,
        options: Any = None,
        num_workers: int = 1,
        prefetch_factor: int = 2,
        pin_memory: bool = False,
        lock: str | None = None,
        seed: int | None = None,
        timeout: float | None = None,
        **shared: Unpack[SharedOptions],
    ) -> None:
        if "shuffle" in shared:
            raise TypeError('Batcher has no shuffle=. Use sampler="permutation".')
        given = {**shared, **({} if timeout is None else {"timeout": timeout})}
        if lock is not None and given:
            raise ValueError(f"lock= runs in threads of this process, so {next(iter(given))}= cannot work with it")
        super().__init__(
            dataset, processor, batch_size, sampler, batch_sampler, drop_last, labels, weights, pin_memory, seed
        )
        self._workers = max(1, whole_number("num_workers", num_workers, 0))
        self._prefetch = whole_number("prefetch_factor", prefetch_factor, 1)
        self._lock = None if lock is None else locked(lock)
        checked = loader_options(dataset, given)
        population = (
            self.sampler.population if isinstance(self.sampler, NamedSampler) else population_of(self.batch_sampler)
        )
        self._job = ProcessorJob(dataset, checked, population, processor, options, shape, dtype, self.seed)
        if lock is None:
            name_parts(dataset)
            function.declare()

    def __iter__(self) -> Iterator[Batch]:
        warn_if_ranks_may_drift(self._job.options)
        job, epoch = self._job, self._begin_epoch()
        # Under lock=, threads draw from the global generators too, but only while they hold it.
        batches = seeded_batches(self.batch_sampler, seed_for(self.seed, epoch), self._lock or contextlib.nullcontext())
        tasks = Tasks(batches, epoch, job.options, job.population)
        # Unlike generators, map and filter go on after an exception in one batch.
        if self._lock is not None or function.is_off():
            pending = self._inline(tasks) if self._lock is None else self._in_threads(tasks)
            return map(self._finish, filter(None, map(filled, pending)))
        # With candidates from the start, a batch gets the same replacements whenever its sample is found to be bad.
        pool = Pool(job, self._workers, self.seed)
        return map(self._finish, Epoch(pool, map(tasks.with_spares, tasks), self._prefetch, True, 0, is_last=True))

    def _in_threads(self, tasks: Iterator[Task]) -> Iterator[_Pending]:
        threads = ThreadPoolExecutor(self._workers, "isolate-batcher")
        futures = (threads.submit(self._job.fill, task, lock=self._lock) for task in tasks)
        try:
            pending = collections.deque(itertools.islice(futures, self._prefetch * self._workers))
            while pending:
                pending.extend(itertools.islice(futures, 1))
                yield pending.popleft().result
        finally:
            threads.shutdown(cancel_futures=True)

    def _inline(self, tasks: Iterator[Task]) -> Iterator[_Pending]:
        job, generators = self._job, rngs_of(self._job)

        def fill(task: Task) -> tuple[int, Any]:
            with rngs_kept(generators):
                job.seed(task, generators)
                return job.fill(task)

        return (functools.partial(fill, task) for task in tasks)
