"""Puts a loader's source on a pool of sandboxes. `make_iterator` does that for any of torch's DataLoaders."""

from __future__ import annotations

import dataclasses
import itertools
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from isolate import _torch_internals
from isolate._calls import function
from isolate._errors import SandboxError
from isolate._loading.delivery import Delivery
from isolate._loading.indexed_source import IndexedSource
from isolate._loading.iterable_source import IterableSource
from isolate._loading.pool import Pool
from isolate._loading.source import Source
from isolate._loading.tasks import Task, Tasks, population_of
from isolate._loading.tracked_slot import OPENING, TrackedSandbox, TrackedSlot
from isolate._loading.worker_processes import WorkerProcesses
from isolate._options import Options
from isolate._state.snapshot import rngs_of
from isolate._state.targets import target_for
from isolate._supervise.run_log import run_log
from isolate._supervise.subsets import parts_of

__all__ = ["KEPT", "batcher_pass", "declare", "make_iterator", "rngs_of"]

#: The attribute in which a loader keeps its sandboxes from one pass to the next, with the id of their process.
KEPT = "_isolate_kept"


def declare(dataset: Any) -> None:
    """What must be in place before a dataset's workers are started."""
    for part in parts_of(dataset):
        target_for(part).give_name()
    function.declare()


def make_iterator(loader: data.DataLoader[Any], options: Options) -> Iterator[Any]:
    """What `iter(loader)` gives, with the batches loaded in sandboxes."""
    _warn_if_ranks_may_drift(options)
    process, kept = vars(loader).get(KEPT) or (None, None)
    kept = kept if process == os.getpid() else None
    if not loader.num_workers:
        return _WithoutWorkers(loader, options, kept if isinstance(kept, list) else [])
    if not loader.persistent_workers:
        loader.check_worker_number_rationality()  # type: ignore[no-untyped-call, unused-ignore]
        return _WithWorkers(loader, options)
    if isinstance(kept, _WithWorkers):
        kept.start_again(loader)
    else:
        kept = _WithWorkers(loader, options)
        vars(loader)[KEPT] = os.getpid(), kept
    return kept


def batcher_pass(
    source: Source, batches: Iterator[Any], epoch: int, workers: int, prefetch: int, seed: int
) -> Delivery:
    _warn_if_ranks_may_drift(source.options)
    # With candidates from the start, a batch gets the same replacements whenever its sample is found to be bad.
    tasks = Tasks(batches, epoch, source.options, source.population, expects_bad=lambda: True)
    return Delivery(Pool(source, WorkerProcesses(source, workers, seed)), tasks, prefetch, closes_pool=True)


class _LoaderIterator:
    """It draws from the loader's generator just when torch's iterator does, so that all later draws are the same."""

    _delivery: Delivery

    def __init__(self, loader: data.DataLoader[Any], options: Options) -> None:
        self._process = os.getpid()
        self._options = options
        self._is_iterable = isinstance(loader.dataset, data.IterableDataset)
        self._is_batched = loader.batch_sampler is not None
        sampler: Any = loader.batch_sampler if self._is_batched else loader.sampler
        self._sampler = sampler
        self._population = None if self._is_iterable else population_of(self._sampler)
        self._shared_seed = _shared_seed(loader)
        self._pins = loader.pin_memory and _torch_internals.can_pin()
        if loader.pin_memory and not self._pins:
            warnings.warn("pin_memory is set, but there is no accelerator to pin memory for", stacklevel=5)
        self._indices: Iterator[Any] = iter(sampler)
        self._seed = _draw_seed(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __len__(self) -> int:
        return len(self._sampler)

    def __next__(self) -> Any:
        if self._process != os.getpid():
            raise SandboxError("this pass over the loader belongs to another process. Call iter(loader) here.")
        batch = next(self._delivery)
        return _torch_internals.pinned(batch) if self._pins else batch

    def _source(self, loader: data.DataLoader[Any], options: Options) -> IndexedSource | IterableSource:
        return (
            IterableSource(loader, options) if self._is_iterable else IndexedSource(loader, options, self._population)
        )

    def _tasks(self, epoch: int, shared_seed: int | None) -> Iterator[Task]:
        if self._is_iterable:
            return (Task(epoch, number, shared_seed) for number in itertools.count())
        batches, avoid = self._indices if self._is_batched else ([one] for one in self._indices), self._options.avoid
        return Tasks(batches, epoch, self._options, self._population, lambda: avoid or run_log().bad_indices())


class _WithoutWorkers(_LoaderIterator):
    def __init__(self, loader: data.DataLoader[Any], options: Options, kept: list[TrackedSandbox]) -> None:
        if loader.timeout:
            raise ValueError("timeout= needs workers, as in torch. sample_timeout= works without them.")
        super().__init__(loader, options)
        free = (one for one in kept if not one.is_taken and one.source.collate_fn is loader.collate_fn)
        sandbox = next(free, None) or TrackedSandbox(self._source(loader, options))
        vars(loader)[KEPT] = os.getpid(), [sandbox, *(one for one in kept if one.is_taken)]
        source = sandbox.source
        source.population = self._population
        pool = Pool(source, TrackedSlot(sandbox))
        if self._is_iterable:
            next(Delivery(pool, iter([Task(0, OPENING, self._shared_seed)]), prefetch=0, closes_pool=False), None)
        else:
            source.shard(0, 1)
        self._delivery = Delivery(pool, self._tasks(0, self._shared_seed), prefetch=0, closes_pool=True)


class _WithWorkers(_LoaderIterator):
    def __init__(self, loader: data.DataLoader[Any], options: Options) -> None:
        if not loader.prefetch_factor:
            raise ValueError("prefetch_factor must be at least 1")
        super().__init__(loader, options)
        context = loader.multiprocessing_context
        if context and context.get_start_method() != "fork" and options.start == "auto":
            options = dataclasses.replace(options, start="fresh")
        source = self._source(loader, options)
        workers = WorkerProcesses(source, loader.num_workers, self._seed)
        self._pool = Pool(source, workers)
        workers.start()
        self._epochs = itertools.count()
        self._begin(loader)

    def start_again(self, loader: data.DataLoader[Any]) -> None:
        self._delivery.abandon()
        self._begin(loader)

    def _begin(self, loader: data.DataLoader[Any]) -> None:
        epoch = next(self._epochs)
        self._indices = iter(self._sampler)
        drawn = _shared_seed(loader)
        tasks = self._tasks(epoch, drawn if epoch else self._shared_seed)  # torch's new workers have the first seed.
        prefetch, in_order = loader.prefetch_factor or 1, getattr(loader, "in_order", True)
        self._delivery = Delivery(self._pool, tasks, prefetch, not loader.persistent_workers, in_order, loader.timeout)


def _warn_if_ranks_may_drift(options: Options) -> None:
    if options.on_crash == "drop" and _torch_internals.world()[0] > 1:
        warnings.warn(
            'isolate: on_crash="drop" skips a batch whose samples are all bad, which leaves this rank a step behind '
            'and the others waiting. on_crash="replace" keeps the count.',
            RuntimeWarning,
            stacklevel=4,
        )


def _draw_seed(loader: data.DataLoader[Any]) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator).item())


def _shared_seed(loader: data.DataLoader[Any]) -> int | None:
    """Data pipes shuffle alike in all workers and ranks."""
    if not isinstance(loader.dataset, data.IterDataPipe):
        return None
    seeds = [_draw_seed(loader)]
    if _torch_internals.world()[0] > 1:
        torch.distributed.broadcast_object_list(seeds)
    return seeds[0]
