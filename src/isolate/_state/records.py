"""Where datasets keep their file names and labels, other than in lists: arrays of objects, and pandas' tables."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from isolate._native import memory_at, probes
from isolate._state.nodes import Polled

#: Larger arrays are not watched.
MAX_ARRAY_BYTES = 64 << 20


class _Records(Polled):
    """They are sent whole, and the objects in them are not looked into."""

    holds_objects = True

    def outline(self) -> Any:
        return self.subject.shape


class ObjectArray(_Records):
    def __init__(self, subject: Any) -> None:
        super().__init__(subject, lambda: _mark(subject), 200 + subject.nbytes // 64)

    def read(self) -> Any:
        return self.subject.copy()

    def write(self, state: Any) -> None:
        self.subject[...] = state


class Frame(_Records):
    """A DataFrame or a Series."""

    def __init__(self, subject: Any) -> None:
        size = sum(array.nbytes for array in _columns(subject) if _is_read(array))
        super().__init__(subject, lambda: (*map(id, subject.axes), *map(_mark, _columns(subject))), 500 + size // 64)
        self.remember()

    def remember(self) -> None:
        self._held = self.subject.axes, _columns(self.subject)  # or something new could get the same id()
        super().remember()

    def read(self) -> Any:
        return self.subject.copy(deep=False)

    def write(self, state: Any) -> None:
        self.subject._update_inplace(state)


def is_frame(thing: Any) -> bool:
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


def _is_read(array: Any) -> bool:
    return isinstance(array, np.ndarray) and 0 < array.nbytes <= MAX_ARRAY_BYTES


def _mark(array: Any) -> int:
    """Of objects it reads only the addresses, so a fork keeps sharing their pages."""
    if not _is_read(array):
        return id(array)
    dense = array.flags.c_contiguous or array.flags.f_contiguous
    return int(probes.digest(memory_at(array.ctypes.data, array.nbytes) if dense else array.tobytes()))
