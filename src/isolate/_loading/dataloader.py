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

from isolate import _torch_internals
from isolate._calls import function
from isolate._errors import SandboxError
from isolate._loading.delivery import Epoch, warn_if_ranks_may_drift
from isolate._loading.indexed_source import MapJob
from isolate._loading.iterable_source import IterableJob
from isolate._loading.no_workers import IterableBatches, MapBatches
from isolate._loading.parts import listers_of, loader_options, name_parts
from isolate._loading.pool import Pool
from isolate._loading.tasks import Task, Tasks, population_of
from isolate._options import Options, read_options

T_co = TypeVar("T_co", covariant=True)

#: An option that is left at this takes its value from the dataset's decorator, or else has its usual default.
_INHERITED: Any = ...
#: The loader's name for each option.
_OPTIONS = {("sample_timeout" if one.name == "timeout" else one.name): one.name for one in dataclasses.fields(Options)}


class DataLoader(data.DataLoader[T_co]):
    """Takes all the arguments of torch's DataLoader and gives the same batches, but outlives its workers.

    The further options are those of `isolate.sandboxed`. `timeout` keeps torch's meaning, and `sample_timeout` is the
    time for one sample. `on_crash` may also be "drop".
    """

    # Lightning rebuilds a loader from the names in this signature, by position too, so they are spelled out.
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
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
        avoid = list(avoid) if isinstance(avoid, Iterator) else avoid  # A rebuilt loader reads it again.
        given = {name: value for name, value in locals().items() if name in _OPTIONS}
        sampling = (batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory, drop_last)
        super().__init__(dataset, *sampling, timeout, worker_init_fn, multiprocessing_context, generator, **kwargs)
        if sample_timeout is not _INHERITED and sample_timeout is not None:
            _check_sample_timeout(sample_timeout)
        options = loader_options(dataset, {_OPTIONS[name]: one for name, one in given.items() if one is not _INHERITED})
        for name, value in given.items():  # `env` and `avoid` are read into another form than they are given in.
            vars(self)[name] = value if name in ("env", "avoid") else getattr(options, _OPTIONS[name])
        if isinstance(dataset, data.IterableDataset) and (options.on_crash != "raise" or options.avoid):
            raise ValueError(
                'an IterableDataset has no index by which to pass a sample over, so on_crash must be "raise"'
            )
        listers_of(self.dataset, options)
        name_parts(self.dataset)
        function.declare()
        self._isolate_options = options
        self._isolate_kept: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OPTIONS and "_isolate_options" in vars(self):
            raise ValueError(f"{name} cannot be set once the loader is built. Pass {name}= to a new one.")
        super().__setattr__(name, value)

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

    _batches: Iterator[Any]

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.process = os.getpid()
        self._is_iterable = isinstance(loader.dataset, data.IterableDataset)
        self._is_batched = loader.batch_sampler is not None
        sampler: Any = loader.batch_sampler if self._is_batched else loader.sampler
        self._sampler = sampler
        self._options = loader._isolate_options
        self._population = None if self._is_iterable else population_of(self._sampler)
        self._shared_seed = _shared_seed(loader)
        self._pins = loader.pin_memory and _torch_internals.can_pin()
        if loader.pin_memory and not self._pins:
            warnings.warn("pin_memory is set, but there is no accelerator to pin memory for", stacklevel=4)
        self._indices: Iterator[Any] = iter(self._sampler)
        self._seed = _draw_seed(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __len__(self) -> int:
        return len(self._sampler)

    def __next__(self) -> Any:
        if self.process != os.getpid():
            raise SandboxError("this pass over the loader belongs to another process. Call iter(loader) here.")
        batch = next(self._batches)
        return _torch_internals.pinned(batch) if self._pins else batch

    def _tasks(self, epoch: int) -> Tasks:
        batches = self._indices if self._is_batched else ([index] for index in self._indices)
        return Tasks(batches, epoch, self._options, self._population)


class _WithoutWorkers(_Batches):
    def __init__(self, loader: DataLoader[Any]) -> None:
        if loader.timeout:
            raise ValueError("timeout= needs workers, as in torch. sample_timeout= works without them.")
        super().__init__(loader)
        source = loader._isolate_kept
        if not isinstance(source, IterableBatches | MapBatches) or source.job.functions[0] is not loader.collate_fn:
            source = loader._isolate_kept = (
                IterableBatches(IterableJob(loader, self._options))
                if self._is_iterable
                else MapBatches(MapJob(loader, self._options, None))
            )
        source.job.population = self._population
        if isinstance(source, IterableBatches):
            self._batches = source.open(self._shared_seed)
        else:
            self._batches = source.open(self._tasks(0))


class _WithWorkers(_Batches):
    _batches: Epoch

    def __init__(self, loader: DataLoader[Any]) -> None:
        if not loader.prefetch_factor:
            raise ValueError("prefetch_factor must be at least 1")
        super().__init__(loader)
        options, context = self._options, loader.multiprocessing_context
        if context and context.get_start_method() != "fork" and options.start == "auto":
            options = dataclasses.replace(options, start="fresh")
        job = IterableJob(loader, options) if self._is_iterable else MapJob(loader, options, self._population)
        self._pool = Pool(job, loader.num_workers, self._seed)
        self._pool.start()
        self._epochs = itertools.count()
        self._begin(loader)

    def start_again(self, loader: DataLoader[Any]) -> None:
        self._batches.abandon()
        self._begin(loader)

    def _begin(self, loader: DataLoader[Any]) -> None:
        epoch = next(self._epochs)
        self._indices = iter(self._sampler)
        drawn = _shared_seed(loader)
        seed = drawn if epoch else self._shared_seed  # torch's new workers have the first one already.
        tasks = (Task(epoch, number, seed) for number in itertools.count()) if self._is_iterable else self._tasks(epoch)
        prefetch, in_order = loader.prefetch_factor or 1, getattr(loader, "in_order", True)
        self._batches = Epoch(self._pool, tasks, prefetch, in_order, loader.timeout, not loader.persistent_workers)


def _check_sample_timeout(value: Any) -> None:
    """The shared check would speak of timeout=, which is torch's here."""
    try:
        read_options({"timeout": value})
    except (TypeError, ValueError) as error:
        raise type(error)(f"sample_{error}") from None


def _draw_seed(loader: DataLoader[Any]) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator).item())


def _shared_seed(loader: DataLoader[Any]) -> int | None:
    """Data pipes shuffle alike in all workers and ranks."""
    if not isinstance(loader.dataset, data.IterDataPipe):
        return None
    seeds = [_draw_seed(loader)]
    if _torch_internals.world()[0] > 1:
        torch.distributed.broadcast_object_list(seeds)
    return seeds[0]
