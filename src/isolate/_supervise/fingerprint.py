"""Says which sample an index means, in a way that is equal across processes and changes when the dataset does."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import numbers
import operator
import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from isolate._diagnosis.text import safe_repr

Describe = Callable[[Any, Any], object] | None

_SHOWN = 8


def index_key(index: Any) -> Any:
    """A hashable JSON value that is equal for equal indices."""
    with contextlib.suppress(Exception):
        return index.__index__()
    if hasattr(index, "tolist"):
        index = index.tolist()
    if isinstance(index, list | tuple):
        return f"({', '.join(str(index_key(part)) for part in index)})"
    text = safe_repr(index)
    if not isinstance(index, str | bytes) and (" at 0x" in text or "..." in text):  # An address, or an excerpt.
        with contextlib.suppress(Exception):
            return f"{type(index).__name__} {hashlib.sha256(pickle.dumps(index)).hexdigest()}"
    return text


def index_keys(indices: Sequence[Any]) -> list[Any]:
    try:
        return list(map(operator.index, indices))
    except Exception:
        return list(map(index_key, indices))


def family_name(kind: Any) -> str:
    """Of a class or function: equal in every worker."""
    name = f"{str(kind.__module__).replace('__mp_', '__')}.{kind.__qualname__}"
    return f"{name}@{id(kind)}" if "<" in name else name


def length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except Exception:
        return None


def description_of(describe: Describe, dataset: Any, index: Any) -> str | None:
    try:
        return str(describe(dataset, index)) if describe else None
    except Exception as error:  # The report matters more than its caption.
        return f"describe= raised {type(error).__name__}: {error}"


def record_mark(dataset: Any, index: Any) -> str:
    """A checksum of what the dataset's own lists, such as its file names, hold at this index."""
    key, records = index_key(index), []
    for name, column in _columns(dataset) if type(key) is int else ():
        with contextlib.suppress(Exception):
            records.append((name, _outline(column[key], 2)))
    return _checksum(records)


def sources_of(dataset: Any) -> dict[str, str]:
    """For a dataset with no lists to tell it by, the last part of each path that it holds."""
    paths = [] if _columns(dataset) else _attributes(dataset)
    return {
        name: os.path.basename(os.path.abspath(os.fsdecode(path)))
        for name, path in paths
        if isinstance(path, str | os.PathLike) and os.path.exists(path)
    }


def call_mark(arguments: Any) -> str:
    """Tells apart calls that a report names alike, such as two with arrays of one shape."""
    try:
        return hashlib.blake2b(pickle.dumps(arguments), digest_size=8).hexdigest()
    except Exception:
        return os.urandom(8).hex()


def _columns(dataset: Any) -> list[tuple[str, Any]]:
    """The attributes that have one entry for each sample."""
    length = length_of(dataset)
    return [
        (name, value)
        for name, value in _attributes(dataset)
        if (isinstance(value, list | tuple) and len(value) == length)
        or (isinstance(value, np.ndarray) and value.shape[:1] == (length,))
    ]


def _attributes(thing: Any) -> list[tuple[str, Any]]:
    named = getattr(thing, "__dict__", {}).items()
    return sorted((name, value) for name, value in named if isinstance(name, str) and not name.startswith("__"))


def _outline(value: Any, depth: int, shown: int = _SHOWN) -> Any:
    if isinstance(value, str | bytes):
        return value[:1000]
    if isinstance(value, numbers.Number | os.PathLike | None):
        return str(value)
    if not depth:
        return type(value).__name__
    if isinstance(value, np.ndarray):
        return value.shape, _outline(value.flat[:_SHOWN].tolist(), depth - 1)
    if isinstance(value, set | frozenset):
        return len(value), sorted(repr(_outline(part, depth - 1)) for part in value) if len(value) < 1000 else None
    if isinstance(value, dict):
        return len(value), [_outline(pair, depth) for pair in itertools.islice(value.items(), shown)]
    if isinstance(value, list | tuple):
        return len(value), [_outline(part, depth - 1) for part in value[:shown]]
    public = [(name, part) for name, part in _attributes(value) if not name.startswith("_")]
    return type(value).__name__, [(name, _outline(part, depth - 1)) for name, part in public[: 2 * shown]]


def _checksum(outline: Any) -> str:
    return hashlib.blake2b(ascii(outline).encode(), digest_size=8).hexdigest()
