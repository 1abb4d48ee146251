"""Nodes that bind keys to objects: attributes, globals, dicts and lists. They are compared and sent key by key."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterable
from types import MemberDescriptorType
from typing import Any, NamedTuple

from isolate.data.state.nodes import ATTRIBUTES, DICT, KEYS, LIST, UNBOUND, Node, is_scalar

#: In an instance's __dict__: {attribute: (its own value, the value that a sandbox sent back)}. See Attributes.report().
BORROWED = "__isolate_borrowed__"


class Table(Node):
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
        self._know(self.read())

    def delta(self) -> Any:
        return self._differences() or None

    def apply(self, delta: Any) -> None:
        for key, value in delta.items():
            self.put(key, value)
        self.remember()

    def report(self) -> Any:
        before = self.known
        return self._scalars_among(self._differences(), before) or None

    def take(self, report: Any) -> None:
        now = self.read()
        for key, value in report.items():
            # If another thread has changed it meanwhile, that change goes to the sandbox instead.
            if key in self.known and now.get(key, UNBOUND) is self.known[key]:
                self.put(key, value)
                self.known[key] = value
                self.written.add(key)
        self._know(self.known)

    def _know(self, known: dict[Any, Any]) -> None:
        self.known = known
        for probe in self.probes:
            probe[2:4] = tuple(known), tuple(known.values())

    def _differences(self) -> dict[Any, Any]:
        before = self.known
        self.remember()
        changes = {key: value for key, value in self.known.items() if before.get(key, UNBOUND) is not value}
        changes.update({key: UNBOUND for key in before if key not in self.known})
        return changes

    @staticmethod
    def _scalars_among(changes: dict[Any, Any], before: dict[Any, Any]) -> dict[Any, Any]:
        return {key: new for key, new in changes.items() if is_scalar(new) and is_scalar(before.get(key, UNBOUND))}


class Dict(Table):
    kind = DICT

    def __init__(self, subject: dict[Any, Any]) -> None:
        super().__init__(subject, subject)

    def read(self) -> dict[Any, Any]:
        return dict(dict.items(self.live)) if self.kind == DICT else super().read()

    def delta(self) -> Any:
        before = list(self.known)
        changes = self._differences()
        expected = [key for key in before if key in self.known]
        reordered = expected != list(self.known)[: len(expected)]
        return (changes, list(self.known) if reordered else []) if changes or reordered else None

    def apply(self, delta: Any) -> None:
        changes, order = delta
        if self.kind == KEYS:
            self.known.update(changes)
        super().apply(changes)
        for key in order:
            if key in self.live:
                self.live[key] = self.live.pop(key)

    def start_reporting(self) -> None:
        """Only the keys that the caller has are watched here. A cache may grow to any size."""
        self.kind = self.probes[0][0] = KEYS
        self.known = {key: value for key, value in self.known.items() if is_scalar(value)}
        self.remember()


class List(Table):
    kind = LIST

    def __init__(self, subject: list[Any]) -> None:
        super().__init__(subject, subject)
        self.cost = 1 + len(subject) // 8

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(list.copy(self.live)))

    def put(self, key: Any, value: Any) -> None:
        self.live[key] = value

    def delta(self) -> Any:
        length = len(self.known)
        changes = self._differences()
        return (changes or None) if len(self.known) == length else list(self.known.values())

    def apply(self, delta: Any) -> None:
        if isinstance(delta, list):
            self.live[:] = delta
        super().apply({} if isinstance(delta, list) else delta)

    def report(self) -> Any:
        if len(self.live) == len(self.known):
            return super().report()
        self.probes[0][:4] = KEYS, {}, (), ()  # It is the sandbox's own from now on.
        self.probes = []
        return None


class Attributes(Table):
    """An instance's __dict__."""

    kind = DICT

    def __init__(self, subject: Any) -> None:
        super().__init__(subject, vars(subject))
        self._class = type(subject)

    def let_go(self) -> None:
        self.subject = None

    def read(self) -> dict[Any, Any]:
        return self.live.copy()  # type: ignore[no-any-return]

    def children(self) -> Iterable[tuple[Any, Any]]:
        named = [(name, value) for name, value in super().children() if name != BORROWED]
        if not self.returns:  # such as the dozen empty lists of hooks in each torch.nn.Module
            named = [(name, value) for name, value in named if not (str(name)[:1] == "_" and _is_empty(value))]
        return [*named, (type, self._class)]

    def child(self, key: Any) -> Any:
        return self._class if key is type else self.live[key]

    def delta(self) -> Any:
        changes = self._differences()
        changes.pop(BORROWED, None)
        borrowed = self.live.get(BORROWED, {})
        return {name: new for name, new in changes.items() if borrowed.get(name, (0, UNBOUND))[1] is not new} or None

    def start_reporting(self) -> None:
        for name, (own, lent) in self.live.pop(BORROWED, {}).items():
            if is_scalar(self.live.get(name)) and self.live.get(name) == lent:
                self.live[name] = own
        self.remember()

    def report(self) -> Any:
        """A scalar that changes together with a handle or a cache may describe it: `opened`, or `current_shard`.

        The handle stays here, so the scalar would mislead the next sandbox. It stays too, unless it may be a counter.
        Then the caller sees it, but keeps its own value for the next sandbox, until it has changed by itself.
        """
        before = self.known
        changes = self._differences()
        scalars = self._scalars_among(changes, before)
        entangled = any(not is_scalar(value) for value in changes.values())
        if entangled:
            counted = {name for name, new in scalars.items() if type(new) is type(before[name]) is int}
            scalars = {name: scalars[name] for name in counted if scalars[name] == before[name] + 1}
        return (scalars, entangled) if scalars else None

    def take(self, report: Any) -> None:
        scalars, entangled = report
        borrowed = dict(self.live.get(BORROWED, {}))
        for name, value in scalars.items():
            own, lent = borrowed.pop(name, (None, UNBOUND))
            if entangled and name in self.known:
                borrowed[name] = own if lent is self.known[name] else self.known[name], value
        if borrowed:
            self.live[BORROWED] = self.known[BORROWED] = borrowed
        elif self.live.pop(BORROWED, None):
            self.known.pop(BORROWED, None)
        super().take(scalars)


class Namespace(NamedTuple):
    """Some of a module's globals."""

    variables: dict[str, Any]
    names: tuple[str, ...]


class Globals(Table):
    def __init__(self, subject: Namespace) -> None:
        super().__init__(subject, subject.variables, subject.names)

    def report(self) -> Any:
        before = self.known
        changes = self._differences()
        # A flag that is set along with a handle stays with the handle.
        return self._scalars_among(changes, before) or None if all(map(is_scalar, changes.values())) else None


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


def _is_empty(value: Any) -> bool:
    return isinstance(value, dict | list | set) and not value
