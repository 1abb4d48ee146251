"""Copies each large array of a sample into its batch at once, while it is in the cache, so that it can be freed.

The next sample is then computed in the same memory. A row of the batch takes the array's place in the sample, and
collation finds the batch done. That is only for what nothing else refers to: a buffer that the dataset fills again must
show its last content in every sample, as it does under torch.
"""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from isolate import _torch_internals
from isolate._loading.batch_buffer import empty
from isolate._native import address_of, lib
from isolate._transport.blocks import Bytes

_LARGE = 32 << 10
#: A batch of this size would only push the samples' own data out of the cache.
_BEYOND_CACHE = 4 << 20
_MAX_DEPTH, _MAX_FIELDS = 3, 32
#: The codes of the NumPy types that torch takes as they are.
PLAIN_TYPES = "?bBhilefdFD"

#: By the id() of its first row: each batch that is being filled, and its rows.
_filling: dict[int, tuple[Any, list[Any]]] = {}


class Stacker:
    """For one batch of `count` samples. Call `forget_batch()` once it is collated."""

    def __init__(self, count: int, allocate: Callable[[int], Bytes]) -> None:
        self._count, self._allocate = count, allocate
        self._rows: dict[tuple[Any, ...], list[Any]] = {}

    def take_last(self, samples: list[Any]) -> bool:
        """Returns whether this is worth calling for the next sample."""
        self._move(samples, -1, (), len(samples) - 1)
        return bool(self._rows)

    def _move(self, holder: Any, key: Any, path: tuple[Any, ...], position: int) -> None:
        kind = type(holder[key])
        if sys.getrefcount(holder[key]) != _HELD_ONCE:
            return
        if kind is np.ndarray or kind is torch.Tensor:
            if (row := self._copy(holder[key], path, position)) is not None:
                holder[key] = row
        elif kind in (tuple, list, dict) and len(path) < _MAX_DEPTH and len(holder[key]) <= _MAX_FIELDS:
            fields = holder[key] = list(holder[key]) if kind is tuple else holder[key]
            for name in fields if kind is dict else range(len(fields)):
                if type(name) in (int, str):
                    self._move(fields, name, (*path, name), position)
            holder[key] = tuple(fields) if kind is tuple else fields

    def _copy(self, value: Any, path: tuple[Any, ...], position: int) -> Any:
        is_array = type(value) is np.ndarray
        if not (_is_own_array(value) if is_array else _is_own_tensor(value)):
            return None
        if position == 0:
            shape = (self._count, *value.shape)
            if is_array:
                batch: Any = np.ndarray(shape, value.dtype, self._allocate(self._count * value.nbytes))
            else:
                batch = empty(shape, value.dtype, self._allocate)
            rows = self._rows[path] = list(batch)
            _filling[id(rows[0])] = batch, rows
        row: Any = self._rows[path][position] if path in self._rows else None
        if (
            row is None
            or isinstance(row, np.ndarray) != is_array
            or row.shape != value.shape
            or row.dtype != value.dtype
        ):
            return None
        is_plain = (
            value.flags.c_contiguous if is_array else value.is_contiguous() and not (value.is_conj() or value.is_neg())
        )
        if is_plain and value.nbytes * self._count >= _BEYOND_CACHE:
            address: Any = address_of if is_array else torch.Tensor.data_ptr
            lib.isolate_copy_past_cache(address(row), address(value), value.nbytes)
        else:
            row[...] = value
        return row


def stacked(batch: Any) -> Any:
    """The array or tensor of which these are the rows, if there is one."""
    whole, rows = _filling.get(id(batch[0]), (None, ()))
    return whole if len(rows) == len(batch) and all(map(operator.is_, rows, batch)) else None


def forget_batch() -> None:
    """A block that this process still has a view of would be sent as a copy."""
    _filling.clear()


def _is_own_array(array: Any) -> bool:
    """Whether it is large, and only those who have this array can reach its memory."""
    if array.nbytes < _LARGE or array.dtype.isbuiltin != 1 or array.dtype.char not in PLAIN_TYPES:
        return False
    while type(array.base) is np.ndarray and not weakref.getweakrefcount(array):
        if sys.getrefcount(array.base) != _HELD_ONCE:
            return False
        array = array.base
    return not weakref.getweakrefcount(array) and (array.flags.owndata or type(array.base) is bytes)


def _is_own_tensor(tensor: torch.Tensor) -> bool:
    is_dense = tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not is_dense or tensor.nbytes < _LARGE or tensor.requires_grad or weakref.getweakrefcount(tensor):
        return False
    return _torch_internals.has_own_memory(tensor)


def _count_of_one_reference() -> int:
    holder = [object()]
    return sys.getrefcount(holder[0])


_HELD_ONCE = _count_of_one_reference()
