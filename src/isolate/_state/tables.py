"""Nodes that bind keys to objects: attributes, globals, dicts and lists. They are compared and sent key by key."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterable
from types import MemberDescriptorType
from typing import Any, NamedTuple

from isolate._state.clear_detector import ClearDetector, clear_detector_for
from isolate._state.hooks import unhooked
from isolate._state.nodes import ATTRIBUTES, DICT, KEYS, LIST, UNBOUND, WHOLE, Node, is_scalar

#: Larger lists and dicts are compared by a checksum.
MAX_TABLE = 1024


class Table(Node):
    """`live` is the object that holds the entries, and `known` is a copy of them as of the last `remember()`."""

    kind: int = KEYS
    holds_objects = True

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

    def get(self, key: Any) -> Any:
        return dict.get(self.live, key, UNBOUND)

    def put(self, key: Any, value: Any) -> None:
        if value is UNBOUND:
            self.live.pop(key, None)
        else:
            self.live[key] = value

    def children(self) -> Iterable[tuple[Any, Any]]:
        return [(key, value) for key, value in self.known.items() if is_scalar(key) and not is_scalar(value)]

    def child(self, key: Any) -> Any:
        return self.live[key]

    def name_of(self, key: Any) -> str:
        return f"{self.path}.{key}"

    def remember(self) -> None:
        self._set_known(self.read())

    def delta(self) -> Any:
        return self._differences() or None

    def apply(self, delta: Any) -> None:
        for key, value in delta.items():
            self.put(key, value)
        self.remember()

    def changes(self) -> dict[Any, tuple[Any, Any]]:
        before = self.known
        return {key: (before.get(key, UNBOUND), new) for key, new in self._differences().items()}

    def changed_keys(self) -> list[Any]:
        now = self.read()
        return [key for key in {**self.known, **now} if self.known.get(key, UNBOUND) is not now.get(key, UNBOUND)]

    def was_overwritten(self, key: Any, expected: Any) -> bool:
        return self.get(key) is not expected

    def show(self, key: Any, value: Any) -> None:
        """In the caller: sets an entry in such a way that it does not count as the caller's change."""
        self.put(key, value)
        self.written.add(key)
        if value is UNBOUND and self.kind == DICT:
            self.known.pop(key, None)
        else:
            self.known[key] = value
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


class Container(Table):
    """A dict or list. The sandbox may use it as a cache, so the caller's clear() is sent even if its copy is empty."""

    def __init__(self, subject: Any) -> None:
        super().__init__(subject, subject)
        self._clear_detector: ClearDetector = clear_detector_for(subject)
        self._clear_count = b""
        self._was_cleared()

    def name_of(self, key: Any) -> str:
        return self.path

    def path_to(self, key: Any) -> str:
        return f"{self.path}[{key!r}]"

    def start_reporting(self) -> None:
        del self.probes[1:]
        self.remember()

    def clear_count(self) -> bytes:
        return self._clear_detector.clear_count()

    def was_overwritten(self, key: Any, expected: Any) -> bool:
        if self.clear_count() != self._clear_count:
            return True
        return bool(self.changed_keys()) if key is WHOLE else super().was_overwritten(key, expected)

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
            self.kind = self.probes[0][0] = DICT
        if self.kind == KEYS:
            self.known.update(changes)
        super().apply(changes)
        for key in order or ():
            if key in self.live:
                self.live[key] = self.live.pop(key)

    def changes(self) -> dict[Any, tuple[Any, Any]]:
        return super().changes() or {WHOLE: (UNBOUND, self.live)}  # Only the order has changed.

    def ignore_new_keys(self, latest: Iterable[Any]) -> None:
        """In the sandbox, where a cache may grow to any size."""
        self.kind = self.probes[0][0] = KEYS
        for key in latest:
            self.known.pop(key, None)
        self.remember()


class List(Container):
    kind = LIST

    def __init__(self, subject: list[Any]) -> None:
        super().__init__(subject)
        self.cost = 1 + len(subject) // 8
        self._was_resized = False

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(list.copy(self.live)))

    def copy(self) -> list[Any]:
        return list.copy(self.live)

    def get(self, key: Any) -> Any:
        return list.__getitem__(self.live, key) if key < len(self.live) else UNBOUND

    def put(self, key: Any, value: Any) -> None:
        self.live[slice(None) if key is WHOLE else key] = value

    def delta(self) -> Any:
        length = len(self.known)
        changes = self._differences()
        whole = self._was_cleared() or len(self.known) != length
        return list(self.known.values()) if whole else changes or None

    def apply(self, delta: Any) -> None:
        if isinstance(delta, list):
            self.live[:], self._was_resized = delta, False
        super().apply({} if isinstance(delta, list) else delta)

    def changes(self) -> dict[Any, tuple[Any, Any]]:
        self._was_resized |= len(self.live) != len(self.known)
        if not self._was_resized:
            return super().changes()
        self.remember()
        return {WHOLE: (self.live, self.live)}


class Namespace(NamedTuple):
    """Some of a module's globals."""

    variables: dict[str, Any]
    names: tuple[str, ...]
    #: The id() of the function that reads them. A function that was pickled by value has its own copy of its globals.
    reader: int


class Globals(Table):
    def __init__(self, subject: Namespace) -> None:
        super().__init__(subject, subject.variables, subject.names)

    def part(self, key: Any = WHOLE) -> Any:
        return id(self.live), key

    def parts(self) -> Iterable[Any]:
        return map(self.part, self.known)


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
        return [*((key, unhooked(value)) for key, value in super().children()), *enumerate(self.subject.__bases__)]

    def child(self, key: Any) -> Any:
        return self.subject.__bases__[key] if isinstance(key, int) else unhooked(self.live[key])


class Slots(Table):
    """An instance's slots, or a closure's cell."""

    kind = ATTRIBUTES

    def __init__(self, subject: Any) -> None:
        super().__init__(subject, subject, slot_names(type(subject)) or ["cell_contents"])

    def read(self) -> dict[Any, Any]:
        return {name: self.child(name) for name in self.known}

    def child(self, key: Any) -> Any:
        try:
            return object.__getattribute__(self.live, key)
        except (AttributeError, ValueError):
            return UNBOUND

    get = child

    def name_of(self, key: Any) -> str:
        return self.path if key == "cell_contents" else super().name_of(key)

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
