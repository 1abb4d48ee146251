"""Tells a loader's dataset from another, across restarts of a job."""

from __future__ import annotations

import os
import zlib
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from isolate._supervise.fingerprint import index_key, length_of
from isolate._supervise.subsets import trail, unwrap

_SAMPLED = 16


def identity_of(dataset: Any) -> dict[str, Any]:
    """Its class and length, and a checksum of what its lists hold at a few indices.

    Folders are left out, since a restarted job often finds its files in another.
    """
    length = None if isinstance(dataset, IterableDataset) else length_of(dataset)
    indices = sorted({(length - 1) * step // (_SAMPLED - 1) for step in range(_SAMPLED)}) if length else []
    names, records = {type(unwrap(dataset)).__name__: None}, []
    for index in indices:
        try:
            *_, (part, there) = trail(dataset, index)
        except LookupError:  # Loading it will say so.
            continue
        names[type(part).__name__] = None
        records.append((index_key(there), _entries(part, there)))
    return {"name": " of ".join(list(names)[:2]), "length": length, "records": zlib.crc32(ascii(records).encode())}


def _entries(dataset: Any, index: Any) -> list[Any]:
    length = length_of(dataset)
    if not hasattr(index, "__index__"):
        return []
    columns = [dataset] if type(dataset) in (list, tuple) else getattr(dataset, "__dict__", {}).values()
    return [
        names
        for column in list(columns)
        if (
            isinstance(column, list | tuple)
            or (type(column) is np.ndarray and column.ndim and column.dtype.kind in "OSU")
        )
        and len(column) == length
        and -len(column) <= index < len(column)
        and (names := _names_in(column[index]))
    ]


def _names_in(record: Any) -> list[str]:
    """Numbers are left out too: the list of them may be a cache, or weights that training changes."""
    parts = list(record.values()) if type(record) is dict else record if isinstance(record, tuple | list) else [record]
    return [os.path.basename(os.fspath(part))[-200:] for part in parts[:8] if isinstance(part, str | os.PathLike)]
