"""`locked`: the decorator and context manager."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Generator
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from isolate.locks._process import ProcessLock, process_lock

if TYPE_CHECKING:
    from isolate.locks._machine import MachineLock

Scope = Literal["process", "machine"]
Target = TypeVar("Target", bound="Callable[..., Any] | classmethod[Any, ..., Any]")

_guards: dict[tuple[tuple[str, ...], Scope], Guard] = {}


def locked(*libraries: str, scope: Scope = "process") -> Guard:
    """Lets one thread at a time use the named libraries. A decorator, and a context manager.

    Each name stands for one re-entrant lock, and several are taken in a fixed order. A generator holds them during
    each step, not between steps. `scope="machine"` also keeps out this user's other processes, such as DataLoader
    workers.
    """
    try:
        return _guards[libraries, scope]
    except (KeyError, TypeError):
        pass
    _check_arguments(libraries, scope)
    return _guards.setdefault((libraries, scope), Guard(sorted(set(libraries)), scope))


def _check_arguments(libraries: tuple[object, ...], scope: object) -> None:
    if not libraries or any(callable(name) or isinstance(name, classmethod) for name in libraries):
        raise TypeError('locked needs the name of the library to guard, as in @isolate.locked("fftw")')
    for name in libraries:
        if not isinstance(name, str):
            raise TypeError(f'library names are strings, as in locked("fftw", "hdf5"), not {type(name).__name__}')
        if not name:
            raise ValueError('a library name cannot be empty: any word will do, as in locked("fftw")')
    if scope not in ("process", "machine"):
        raise ValueError(f'scope is "process" (between threads) or "machine" (between processes too), not {scope!r}')


class _Exit:
    """`Guard.__exit__`, which is the mutex's own `__exit__` if the guard has a single lock.

    Ctrl-C during native code is raised when the next Python function starts. If a block ends in `variable[index]`, that
    function would be `__exit__`, and the lock would stay held.
    """

    def __get__(self, guard: Guard | None, owner: type | None = None) -> Callable[..., None]:
        if guard is None:
            return Guard._release
        return guard._only.mutex.__exit__ if guard._only else guard._release


class Guard:
    """What `locked` returns. It has no state of its own, so it can be re-entered and shared between threads."""

    __slots__ = ("_locks", "_only", "_scope")

    def __init__(self, names: list[str], scope: Scope) -> None:
        self._scope = scope
        self._locks: list[ProcessLock | MachineLock]
        self._only = process_lock(names[0]) if scope == "process" and len(names) == 1 else None
        if scope == "machine":
            from isolate.locks._machine import machine_lock  # its imports are slow, and few need it

            self._locks = [machine_lock(name) for name in names]
        else:
            self._locks = [process_lock(name) for name in names]

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, ([lock.name for lock in self._locks], self._scope)

    def __repr__(self) -> str:
        return f"isolate.locked({', '.join(repr(lock.name) for lock in self._locks)}, scope={self._scope!r})"

    def __enter__(self) -> None:
        taken = 0
        try:
            for lock in self._locks:
                lock.acquire()
                taken += 1
        except BaseException:
            for lock in reversed(self._locks[:taken]):
                lock.release()
            raise

    def _release(self, *exception: object) -> None:
        for lock in reversed(self._locks):
            lock.release()

    __exit__ = _Exit()

    def __call__(self, target: Target) -> Target:
        if isinstance(target, staticmethod | classmethod):
            return cast(Target, type(target)(self(target.__func__)))
        _check_target(target)
        # A function pickles by its name, so the wrapper can be a function only if it is about to take that name.
        if isinstance(target, FunctionType) and _named_by(target) is not target:
            return cast(Target, functools.wraps(target)(self._around(target)))
        binds = hasattr(type(target), "__get__") and not isinstance(target, MethodType | functools.partial)
        return cast(Target, (_LockedMethod if binds else LockedCallable)(target, self))

    def _around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not _is(inspect.isgeneratorfunction, function):
            return self._around_call(function)

        def locked_generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            return (yield from _LockedSteps(function(*args, **kwargs), self))

        return locked_generator

    def _around_call(self, function: Callable[..., Any]) -> Callable[..., Any]:
        for lock in reversed(self._locks):
            function = lock.around(function)
        return function


def is_held(guard: Guard | None) -> bool:
    """Whether this thread holds any of the guard's locks."""
    return guard is not None and any(lock.held() for lock in guard._locks)


def _named_by(target: object) -> object:
    """What pickle would find under the target's name."""
    found: object = sys.modules.get(getattr(target, "__module__", ""))
    for part in getattr(target, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found


def _is(kind: Callable[[object], bool], target: object) -> bool:
    return kind(target) or kind(type(target).__call__)


def _check_target(target: object) -> None:
    name = getattr(target, "__qualname__", type(target).__qualname__)
    if isinstance(target, type):
        raise TypeError(f"locked cannot decorate the class {name}: decorate its methods, such as __getitem__")
    if not callable(target):
        raise TypeError(f"locked needs a function, not a {name} object: put it right above the def")
    if _is(inspect.iscoroutinefunction, target) or _is(inspect.isasyncgenfunction, target):
        raise TypeError(
            f"locked cannot decorate the coroutine {name}: the lock belongs to a thread, so it would not keep out the "
            "other tasks of an event loop. Decorate a plain function, and call that with asyncio.to_thread."
        )


class _LockedSteps:
    """A generator for `yield from` to drive, which passes on send, throw and close."""

    def __init__(self, generator: Generator[Any, Any, Any], guard: Guard) -> None:
        self.send = guard._around_call(generator.send)
        self.throw = guard._around_call(generator.throw)
        self._close = guard._around_call(generator.close)

    def close(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        try:
            self._close()
        except Exception:
            if not is_finalizing():  # By then the modules that a lock needs may have lost their globals.
                raise

    def __iter__(self) -> _LockedSteps:
        return self

    def __next__(self) -> Any:
        return self.send(None)


class LockedCallable:
    """Wraps a callable that a function cannot replace. It pickles if the callable does, and shares its attributes."""

    # As a slot, __call__ leads straight to the wrapper, with no method in between.
    __slots__ = ("__call__", "__guard", "__weakref__", "__wrapped__")
    __call__: Callable[..., Any]

    def __init__(self, target: Callable[..., Any], guard: Guard) -> None:
        object.__setattr__(self, "__wrapped__", target)
        object.__setattr__(self, "_LockedCallable__guard", guard)
        object.__setattr__(self, "__call__", guard._around(target))

    def __getattr__(self, name: str) -> Any:
        if name == "__deepcopy__":  # The target's __deepcopy__ would return a copy with no lock.
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        # If this wrapper has taken the target's name, pickle must look for the target under `name.__wrapped__`.
        if _named_by(self.__wrapped__) is self:
            with contextlib.suppress(AttributeError):
                self.__wrapped__.__qualname__ += ".__wrapped__"
        return type(self), (self.__wrapped__, self.__guard)

    def __repr__(self) -> str:
        return f"{self.__guard!r}({self.__wrapped__!r})"


class _LockedMethod(LockedCallable):
    """For a target that becomes a method when it is put in a class."""

    __slots__ = ()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)
