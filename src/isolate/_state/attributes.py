"""The node for an instance's __dict__, which both the caller and the sandbox may change.

A scalar that the sandbox sets, such as `opened` or `current_shard`, may describe an object that exists only in that
sandbox, and would mislead the next one. So each attribute that the sandbox changes is treated in one of three ways:

- *copied*: the caller takes the value as its own. This is for counters, and numbers or strings that change alone.
- *echoed*: the caller's dataset shows the value, but the next sandbox starts from the caller's own earlier value.
- *withheld*: the caller learns only the name. It then sends any assignment to that name, such as
  `dataset.order = None`, even if its own copy had that value already.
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

#: In an instance's __dict__: {attribute: (the caller's own value, the value echoed from a sandbox)}.
ECHOES = "__isolate_borrowed__"
#: Is identical to no attribute's value, so an attribute that is remembered as this counts as changed.
_STALE = float("nan")


class Attributes(Table):
    kind = DICT

    def __init__(self, subject: Any) -> None:
        #: The withheld names, and those of them that the caller has assigned to since the last call.
        self.withheld: set[str] = set()
        self._assigned: set[str] = set()
        self._container_marks: list[int] = []
        self._class: type = type(subject)
        super().__init__(subject, vars(subject))

    def drop_subject(self) -> None:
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
        named = [(name, value) for name, value in super().children() if name != ECHOES]
        if not self.writes_back:  # such as the dozen empty lists of hooks in each torch.nn.Module
            named = [(name, value) for name, value in named if not (str(name)[:1] == "_" and _is_empty(value))]
        return [*named, (type, self._class)]

    def child(self, key: Any) -> Any:
        return self._class if key is type else self.live[key]

    def mark_assigned(self, name: str) -> None:
        """The next delta will hold this attribute even if its value is unchanged. Any thread may call this."""
        self._assigned.add(name)
        self._force_mismatch()

    def delta(self) -> Any:
        assigned = [self._assigned.pop() for _ in range(len(self._assigned))]
        self.known.update(dict.fromkeys(assigned, _STALE))
        changes = self._differences()
        changes.pop(ECHOES, None)
        for name, (_, echoed) in self.live.get(ECHOES, {}).items():
            if changes.get(name, UNBOUND) is echoed and name not in assigned:
                del changes[name]
        return changes or None

    def start_reporting(self) -> None:
        for name, (own, echoed) in self.live.pop(ECHOES, {}).items():
            if is_scalar(self.live.get(name)) and self.live.get(name) == echoed:
                self.put(name, own)
        self.withheld = set()
        self._have_containers_changed()
        self.remember()

    def report(self) -> Any:
        before = self.known
        changes = self._differences()
        rebound = not all(map(is_scalar, changes.values()))
        objects_changed = None
        copied: dict[str, Any] = {}
        echoed: dict[str, Any] = {}
        withheld = []
        for name, new in changes.items():
            old = before[name] if name in before else getattr(self._class, str(name), UNBOUND)
            if is_scalar(new) and is_scalar(old) and not (old is None and _may_be_handle(new)):
                if _is_counter(self._class, name) and type(new) is not bool:
                    (echoed if rebound else copied)[name] = new
                    continue
                if objects_changed is None:
                    objects_changed = self._have_containers_changed() or rebound
                if not objects_changed or (type(new) is type(old) is int and new == old + 1):
                    (echoed if objects_changed or type(new) is bool else copied)[name] = new
                    continue
            if name not in self.withheld:
                self.withheld.add(name)
                withheld.append(name)
        return (copied, echoed, withheld) if copied or echoed or withheld else None

    def apply_report(self, report: Any) -> None:
        copied, echoed, withheld = report
        if withheld:
            self.withheld.update(withheld)
            _trap_assignments(self._class, self)
        if echoed or ECHOES in self.live:
            echoes = {name: pair for name, pair in self.live.get(ECHOES, {}).items() if name not in copied}
            for name, value in echoed.items():
                present = self.known.get(name, UNBOUND)
                own, last = echoes.get(name, (present, present))
                echoes[name] = own if last is present else present, value
            if echoes:
                self.live[ECHOES] = self.known[ECHOES] = echoes
            else:
                self.live.pop(ECHOES, None)
                self.known.pop(ECHOES, None)
        super().apply_report({**copied, **echoed})

    def _set_known(self, known: dict[Any, Any]) -> None:
        super()._set_known(known)
        if self._assigned:
            self._force_mismatch()

    def _force_mismatch(self) -> None:
        for probe in self.probes:
            probe[2] = ()

    def _have_containers_changed(self) -> bool:
        before = self._container_marks
        self._container_marks = [
            len(value) if isinstance(value, set) or len(value) > MAX_TABLE else probes.identities(value)
            for value in list(self.live.values())
            if isinstance(value, dict | list | set)
        ]
        return before != self._container_marks


def _is_empty(value: Any) -> bool:
    return isinstance(value, dict | list | set) and not value


def _may_be_handle(value: Any) -> bool:
    """Whether an integer may be a file descriptor or an address, which the caller's __del__ would close or free."""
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


#: By the id() of an instance's __dict__: the nodes to tell of an assignment.
_trapped: dict[int, weakref.WeakSet[Attributes]] = {}
_atfork.register("attributes", after_in_child=_trapped.clear)


class _Trap:
    """Replaces a class's __setattr__, to notice assignments to withheld attributes. Stored pickles name this class."""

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
                if name in node.withheld:
                    node.mark_assigned(name)


def _trap_assignments(kind: type, node: Attributes) -> None:
    with contextlib.suppress(TypeError, AttributeError):  # A built-in class cannot be changed.
        if not isinstance(vars(kind).get("__setattr__"), _Trap):
            kind.__setattr__ = _Trap(kind)  # type: ignore[assignment, method-assign]
        _trapped.setdefault(id(node.live), weakref.WeakSet()).add(node)
