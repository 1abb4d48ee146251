"""Loads the samples of a batch in one round trip, when torch's fetch loop asks for them one by one.

That changes nothing only if no code of the user's runs between them. So the stack must have nothing but torch's own
methods between the loop and the decorator, and the dataset's classes must show that the same holds for the next samples.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

import numpy as np

from isolate import _torch_internals
from isolate._calls.bound_call import BoundCall
from isolate._state.origins import method_of
from isolate._supervise.call_handler import CALL
from isolate._supervise.request import Series
from isolate._supervise.run_log import warn_once
from isolate._supervise.subsets import inner_datasets, is_subset, unwrap

Function = TypeVar("Function", bound=Callable[..., Any])

_MAX_SERIES = 1024
#: The name under which the loop's frame holds its LookAhead, so that the two end together.
_LOCAL = "isolate look-ahead"
#: By id(), since the hash of code is slow: whether it is the loop's, and does not only pass an index on.
_is_loop: dict[int, bool] = {}
_codes: list[CodeType] = []
_has_torchs_code = False


def passes_index_on(function: Function) -> Function:
    """Says that it calls the next `__getitem__` exactly once, and no code of the user's."""
    _note(function.__code__, is_loop=False)
    return function


def look_ahead_for(callee: FrameType) -> LookAhead | None:
    """That of the batch for which the function in this frame has been called directly, if there is one."""
    if not (_has_torchs_code or ("torch.utils.data._utils.fetch" in sys.modules and _note_torchs_code())):
        return None
    frame = callee.f_back
    while frame and (is_loop := _is_loop.get(id(frame.f_code))) is False:
        frame = frame.f_back
    if not (frame and is_loop):
        return None
    variables = frame.f_locals
    if (ahead := variables.get(_LOCAL)) is None:
        ahead = variables[_LOCAL] = LookAhead(frame)
    return ahead  # type: ignore[no-any-return]


class LookAhead:
    """For one batch."""

    def __init__(self, loop: FrameType) -> None:
        #: For each sample that is yet to be asked for and goes straight to a sandbox: its dataset, its index there,
        #: and how many other samples come before it.
        self._route = _route_of(loop)
        #: The calls that have been made ahead, with their indices and results. The last has its first attempt instead.
        self._made: collections.deque[tuple[BoundCall, Any, Any]] = collections.deque()
        self._limit = _MAX_SERIES

    def call(self, call: BoundCall, index: Any) -> Any:
        """As `call.call((index,), {})`."""
        made = self._made
        if not (made or self._make_series(call, index)):
            return call.call((index,), {})
        expected_call, expected, result = made.popleft()
        if expected_call is not call or not (expected is index or _is_same(expected, index)):
            self._give_up(call)
            return call.call((index,), {})
        if not made:
            return call.finish(result, (index,), {})
        call.history.append(index)
        return result

    def _make_series(self, first: BoundCall, index: Any) -> bool:
        """False if the sample must go alone."""
        route = self._route
        if not (route and _call_of(route[0][0]) is first and _is_same(route[0][1], index)):
            route.clear()
            return False
        calls, indices = self._next_calls(first)
        if len(calls) < 2:
            del route[0]
            return False
        series = Series([call.tokens for call in calls], indices, lambda at: calls[at].request_for(indices[at]), [])
        last = first.try_once(CALL, (index,), {}, series=series)
        self._made.extend(zip(calls, indices, [*series.values, last], strict=False))
        del route[: len(self._made)]
        # If each sample prints, each ends its series, and would send the whole batch again.
        self._limit = min(8 * len(self._made), _MAX_SERIES)
        return True

    def _next_calls(self, first: BoundCall) -> tuple[list[BoundCall], list[Any]]:
        datasets, indices, others = map(list, zip(*self._route[: self._limit], strict=True))
        count = bisect.bisect_right(others, others[0])
        keys = list(map(id, datasets[:count]))
        calls: dict[int, Any] = {}
        for key, dataset in dict(zip(keys, datasets, strict=False)).items():
            call = calls[key] = _call_of(dataset)
            if not (call and call.can_follow(first)):
                count = min(count, keys.index(key))
                break
            places = [at for at, one in enumerate(keys) if one == key] if call.may_know else []
            if (unknown := call.count_unknown([indices[at] for at in places])) < len(places):
                count = min(count, places[unknown])
        return list(map(calls.__getitem__, keys[:count])), indices[:count]

    def _give_up(self, call: BoundCall) -> None:
        self._route.clear()
        self._made.clear()
        name = type(call.bad_samples.dataset).__name__
        warn_once(
            ("indices changed", name),
            f"the indices of a batch of {name} were changed while it was being loaded. It has the samples of the new "
            "indices, but those of the old ones were loaded too, and have made their random draws.",
        )


def _route_of(loop: FrameType) -> list[tuple[Any, Any, int]]:
    fetched = _torch_internals.batch_being_fetched(loop)
    try:
        if not (fetched and _torch_internals.fetch_loop()):
            return []
        parts = _locate_all(*fetched)
    except (LookupError, TypeError, ValueError):  # torch will meet the same error at its sample.
        return []
    if not all(type(index) is int or _is_plain(index) for _, index in parts):
        return []
    is_direct = {key: _method_of(part) is not None for key, part in {id(part): part for part, _ in parts}.items()}
    others = itertools.accumulate(not is_direct[id(part)] for part, _ in parts)
    return [(part, index, count) for (part, index), count in zip(parts, others, strict=True) if is_direct[id(part)]]


def _locate_all(dataset: Any, indices: list[Any]) -> list[tuple[Any, Any]]:
    """Where each index leads, as far as that can be told without running the user's code."""
    if is_subset(dataset) and type(dataset.indices).__module__ in ("builtins", "numpy", "torch"):
        return _locate_all(dataset.dataset, [dataset.indices[index] for index in indices])
    if is_subset(dataset) or not (parts := inner_datasets(dataset)):
        return [(dataset, index) for index in indices]
    ends, located = dataset.cumulative_sizes, []
    for index in (index + ends[-1] if index < 0 else index for index in indices):
        at = bisect.bisect_right(ends, index)
        located += _locate_all(parts[at], [index - ends[at - 1] if at else index])
    return located


def _method_of(dataset: Any) -> Any:
    """The Sandboxed that `dataset[index]` leads straight to. A wrapper in C, such as a cache, shows in no frame."""
    methods = dataset._isolate_methods if unwrap(dataset) is not dataset else None
    method = methods.get("__getitem__") if methods else method_of(type(dataset), "__getitem__")
    return method if hasattr(type(method), "bound_to") else None


def _call_of(dataset: Any) -> BoundCall | None:
    method = _method_of(dataset)
    return method and method.bound_to(unwrap(dataset))  # type: ignore[no-any-return]


def _is_plain(index: Any) -> bool:
    return type(index) is str or isinstance(index, np.integer) or (type(index) is sys.modules["torch"].Tensor and not index.ndim)


def _is_same(expected: Any, index: Any) -> bool:
    return type(expected) is type(index) and bool(expected == index)


def _note(code: CodeType, is_loop: bool) -> None:
    _codes.append(code)
    _is_loop[id(code)] = is_loop
    for inner in code.co_consts:  # Before Python 3.12, a comprehension has a frame of its own.
        if isinstance(inner, CodeType):
            _note(inner, is_loop=False)


def _note_torchs_code() -> bool:
    global _has_torchs_code
    if found := _torch_internals.fetch_loop():
        _note(found[0].__code__, is_loop=True)
        for method in found[1]:
            passes_index_on(method)
        _has_torchs_code = True
    return _has_torchs_code
