"""Nodes for NumPy's arrays of objects and pandas' tables, in which datasets often keep file names and labels."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from isolate._native import memory_at, probes
from isolate._state.nodes import Polled

#: Larger arrays are not watched.
MAX_ARRAY_BYTES = 64 << 20


class _RecordsNode(Polled):
    """After a change the whole array or table is sent. The objects in it are not watched."""

    holds_objects = True

    def summary(self) -> Any:
        return self.subject.shape


class ObjectArray(_RecordsNode):
    def __init__(self, subject: Any) -> None:
        super().__init__(subject, lambda: _fingerprint(subject), 200 + subject.nbytes // 64)

    def read(self) -> Any:
        return self.subject.copy()

    def write(self, state: Any) -> None:
        self.subject[...] = state


class PandasTable(_RecordsNode):
    """A DataFrame or a Series."""

    def __init__(self, subject: Any) -> None:
        size = sum(array.nbytes for array in _columns(subject) if _is_checksummed(array))
        super().__init__(
            subject, lambda: (*map(id, subject.axes), *map(_fingerprint, _columns(subject))), 500 + size // 64
        )
        self.remember()

    def remember(self) -> None:
        self._held = self.subject.axes, _columns(self.subject)  # A freed object's id() could be used again.
        super().remember()

    def read(self) -> Any:
        return self.subject.copy(deep=False)

    def write(self, state: Any) -> None:
        self.subject._update_inplace(state)


def is_pandas_table(thing: Any) -> bool:
    pandas = sys.modules.get("pandas")
    kinds = getattr(pandas, "DataFrame", ()), getattr(pandas, "Series", ())
    return issubclass(type(thing), kinds) and hasattr(thing, "_update_inplace") and hasattr(thing._mgr, "blocks")


def _columns(frame: Any) -> list[Any]:
    """The storage behind each block. An extension array has it under one of these names."""
    found = []
    for block in frame._mgr.blocks:
        inner = [getattr(block.values, name, None) for name in ("_ndarray", "_pa_array", "_data", "_mask")]
        found += [part for part in inner if part is not None] or [block.values]
    return found


def _is_checksummed(array: Any) -> bool:
    return isinstance(array, np.ndarray) and 0 < array.nbytes <= MAX_ARRAY_BYTES


def _fingerprint(array: Any) -> int:
    """Reads only the addresses in an array of objects. Touching the objects would copy pages that a fork shares."""
    if not _is_checksummed(array):
        return id(array)
    dense = array.flags.c_contiguous or array.flags.f_contiguous
    return int(probes.digest(memory_at(array.ctypes.data, array.nbytes) if dense else array.tobytes()))
