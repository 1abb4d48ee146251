"""DataLoader's source for a dataset that is indexed: it fetches and collates as torch's workers do."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterDataPipe, MapDataPipe, default_collate, graph_settings

from isolate import _torch_internals
from isolate._loading.sample_loader import SampleLoader
from isolate._loading.source import BATCH, BATCH_OF_SAMPLES, COLLATE, EMPTY, Source, WorkerContext
from isolate._loading.stacking import Stacker, forget_batch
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
        if self.has_getitems:
            return self._next_in_one_call(task, context)
        try:
            return self._next_by_samples(task, context)
        finally:
            forget_batch()

    def _next_by_samples(self, task: Task, context: WorkerContext) -> tuple[int, Any]:
        dataset, progress, clear_note, loader = self.dataset, context.progress, context.clear_note, context.samples
        if loader and loader.is_needed_for(task):
            return self._finish(task, self.load_with(loader, task, lambda: task), context)
        samples, catcher = [], loader and loader.catcher
        save = catcher and catcher.save
        allocate = context.allocate if self._is_batched and self.collate_fn is default_collate else None
        stacker = allocate and Stacker(len(task.indices), allocate)
        for position, index in enumerate(task.indices):
            progress[POSITION] = position
            clear_note()
            if save:
                save()
            try:
                samples.append(dataset[index])
            except Exception as error:
                name_sample(error, dataset, index, self.options.describe)
                if catcher and catcher.takes(error):
                    break
                raise
            if stacker and not stacker.take_last(samples):
                stacker = None
        else:
            return self.collate(samples, len(samples), context)
        assert loader
        candidates = functools.partial(replacement_candidates, task=task, population=self.population)
        samples += [loaded.value for loaded in loader.rest(task, candidates, position)]
        return self._finish(task, (samples, len(samples)), context)

    def _next_in_one_call(self, task: Task, context: WorkerContext) -> tuple[int, Any]:
        loader = context.samples
        if not task.per_sample:
            context.clear_note()
            context.progress[STAGE] = BATCH_OF_SAMPLES

        def load() -> tuple[Any, int]:
            assert loader
            return self.load_with(loader, task, lambda: task)

        if loader and loader.is_needed_for(task):
            return self._finish(task, load() if task.per_sample else loader.searching_if_caught(load), context)
        if catcher := loader and loader.catcher:
            catcher.save()
        count = len(task.indices)
        try:
            samples = self.dataset.__getitems__(as_given(task))
        except Exception as error:
            name_batch(error, self.dataset, task.indices, self.options.describe)
            if not (catcher and catcher.takes(error)):
                raise
        else:
            return self.collate(samples, count, context)
        assert loader and catcher
        catcher.let_go()
        return self._finish(task, loader.search(load), context)

    def _finish(self, task: Task, loaded: tuple[Any, int], context: WorkerContext) -> tuple[int, Any]:
        """For a batch that the SampleLoader has had a part in. `loaded` is as from `load_with`."""
        assert context.samples
        context.samples.close()  # A deadlock in collate_fn would not show while this process has a child.
        return (EMPTY, None) if task.indices and not loaded[1] else self.collate(*loaded, context)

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
