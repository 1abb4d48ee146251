"""Batcher's source: the processor fills each slot of a batch in place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from isolate._diagnosis.origin import add_to_traceback, take_origin
from isolate._loading.batch_buffer import BatchBuffer, Layout, layout_of, verdict
from isolate._loading.samplers import seed_for, seed_globals
from isolate._loading.source import BATCH, EMPTY, Source, WorkerContext
from isolate._loading.tasks import Task, replacement_candidates
from isolate._options import Options
from isolate._process.protocol import POSITION
from isolate._supervise.naming import name_sample

if TYPE_CHECKING:
    from isolate._supervise.on_crash import Loaded


class BatcherSource(Source):
    has_state = False

    def __init__(
        self,
        dataset: Any,
        options: Options,
        population: Sequence[Any] | None,
        processor: Any,
        processor_options: Any,
        shape: Any,
        dtype: Any,
        seed: int,
    ) -> None:
        super().__init__(dataset, options, population, processor, processor_options, shape)
        #: None if the shape is a function of the batch's number.
        self.layout = None if callable(shape) else layout_of(shape, dtype)
        self._dtype = dtype
        self.seed = seed

    def __setstate__(self, state: dict[str, Any]) -> None:
        names_in_format_1 = {"listers": "avoid_layers", "_layout": "layout", "_seed": "seed"}
        vars(self).update({names_in_format_1.get(name, name): value for name, value in state.items()})

    def sample_function(self) -> Callable[..., Any]:
        return functools.partial(_process_alone, *self.functions[:2])

    def next(self, task: Task, context: WorkerContext) -> tuple[int, Any]:
        # Each batch has seeds of its own, so its draws are the same in whichever worker it is filled.
        seed = seed_for(self.seed, task.epoch, task.number)
        seed_globals(seed)
        for number, rng in enumerate(context.rngs):
            rng.reseed(seed_for(seed, number))
        if context.samples and context.samples.is_needed_for(task):
            layout = self._layout_for(task)
            buffer = BatchBuffer(layout, len(task.indices), context.allocate)
            return self._fill_per_sample(task, layout, buffer, context.samples.each)
        return self.fill(task, context)

    def fill(self, task: Task, context: WorkerContext, lock: Any = None) -> tuple[int, Any]:
        """Leaves the generators as they are, so threads may call it."""
        layout, catcher = self._layout_for(task), context.samples and context.samples.catcher
        buffer = BatchBuffer(layout, len(task.indices), context.allocate)
        processor, given, _ = self.functions

        def clear_note_and_save() -> None:
            context.clear_note()
            catcher.save()  # type: ignore[union-attr]

        before_each = clear_note_and_save if catcher else context.clear_note
        try:
            batch = buffer.fill(self.dataset, task.indices, processor, given, context.progress, before_each, lock)
        except Exception as error:
            name_sample(error, self.dataset, task.indices[context.progress[POSITION]], self.options.describe)
            if context.samples is None:  # This is the trainer.
                add_to_traceback(error, take_origin(error).sentence({}))
            if not (catcher and catcher.takes(error)):
                raise
        else:
            return (BATCH, (batch, len(batch[1]))) if batch else (EMPTY, None)
        assert context.samples
        rest = functools.partial(context.samples.rest, start=context.progress[POSITION])
        return self._fill_per_sample(task, layout, buffer, rest)

    def _fill_per_sample(
        self, task: Task, layout: Layout, buffer: BatchBuffer, each: Callable[..., Iterator[Loaded]]
    ) -> tuple[int, Any]:
        kept, extras = buffer.kept, buffer.extras
        candidates = functools.partial(replacement_candidates, task=task, population=self.population)
        in_place: dict[str, Any] = {} if task.per_sample else {"take_slot": lambda: buffer.cleared(len(kept))}
        for loaded in each(task, candidates, layout=layout, **in_place):
            if not loaded.is_substitute:
                keep, extra, outs = loaded.value
            elif loaded.value is not None:  # It takes the record's place.
                keep, extra, outs = self.sample_function()([loaded.value], 0, layout=layout)
            else:
                continue
            if keep:
                if outs:
                    buffer.copy_into(len(kept), outs)
                kept.append(loaded.key)
                extras.append(extra)
        return (BATCH, ((buffer.first(len(kept)), kept, extras), len(kept))) if kept else (EMPTY, None)

    def _layout_for(self, task: Task) -> Layout:
        return self.layout or layout_of(self.functions[2](task.number), self._dtype)


def _process_alone(
    processor: Any, given: Any, dataset: Any, index: Any, layout: Layout, take_slot: Any = None
) -> tuple[bool, Any, Any]:
    """Returns the verdict, and the outputs unless they are in the slot that `take_slot()` has given."""
    if take_slot:
        out = take_slot()
        return *verdict(processor(dataset[index], given, out), out), None
    outs = {name: torch.zeros(shape, dtype=dtype) for name, (shape, dtype) in layout.items()}
    out = outs[None] if None in outs else dict(outs)
    return *verdict(processor(dataset[index], given, out), out), outs
