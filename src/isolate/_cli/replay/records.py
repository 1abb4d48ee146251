"""Tells whether a dataset holds a report's record, at the report's index or, after a shuffle or a split, at another."""

from __future__ import annotations

import re
import time
from typing import Any, NamedTuple

from isolate._diagnosis.failure import Failure
from isolate._supervise.fingerprint import index_key, length_of, record_mark
from isolate._supervise.subsets import unwrap

_SEARCH_SECONDS = 20
#: More samples than this have one mark only if the lists hold something else than records, such as labels.
_MAX_MATCHES = 8


class Whereabouts(NamedTuple):
    #: The indices that hold the record, if the dataset differs from the report's.
    moved_to: tuple[int, ...] = ()
    #: Why the record cannot be found.
    lost: str | None = None


def difference(dataset: Any, failure: Failure) -> str | None:
    recipe, dataset = failure.recipe, unwrap(dataset)
    if "length" in recipe and (length := length_of(dataset)) != recipe["length"]:
        return f"it has {length} samples, and the report's had {recipe['length']}"
    if "record" in recipe and record_mark(dataset, failure.index) != recipe["record"]:
        return f"index {failure.index} holds another record than it did"
    return None


def position_in_stream(failure: Failure) -> int:
    """How many items or batches the process had given. Only the remarks of a report hold that."""
    given = re.search(r"had given (\d{1,15}) (batch|item)", " ".join(failure.remarks))
    return int(given[1]) if given else 0


def find_record(dataset: Any, failure: Failure) -> Whereabouts:
    how, dataset, wanted = difference(dataset, failure), unwrap(dataset), failure.recipe.get("record")
    if how is None:
        return Whereabouts()
    has_no_lists = wanted in (None, record_mark(None, None))
    if has_no_lists or failure.recipe.get("method", "__getitem__") != "__getitem__":
        return Whereabouts(lost=how)
    found: list[int] = []
    deadline, where = time.monotonic() + _SEARCH_SECONDS, "at no index"
    for index in range(length_of(dataset) or 0):
        if record_mark(dataset, index) == wanted:
            found.append(index)
        if len(found) > _MAX_MATCHES:
            return Whereabouts(lost=f"{how}, and its lists do not tell that sample from others")
        if time.monotonic() > deadline:
            where = f"not among the first {index + 1}, where the search stopped"
            break
    if found == [index_key(failure.index)]:  # Only the length differs.
        return Whereabouts()
    return Whereabouts(tuple(found), None if found else f"{how}, and the report's record is {where}")
