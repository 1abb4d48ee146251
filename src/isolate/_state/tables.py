"""Nodes that bind keys to objects: attributes, globals, dicts and lists. They are compared and sent key by key."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterable
from types import MemberDescriptorType
from typing import Any, NamedTuple

from isolate._state.clear_detector import ClearDetector, clear_detector_for
from isolate._state.nodes import ATTRIBUTES, DICT, KEYS, LIST, UNBOUND, Node, is_scalar

#: Larger lists and dicts are compared by a checksum, and the objects in them are not watched.
MAX_TABLE = 1024


class Table(Node):
    """`live` is the object that holds the entries, and `known` is a copy of them as of the last `remember()`."""

    kind: int = KEYS
    holds_objects = has_reports = True

    def __init__(self, subject: Any, live: Any, keys: Iterable[Any] = ()) -> None:
        super().__init__(subject)
        self.live = live
        self.known: dict[Any, Any] = dict.fromkeys(keys)
        #: The keys that a sandbox has changed.
        self.written: set[Any] = set()
        self.probes = [[self.kind, live, (), (), self]]
        self.remember()
        self.cost = 1 + len(self.known) * (2 if self.kind in (KEYS, ATTRIBUTES) else 1)

    def read(self) -> dict[Any, Any]:
        return {key: self.live.get(key, UNBOUND) for key in self.known}

    def put(self, key: Any, value: Any) -> None:
        if value is UNBOUND:
            self.live.pop(key, None)
        else:
            self.live[key] = value

    def children(self) -> Iterable[tuple[Any, Any]]:
        return [(key, value) for key, value in self.known.items() if is_scalar(key) and not is_scalar(value)]

    def child(self, key: Any) -> Any:
        return self.live[key]

    def remember(self) -> None:
        self._set_known(self.read())

    def delta(self) -> Any:
        return self._differences() or None

    def apply(self, delta: Any) -> None:
        for key, value in delta.items():
            self.put(key, value)
        self.remember()

    def report(self) -> Any:
        before = self.known
        return self._scalar_changes(self._differences(), before) or None

    def apply_report(self, report: Any) -> None:
        now = self.read()
        for key, value in report.items():
            # If another thread has changed the entry during the call, that change wins, and goes to the sandbox.
            if (key in self.known or self.kind == DICT) and now.get(key, UNBOUND) is self.known.get(key, UNBOUND):
                self.put(key, value)
                self.known[key] = value
                self.written.add(key)
        self._set_known(self.known)

    def summary(self) -> Any:
        named = [(repr(key), value) for key, value in self.known.items() if is_scalar(key)]
        return {key: repr(value) if is_scalar(value) else type(value).__name__ for key, value in named}

    def _set_known(self, known: dict[Any, Any]) -> None:
        self.known = known
        for probe in self.probes[:1]:
            probe[2:4] = tuple(known), tuple(known.values())

    def _differences(self) -> dict[Any, Any]:
        before = self.known
        self.remember()
        changes = {key: value for key, value in self.known.items() if before.get(key, UNBOUND) is not value}
        changes.update({key: UNBOUND for key in before if key not in self.known})
        return changes

    @staticmethod
    def _scalar_changes(changes: dict[Any, Any], before: dict[Any, Any]) -> dict[Any, Any]:
        """Booleans are left out: `have[index] = True` describes a cached row, which the next sandbox would not have."""
        return {
            key: new
            for key, new in changes.items()
            if is_scalar(new) and not isinstance(new, bool) and is_scalar(before.get(key, UNBOUND))
        }


class Container(Table):
    """A dict or list. The sandbox may use it as a cache, so the caller's clear() is sent even if its copy is empty."""

    def __init__(self, subject: Any) -> None:
        super().__init__(subject, subject)
        self._clear_detector: ClearDetector = clear_detector_for(subject)
        self._clear_count = b""
        self._was_cleared()

    def start_reporting(self) -> None:
        del self.probes[1:]
        self.remember()

    def _was_cleared(self) -> bool:
        before, self._clear_count = self._clear_count, self._clear_detector.clear_count()
        extra = [] if self.known else self._clear_detector.probes(self, self._clear_count)
        # The probes are changed in place, since a View holds these very lists until the container's keys change.
        if len(self.probes) - 1 == len(extra):
            for probe, renewed in zip(self.probes[1:], extra, strict=True):
                probe[:] = renewed
        else:
            self.probes[1:] = extra
        return before != self._clear_count


class Dict(Container):
    kind = DICT

    def read(self) -> dict[Any, Any]:
        return dict(dict.items(self.live)) if self.kind == DICT else super().read()

    def delta(self) -> Any:
        before = list(self.known)
        changes = self._differences()
        if self._was_cleared():
            return self.known, None
        expected = [key for key in before if key in self.known]
        reordered = expected != list(self.known)[: len(expected)]
        return (changes, list(self.known) if reordered else []) if changes or reordered else None

    def apply(self, delta: Any) -> None:
        changes, order = delta
        if order is None:
            self.live.clear()
        if self.kind == KEYS:
            self.known.update(changes)
        super().apply(changes)
        for key in order or ():
            if key in self.live:
                self.live[key] = self.live.pop(key)

    def start_reporting(self) -> None:
        """The sandbox watches only the keys that the caller has, since a cache may grow to any size."""
        self.kind = self.probes[0][0] = KEYS
        self.known = {key: value for key, value in self.known.items() if is_scalar(value)}
        super().start_reporting()


class List(Container):
    kind = LIST

    def __init__(self, subject: list[Any]) -> None:
        super().__init__(subject)
        self.cost = 1 + len(subject) // 8

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(list.copy(self.live)))

    def put(self, key: Any, value: Any) -> None:
        self.live[key] = value

    def delta(self) -> Any:
        length = len(self.known)
        changes = self._differences()
        whole = self._was_cleared() or len(self.known) != length
        return list(self.known.values()) if whole else changes or None

    def apply(self, delta: Any) -> None:
        if isinstance(delta, list):
            self.live[:] = delta
        super().apply({} if isinstance(delta, list) else delta)

    def report(self) -> Any:
        if len(self.live) == len(self.known):
            return super().report()
        self.probes[0][:4] = KEYS, {}, (), ()  # The sandbox has resized the list, so it is no longer reported.
        self.probes = []
        return None


class Namespace(NamedTuple):
    """Some of a module's globals."""

    variables: dict[str, Any]
    names: tuple[str, ...]
    #: The id() of the function that reads them. A function that was pickled by value has its own copy of its globals.
    reader: int


class Globals(Table):
    def __init__(self, subject: Namespace) -> None:
        super().__init__(subject, subject.variables, subject.names)

    def report(self) -> Any:
        before = self.known
        changes = self._differences()
        # A scalar that changes along with an object may describe that object, so both stay in the sandbox.
        return self._scalar_changes(changes, before) or None if all(map(is_scalar, changes.values())) else None


class ClassAttributes(Globals):
    def __init__(self, subject: type) -> None:
        (variables,) = gc.get_referents(vars(subject))  # the dict behind the read-only view
        names = [name for name in variables if not name.startswith(("__", "_abc")) or name in _SAMPLE_METHODS]
        Table.__init__(self, subject, variables, names)

    def put(self, key: Any, value: Any) -> None:
        if value is not UNBOUND:
            setattr(self.subject, key, value)
        elif key in self.live:
            delattr(self.subject, key)

    def children(self) -> Iterable[tuple[Any, Any]]:
        return [*super().children(), *enumerate(self.subject.__bases__)]

    def child(self, key: Any) -> Any:
        return self.subject.__bases__[key] if isinstance(key, int) else self.live[key]


class Slots(Globals):
    """An instance's slots, or a closure's cell."""

    kind = ATTRIBUTES

    def __init__(self, subject: Any) -> None:
        Table.__init__(self, subject, subject, slot_names(type(subject)) or ["cell_contents"])

    def read(self) -> dict[Any, Any]:
        return {name: self.child(name) for name in self.known}

    def child(self, key: Any) -> Any:
        try:
            return object.__getattribute__(self.live, key)
        except (AttributeError, ValueError):
            return UNBOUND

    def put(self, key: Any, value: Any) -> None:
        if value is not UNBOUND:
            object.__setattr__(self.live, key, value)
        else:
            with contextlib.suppress(AttributeError):
                object.__delattr__(self.live, key)


_SAMPLE_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__")


def slot_names(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    ]
