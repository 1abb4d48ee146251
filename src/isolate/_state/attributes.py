"""An instance's __dict__, which both ends may change.

A scalar that the sandbox sets may speak of something that stays there: `opened`, or `current_shard`. Given to the
caller for good, it would mislead the next sandbox. So each goes one of three ways:

- *given*: the caller takes it as its own. These are counters, and whatever changes alone.
- *lent*: the caller sees it, but keeps its own value for the next sandbox.
- *kept*: the caller only learns the name, so that it can notice `dataset.order = None` though that changes nothing.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import os
import types
import weakref
from collections.abc import Iterable
from typing import Any

from isolate import _atfork
from isolate._native import probes
from isolate._state.nodes import DICT, UNBOUND, is_scalar
from isolate._state.tables import MAX_TABLE, Table

#: In an instance's __dict__: {attribute: (its own value, the value that a sandbox has lent)}.
BORROWED = "__isolate_borrowed__"
_STALE = float("nan")


class Attributes(Table):
    kind = DICT

    def __init__(self, subject: Any) -> None:
        #: The names that the sandbox has kept, and those of them that the caller has assigned to since the last call.
        self.kept: set[str] = set()
        self._assigned: set[str] = set()
        self._contents: list[int] = []
        self._class: type = type(subject)
        super().__init__(subject, vars(subject))

    def let_go(self) -> None:
        self.subject = None

    def release(self) -> None:
        super().release()
        if (watching := _trapped.get(id(self.live))) is not None:
            watching.discard(self)
            if not watching:
                _trapped.pop(id(self.live), None)

    def read(self) -> dict[Any, Any]:
        return self.live.copy()  # type: ignore[no-any-return]

    def children(self) -> Iterable[tuple[Any, Any]]:
        named = [(name, value) for name, value in super().children() if name != BORROWED]
        if not self.returns:  # such as the dozen empty lists of hooks in each torch.nn.Module
            named = [(name, value) for name, value in named if not (str(name)[:1] == "_" and _is_empty(value))]
        return [*named, (type, self._class)]

    def child(self, key: Any) -> Any:
        return self._class if key is type else self.live[key]

    def assign(self, name: str) -> None:
        """Has it sent even if its value is the same. Any thread may call this."""
        self._assigned.add(name)
        self._trip()

    def delta(self) -> Any:
        assigned = [self._assigned.pop() for _ in range(len(self._assigned))]
        self.known.update(dict.fromkeys(assigned, _STALE))
        changes = self._differences()
        changes.pop(BORROWED, None)
        for name, (_, lent) in self.live.get(BORROWED, {}).items():
            if changes.get(name, UNBOUND) is lent and name not in assigned:
                del changes[name]
        return changes or None

    def start_reporting(self) -> None:
        for name, (own, lent) in self.live.pop(BORROWED, {}).items():
            if is_scalar(self.live.get(name)) and self.live.get(name) == lent:
                self.put(name, own)
        self.kept = set()
        self._have_containers_changed()
        self.remember()

    def report(self) -> Any:
        before = self.known
        changes = self._differences()
        rebound = not all(map(is_scalar, changes.values()))
        entangled = None
        given: dict[str, Any] = {}
        lent: dict[str, Any] = {}
        kept = []
        for name, new in changes.items():
            old = before[name] if name in before else getattr(self._class, str(name), UNBOUND)
            if is_scalar(new) and is_scalar(old) and not (old is None and _may_be_handle(new)):
                if _is_counter(self._class, name) and type(new) is not bool:
                    (lent if rebound else given)[name] = new
                    continue
                if entangled is None:
                    entangled = self._have_containers_changed() or rebound
                if not entangled or (type(new) is type(old) is int and new == old + 1):
                    (lent if entangled or type(new) is bool else given)[name] = new
                    continue
            if name not in self.kept:
                self.kept.add(name)
                kept.append(name)
        return (given, lent, kept) if given or lent or kept else None

    def take(self, report: Any) -> None:
        given, lent, kept = report
        if kept:
            self.kept.update(kept)
            _trap_assignments(self._class, self)
        if lent or BORROWED in self.live:
            borrowed = {name: pair for name, pair in self.live.get(BORROWED, {}).items() if name not in given}
            for name, value in lent.items():
                present = self.known.get(name, UNBOUND)
                own, last = borrowed.get(name, (present, present))
                borrowed[name] = own if last is present else present, value
            if borrowed:
                self.live[BORROWED] = self.known[BORROWED] = borrowed
            else:
                self.live.pop(BORROWED, None)
                self.known.pop(BORROWED, None)
        super().take({**given, **lent})

    def _know(self, known: dict[Any, Any]) -> None:
        super()._know(known)
        if self._assigned:
            self._trip()

    def _trip(self) -> None:
        for probe in self.probes:
            probe[2] = ()

    def _have_containers_changed(self) -> bool:
        before = self._contents
        self._contents = [
            len(value) if isinstance(value, set) or len(value) > MAX_TABLE else probes.identities(value)
            for value in list(self.live.values())
            if isinstance(value, dict | list | set)
        ]
        return before != self._contents


def _is_empty(value: Any) -> bool:
    return isinstance(value, dict | list | set) and not value


def _may_be_handle(value: Any) -> bool:
    """A descriptor or an address, which the caller's __del__ might close."""
    return type(value) is int and value > 2 and (value > 1 << 32 or os.path.lexists(f"/proc/self/fd/{value}"))


@functools.lru_cache(maxsize=1024)
def _is_counter(kind: type, name: str) -> bool:
    """Whether a line of the class's code sets the attribute from itself, as `self.position += size` does."""
    for member in [member for base in kind.__mro__ for member in vars(base).values() if callable(member)]:
        code = getattr(inspect.unwrap(member), "__code__", None)
        if isinstance(code, types.CodeType) and name in code.co_names:
            lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end)}
            uses = {(step.opname, lines.get(step.offset)) for step in dis.get_instructions(code) if step.argval == name}
            if any(action == "STORE_ATTR" and ("LOAD_ATTR", line) in uses for action, line in uses):
                return True
    return False


#: By the id() of an instance's __dict__.
_trapped: dict[int, weakref.WeakSet[Attributes]] = {}
_atfork.register("attributes", after_in_child=_trapped.clear)


class _Trap:
    """Stands in for a class's __setattr__."""

    def __init__(self, owner: type) -> None:
        self.owner = owner
        self.original = vars(owner).get("__setattr__")

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, instance: Any, name: str, value: Any) -> None:
        if self.original:
            self.original.__get__(instance, type(instance))(name, value)
        else:
            super(self.owner, instance).__setattr__(name, value)  # type: ignore[arg-type]
        if _trapped:
            for node in list(_trapped.get(id(vars(instance)), ())):
                if name in node.kept:
                    node.assign(name)


def _trap_assignments(kind: type, node: Attributes) -> None:
    with contextlib.suppress(TypeError, AttributeError):  # A built-in class cannot be changed.
        if not isinstance(vars(kind).get("__setattr__"), _Trap):
            kind.__setattr__ = _Trap(kind)  # type: ignore[assignment, method-assign]
        _trapped.setdefault(id(node.live), weakref.WeakSet()).add(node)
