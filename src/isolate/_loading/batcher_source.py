"""Batcher's job: the processor fills each slot of a batch in place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from isolate._loading.batch_buffer import Layout, Slots, layout_of, plain_memory, verdict
from isolate._loading.samplers import seed_for, seed_globals
from isolate._loading.source import BATCH, EMPTY, Job, WorkerContext
from isolate._loading.tasks import Task
from isolate._options import Options
from isolate._state.rngs import Rng


class ProcessorJob(Job):
    has_state = False

    def __init__(
        self,
        dataset: Any,
        options: Options,
        population: Any,
        processor: Any,
        given: Any,
        shape: Any,
        dtype: Any,
        seed: int,
    ) -> None:
        super().__init__(dataset, options, population, processor, given, shape)
        self._dtype = dtype
        self._layout = None if callable(shape) else layout_of(shape, dtype)
        self._seed = seed

    def sample_function(self) -> Callable[..., Any]:
        return functools.partial(_process_alone, *self.functions[:2])

    def load(self, task: Task, desk: WorkerContext) -> tuple[int, Any]:
        self.seed(task, desk.generators)
        if task.per_sample or desk.samples.has_known_bad(task.indices):
            return self._fill_with_care(task, desk)
        return self.fill(task, desk.allocate, desk.progress, desk.clear_note)

    def seed(self, task: Task, generators: list[Rng]) -> None:
        """Each batch has seeds of its own, so its draws are the same in whichever worker it is filled."""
        seed = seed_for(self._seed, task.epoch, task.number)
        seed_globals(seed)
        for number, generator in enumerate(generators):
            generator.reseed(seed_for(seed, number))

    def fill(
        self, task: Task, allocate: Any = plain_memory, progress: Any = None, clear_note: Any = bool, lock: Any = None
    ) -> tuple[int, Any]:
        dataset, (processor, given, _) = self.dataset, self.functions
        slots = Slots(self._layout_for(task), len(task.indices), allocate)
        batch = slots.fill(dataset, task.indices, processor, given, progress, clear_note, lock)
        return (BATCH if batch else EMPTY), batch

    def _fill_with_care(self, task: Task, desk: WorkerContext) -> tuple[int, Any]:
        layout = self._layout_for(task)
        slots = Slots(layout, len(task.indices), desk.allocate)
        kept: list[Any] = []
        extras = []
        for loaded in desk.samples.each(task, layout=layout):
            if not loaded.is_stand_in:
                keep, extra, outs = loaded.value
            elif loaded.value is not None:  # It takes the record's place.
                keep, extra, outs = self.sample_function()([loaded.value], 0, layout=layout)
            else:
                continue
            if keep:
                for name, tensor in slots.tensors.items():
                    tensor[len(kept)] = outs[name]
                kept.append(loaded.key)
                extras.append(extra)
        return (BATCH, (slots.first(len(kept)), kept, extras)) if kept else (EMPTY, None)

    def _layout_for(self, task: Task) -> Layout:
        return self._layout or layout_of(self.functions[2](task.number), self._dtype)


def _process_alone(processor: Any, given: Any, dataset: Any, index: Any, layout: Layout) -> tuple[bool, Any, Any]:
    outs = {name: torch.zeros(shape, dtype=dtype) for name, (shape, dtype) in layout.items()}
    out = outs[None] if None in outs else dict(outs)
    return *verdict(processor(dataset[index], given, out), out), outs
