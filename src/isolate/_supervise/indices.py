"""Reads indices as people have them: numbers of any type, text, a mask, or a column of a table."""

from __future__ import annotations

import decimal
import numbers
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from isolate._supervise.fingerprint import index_key

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*(e[+-]?\d{1,2})?|nan|inf)", re.IGNORECASE | re.ASCII)
#: Words. A file's name has a dot or a digit, and is no header.
_HEADER = re.compile(r"[^\W\d]+([ -][^\W\d]+)*:?")


class Indices(NamedTuple):
    numbers: list[int]
    #: The index_key of each item that is no number, for a dataset with such keys. "3" is in both lists.
    keys: Sequence[Any] = ()
    #: Why the items cannot be meant for a dataset that is indexed by number.
    why_not_numbers: str | None = None
    #: For a mask, its length.
    mask: int | None = None


def items_of(value: Any) -> list[Any]:
    """The entries of a list, an array of any library, or a table of one column."""
    names = getattr(value, "column_names", getattr(value, "columns", None))
    if names is not None and len(names) != 1:
        raise ValueError(f"avoid= has a table with the columns {list(names)!r:.200}. Pass the column of the indices.")
    for name in [getattr(value, "name", None)] if names is None else names:
        if isinstance(name, str) and _NUMBER.fullmatch(name):
            raise ValueError(
                f"avoid= has a column named {name!r}, so the first index may have been read as a header. Read the "
                "file with header=None, or pass its path."
            )
    if type(value) is tuple and len(value) == 1 and getattr(value[0], "ndim", None) == 1:  # from np.where(mask)
        value = value[0]
    if hasattr(value, "to_pylist") and names is None:
        return list(value.to_pylist())
    if not hasattr(value, "__array__"):
        return list(value)
    array = np.asanyarray(value.detach().cpu() if hasattr(value, "detach") else value)
    array = array.reshape(-1) if array.shape[1:] in ((), (1,)) else array
    if array.dtype.kind == "f" and (np.isfinite(array) & (array > 2.0 ** (np.finfo(array.dtype).nmant + 1))).any():
        raise ValueError(f"avoid= has numbers that {array.dtype} cannot hold exactly. Read them as integers.")
    return list(array) if array.dtype.kind in "mM" else list(array.tolist())


def from_items(items: list[Any]) -> Indices:
    """Raises ValueError for an item that can be no index of any dataset."""
    items = [item.item() if _is_scalar_array(item) else item for item in items]
    flags = [isinstance(item, bool) for item in items]
    if any(flags):
        if not all(flags):
            raise ValueError(f"avoid= has {items[flags.index(False)]!r} among True and False. Pass a mask or indices.")
        return Indices([at for at, item in enumerate(items) if item], mask=len(items))
    found, others = [], []
    for place, item in enumerate(items, 1):
        if item is None or isinstance(item, numbers.Real | decimal.Decimal) or type(item).__name__ == "NAType":
            found.append(_whole(item, f"avoid=, item {place}"))
        elif type(key := index_key(item)) is int:
            found.append(_whole(key, f"avoid=, item {place}"))
        else:
            others.append(item)
    keys = [index_key(item) for item in others]
    if odd := [item for item in others if not isinstance(item, str | bytes)]:
        return Indices(found, keys, f"avoid= has {odd[0]!r:.200}, which is no number")
    try:
        texts = [item.decode("utf-8-sig") if isinstance(item, bytes) else item.lstrip("\ufeff") for item in others]
        read = from_lines(texts, "avoid=, item", may_be_all_header=False)
    except ValueError as error:
        return Indices(found, keys, str(error).partition(". ")[0])
    return Indices(found + read.numbers, keys, mask=read.mask)


def from_lines(lines: Iterable[str], where: str, may_be_all_header: bool = True) -> Indices:
    """One index to a line. Blank lines, comments and a header are skipped. `where` is followed by a line's number."""
    # A spreadsheet adds quotes, and separators for its empty cells.
    cells = ((number, line.partition("#")[0].strip().strip(",;\t \"'")) for number, line in enumerate(lines, 1))
    rows = [(number, text) for number, text in cells if text]
    if rows and all(text.lower() in ("true", "false") for _, text in rows[len(rows) > 1 :]):
        flags = [text.lower() == "true" for _, text in rows if text.lower() in ("true", "false")]
        return from_items(flags)
    if len(rows) > (not may_be_all_header) and _HEADER.fullmatch(rows[0][1]) and not _NUMBER.fullmatch(rows[0][1]):
        del rows[0]
    has_plain_numbers = any(text.isdecimal() for _, text in rows)
    found = []
    for number, text in rows:
        if not _NUMBER.fullmatch(text) or (has_plain_numbers and re.fullmatch(r"[1-9]\d{0,2}\.000", text)):
            raise ValueError(
                f"{where} {number}: {text!r:.200} is not an index. Write one whole number to a line, in plain digits, "
                "with at most one header line and no other column. Begin a comment with #."
            )
        found.append(_whole(decimal.Decimal(text), f"{where} {number}"))
    return Indices(found)


def _is_scalar_array(item: Any) -> bool:
    return getattr(item, "shape", None) == () and hasattr(item, "item") and not isinstance(item, np.datetime64)


def _whole(number: Any, where: str) -> int:
    try:
        whole = int(number)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{where}: {number} is not an index. Remove the missing values.") from None
    if whole != number or whole < 0:
        raise ValueError(f"{where}: {number} is not an index. An index is a whole number, counted from 0.")
    return whole
