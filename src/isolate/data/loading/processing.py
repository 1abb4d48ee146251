"""Batcher's job: the processor fills each slot of a batch in place."""

from __future__ import annotations

import functools
import hashlib
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from isolate.broker.protocol import POSITION
from isolate.data.loading.collation import empty
from isolate.data.loading.job import BATCH, EMPTY, Desk, Job
from isolate.data.loading.tasks import Task
from isolate.data.options import Options, whole_number
from isolate.data.state.generators import Generator
from isolate.transport.blocks import Bytes

#: The shape and type of each output. A single output has the name None.
Layout = dict[Any, tuple[tuple[int, ...], torch.dtype]]

#: A slot of this size is cleared just before it is filled, while that brings it into the cache.
_LARGE_SLOT = 32 << 10


def layout_of(shape: Any, dtype: Any) -> Layout:
    shapes = dict(shape) if isinstance(shape, Mapping) else {None: shape}
    if not shapes or (isinstance(dtype, Mapping) and dtype.keys() != shapes.keys()):
        raise ValueError("shape= must name at least one output, and a dict for dtype= must name the same ones")
    return {
        name: (_shape(one), _dtype(dtype[name] if isinstance(dtype, Mapping) else dtype))
        for name, one in shapes.items()
    }


def _shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Sequence) else [shape]
    return tuple(whole_number("each size in shape=", size, 0) for size in sizes)


def _dtype(dtype: Any) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    try:
        return torch.from_numpy(np.empty(0, dtype)).dtype
    except TypeError:
        raise TypeError(f"dtype must be a torch or NumPy type of number, not {dtype!r}") from None


def seed_for(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed((seed >> 24, seed & 0xFFFFFF, 1))  # Python's seeds the same generator in the same way.
    torch.default_generator.manual_seed(seed)


class _Slots:
    """One batch, while it is filled."""

    def __init__(self, layout: Layout, count: int, allocate: Callable[[int], Bytes]) -> None:
        self.tensors = {name: empty((count, *shape), dtype, allocate) for name, (shape, dtype) in layout.items()}
        rows = {name: tensor.unbind() for name, tensor in self.tensors.items()}
        self.outs: Any = (
            rows[None]
            if None in rows
            else [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
        )
        self.are_large = any(math.prod(shape) * dtype.itemsize >= _LARGE_SLOT for shape, dtype in layout.values())
        if not self.are_large:
            for tensor in self.tensors.values():
                tensor.zero_()

    def clear(self, position: int) -> None:
        for tensor in self.tensors.values():
            tensor[position].zero_()

    def first(self, count: int) -> Any:
        tensors = {name: tensor if len(tensor) == count else tensor[:count] for name, tensor in self.tensors.items()}
        return tensors.get(None, tensors)


def _plain_memory(size: int) -> Bytes:
    return np.empty(size, np.uint8)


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

    def load(self, task: Task, desk: Desk) -> tuple[int, Any]:
        self.seed(task, desk.generators)
        if task.careful or desk.samples.has_known_bad(task.indices):
            return self._fill_with_care(task, desk)
        return self.fill(task, desk.allocate, desk.progress, desk.clear_note)

    def seed(self, task: Task, generators: list[Generator]) -> None:
        """Each batch has seeds of its own, so its draws are the same in whichever worker it is filled."""
        seed = seed_for(self._seed, task.epoch, task.number)
        seed_globals(seed)
        for number, generator in enumerate(generators):
            generator.reseed(seed_for(seed, number))

    def fill(
        self, task: Task, allocate: Any = _plain_memory, progress: Any = None, clear_note: Any = bool, lock: Any = None
    ) -> tuple[int, Any]:
        """The batch is its input, the indices that were kept, and their extras."""
        dataset, (processor, given, _) = self.dataset, self.functions
        progress = [0] * (POSITION + 1) if progress is None else progress
        slots = _Slots(self._layout_for(task), len(task.indices), allocate)
        outs, are_large = slots.outs, slots.are_large
        kept: list[Any] = []
        extras = []
        for position, index in enumerate(task.indices):
            progress[POSITION] = position
            clear_note()
            out = outs[len(kept)]
            if are_large:
                slots.clear(len(kept))
            if lock is None:
                answer = processor(dataset[index], given, out)
            else:
                with lock:
                    answer = processor(dataset[index], given, out)
            keep, extra = (True, None) if answer is None or answer is True else _verdict(answer, out)
            if keep:
                kept.append(index)
                extras.append(extra)
            else:
                slots.clear(len(kept))
        return (BATCH, (slots.first(len(kept)), kept, extras)) if kept else (EMPTY, None)

    def _fill_with_care(self, task: Task, desk: Desk) -> tuple[int, Any]:
        layout = self._layout_for(task)
        slots = _Slots(layout, len(task.indices), desk.allocate)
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
    return *_verdict(processor(dataset[index], given, out), out), outs


def _verdict(answer: Any, out: Any) -> tuple[bool, Any]:
    keep, extra = answer if type(answer) is tuple and len(answer) == 2 else (answer, None)
    if keep is None or keep is out or (isinstance(out, dict) and any(keep is one for one in out.values())):
        return True, extra
    if isinstance(keep, bool | np.bool_) or (
        isinstance(keep, torch.Tensor) and keep.dtype is torch.bool and not keep.ndim
    ):
        return bool(keep), extra
    raise TypeError(
        f"the processor returned {type(keep).__name__}. It must write its sample into `out`, as in out.copy_(sample), "
        "and return None, True, False or (True, extra)."
    )
