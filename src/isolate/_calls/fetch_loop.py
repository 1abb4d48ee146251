"""Tells when the decorator is called by torch's loop over a batch, with no code of the user's in between.

It may then look ahead. The stack shows that of the present sample, and the datasets' classes show it of the next ones.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

import numpy as np

from isolate import _torch_internals
from isolate._calls.bound_call import BoundCall
from isolate._calls.look_ahead import LookAhead, Made
from isolate._state.origins import method_of
from isolate._supervise.subsets import unwrap

Function = TypeVar("Function", bound=Callable[..., Any])

#: The name under which the loop's frame holds its LookAhead, so that the two end together.
_LOCAL = "isolate look-ahead"
#: By id(), since the hash of code is slow: whether it is the loop's, and does not only pass an index on.
_is_loop: dict[int, bool] = {}
_codes: list[CodeType] = []
_has_torchs_code = False


class _Waiting(threading.local):
    #: The frame from which the loop has asked last, and the results that it is about to ask for.
    results: tuple[FrameType | None, list[Made]] | None = None


waiting = _Waiting()


def passes_index_on(function: Function) -> Function:
    """Says that it calls the next `__getitem__` exactly once, and no code of the user's."""
    _note(function.__code__, is_loop=False)
    return function


def call_from(caller: FrameType | None, call: BoundCall, index: Any) -> Any:
    """As `call.call((index,), {})`, for a `__getitem__` that is called from this frame."""
    waiting.results, frame = None, caller
    if _has_torchs_code or ("torch.utils.data._utils.fetch" in sys.modules and _note_torchs_code()):
        while frame and (is_loop := _is_loop.get(id(frame.f_code))) is False:
            frame = frame.f_back
        if frame and is_loop and (ahead := frame.f_locals.get(_LOCAL) or _begin_batch(frame)):
            result = ahead.call(call, index)
            waiting.results = (caller, ahead.results) if ahead.results else None
            return result
    return call.call((index,), {})


def _begin_batch(loop: FrameType) -> LookAhead | None:
    if not ((fetched := _torch_internals.batch_being_fetched(loop)) and _torch_internals.fetch_loop()):
        return None
    dataset, batch = fetched
    # Going through any other kind may run the user's code.
    kinds = list, tuple, range, np.ndarray, sys.modules["torch"].Tensor
    is_plain = any(getattr(type(batch), "__iter__", None) is kind.__iter__ for kind in kinds)
    ahead = loop.f_locals[_LOCAL] = LookAhead(dataset, list(batch) if is_plain else [], _call_of)
    return ahead


def _call_of(dataset: Any) -> BoundCall | None:
    """If `dataset[index]` leads straight to a sandbox. A wrapper in C, such as a cache, shows in no frame."""
    original = unwrap(dataset)
    method = (
        method_of(type(dataset), "__getitem__") if original is dataset else dataset._isolate_methods.get("__getitem__")
    )
    return method.bound_to(original) if hasattr(type(method), "bound_to") else None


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
