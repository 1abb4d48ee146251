"""The processor hook for batch samplers."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, IterableDataset

from isolate.data import function, torch_internals
from isolate.data.loading.checkpoint import generators_kept, generators_of
from isolate.data.loading.epoch import Epoch, warn_if_ranks_may_drift
from isolate.data.loading.parts import loader_options, name_parts
from isolate.data.loading.pool import Pool
from isolate.data.loading.processing import ProcessorJob, seed_for
from isolate.data.loading.samplers import NamedSampler, seeded_batches
from isolate.data.loading.tasks import Task, Tasks, population_of
from isolate.data.options import SharedOptions, whole_number
from isolate.locks import locked

if TYPE_CHECKING:
    from typing_extensions import Unpack

#: Gives what came of a task that runs in this process.
_Pending = Callable[[], tuple[int, Any]]


class Batch(NamedTuple):
    #: A tensor, or a dict of them, with a row for each sample that was kept.
    input: Any
    #: Each row's index into the dataset.
    index: Any
    #: Each row's label, or None without `labels=`.
    label: Any
    #: What the processor passed along for each row.
    extra: list[Any]


class Batcher:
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
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError("Batcher needs a dataset that can be indexed. For an iterable, use isolate.DataLoader.")
        _check_processor(processor)
        if "shuffle" in shared:
            raise TypeError('Batcher has no shuffle=. Use sampler="permutation".')
        given = {**shared, **({} if timeout is None else {"timeout": timeout})}
        if lock is not None and given:
            raise ValueError(f"lock= runs in threads of this process, so {next(iter(given))}= cannot work with it")
        if labels is not None and len(labels) != len(dataset):
            raise ValueError(f"labels= has {len(labels)} labels for {len(dataset)} samples")
        self.dataset = dataset
        self.epoch = 0
        self.seed = int(torch.empty((), dtype=torch.int64).random_()) if seed is None else whole_number("seed", seed, 0)
        self.sampler, self.batch_sampler = _samplers(
            dataset, sampler, batch_sampler, batch_size, drop_last, labels, weights
        )
        self._labels = _as_table(labels)
        self._workers = max(1, whole_number("num_workers", num_workers, 0))
        self._prefetch = whole_number("prefetch_factor", prefetch_factor, 1)
        self._pins = pin_memory and torch_internals.can_pin()
        self._lock = None if lock is None else locked(lock)
        checked = loader_options(dataset, given)
        population = (
            self.sampler.population if isinstance(self.sampler, NamedSampler) else population_of(self.batch_sampler)
        )
        self._job = ProcessorJob(dataset, checked, population, processor, options, shape, dtype, self.seed)
        self._told = 0
        if lock is None:
            name_parts(dataset)
            function.declare()

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def set_epoch(self, epoch: int) -> None:
        """Says which epoch the next pass is. Otherwise each pass is the one after the last."""
        self.epoch = whole_number("epoch", epoch, 0)
        self._tell_sampler(always=True)

    def __iter__(self) -> Iterator[Batch]:
        warn_if_ranks_may_drift(self._job.options)
        self._tell_sampler(always=False)
        job, epoch = self._job, self.epoch
        self.epoch += 1
        # Under lock=, threads draw from the global generators too, but only while they hold it.
        batches = seeded_batches(self.batch_sampler, seed_for(self.seed, epoch), self._lock or contextlib.nullcontext())
        tasks = Tasks(batches, epoch, job.options, job.population)
        # Unlike generators, map and filter go on after an exception in one batch.
        if self._lock is not None or function.is_off():
            pending = self._inline(tasks) if self._lock is None else self._in_threads(tasks)
            return map(self._finish, filter(None, map(_filled, pending)))
        # With its spares from the start, a batch gets the same replacements whenever its sample is found to be bad.
        pool = Pool(job, self._workers, self.seed)
        return map(self._finish, Epoch(pool, map(tasks.with_spares, tasks), self._prefetch, True, 0, is_last=True))

    def _epoch_keeper(self) -> Any:
        samplers = (self.batch_sampler, getattr(self.batch_sampler, "sampler", None))
        return next((sampler for sampler in samplers if hasattr(sampler, "set_epoch")), None)

    def _tell_sampler(self, always: bool) -> None:
        """As for DistributedSampler, unless the user has called its set_epoch() since we did."""
        keeper = self._epoch_keeper()
        if keeper is not None and (always or getattr(keeper, "epoch", self._told) == self._told):
            keeper.set_epoch(self.epoch)
            self._told = self.epoch
        elif keeper is not None:
            self.epoch = self._told = keeper.epoch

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
        job, generators = self._job, generators_of(self._job)

        def fill(task: Task) -> tuple[int, Any]:
            with generators_kept(generators):
                job.seed(task, generators)
                return job.fill(task)

        return (functools.partial(fill, task) for task in tasks)

    def _finish(self, filled: tuple[Any, list[Any], list[Any]]) -> Batch:
        tensors, indices, extras = filled
        index: Any
        if type(indices[0]) is not int and not hasattr(indices[0], "__index__"):  # such as a dict's keys
            index, label = indices, None if self._labels is None else [self._labels[key] for key in indices]
        else:
            numbers = np.array(indices, np.int64)
            index, label = torch.from_numpy(numbers), _look_up(self._labels, numbers)
        batch: Batch = Batch(tensors, index, label, extras)
        return torch_internals.pinned(batch) if self._pins else batch


def _filled(pending: _Pending) -> Any:
    try:
        return pending()[1]
    except StopIteration as error:  # It would end the trainer's loop in silence.
        raise RuntimeError("the dataset or the processor raised StopIteration") from error


def _check_processor(processor: Any) -> None:
    try:
        with contextlib.suppress(ValueError):  # A built-in may not tell its parameters.
            inspect.signature(processor).bind("record", "options", "out")
    except TypeError:
        raise TypeError(f"processor must be a function (record, options, out), not {processor!r}") from None


def _samplers(
    dataset: Any, sampler: Any, batch_sampler: Any, batch_size: Any, drop_last: bool, labels: Any, weights: Any
) -> tuple[Any, Any]:
    if batch_sampler is not None:
        if sampler is not None or batch_size is not None or drop_last or weights is not None:
            raise ValueError(
                "batch_sampler= settles the batches, so sampler=, batch_size= and drop_last= cannot go with it"
            )
        return None, batch_sampler
    if sampler is not None and not isinstance(sampler, Iterable):
        raise TypeError(f"sampler must be a torch sampler, a list of indices or a name, not {sampler!r}")
    if sampler is None or isinstance(sampler, str):
        sampler = NamedSampler(sampler or "linear", len(dataset), labels, weights)
    elif weights is not None:
        raise ValueError('weights= and sampler="label-distribution" go together')
    size = 1 if batch_size is None else whole_number("batch_size", batch_size, 1)
    return sampler, BatchSampler(sampler, size, bool(drop_last))


def _as_table(labels: Any) -> Any:
    if labels is None or isinstance(labels, torch.Tensor | dict):
        return labels
    try:
        table = np.asarray(labels)
    except ValueError:  # They differ in length.
        return list(labels)
    return table if table.dtype.kind in "biuf" else list(labels)


def _look_up(labels: Any, numbers: Any) -> Any:
    if isinstance(labels, np.ndarray):
        return torch.from_numpy(labels[numbers])
    if isinstance(labels, torch.Tensor):
        return labels[torch.from_numpy(numbers)]
    return None if labels is None else [labels[number] for number in numbers.tolist()]
