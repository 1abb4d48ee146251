"""What a dataset's own lists say about a sample, list by list, so that a record can be followed through a shuffle."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from isolate._state.sample_code import names_read, numbers_read
from isolate._supervise.fingerprint import _attributes, _checksum, _outline, description_of, length_of
from isolate._supervise.subsets import unwrap

#: The name of the column that holds what `describe=` says.
DESCRIPTION = "describe="
#: A search for equal entries reads this many, unless the list can compare them itself.
_SEARCHED = 4096
#: How many fields of a record are read.
_FIELDS = 256
_FOLDER = re.compile("root|dir|folder|path", re.IGNORECASE)


class Descriptions:
    """The texts from `describe=`, as one more column."""

    def __init__(self, describe: Callable[[Any, Any], object], dataset: Any) -> None:
        self._describe, self._dataset = describe, dataset

    def __len__(self) -> int:
        return length_of(self._dataset) or 0

    def __getitem__(self, index: int) -> str | None:
        return description_of(self._describe, self._dataset, index)


def columns_of(dataset: Any) -> dict[str, Any]:
    """The lists, arrays and columns of tables that have one entry for each sample. No mapped file is among them."""
    length = length_of(dataset)
    columns: dict[str, Any] = {}
    for name, value in _members(dataset):
        package = type(value).__module__.partition(".")[0]
        with contextlib.suppress(Exception):
            if package == "pandas" and len(value) == length:
                series = value.items() if value.ndim == 2 else [("", value)]
                columns |= {f"{name}[{label}]": one.array for label, one in series if one.dtype.kind != "f"}
            elif isinstance(value, list | tuple) and len(value) == length:
                columns[name] = value
            elif type(array := value.numpy() if package == "torch" else value) is np.ndarray and len(array) == length:
                columns |= {name: array} if array.size <= 8 * len(array) and array.dtype.kind != "f" else {}
    return columns


def long_lists(dataset: Any) -> frozenset[int]:
    """The id() of each long list, array and table that holds columns."""
    if (length_of(dataset) or 0) <= _SEARCHED:
        return frozenset()
    names = {name.partition("[")[0] for name in columns_of(dataset)}
    return frozenset(id(value) for name, value in _members(dataset) if name in names)


def values_at(columns: Mapping[str, Any], key: Any) -> dict[str, Any]:
    """Fractions are left out: a weight or a loss changes while its record stays."""
    values = {}
    for name, column in columns.items() if type(key) is int else ():
        with contextlib.suppress(Exception):
            if not isinstance(value := column[key], float | np.floating):
                values[name] = value
    return values


def record_at(dataset: Any, key: Any) -> dict[str, str]:
    return {name: mark_of(value) for name, value in values_at(columns_of(dataset), key).items()}


def mark_of(value: Any) -> str:
    """The value as text. It is a checksum if the text is long, or is a URL, which may hold a secret."""
    try:
        outline = _outline(value.item() if isinstance(value, np.generic) else value, 2, _FIELDS)
    except Exception:
        outline = type(value).__name__
    text = outline if type(outline) is str else ascii(outline)
    return text if len(text) <= 200 and "://" not in text else _checksum(outline)


def marks_in(column: Any) -> set[str]:
    return {mark_of(column[at]) for at in range(len(column))}


def occurs_more_often(column: Any, key: int, count: int, likely: Iterable[Any]) -> bool:
    """Whether more than `count` entries are equal to that at `key`. The `likely` indices are looked at first."""
    value, length = column[key], len(column)
    mark, key = mark_of(value), key % length
    nearby = ((key + step) % length for step in range(min(length, _SEARCHED)))
    places = dict.fromkeys(itertools.chain((at for at in likely if type(at) is int and 0 <= at < length), nearby))
    if next(itertools.islice((at for at in places if mark_of(column[at]) == mark), count, None), None) is not None:
        return True
    with contextlib.suppress(Exception):
        if isinstance(value, str | int | np.generic):
            return bool((column.count(value) if isinstance(column, list | tuple) else (column == value).sum()) > count)
    return False


def settings_of(dataset: Any) -> dict[str, str]:
    """A checksum of each string, path and flag that it holds. They tell one split from another, in any epoch."""
    kinds = str, os.PathLike, bool
    return {name: _checksum(str(value))[:8] for name, value in _members(dataset) if isinstance(value, kinds)}


def settings_behind(dataset: Any, files: Iterable[str]) -> dict[str, str]:
    """Of `settings_of`, those that may have led a sample to these files, which a run's name has not."""
    read, paths = names_read(dataset), "\n".join(f"/{os.path.normpath(file)}/" for file in files)
    texts = {name: os.path.normpath(value) for name, value in _members(dataset) if isinstance(value, str | os.PathLike)}
    kept = {name for name, text in texts.items() if f"/{text}/" in paths}
    return {name: mark for name, mark in settings_of(dataset).items() if name in kept or name.split(".")[0] in read}


def numbers_of(dataset: Any) -> dict[str, str]:
    """A checksum of each whole number that its samples' code names. Its columns are compared at an index instead."""
    columns = columns_of(dataset)
    return {name: _checksum(value)[:8] for name, value in numbers_read(dataset) if name not in columns}


def first_change(then: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    return next((name for name, mark in then.items() if now.get(name, mark) != mark), None)


def has_shuffled_labels(dataset: Any) -> bool:
    """Whether it holds a table in which an index may mean another row as a label than as a position."""
    tables = [value for _, value in _members(dataset) if type(value).__module__.startswith("pandas")]
    labels = [table.index for table in tables if hasattr(table, "loc")]
    return any(one.dtype.kind in "iu" and not one.is_monotonic_increasing for one in labels)


def names_in(values: Iterable[Any]) -> list[str]:
    """The strings and paths among the values, or directly inside them."""
    names = []
    for value in values:
        parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        inside = itertools.islice(value if isinstance(value, list | tuple) else parts.values(), _FIELDS)
        names += [str(one) for one in (value, *inside) if isinstance(one, str | os.PathLike)]
    return names


def files_named(dataset: Any, names: Iterable[str]) -> dict[str, list[int] | None]:
    """The stamp of each file that a sample may have read, so that a repair shows. A wrong guess costs one more try."""
    texts = [(name, str(value)) for name, value in _members(dataset) if isinstance(value, str | os.PathLike)]
    # A folder may be missing for now. Other strings may be secrets.
    folders = [text for name, text in texts if os.path.isdir(text) or (_FOLDER.search(name) and "://" not in text)]
    names = [name for name in names if os.path.splitext(name)[1] and len(name) < 1000 and "://" not in name]
    paths = [os.path.join(folder, name) for folder in [*folders, ""] for name in list(dict.fromkeys(names))[:8]]
    stamps = {path: stamp_of(path) for path in paths}
    found = {os.path.basename(path) for path, stamp in stamps.items() if stamp}
    return {path: stamp for path, stamp in stamps.items() if stamp or os.path.basename(path) not in found}


def stamp_of(path: str) -> list[int] | None:
    """A file's size and the time of its last change."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns] if stat.S_ISREG(status.st_mode) else None


def has_key(dataset: Any, number: int) -> bool:
    """Whether it holds the number as a key or in a list, as a dataset does that is indexed by ids."""
    held = [dataset, *(value for _, value in _members(dataset))]
    tables = [value.index for value in held if type(value).__module__.startswith("pandas") and hasattr(value, "loc")]
    for keys in (*(value for value in held if isinstance(value, Mapping)), *tables, *columns_of(dataset).values()):
        with contextlib.suppress(Exception):
            if number in keys:
                return True
    return False


def _members(dataset: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """Its attributes, and those of the datasets and the entries of the small dicts that it holds."""
    for name, value in _attributes(dataset):
        yield name, (value := unwrap(value))
        inner: Iterable[tuple[str, Any]] = ()
        if type(value) is dict and len(value) <= 16:
            inner = [(key, part) for key, part in value.items() if type(key) is str and isinstance(part, list)]
        elif depth and hasattr(type(value), "__getitem__") and not hasattr(type(value), "__array__"):
            inner = _members(value, depth - 1)
        yield from ((f"{name}.{key}", part) for key, part in inner)
