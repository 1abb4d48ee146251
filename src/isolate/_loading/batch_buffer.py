"""The memory of one batch, and how a processor fills it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from isolate._diagnosis.origin import exempt
from isolate._options import whole_number
from isolate._process.protocol import POSITION
from isolate._transport.tensors import NUMPY_TYPES

if TYPE_CHECKING:
    from isolate._transport.blocks import Bytes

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


def empty(shape: Sequence[int], dtype: torch.dtype, allocate: Callable[[int], Bytes]) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size and dtype in NUMPY_TYPES:  # Each of torch's views takes microseconds.
        return torch.from_numpy(np.ndarray(shape, NUMPY_TYPES[dtype], allocate(size)))
    return torch.from_numpy(allocate(size)).view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype)


class BatchBuffer:
    """One batch, while it is filled."""

    def __init__(self, layout: Layout, count: int, allocate: Callable[[int], Bytes] | None) -> None:
        allocate = allocate or (lambda size: np.empty(size, np.uint8))
        self.tensors = {name: empty((count, *shape), dtype, allocate) for name, (shape, dtype) in layout.items()}
        rows = {name: tensor.unbind() for name, tensor in self.tensors.items()}
        self.outs: Any = (
            rows[None]
            if None in rows
            else [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
        )
        #: The indices of the samples so far, and their extras.
        self.kept: list[Any] = []
        self.extras: list[Any] = []
        self.are_large = any(math.prod(shape) * dtype.itemsize >= _LARGE_SLOT for shape, dtype in layout.values())
        if not self.are_large:
            for tensor in self.tensors.values():
                tensor.zero_()

    def fill(
        self,
        dataset: Any,
        indices: Sequence[Any],
        processor: Any,
        given: Any,
        progress: Any,
        clear_note: Any,
        lock: Any,
    ) -> tuple[Any, list[Any], list[Any]] | None:
        """The input, the indices that were kept, and their extras. None if none was kept."""
        outs, are_large, kept, extras = self.outs, self.are_large, self.kept, self.extras
        for position, index in enumerate(indices):
            progress[POSITION] = position
            clear_note()
            out = outs[len(kept)]
            if are_large:
                self.clear(len(kept))
            if lock is None:
                answer = processor(dataset[index], given, out)
            else:
                with lock:
                    answer = processor(dataset[index], given, out)
            keep, extra = (True, None) if answer is None or answer is True else verdict(answer, out)
            if keep:
                kept.append(index)
                extras.append(extra)
            else:
                self.clear(len(kept))
        return (self.first(len(kept)), kept, extras) if kept else None

    def cleared(self, position: int) -> Any:
        """What the processor gets as `out`."""
        out = self.outs[position]
        for tensor in out.values() if isinstance(out, dict) else [out]:
            tensor.zero_()
        return out

    def copy_into(self, position: int, outs: dict[Any, torch.Tensor]) -> None:
        for name, tensor in self.tensors.items():
            tensor[position] = outs[name]

    def clear(self, position: int) -> None:
        for tensor in self.tensors.values():
            tensor[position].zero_()

    def first(self, count: int) -> Any:
        tensors = {name: tensor if len(tensor) == count else tensor[:count] for name, tensor in self.tensors.items()}
        return tensors.get(None, tensors)


def verdict(answer: Any, out: Any) -> tuple[bool, Any]:
    """From what a processor returned: whether the sample is kept, and its extra."""
    keep, extra = answer if type(answer) is tuple and len(answer) == 2 else (answer, None)
    if keep is None or keep is out or (isinstance(out, dict) and any(keep is one for one in out.values())):
        return True, extra
    if isinstance(keep, bool | np.bool_) or (
        isinstance(keep, torch.Tensor) and keep.dtype is torch.bool and not keep.ndim
    ):
        return bool(keep), extra
    raise exempt(
        TypeError(
            f"the processor returned {type(keep).__name__}. It must write its sample into `out`, as in "
            "out.copy_(sample), and return None, True, False or (True, extra)."
        )
    )
