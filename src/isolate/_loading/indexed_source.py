"""DataLoader's source for a dataset that is indexed: it fetches and collates as torch's workers do."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings

from isolate import _torch_internals
from isolate._loading.catching_loader import CatchingLoader
from isolate._loading.sample_loader import SampleLoader
from isolate._loading.source import BATCH, BATCH_OF_SAMPLES, COLLATE, EMPTY, Source, WorkerContext
from isolate._loading.tasks import Task, as_given, in_form, replacement_candidates
from isolate._options import Options
from isolate._process.protocol import POSITION, STAGE
from isolate._state.rng_adapters import save_states
from isolate._state.snapshot import rngs_of
from isolate._supervise.naming import name_batch, name_sample
from isolate._supervise.subsets import is_subset, unwrap


class LoaderSource(Source):
    """What torch's workers do for either kind of dataset."""

    has_getitems = sees_form = False

    def __init__(self, loader: Any, options: Options, population: Sequence[Any] | None) -> None:
        super().__init__(loader.dataset, options, population, loader.collate_fn, loader.worker_init_fn)
        self._is_batched = _torch_internals.is_batched(loader)
        self._ranks = _torch_internals.world()

    def sample_function(self) -> Callable[..., Any]:
        return _get_many if self.has_getitems else _get

    @property
    def collate_fn(self) -> Any:
        return self.functions[0]

    def start(self, worker: int, count: int, seed: int) -> None:
        random.seed(seed + worker)
        _torch_internals.manual_seed(seed + worker)
        np.random.seed(_torch_internals.numpy_seed(seed, worker))
        self.shard(worker, count)
        if worker_init_fn := self.functions[1]:
            worker_init_fn(worker)

    def shard(self, worker: int, count: int) -> None:
        size, rank = self._ranks
        if isinstance(self.dataset, IterDataPipe | MapDataPipe):
            graph_settings.apply_sharding(self.dataset, count * size, worker * size + rank)

    def collate(self, samples: Any, count: int, context: WorkerContext) -> tuple[int, Any]:
        context.clear_note()
        context.progress[STAGE] = COLLATE
        return BATCH, (self.collate_fn(samples if self._is_batched else samples[0]), count)


class IndexedSource(LoaderSource):
    def __init__(self, loader: Any, options: Options, population: Sequence[Any] | None) -> None:
        super().__init__(loader, options, population)
        inner = unwrap(self.dataset)
        while is_subset(inner):  # Its own __getitems__ is a mere loop.
            inner = unwrap(inner.dataset)
        self.has_getitems = self._is_batched and bool(getattr(inner, "__getitems__", None))
        self.sees_form = self.has_getitems and not is_subset(unwrap(self.dataset))  # A Subset hands a list on.

    def next(self, task: Task, context: WorkerContext) -> tuple[int, Any]:
        dataset, progress, clear_note, loader = self.dataset, context.progress, context.clear_note, context.samples
        count = len(task.indices)
        if self.has_getitems and not task.per_sample:
            clear_note()
            progress[STAGE] = BATCH_OF_SAMPLES
        if loader and loader.is_needed_for(task):
            load = functools.partial(self.load_with, loader, task, lambda: task)
            may_search = self.has_getitems and not task.per_sample
            samples, count = (
                loader.searching_if_caught(load) if may_search and isinstance(loader, CatchingLoader) else load()
            )
            loader.close()  # A deadlock in collate_fn would not show while this process has a child.
            if task.indices and not count:
                return EMPTY, None
        elif self.has_getitems:
            try:
                samples = dataset.__getitems__(as_given(task))
            except Exception as error:
                name_batch(error, dataset, task.indices, self.options.describe)
                raise
        else:
            samples = []
            for position, index in enumerate(task.indices):
                progress[POSITION] = position
                clear_note()
                try:
                    samples.append(dataset[index])
                except Exception as error:
                    name_sample(error, dataset, index, self.options.describe)
                    raise
        return self.collate(samples, count, context)

    def load_with(self, loader: SampleLoader, task: Task, with_candidates: Callable[[], Task]) -> tuple[Any, int]:
        """What collate_fn gets once `on_crash` has dealt with the bad samples, and how many are left.

        `with_candidates()` may read the sampler ahead, so it is called only when a sample must be replaced.
        """

        def candidates(index: Any) -> Iterator[Any]:
            return replacement_candidates(index, with_candidates(), self.population)

        if not self.has_getitems:
            samples = [loaded.value for loaded in loader.each(task, candidates)]
            return samples, len(samples)
        # Single samples only show which are bad, so their random draws are undone.
        rewind = save_states(rngs_of(self)) if task.per_sample else bool
        chosen = list(loader.each(task, candidates, only_chooses=True, form=task.form))
        rewind()
        return loader.together(task, chosen, form=task.form, is_batch=True), len(chosen)


def _get(dataset: Any, index: Any) -> Any:
    return dataset[index]


def _get_many(dataset: Any, index: Any, form: Any = None, is_batch: bool = False) -> Any:
    return dataset.__getitems__(in_form(form, index if is_batch else [index]))
