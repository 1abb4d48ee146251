"""The datasets and functions that sandboxes can serve. A fork knows those that existed when it was made."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from isolate._state.construction import Construction


class Target:
    """A dataset or function, held weakly. Its token stands for it in requests."""

    def __init__(self, thing: Any) -> None:
        self.token = next(_tokens)
        #: The Options.kind of each way in which it is served.
        self.kinds: set[tuple[Any, ...]] = set()
        self.construction: Construction | None = None
        #: What all workers call this object. None for one that came by pickle, as in a spawned worker.
        self.shared_name: str | None = None
        self.is_being_built = False
        self._slots: weakref.WeakSet[Any] = weakref.WeakSet()
        self._address = id(thing)
        self.get: Callable[[], Any]
        try:
            self.get = weakref.ref(thing, lambda _: self.leave())
        except TypeError:
            self.get = lambda: thing
            _pinned.append(self)

    def give_name(self, name: str | None = None) -> str:
        """Call it before workers are forked. A fresh worker passes the name that the object has in the trainer."""
        self.shared_name = name or self.shared_name or f"{os.getpid()}.{self.token}"
        return self.shared_name

    def add_slot(self, slot: Any) -> None:
        """The slot is told when the object is gone, and when its sandboxes are to be renewed."""
        self._slots.add(slot)

    def renew_sandboxes(self) -> None:
        for slot in list(self._slots):
            slot.renew(self.token)

    def leave(self, is_finalizing: Any = sys.is_finalizing) -> None:  # The globals are gone at shutdown.
        if not is_finalizing() and by_address.get(self._address) is self:
            del by_address[self._address]
            for slot in list(self._slots):
                slot.forget(self.token)


#: An entry leaves with its object, so an address that is used again gets a new token.
by_address: dict[int, Target] = {}
_pinned: list[Target] = []
_tokens = itertools.count(1)
_building: ContextVar[tuple[Construction, ...]] = ContextVar("building", default=())


def target_for(thing: Any) -> Target:
    if target := by_address.get(id(thing)):
        return target
    let_go_of_unused()
    return by_address.setdefault(id(thing), Target(thing))


def let_go_of_unused() -> None:
    """An object without weak references is held, until nothing else refers to it."""
    for held in [one for one in _pinned if sys.getrefcount(one.get()) <= 2]:
        with contextlib.suppress(ValueError):  # Another thread was first.
            _pinned.remove(held)
            held.leave()


def served_with(kind: tuple[Any, ...]) -> list[Target]:
    return [target for target in list(by_address.values()) if kind in target.kinds]


def register_instances(owner: type, method: Any) -> None:
    """Makes each new instance a Target, so that one fork serves them all, and records how it was built."""
    hook = vars(owner).get("__new__")
    if not isinstance(hook, _NewHook) or hook.owner is not owner:  # @dataclass(slots=True) makes the class again.
        hook = hook.original if isinstance(hook, _NewHook) else hook
        hook = owner.__new__ = _NewHook(owner, hook)  # type: ignore[assignment, method-assign]
    hook.methods.append(method)


class NewHook:
    """Replaces __new__, and passes each new instance to `prepare` before its __init__ is looked up."""

    def __init__(self, owner: type, original: Any) -> None:
        self.owner = owner
        self.original = original

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        def __new__(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            make = self.original.__get__(None, cls) if self.original else super(self.owner, cls).__new__  # type: ignore[arg-type]
            made = make(cls) if make is object.__new__ else make(cls, *args, **kwargs)
            if isinstance(made, cls):
                if cls.__init__ is object.__init__ and make is object.__new__ and (args or kwargs):
                    raise TypeError(f"{cls.__name__}() takes no arguments")
                self.prepare(made, cls)
            return made

        __new__.__wrapped__ = owner.__init__  # type: ignore[attr-defined, misc]  # for inspect.signature()
        return __new__

    def prepare(self, made: Any, cls: Any) -> None:
        """__init__ is wrapped only now, since @dataclass and subclasses add theirs after the hook is set."""
        raise NotImplementedError


class _NewHook(NewHook):
    """That of a class with sandboxed methods. Stored pickles name it."""

    def __init__(self, owner: type, original: Any) -> None:
        super().__init__(owner, original)
        self.methods: list[Any] = []

    def prepare(self, made: Any, cls: Any) -> None:
        target_for(made).kinds.update(method.options.kind for method in self.methods)
        for method in self.methods:
            method.prepare_class(cls)
        if cls.__init__ is not object.__init__ and not hasattr(vars(cls).get("__init__"), "_isolate_records"):
            cls.__init__ = _recording(cls)


def _recording(cls: Any) -> Callable[..., None]:
    own = vars(cls).get("__init__")

    @functools.wraps(cls.__init__)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        record(self, own.__get__(self, cls) if own else super(cls, self).__init__, args, kwargs)

    __init__._isolate_records = True  # type: ignore[attr-defined]
    return __init__


def record(instance: Any, initialise: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if target_for(instance).construction:  # A subclass's constructor has called this one.
        return initialise(*args, **kwargs)
    finish, has_returned = begin_record(instance, args, kwargs), False
    try:
        initialise(*args, **kwargs)
        has_returned = True
    finally:
        finish(has_returned)


def begin_record(instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[bool], None]:
    """Returns the function to call after the constructor, with whether that has returned."""
    target = target_for(instance)
    construction = target.construction = Construction(args, kwargs)
    target.give_name()
    target.is_being_built = True
    for outer in (building := _building.get()):
        outer.inner.append(target)
    restore = _building.set((*building, construction))

    def finish(has_returned: bool) -> None:
        target.is_being_built = False
        _building.reset(restore)
        if has_returned:
            construction.finish(instance)

    return finish
