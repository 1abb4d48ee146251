"""torch's DataLoader, with workers that are sandboxes."""

from __future__ import annotations

import dataclasses
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils import data

from isolate.data import function, torch_internals
from isolate.data.loading.epoch import Epoch, population_of, tasks_for, warn_if_ranks_may_drift
from isolate.data.loading.fetching import IterableJob, MapJob
from isolate.data.loading.job import Task
from isolate.data.loading.no_workers import IterableBatches, MapBatches
from isolate.data.loading.parts import loader_options
from isolate.data.loading.pool import Pool
from isolate.data.loading.samples import name_parts
from isolate.data.options import Options

T_co = TypeVar("T_co", covariant=True)

#: An option that is left at this takes its value from the dataset's decorator, or else has its usual default.
_INHERITED: Any = ...
_OPTIONS = [field.name for field in dataclasses.fields(Options)]


class DataLoader(data.DataLoader[T_co]):
    """Takes all the arguments of torch's DataLoader and gives the same batches, but outlives its workers.

    The further options are those of `isolate.sandboxed`. `timeout` keeps torch's meaning, and `sample_timeout` is the
    time for one sample. `on_crash` may also be "drop".
    """

    # Lightning rebuilds a loader from the attributes that its constructor names, so each option is spelled out.
    def __init__(
        self,
        dataset: Any,
        *args: Any,
        on_crash: Any = _INHERITED,
        sample_timeout: float | None = _INHERITED,
        retries: int = _INHERITED,
        max_failures: int | None = _INHERITED,
        describe: Callable[[Any, Any], object] | None = _INHERITED,
        start: str = _INHERITED,
        setup: Callable[..., object] | None = _INHERITED,
        env: dict[str, str | None] | None = _INHERITED,
        python: str | os.PathLike[str] | None = _INHERITED,
        max_memory: int | str | None = _INHERITED,
        max_calls: int | None = _INHERITED,
        report_dir: str | os.PathLike[str] | None = _INHERITED,
        avoid: str | os.PathLike[str] | Iterable[Any] | None = _INHERITED,
        **kwargs: Any,
    ) -> None:
        arguments = locals()
        super().__init__(dataset, *args, **kwargs)
        given = {name: arguments["sample_timeout" if name == "timeout" else name] for name in _OPTIONS}
        for name, value in given.items():
            setattr(self, "sample_timeout" if name == "timeout" else name, value)
        options = loader_options(dataset, {name: value for name, value in given.items() if value is not _INHERITED})
        if isinstance(dataset, data.IterableDataset) and (options.on_crash != "raise" or options.avoid):
            raise ValueError(
                'an IterableDataset has no index by which to pass a sample over, so on_crash must be "raise"'
            )
        name_parts(self.dataset, options)
        function.declare()
        self._isolate_options = options
        self._isolate_kept: Any = None

    def __iter__(self) -> Any:
        if function.is_off():
            return super().__iter__()
        warn_if_ranks_may_drift(self._isolate_options)
        if self._isolate_kept is not None and self._isolate_kept.process != os.getpid():
            self._isolate_kept = None
        if not self.num_workers:
            return _WithoutWorkers(self)
        if not self.persistent_workers:
            self.check_worker_number_rationality()  # type: ignore[no-untyped-call, unused-ignore]
            return _WithWorkers(self)
        if isinstance(self._isolate_kept, _WithWorkers):
            self._isolate_kept.start_again(self)
        else:
            self._isolate_kept = _WithWorkers(self)
        return self._isolate_kept

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_isolate_kept": None}


class _Batches:
    """It draws from the loader's generator just when torch's iterator does, so that all later draws are the same."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.process = os.getpid()
        self._is_iterable = isinstance(loader.dataset, data.IterableDataset)
        self._is_batched = loader.batch_sampler is not None
        sampler: Any = loader.batch_sampler if self._is_batched else loader.sampler
        self._sampler = sampler
        self._options = loader._isolate_options
        self._population = None if self._is_iterable else population_of(self._sampler)
        self._shared_seed = _shared_seed(loader)
        self._pins = loader.pin_memory and torch_internals.can_pin()
        if loader.pin_memory and not self._pins:
            warnings.warn("pin_memory is set, but there is no accelerator to pin memory for", stacklevel=4)
        self._indices: Iterator[Any] = iter(self._sampler)
        self._seed = _draw_seed(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __len__(self) -> int:
        return len(self._sampler)

    def __next__(self) -> Any:
        batch = self._next()
        return torch_internals.pinned(batch) if self._pins else batch

    def _next(self) -> Any:
        raise NotImplementedError

    def _tasks(self, epoch: int) -> Iterator[Task]:
        if self._is_iterable:
            return (Task(epoch, number, self._shared_seed) for number in itertools.count())
        batches = self._indices if self._is_batched else ([index] for index in self._indices)
        return tasks_for(batches, epoch, self._options.on_crash == "replace", self._population)


class _WithoutWorkers(_Batches):
    def __init__(self, loader: DataLoader[Any]) -> None:
        if loader.timeout:
            raise ValueError("timeout= needs workers, as in torch. sample_timeout= works without them.")
        super().__init__(loader)
        if not isinstance(loader._isolate_kept, IterableBatches | MapBatches):
            loader._isolate_kept = (
                IterableBatches(IterableJob(loader, self._options))
                if self._is_iterable
                else MapBatches(MapJob(loader, self._options, self._population))
            )
        self._source: Any = loader._isolate_kept
        self._stream = self._source.open(self._shared_seed) if self._is_iterable else self._tasks(0)

    def _next(self) -> Any:
        if self._is_iterable:
            return next(self._stream)
        while not (found := self._source.load(next(self._stream))):
            pass
        return found[0]


class _WithWorkers(_Batches):
    def __init__(self, loader: DataLoader[Any]) -> None:
        if not loader.prefetch_factor:
            raise ValueError("prefetch_factor must be at least 1")
        super().__init__(loader)
        options, context = self._options, loader.multiprocessing_context
        if context and context.get_start_method() != "fork" and options.start == "auto":
            options = dataclasses.replace(options, start="fresh")
        job = IterableJob(loader, options) if self._is_iterable else MapJob(loader, options, self._population)
        self._pool = Pool(job, loader.num_workers, self._seed)
        self._is_persistent = loader.persistent_workers
        self._epochs = itertools.count()
        self._begin(loader)

    def start_again(self, loader: DataLoader[Any]) -> None:
        self._epoch.abandon()
        self._begin(loader)

    def _begin(self, loader: DataLoader[Any]) -> None:
        self._indices = iter(self._sampler)
        self._shared_seed = _shared_seed(loader)
        tasks, in_order = self._tasks(next(self._epochs)), getattr(loader, "in_order", True)
        self._epoch = Epoch(self._pool, tasks, loader.prefetch_factor or 1, in_order, loader.timeout)

    def _next(self) -> Any:
        try:
            return self._epoch.next()
        except StopIteration:
            if not self._is_persistent:
                self._pool.close()
            raise


def _draw_seed(loader: DataLoader[Any]) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator).item())


def _shared_seed(loader: DataLoader[Any]) -> int | None:
    """Data pipes shuffle alike in all workers and ranks."""
    if not isinstance(loader.dataset, data.IterDataPipe):
        return None
    seeds = [_draw_seed(loader)]
    if torch_internals.world()[0] > 1:
        torch.distributed.broadcast_object_list(seeds)
    return seeds[0]
