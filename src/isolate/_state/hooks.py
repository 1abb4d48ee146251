"""Replacements for methods of a user's class, which tell of what comparing its instances cannot show."""

from __future__ import annotations

import contextlib
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any, ClassVar


class Hook:
    """Replaces a method of a user's class, and tells the listeners of each call."""

    method: str
    listeners: ClassVar[list[Callable[..., None]]]

    def __init__(self, owner: type) -> None:
        self.owner = owner
        self.original = vars(owner).get(self.method)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)  # type: ignore[arg-type]

    def __reduce__(self) -> Any:
        """A class that is pickled by value takes along the method that this has replaced."""
        return operator.getitem, ([self.original or getattr(super(self.owner, self.owner), self.method)], 0)

    @classmethod
    def install(cls, kind: type) -> None:
        if not isinstance(vars(kind).get(cls.method), cls):
            with contextlib.suppress(TypeError, AttributeError):  # A built-in class cannot be changed.
                setattr(kind, cls.method, cls(kind))

    def _replaced(self, instance: Any) -> Any:
        if self.original:
            return self.original.__get__(instance, type(instance))
        return getattr(super(self.owner, instance), self.method)


class AssignmentHook(Hook):
    """`dataset.order = None` must reach a sandbox even if it was None in the caller."""

    method = "__setattr__"
    listeners: ClassVar = []

    def __call__(self, instance: Any, name: str, value: Any) -> None:
        self._replaced(instance)(name, value)
        for listener in self.listeners:
            listener(instance, name, value)


class CopyHook(Hook):
    """A pickle or a copy must not take along half of what a sandbox has changed."""

    method = "__reduce_ex__"
    listeners: ClassVar = []

    def __call__(self, instance: Any, protocol: int) -> Any:
        for listener in self.listeners:
            listener(instance)
        return self._replaced(instance)(protocol)


class SampleHook(Hook):
    """The caller may load samples itself, from a dataset that it has also given to a loader or a proxy."""

    listeners: ClassVar = []

    def __call__(self, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        for listener in self.listeners:
            listener(instance)
        return self._replaced(instance)(*args, **kwargs)

    @classmethod
    def install_each(cls, kind: type) -> None:
        for hook in (_ItemHook, _ItemsHook, _IterationHook):
            method = inspect.getattr_static(kind, hook.method, None)
            is_abstract = getattr(method, "__qualname__", "") == "Dataset.__getitem__"
            if inspect.isfunction(method) and not (is_abstract or hasattr(method, "__wrapped__")):
                hook.install(kind)


class _ItemHook(SampleHook):
    method = "__getitem__"


class _ItemsHook(SampleHook):
    method = "__getitems__"


class _IterationHook(SampleHook):
    method = "__iter__"


def unhooked(member: Any) -> Any:
    return member.original if issubclass(type(member), Hook) else member
