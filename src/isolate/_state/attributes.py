"""The node for an instance's __dict__, and the hooks that tell of what comparing it cannot show."""

from __future__ import annotations

import contextlib
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from isolate._state import origins
from isolate._state.nodes import DICT, UNBOUND
from isolate._state.tables import Table

#: Is identical to no attribute's value, so an attribute that is remembered as this counts as changed.
_STALE = float("nan")


class Attributes(Table):
    kind = DICT

    def __init__(self, subject: Any) -> None:
        self._assigned: set[str] = set()
        self.subject_class: type = type(subject)
        self.is_opaque = origins.is_opaque(subject)
        super().__init__(subject, vars(subject))
        # A dataset from a pickle of format 1 lists the values that only described a sandbox of that time.
        for name, (own, shown) in self.live.get(_LIST_IN_FORMAT_1, {}).items():
            if repr(self.get(name)) == repr(shown):
                self.show(name, own)
        if _LIST_IN_FORMAT_1 in self.known:
            self.show(_LIST_IN_FORMAT_1, UNBOUND)

    def drop_subject(self) -> None:
        self.subject = None

    def read(self) -> dict[Any, Any]:
        return self.live.copy()  # type: ignore[no-any-return]

    def children(self) -> Iterable[tuple[Any, Any]]:
        named = list(super().children())
        if not self.writes_back:  # such as the dozen empty lists of hooks in each torch.nn.Module
            named = [(name, value) for name, value in named if not (str(name)[:1] == "_" and _is_empty(value))]
        return [*named, (type, self.subject_class)]

    def child(self, key: Any) -> Any:
        return self.subject_class if key is type else self.live[key]

    def mark_assigned(self, name: str) -> None:
        """The next delta will hold this attribute even if its value is unchanged. Any thread may call this."""
        self._assigned.add(name)
        self._force_mismatch()

    def delta(self) -> Any:
        assigned = [self._assigned.pop() for _ in range(len(self._assigned))]
        self.known.update(dict.fromkeys(assigned, _STALE))
        return super().delta()

    def _set_known(self, known: dict[Any, Any]) -> None:
        super()._set_known(known)
        if self._assigned:
            self._force_mismatch()

    def _force_mismatch(self) -> None:
        for probe in self.probes:
            probe[2] = ()


_LIST_IN_FORMAT_1 = "__isolate_borrowed__"


def _is_empty(value: Any) -> bool:
    return isinstance(value, dict | list | set) and not value


class _Hook:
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


class _Trap(_Hook):
    """`dataset.order = None` must reach a sandbox even if it was None in the caller. Stored pickles name this class."""

    method = "__setattr__"
    listeners: ClassVar = []

    def __call__(self, instance: Any, name: str, value: Any) -> None:
        self._replaced(instance)(name, value)
        for listener in self.listeners:
            listener(instance, name, value)


AssignmentHook = _Trap


class CopyHook(_Hook):
    """A pickle or a copy must not take along half of what a sandbox has changed."""

    method = "__reduce_ex__"
    listeners: ClassVar = []

    def __call__(self, instance: Any, protocol: int) -> Any:
        for listener in self.listeners:
            listener(instance)
        return self._replaced(instance)(protocol)
