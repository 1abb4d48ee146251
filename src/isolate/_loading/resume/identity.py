"""Tells a loader's dataset from another, across restarts of a job."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from isolate._supervise.fingerprint import index_key, length_of
from isolate._supervise.subsets import trail, unwrap

_SAMPLED = 16


def identity_of(dataset: Any) -> dict[str, Any]:
    """Its class and length, and a checksum of what its lists hold at a few indices.

    The folder that they share is left out, since a restarted job often finds its files in another.
    """
    length = None if isinstance(dataset, IterableDataset) else length_of(dataset)
    indices = sorted({(length - 1) * step // (_SAMPLED - 1) for step in range(_SAMPLED)}) if length else []
    names, places = {type(unwrap(dataset)).__name__: None}, []
    columns: dict[str, list[str]] = {}
    for index in indices:
        try:
            *_, (part, there) = trail(dataset, index)
        except LookupError:  # Loading it will say so.
            continue
        names[type(part).__name__] = None
        places.append(index_key(there))
        for column, entry in _entries(part, there):
            columns.setdefault(column, []).extend(entry)
    records = places, [_without_common_folder(entries) for entries in columns.values()]
    return {"name": " of ".join(list(names)[:2]), "length": length, "records": zlib.crc32(ascii(records).encode())}


def _entries(dataset: Any, index: Any) -> Iterator[tuple[str, list[str]]]:
    length, attributes = length_of(dataset), getattr(dataset, "__dict__", {})
    for name, column in [("", dataset), *attributes.items()] if hasattr(index, "__index__") else ():
        with contextlib.suppress(LookupError, TypeError):
            if (record := _record(column, index, length)) is not None and (names := _names_in(record)):
                yield name, names


def _record(column: Any, index: int, length: int | None) -> Any:
    kind = type(column)
    package = kind.__module__.partition(".")[0]
    if kind in (list, tuple) or (kind is np.ndarray and column.dtype.kind in "OSU"):
        return column[index] if len(column) == length else None
    if package == "pandas" and hasattr(kind, "iloc"):
        return np.ravel(column.iloc[index]).tolist() if len(column) == length else None
    order = vars(column).get("_indices") if package == "datasets" else None  # after shuffle() or select()
    return None if order is None else str(order.column(0)[index])


def _names_in(record: Any) -> list[str]:
    """Numbers are left out: a list of them may be a cache, or weights that training changes."""
    parts = list(record.values()) if type(record) is dict else record if isinstance(record, tuple | list) else [record]
    return [str(part)[-400:] for part in parts[:32] if isinstance(part, str | os.PathLike)]


def _without_common_folder(names: list[str]) -> list[str]:
    paths = [name for name in names if "/" in name]
    folder = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071 (commonpath refuses URLs beside paths)
    return [name.removeprefix(folder) if "/" in name else name for name in names]
