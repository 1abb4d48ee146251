"""Replaces attributes of other people's classes, and puts them back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any


class Patches:
    def __init__(self) -> None:
        #: By class and name: ours, and what the class itself had before, if anything.
        self._made: dict[tuple[type, str], tuple[Any, Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._made)

    def has(self, kind: type, name: str) -> bool:
        return (kind, name) in self._made

    def set(self, kind: type, name: str, value: Any) -> None:
        before = vars(kind).get(name)
        with contextlib.suppress(TypeError, AttributeError):  # The class cannot be changed.
            setattr(kind, name, value)
            self._made[kind, name] = value, before

    def wrap(self, kind: Any, name: str, around: Callable[..., Any]) -> None:
        """`around(call, self, *args, **kwargs)` takes the method's place, and `call()` is the call that was made."""
        own = vars(kind).get(name)

        @functools.wraps(getattr(kind, name))
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            bound = own.__get__(self, type(self)) if own else getattr(super(kind, self), name)
            return around(functools.partial(bound, *args, **kwargs), self, *args, **kwargs)

        self.set(kind, name, method)

    def undo(self) -> None:
        """Ours stays where someone has since put theirs on top, and so must be harmless from now on."""
        while self._made:
            (kind, name), (ours, before) = self._made.popitem()
            if vars(kind).get(name) is ours:
                delattr(kind, name) if before is None else setattr(kind, name, before)
