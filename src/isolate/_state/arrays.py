"""Looks at the values of arrays, tensors and pandas' tables, and says what memory they lie in."""

from __future__ import annotations

import array
import bisect
import ctypes
import enum
import functools
import mmap
import sys
from typing import Any

import numpy as np

from isolate._maps import Mapping, mappings


class Memory(enum.Enum):
    PRIVATE = enum.auto()
    #: All processes see each other's writes.
    SHARED = enum.auto()
    READ_ONLY_FILE = enum.auto()
    COPY_ON_WRITE_FILE = enum.auto()


def is_tensor(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(kind: type) -> bool:
    return issubclass(kind, np.ndarray | bytearray | array.array | ctypes.Array | ctypes._SimpleCData) or is_tensor(
        kind
    )


def values_of(thing: Any) -> Any:
    """A NumPy array over its memory, or None for a tensor that has no plain memory on the CPU."""
    if isinstance(thing, np.ndarray):
        return thing if type(thing) is np.ndarray else np.ndarray.view(thing, np.ndarray)
    if not is_tensor(type(thing)):
        return np.frombuffer(thing, np.uint8)
    from isolate._transport.tensors import array_view

    try:
        return array_view(thing) if thing.is_cpu and not (thing.is_quantized or thing.is_nested) else None
    except (TypeError, ValueError, RuntimeError):
        return None


def owner_of(thing: Any) -> Any:
    """The array or tensor that it is a view of, or else itself."""
    if is_tensor(type(thing)):
        return thing if thing._base is None else thing._base
    while isinstance(thing, np.ndarray) and isinstance(thing.base, np.ndarray):
        thing = thing.base
    return thing


def memory_of(thing: Any, values: Any) -> Memory:
    if is_tensor(type(thing)):
        if thing.is_shared():
            return Memory.SHARED
        if thing.untyped_storage().resizable():
            return Memory.PRIVATE
    elif isinstance(thing, bytearray | array.array) or owner_of(values).base is None:
        return Memory.PRIVATE
    base = owner_of(values).base
    base = base.obj if isinstance(base, memoryview) else base
    if isinstance(base, mmap.mmap) and base.closed:
        return Memory.READ_ONLY_FILE
    address = values.__array_interface__["data"][0]
    files = mapped_files()
    place = bisect.bisect(files, address, key=lambda mapping: mapping.start)
    if not place or address >= files[place - 1].end:
        return Memory.SHARED if isinstance(base, mmap.mmap) else Memory.PRIVATE  # It may be newer than the list.
    permissions = files[place - 1].permissions
    if "w" not in permissions:
        return Memory.READ_ONLY_FILE
    return Memory.SHARED if "s" in permissions else Memory.COPY_ON_WRITE_FILE


@functools.cache
def mapped_files() -> list[Mapping]:
    """Reading them takes milliseconds, so they are kept until the next walk. A result's block is its holder's own."""
    return [one for one in mappings() if one.path.startswith("/") and "isolate-block" not in one.path]


def is_pandas_table(kind: type) -> bool:
    pandas = sys.modules.get("pandas")
    return issubclass(kind, (getattr(pandas, "DataFrame", ()), getattr(pandas, "Series", ())))


def parts_of_table(table: Any) -> list[Any]:
    """Its labels and values, column by column, since pandas may regroup its blocks when they are merely read."""
    columns = table._iter_column_arrays() if table.ndim == 2 else [table._values]
    return [[_labels(axis) for axis in table.axes], [storage_of(column) for column in columns], table.attrs]


def storage_of(column: Any) -> list[Any]:
    """An extension array has its storage under one of these names."""
    if (chunked := getattr(column, "_pa_array", None)) is not None:
        return [
            part
            for chunk in chunked.chunks
            for part in (chunk.offset, len(chunk), *(np.frombuffer(one, np.uint8) for one in chunk.buffers() if one))
        ]
    names = ("_ndarray", "_data", "_mask", "_sparse_values", "_left", "_right")
    parts = [part for name in names if (part := getattr(column, name, None)) is not None]
    categories = getattr(column, "categories", None)
    return (parts or [column]) + ([] if categories is None else [_labels(categories)])


def _labels(index: Any) -> Any:
    if hasattr(index, "levels"):
        return list(index.names), list(index.codes), [_labels(level) for level in index.levels]
    return index.name, index._range if hasattr(index, "_range") else storage_of(index._values)
