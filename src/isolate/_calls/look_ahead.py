"""Loads the samples of a batch in one round trip, when torch's fetch loop asks for them one by one.

That changes nothing only if no code of the user's runs between them. So the stack must have nothing but torch's own
methods between the loop and the decorator, and the dataset's classes must show that the next samples go the same way.
"""

from __future__ import annotations

import bisect
import itertools
import operator
import sys
import threading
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

#: A call that was made ahead: a Sandboxed and its dataset, the index, and the result.
_Made = tuple[tuple[Any, Any], Any, Any]

_tokens_of = operator.attrgetter("tokens")
_MAX_SERIES = 1024
#: The name under which the loop's frame holds its _LookAhead, so that the two end together.
_LOCAL = "isolate look-ahead"
#: By id(), since the hash of code is slow: whether it is the loop's, and does not only pass an index on.
_is_loop: dict[int, bool] = {}
_codes: list[CodeType] = []
_has_torchs_code = False


class _Waiting(threading.local):
    """The results that the loop is about to ask for, and the frame from which it has asked last."""

    #: Last first.
    results: list[_Made] | None = None
    frame: FrameType | None = None


waiting = _Waiting()


def passes_index_on(function: Function) -> Function:
    """Says that it calls the next `__getitem__` exactly once, and no code of the user's."""
    _note(function.__code__, is_loop=False)
    return function


def call_ahead(call: BoundCall, index: Any, caller: FrameType | None) -> Any:
    """As `call.call((index,), {})`, for a `__getitem__` that is called from this frame."""
    frame, waiting.results, waiting.frame = caller, None, None
    if _has_torchs_code or ("torch.utils.data._utils.fetch" in sys.modules and _note_torchs_code()):
        while frame and (is_loop := _is_loop.get(id(frame.f_code))) is False:
            frame = frame.f_back
        if frame and is_loop:
            variables = frame.f_locals
            if (ahead := variables.get(_LOCAL)) is None:
                ahead = variables[_LOCAL] = _LookAhead(frame)
            return ahead.call(call, index, caller)
    return call.call((index,), {})


class _LookAhead:
    """For one batch."""

    def __init__(self, loop: FrameType) -> None:
        #: Of each sample: the dataset that it is loaded from, and its index there.
        self._parts, self._indices = _route_of(loop)
        #: The first sample that has not been loaded.
        self._position = 0
        #: As `_Waiting.results`. The last call that was made is kept apart, with its first attempt.
        self._results: list[_Made] = []
        self._last: _Made | None = None
        self._limit = _MAX_SERIES

    def call(self, call: BoundCall, index: Any, caller: FrameType | None) -> Any:
        if not (self._last or self._make_series(call, index)):
            return call.call((index,), {})
        if is_last := not self._results:
            self._results, self._last = [self._last], None  # type: ignore[list-item]
        (function, dataset), expected, result = self._results.pop()
        if function.bound_to(dataset) is not call or not _is_same(expected, index):
            self._give_up(call)
            return call.call((index,), {})
        if is_last:
            return call.finish(result, (index,), {})
        waiting.results, waiting.frame = self._results, caller
        return result

    def _make_series(self, first: BoundCall, index: Any) -> bool:
        """False if the sample must go alone."""
        parts, at = self._parts, self._position
        while at < len(parts) and _method_of(parts[at]) is None:  # The loop has loaded those without us.
            at += 1
        if not (at < len(parts) and _call_of(parts[at]) is first and _is_same(self._indices[at], index)):
            parts.clear()
            return False
        self._position = at + 1
        if not first.can_follow(first):
            return False
        parts, indices = parts[at : at + self._limit], self._indices[at : at + self._limit]
        if len(calls := _calls_in_a_row(parts, indices, first)) < 2:
            return False
        del indices[len(calls) :]
        tokens = list(map(_tokens_of, calls))
        series = Series(tokens, indices, lambda at: calls[at].request_for(indices[at]), [])
        last = first.try_once(CALL, (index,), {}, series=series)
        targets = {call: call.function_and_dataset for call in {*calls}}
        made = list(zip(map(targets.__getitem__, calls), indices, [*series.values, last], strict=False))
        self._last, self._results = made.pop(), made[::-1]
        for call in targets:
            call.history.extend(itertools.compress(indices, map(operator.is_, calls, [call] * len(made))))
        self._position += len(series.values)
        # If each sample prints, each ends its series, and would send the whole batch again.
        self._limit = min(8 * (len(series.values) + 1), _MAX_SERIES)
        return True

    def _give_up(self, call: BoundCall) -> None:
        self._parts.clear()
        self._results, self._last = [], None
        name = type(call.bad_samples.dataset).__name__
        warn_once(
            ("indices changed", name),
            f"the indices of a batch of {name} were changed while it was being loaded. It has the samples of the new "
            "indices, but those of the old ones were loaded too, and have made their random draws.",
        )


def _calls_in_a_row(parts: list[Any], indices: list[Any], first: BoundCall) -> list[BoundCall]:
    """Those of the first samples, as far as they can go in one series."""
    if all(map(operator.is_, parts, itertools.repeat(parts[0]))):
        return [first] * first.count_unknown(indices)
    keys = list(map(id, parts))
    calls: dict[int, Any] = {}
    count = len(keys)
    for key, part in dict(zip(keys, parts, strict=True)).items():
        call = calls[key] = _call_of(part)
        if not (call is first or (call and call.can_follow(first))):
            count = min(count, keys.index(key))
            break
        if call.may_know:
            places = [at for at, one in enumerate(keys) if one == key]
            count = min([count, *places[call.count_unknown([indices[at] for at in places]) :]])
    return list(map(calls.__getitem__, keys[:count]))


def _route_of(loop: FrameType) -> tuple[list[Any], list[Any]]:
    fetched = _torch_internals.batch_being_fetched(loop)
    try:
        parts, indices = _locate_all(*fetched) if fetched and _torch_internals.fetch_loop() else ([], [])
    except (LookupError, TypeError, ValueError):  # torch will meet the same error at its sample.
        return [], []
    return (parts, indices) if {*map(type, indices)} <= {int, str} or all(map(_is_number, indices)) else ([], [])


def _locate_all(dataset: Any, indices: list[Any]) -> tuple[list[Any], list[Any]]:
    """Where each index leads, as far as that can be told without running the user's code."""
    if is_subset(dataset) and type(dataset.indices).__module__ in ("builtins", "numpy", "torch"):
        return _locate_all(dataset.dataset, [dataset.indices[index] for index in indices])
    if is_subset(dataset) or not (parts := inner_datasets(dataset)):
        return [dataset] * len(indices), indices
    ends = dataset.cumulative_sizes
    located: tuple[list[Any], list[Any]] = [], []
    for index in (index + ends[-1] if index < 0 else index for index in indices):
        at = bisect.bisect_right(ends, index)
        part, inner = parts[at], index - ends[at - 1] if at else index
        if inner_datasets(part):
            (part,), (inner,) = _locate_all(part, [inner])
        located[0].append(part)
        located[1].append(inner)
    return located


def _method_of(dataset: Any) -> Any:
    """The Sandboxed that `dataset[index]` leads straight to. A wrapper in C, such as a cache, shows in no frame."""
    methods = dataset._isolate_methods if unwrap(dataset) is not dataset else None
    method = methods.get("__getitem__") if methods else method_of(type(dataset), "__getitem__")
    return method if hasattr(type(method), "bound_to") else None


def _call_of(dataset: Any) -> BoundCall | None:
    method = _method_of(dataset)
    return method and method.bound_to(unwrap(dataset))  # type: ignore[no-any-return]


def _is_number(index: Any) -> bool:
    return isinstance(index, int | np.integer) or (type(index) is sys.modules["torch"].Tensor and not index.ndim)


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
