"""DataLoader's jobs: they fetch and collate as torch's workers do."""

from __future__ import annotations

import itertools
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings

from isolate.broker.protocol import POSITION, STAGE
from isolate.data import torch_internals
from isolate.data.loading.job import BATCH, BATCH_OF_SAMPLES, COLLATE, EMPTY, ENDED, Desk, Job, Task
from isolate.data.loading.parts import loads_whole_batches
from isolate.data.loading.samples import Samples
from isolate.data.options import Options
from isolate.diagnosis.errors import SandboxError


class _LoaderJob(Job):
    def __init__(self, loader: Any, options: Options, population: Sequence[Any] | None) -> None:
        super().__init__(loader.dataset, options, population, loader.collate_fn, loader.worker_init_fn)
        self.is_batched = loader.batch_sampler is not None
        self.ranks = torch_internals.world()

    def start(self, worker: int, count: int, seed: int) -> None:
        random.seed(seed + worker)
        torch.manual_seed(seed + worker)
        np.random.seed(torch_internals.numpy_seed(seed, worker))
        size, rank = self.ranks
        if isinstance(self.dataset, IterDataPipe | MapDataPipe):
            graph_settings.apply_sharding(self.dataset, count * size, worker * size + rank)
        if initialise := self.functions[1]:
            initialise(worker)

    def collate(self, samples: Any) -> Any:
        return self.functions[0](samples if self.is_batched else samples[0])

    def sample_function(self) -> Callable[..., Any]:
        return _get_alone if self.is_batched and loads_whole_batches(self.dataset) else _get


def _get(dataset: Any, index: Any) -> Any:
    return dataset[index]


def _get_alone(dataset: Any, index: Any) -> Any:
    samples = dataset.__getitems__([index])
    if not isinstance(samples, list | tuple) or len(samples) != 1:
        raise SandboxError(
            f"a batch of {type(dataset).__name__} has failed, and cannot be put together from single samples: "
            f"__getitems__ returns {type(samples).__name__}, not a list with one sample for each index"
        )
    return samples[0]


class MapJob(_LoaderJob):
    def __init__(self, loader: Any, options: Options, population: Sequence[Any] | None) -> None:
        super().__init__(loader, options, population)
        self.in_one_call = self.is_batched and loads_whole_batches(self.dataset)

    def load(self, task: Task, desk: Desk) -> tuple[int, Any]:
        dataset, progress, clear_note = self.dataset, desk.progress, desk.clear_note
        if task.careful or desk.samples.has_known_bad(task.indices):
            samples = self.settle(task, desk.samples, None if task.careful else desk)
            if not samples:
                return EMPTY, None
        elif self.in_one_call:
            clear_note()
            progress[STAGE] = BATCH_OF_SAMPLES
            samples = dataset.__getitems__(task.indices)
        else:
            samples = []
            for position, index in enumerate(task.indices):
                progress[POSITION] = position
                clear_note()
                samples.append(dataset[index])
        clear_note()
        progress[STAGE] = COLLATE
        return BATCH, self.collate(samples)

    def settle(self, task: Task, samples: Samples, inline: Desk | None) -> list[Any]:
        """One sample at a time: in this process if `inline` is given, and otherwise in a sandbox."""
        get = self.sample_function()
        found = []
        for position, asked in enumerate(task.indices):

            def load(index: Any, position: int = position, asked: Any = asked) -> Any:
                mine = index is asked and task.mishap and task.mishap.position == position
                if inline is None:
                    return samples.in_sandbox(index, task.mishap if mine else None)
                inline.progress[POSITION] = position if index is asked else -1 - position
                inline.clear_note()
                return get(self.dataset, index)

            if loaded := samples.settle(asked, task.spares, load):
                found.append(loaded.value)
        return found


class IterableJob(_LoaderJob):
    is_iterable = True

    def __init__(self, loader: Any, options: Options) -> None:
        super().__init__(loader, options, None)
        self._size = loader.batch_size or 1
        self._drops_last = loader.drop_last
        self._epoch = -1
        self._items: Iterator[Any] = iter(())
        self._resumes_from: bytes | None = None

    def load(self, task: Task, desk: Desk) -> tuple[int, Any]:
        if task.epoch != self._epoch:
            self._epoch = task.epoch
            self._items = self.open(task.indices)
        samples: list[Any] = []
        for position in range(self._size):
            desk.progress[POSITION] = position
            desk.clear_note()
            samples += itertools.islice(self._items, 1)
            if len(samples) <= position:
                self._items = iter(())
                break
        if not samples or (self._drops_last and len(samples) < self._size):
            return ENDED, None
        desk.progress[STAGE] = COLLATE
        return BATCH, self.collate(samples)

    def open(self, shared_seed: int | None) -> Iterator[Any]:
        if shared_seed is not None:
            graph_settings.apply_random_seed(self.dataset, torch.Generator().manual_seed(shared_seed))
        if self._resumes_from:
            self.dataset.load_state_dict(pickle.loads(self._resumes_from))
            self._resumes_from = None
        items: Iterator[Any] = iter(self.dataset)
        return items

    def batches(self, shared_seed: int | None) -> Iterator[Any]:
        """For a loader without workers."""
        if isinstance(self.dataset, IterDataPipe):
            graph_settings.apply_sharding(self.dataset, *self.ranks)
        items = self.open(shared_seed)
        full = iter(lambda: list(itertools.islice(items, self._size)), [])
        return (self.collate(samples) for samples in full if len(samples) == self._size or not self._drops_last)

    def position(self) -> bytes | None:
        if self._epoch >= 0 and hasattr(self.dataset, "state_dict") and hasattr(self.dataset, "load_state_dict"):
            return pickle.dumps(self.dataset.state_dict())
        return None

    def resume(self, position: bytes | None) -> None:
        self._resumes_from = position
