"""A dataset's state_dict() and load_state_dict() follow its samples into the sandbox, where its position is."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from isolate._calls.streams import latest_pass
from isolate._state import handover
from isolate._state.targets import by_address
from isolate._state.walk import declare_wrapper
from isolate._supervise.recorder import STATE_METHODS
from isolate._supervise.thread_slots import this_thread


def call_state_method(dataset: Any, name: str, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`own` is the method of the caller's dataset. That answers until a sandbox has served, and loads every state."""
    target = by_address.get(id(dataset))
    if target is None or _is_module(type(dataset)):
        return own(*args, **kwargs)
    stream = latest_pass(target)
    calls = [call for call in list(this_thread.calls.values()) if call.indexes(target)]
    if name == "state_dict":
        holder = stream or next((call for call in calls if call.is_running), calls[0] if calls else None)
        if holder:
            return holder.call_state_method(name, args, kwargs)
        handover.hand_over((), target.token)  # Another thread's sandbox may have served.
        return own(*args, **kwargs)
    running = next((call for call in calls if call.is_running), None)
    # A load_state_dict() may take its argument apart.
    given: Any = copy.deepcopy((args, kwargs)) if stream or running else None
    result = own(*args, **kwargs)
    handover.accept_overwritten(target.token)
    if stream:
        stream.load_state_dict(*given)
    if running:
        running.call_state_method(name, *given)
    return result


def forward_state_methods(kind: type) -> None:
    """For a class with a sandboxed method. It gains no method that it lacks."""
    for name in () if _is_module(kind) else STATE_METHODS:
        method = inspect.getattr_static(kind, name, None)
        if inspect.isfunction(method):
            with contextlib.suppress(TypeError, AttributeError):  # The class cannot be changed.
                setattr(kind, name, _Forwarded(kind, name, method))


class _Forwarded:
    """Replaces a class's state_dict or load_state_dict. Stored pickles may name this class."""

    def __init__(self, owner: type, name: str, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.owner, self.name, self.function = owner, name, function
        self.is_inherited = name not in vars(owner)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
        own = functools.partial(self.function, dataset)
        if self.is_inherited:  # A subclass may put another base in between.
            own = getattr(super(self.owner, dataset), self.name)
        if inspect.getattr_static(type(dataset), self.name, None) is not self:  # An override has called super().
            return own(*args, **kwargs)
        return call_state_method(dataset, self.name, own, *args, **kwargs)


def _is_module(kind: type) -> bool:
    """The state of a torch.nn.Module is its weights, which the caller has, and it is written into an argument."""
    return issubclass(kind, getattr(sys.modules.get("torch.nn"), "Module", ()))


declare_wrapper(_Forwarded, "function")
