"""Indices and notes as JSON. Reading them back never runs code."""

from __future__ import annotations

import math
import numbers
import os
import re
from dataclasses import dataclass
from typing import Any

from isolate._diagnosis.text import safe_repr

_MAX_DEPTH = 16
_MAX_REPR = 1000
_NUMPY_INTEGER = re.compile(r"u?int(8|16|32|64)")


@dataclass(frozen=True, repr=False)
class Unrestored:
    """Stands for an index of which only the repr was kept."""

    text: str

    def __repr__(self) -> str:
        return self.text


def is_integer(index: Any) -> bool:
    """Any integer, including the tensors that a Subset hands on when its indices came from torch.randperm."""
    if type(index).__module__ == "torch":
        return getattr(index, "ndim", None) == 0 and "int" in str(index.dtype)
    return isinstance(index, numbers.Integral)


def encode_index(index: Any, depth: int = 0) -> Any:
    if _is_scalar(index):
        return index
    if type(index).__module__ == "numpy" and isinstance(index, numbers.Integral):
        return {"numpy": [index.dtype.name, int(index)]}  # type: ignore[attr-defined]
    if is_integer(index) and not isinstance(index, int):
        return int(index)
    if depth < _MAX_DEPTH:
        if isinstance(index, list):
            return [encode_index(part, depth + 1) for part in index]
        if isinstance(index, tuple):
            return {"tuple": [encode_index(part, depth + 1) for part in index]}
        if isinstance(index, slice):
            return {"slice": [encode_index(part, depth + 1) for part in (index.start, index.stop, index.step)]}
    return {"repr": safe_repr(index)[:_MAX_REPR]}


def decode_index(data: Any, depth: int = 0) -> Any:
    """Raises ValueError for what `encode_index` cannot have written."""
    if depth <= _MAX_DEPTH:
        match data:
            case None | bool() | int() | float() | str():
                return data
            case list():
                return [decode_index(part, depth + 1) for part in data]
            case {"tuple": list(parts)}:
                return tuple(decode_index(part, depth + 1) for part in parts)
            case {"slice": [_, _, _] as parts}:
                return slice(*(decode_index(part, depth + 1) for part in parts))
            case {"repr": str(text)}:
                return Unrestored(text)
            case {"numpy": [str(name), int(value)]} if _NUMPY_INTEGER.fullmatch(name):
                import numpy

                if numpy.iinfo(name).min <= value <= numpy.iinfo(name).max:
                    return numpy.dtype(name).type(value)
    raise ValueError("not an index")


def jsonable(value: Any, depth: int = 0) -> Any:
    """The nearest JSON value: a path becomes a string, a NumPy scalar a number, and anything unknown its repr."""
    if _is_scalar(value):
        return value
    if depth < _MAX_DEPTH:
        if isinstance(value, dict):
            return {
                key if isinstance(key, str) else safe_repr(key): jsonable(part, depth + 1)
                for key, part in value.items()
            }
        if isinstance(value, list | tuple):
            return [jsonable(part, depth + 1) for part in value]
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
            return jsonable(value.item(), _MAX_DEPTH)
    return safe_repr(value)[:_MAX_REPR]


def _is_scalar(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, int):
        return value.bit_length() < 10000  # Python refuses to print or parse much longer ones
    return value is None or isinstance(value, str)
