"""Makes the calls for the next samples of a batch in one round trip, and keeps the results until they are due."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from isolate._calls.bound_call import BoundCall
from isolate._supervise.call_handler import CALL
from isolate._supervise.request import Series
from isolate._supervise.run_log import warn_once
from isolate._supervise.subsets import inner_datasets, is_subset, part_at

#: A call that was made ahead: its BoundCall, its index, and its result.
Made = tuple[BoundCall, Any, Any]

_MAX_SERIES = 1024
_tokens_of = operator.attrgetter("tokens")


class LookAhead:
    """For `dataset[index]` with each of the indices in turn, and no code of the user's in between.

    `call_of(part)` gives the BoundCall that a part's samples come through. It is None for a part that is loaded in
    another way, which is the user's code, and may be None until a part has had a call.
    """

    def __init__(self, dataset: Any, indices: list[Any], call_of: Callable[[Any], BoundCall | None]) -> None:
        #: Of each sample: the dataset that it is loaded from, and its index there.
        self._parts, self._indices = _route_of(dataset, indices)
        self._call_of = call_of
        #: The first sample that has not been loaded.
        self._position = 0
        #: Last first. Its user may take one from the end, in place of `call()`.
        self.results: list[Made] = []
        #: The last call of the series, with its first attempt in place of a result.
        self._last: Made | None = None
        self._limit = _MAX_SERIES

    def call(self, call: BoundCall, index: Any) -> Any:
        """As `call.call((index,), {})`."""
        if not (self._last or self._make_series(call, index)):
            return call.call((index,), {})
        if is_last := not self.results:
            self.results, self._last = [self._last], None  # type: ignore[list-item]
        expected_call, expected, result = self.results.pop()
        if expected_call is not call or not (expected is index or _is_same(expected, index)):
            self._give_up(call)
            return call.call((index,), {})
        return call.finish(result, (index,), {}) if is_last else result

    def _make_series(self, first: BoundCall, index: Any) -> bool:
        """False if the sample must go alone."""
        parts, at, call = self._parts, self._position, None
        while at < len(parts) and (call := self._call_of(parts[at])) is None:  # Those have been loaded without us.
            at += 1
        if call is not first or not _is_same(self._indices[at], index):
            parts.clear()
            return False
        self._position = at + 1
        if not first.can_follow(first):
            return False
        indices = self._indices[at : at + self._limit]
        if len(calls := self._calls_in_a_row(parts[at : at + self._limit], indices, first)) < 2:
            return False
        del indices[len(calls) :]
        series = Series(list(map(_tokens_of, calls)), indices, lambda at: calls[at].request_for(indices[at]), [])
        last = first.try_once(CALL, (index,), {}, series=series)
        count = len(series.values)
        self.results, self._last = (
            list(zip(calls, indices, series.values, strict=False)),
            (calls[count], indices[count], last),
        )
        self.results.reverse()
        for call in {*calls}:
            call.history.extend(itertools.compress(indices, map(operator.is_, calls, itertools.repeat(call, count))))
        self._position += count
        # If each sample prints, each ends its series, and would send the whole batch again.
        self._limit = min(8 * (count + 1), _MAX_SERIES)
        return True

    def _calls_in_a_row(self, parts: list[Any], indices: list[Any], first: BoundCall) -> list[BoundCall]:
        """Those of the first samples, as far as they can go in one series."""
        if all(map(operator.is_, parts, itertools.repeat(parts[0]))):
            return [first] * first.count_unknown(indices)
        keys = list(map(id, parts))
        calls: dict[int, Any] = {}
        count = len(keys)
        for key, part in dict(zip(keys, parts, strict=True)).items():
            call = calls[key] = self._call_of(part)
            if not (call is first or (call and call.can_follow(first))):
                count = min(count, keys.index(key))
                break
            if call.may_know:
                places = [at for at, one in enumerate(keys) if one == key]
                count = min([count, *places[call.count_unknown([indices[at] for at in places]) :]])
        return list(map(calls.__getitem__, keys[:count]))

    def _give_up(self, call: BoundCall) -> None:
        self._parts.clear()
        self.results, self._last = [], None
        name = type(call.bad_samples.dataset).__name__
        warn_once(
            ("indices changed", name),
            f"the indices of a batch of {name} were changed while it was being loaded. It has the samples of the new "
            "indices, but those of the old ones were loaded too, and have made their random draws.",
        )


def _route_of(dataset: Any, indices: list[Any]) -> tuple[list[Any], list[Any]]:
    try:
        parts, indices = _locate_all(dataset, indices)
    except (LookupError, TypeError, ValueError):  # The batch will meet the same error at its sample.
        return [], []
    return (parts, indices) if {*map(type, indices)} <= {int, str} or all(map(_is_number, indices)) else ([], [])


def _locate_all(dataset: Any, indices: list[Any]) -> tuple[list[Any], list[Any]]:
    """Where each index leads, as far as that can be told without running the user's code."""
    if is_subset(dataset) and type(dataset.indices).__module__ in ("builtins", "numpy", "torch"):
        return _locate_all(dataset.dataset, [dataset.indices[index] for index in indices])
    if is_subset(dataset) or not inner_datasets(dataset):
        return [dataset] * len(indices), indices
    located: tuple[list[Any], list[Any]] = [], []
    for index in indices:
        part, inner = part_at(dataset, index + len(dataset) if index < 0 else index)
        if inner_datasets(part):
            (part,), (inner,) = _locate_all(part, [inner])
        located[0].append(part)
        located[1].append(inner)
    return located


def _is_number(index: Any) -> bool:
    return isinstance(index, int | np.integer) or (type(index) is sys.modules["torch"].Tensor and not index.ndim)


def _is_same(expected: Any, index: Any) -> bool:
    return type(expected) is type(index) and bool(expected == index)
