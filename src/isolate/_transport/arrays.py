"""How NumPy arrays are pickled: as one dense buffer of their own size, in their own order of axes."""

from __future__ import annotations

from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isolate._transport.blocks import Bytes

Reduction = Any
Allocator = Callable[[int], Bytes]

_PLAIN_KINDS = "biufc"


def reduce_array(array: NDArray[Any], allocate: Allocator, read_only: bool) -> Reduction:
    dtype = array.dtype
    plain = dtype.isbuiltin == 1 and dtype.kind in _PLAIN_KINDS
    if not plain and (dtype.hasobject or not dtype.itemsize):
        return (*array.__reduce__(), None, None, _fill_and_freeze) if read_only else NotImplemented
    flags = array.flags
    strides = None
    dense: Any
    if flags.c_contiguous and (flags.writeable or read_only):
        dense = array
    else:
        axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        if flags.c_contiguous or 0 in array.strides:
            axes.sort()
        dense = source = array.transpose(axes)
        if not (source.flags.c_contiguous and flags.writeable):
            dense = np.ndarray(source.shape, dtype, allocate(source.nbytes))
            np.copyto(dense, source)
        strides = tuple(dense.strides[axes.index(axis)] for axis in range(array.ndim))
    if not plain:  # The buffer protocol has no format for dates and the like.
        dense = dense.reshape(-1).view(np.uint8)
    buffer = PickleBuffer(dense.data.toreadonly() if read_only else dense)
    return np.ndarray, (array.shape, dtype.char if plain else dtype, buffer, 0, strides)


def reduce_subclass(array: NDArray[Any]) -> Reduction:
    kind = type(array)
    if kind is np.ma.MaskedArray:
        masked: Any = array
        return _masked, (masked.data, masked.mask, masked.fill_value, masked.hardmask)
    if any(getattr(kind, name) is not getattr(np.ndarray, name) for name in ("__reduce__", "__reduce_ex__")):
        return NotImplemented
    attributes = None if isinstance(array, np.memmap) else getattr(array, "__dict__", None)
    return _viewed_as, (array.view(np.ndarray), kind, attributes)


def _fill_and_freeze(array: NDArray[Any], state: Any) -> None:
    array.__setstate__(state)
    array.flags.writeable = False


def _masked(data: Any, mask: Any, fill_value: Any, hard: bool) -> Any:
    return np.ma.MaskedArray(data, mask, fill_value=fill_value, hard_mask=hard, shrink=False)


def _viewed_as(array: NDArray[Any], kind: type[NDArray[Any]], attributes: dict[str, Any] | None) -> NDArray[Any]:
    view = array.view(kind)
    if attributes:
        view.__dict__.update(attributes)
    return view
