"""DataLoader's job for a dataset that is indexed: it fetches and collates as torch's workers do."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings

from isolate import _torch_internals
from isolate._calls.function import unwrap
from isolate._errors import SandboxError
from isolate._loading.parts import loads_whole_batches, parts_of
from isolate._loading.sample_loader import Samples
from isolate._loading.source import BATCH, BATCH_OF_SAMPLES, COLLATE, EMPTY, Job, WorkerContext
from isolate._loading.tasks import Task, in_form
from isolate._options import Options
from isolate._process.protocol import POSITION, STAGE
from isolate._state.snapshot import rngs_kept, rngs_of


class LoaderJob(Job):
    def __init__(self, loader: Any, options: Options, population: Sequence[Any] | None) -> None:
        super().__init__(loader.dataset, options, population, loader.collate_fn, loader.worker_init_fn)
        self.is_batched = loader.batch_sampler is not None
        self.ranks = _torch_internals.world()

    def start(self, worker: int, count: int, seed: int) -> None:
        random.seed(seed + worker)
        torch.manual_seed(seed + worker)
        np.random.seed(_torch_internals.numpy_seed(seed, worker))
        self.shard(worker, count)
        if initialise := self.functions[1]:
            initialise(worker)

    def shard(self, worker: int, count: int) -> None:
        size, rank = self.ranks
        if isinstance(self.dataset, IterDataPipe | MapDataPipe):
            graph_settings.apply_sharding(self.dataset, count * size, worker * size + rank)

    def collate(self, samples: Any) -> Any:
        return self.functions[0](samples if self.is_batched else samples[0])

    def sample_function(self) -> Callable[..., Any]:
        return _get_many if self.is_batched and loads_whole_batches(self.dataset) else _get


def _get(dataset: Any, index: Any) -> Any:
    return dataset[index]


def _get_many(dataset: Any, index: Any, form: str | None = None, is_batch: bool = False) -> Any:
    return dataset.__getitems__(in_form(form, index if is_batch else [index]))


class MapJob(LoaderJob):
    def __init__(self, loader: Any, options: Options, population: Sequence[Any] | None) -> None:
        super().__init__(loader, options, population)
        self.in_one_call = self.is_batched and loads_whole_batches(self.dataset)

    def load(self, task: Task, desk: WorkerContext) -> tuple[int, Any]:
        dataset, progress, clear_note = self.dataset, desk.progress, desk.clear_note
        if self.in_one_call and not task.per_sample:
            clear_note()
            progress[STAGE] = BATCH_OF_SAMPLES
        if task.per_sample or desk.samples.has_known_bad(task.indices):
            samples = self.settle(task, desk.samples)
            desk.samples.close()  # A deadlock in collate_fn would not show while this process has a child.
            if samples is NotImplemented:
                return EMPTY, None
        elif self.in_one_call:
            samples = dataset.__getitems__(in_form(task.form, task.indices))
        else:
            samples = []
            for position, index in enumerate(task.indices):
                progress[POSITION] = position
                clear_note()
                samples.append(dataset[index])
        clear_note()
        progress[STAGE] = COLLATE
        return BATCH, self.collate(samples)

    def settle(self, task: Task, samples: Samples) -> Any:
        """What collate_fn gets once `on_crash` has dealt with the bad samples. NotImplemented if none is left."""
        if not task.indices:
            return []
        if self.in_one_call:
            return self._settle_in_one_call(task, samples)
        return [loaded.value for loaded in samples.each(task)] or NotImplemented

    def _settle_in_one_call(self, task: Task, samples: Samples) -> Any:
        """Single samples only show which are bad. The rest go in one call, as it may pad, stack or draw for all."""
        # Subset hands a list on, whatever it was given.
        form = task.form if unwrap(self.dataset) is parts_of(self.dataset)[0] else None
        if task.per_sample:
            with rngs_kept(rngs_of(self)):
                chosen = [one if one.is_stand_in else one._replace(value=None) for one in samples.each(task, form=form)]
        else:
            chosen = list(samples.choose(task))
        if not (indices := [one.key for one in chosen if not one.is_stand_in]):
            return [one.value for one in chosen] or NotImplemented
        if task.per_sample:
            found = samples.together(indices, form=form, is_batch=True)
        else:
            found = _get_many(self.dataset, indices, form, is_batch=True)
        if len(indices) == len(chosen):
            return found
        if not isinstance(found, list) or len(found) != len(indices):
            raise SandboxError(
                f"what on_crash= returned has no place in the batch: __getitems__ returns {type(found).__name__}, not "
                'a list with one sample for each index. on_crash="replace" and "drop" work with any result.'
            )
        good = iter(found)
        return [one.value if one.is_stand_in else next(good) for one in chosen]
