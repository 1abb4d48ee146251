"""Records the constructors of datasets that have no decorator, at a bounded cost to a program that needs no record."""

from __future__ import annotations

import builtins
import pathlib
import types
import weakref
from collections.abc import Callable
from typing import Any

from isolate import _torch_internals
from isolate._native import constructors
from isolate._patches import Patches
from isolate._process import server
from isolate._state import parts, targets
from isolate._state.construction import Construction
from isolate._state.nodes import UNBOUND, is_scalar
from isolate._state.origins import is_user_class, method_of

#: A record takes a third of a millisecond, and some programs have a dataset for each file.
_MAX_OF_A_CLASS = 2000
#: The most values, and the most characters in one, of an argument that only the record holds.
_MAX_VALUES, _MAX_TEXT = 10_000, 10_000
_INDEXING = ("__getitem__", "__len__")

_patches = Patches()
#: The classes that are watched, each with the number of its records.
_counts: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


def start() -> None:
    """For the user's classes that have a length and can be indexed."""
    if _patches:
        return
    _patches.set(builtins, "__build_class__", constructors.builder(builtins.__build_class__, _on_class))  # type: ignore[arg-type]
    pending, seen = [object], set()
    for kind in pending:
        if id(kind) not in seen:
            seen.add(id(kind))
            _on_class(kind)
            pending += type.__subclasses__(kind)


def include_subclasses_of(base: Any) -> None:
    """The hook is never removed: CPython would then pass a constructor's arguments on to object.__new__."""
    if not isinstance(vars(base).get("__new__"), _DatasetHook):
        base.__new__ = _DatasetHook(base, vars(base).get("__new__"))


def stop() -> None:
    _patches.undo()
    for kind in list(_counts):
        constructors.watch(kind, None)
    _counts.clear()


class _DatasetHook(targets.NewHook):
    def prepare(self, made: Any, cls: Any) -> None:
        if not str(cls.__module__).startswith("torch."):
            _watch(cls)


def _on_class(kind: Any) -> None:
    is_indexed = issubclass(type(kind), type) and all(method_of(kind, name) is not None for name in _INDEXING)
    if is_indexed and is_user_class(kind):
        _watch(kind)


def _watch(kind: Any) -> None:
    constructor = method_of(kind, "__init__")
    can_be_watched = type(constructor) is types.FunctionType and kind.__weakrefoffset__ and type(kind).__hash__
    if _patches and can_be_watched and _counts.setdefault(kind, 0) < _MAX_OF_A_CLASS:
        constructors.watch(kind, _before_constructor)


def _before_constructor(dataset: Any, args: Any, kwargs: Any) -> Callable[[bool], None] | None:
    kind, known = type(dataset), targets.by_address.get(id(dataset))
    # What a worker builds is a sample, or a part of one.
    if _counts.get(kind, _MAX_OF_A_CLASS) >= _MAX_OF_A_CLASS or server.current or _torch_internals.worker_info():
        constructors.watch(kind, None)
        return None
    if known and (known.construction or known.kinds):  # Its decorator keeps a full record.
        return None
    _counts[kind] += 1
    finish_record, target = targets.begin_record(dataset, args, dict(kwargs or {})), targets.target_for(dataset)

    def finish(has_returned: bool) -> None:
        finish_record(has_returned)
        record = target.construction
        target.construction = _WeakConstruction(record, target) if record and has_returned else None

    return finish


class _WeakConstruction(Construction):
    """Keeps no table or model alive that the program has freed, nor an owner that holds the dataset.

    It is false once an argument has gone.
    """

    def __init__(self, record: Construction, target: targets.Target) -> None:
        vars(self).update({name: value for name, value in vars(record).items() if name not in ("args", "kwargs")})
        self._dataset = target.get
        paths = {id(part): path for path, part in reversed(list(record.walk(target.get())))}
        self._args = [self._reference(one, paths.get(id(one))) for one in record.args]
        self._kwargs = {name: self._reference(one, paths.get(id(one))) for name, one in record.kwargs.items()}

    def __bool__(self) -> bool:
        return all(one is not UNBOUND for one in (*self.args, *self.kwargs.values()))

    @property
    def args(self) -> tuple[Any, ...]:  # type: ignore[override]
        return tuple(get(self) for get in self._args)

    @property
    def kwargs(self) -> dict[str, Any]:  # type: ignore[override]
        return {name: get(self) for name, get in self._kwargs.items()}

    def _reference(self, argument: Any, path: parts.Path | None) -> Callable[[_WeakConstruction], Any]:
        if _is_plain(argument):
            return lambda self: argument
        if path and not type(argument).__weakrefoffset__:
            return lambda self: self._unchanged_part(path)
        if not path and (self.resources.opened or self.resources.has_threads):  # This dataset is likely to need it.
            return lambda self: argument
        weak = weakref.ref(argument) if type(argument).__weakrefoffset__ else lambda: None
        return lambda self: UNBOUND if (alive := weak()) is None else alive

    def _unchanged_part(self, path: parts.Path) -> Any:
        part = parts.part_at(self._dataset(), path)
        return part if self.is_same(path, part) else UNBOUND


def _is_plain(argument: Any) -> bool:
    """Whether it is a few numbers, strings and paths, in built-in containers."""
    pending = [argument]
    for thing in pending:
        if type(thing) in (list, tuple, set, frozenset, dict):
            if len(pending) + len(thing) > _MAX_VALUES:
                return False
            pending += [*thing, *thing.values()] if type(thing) is dict else thing
        elif not (is_scalar(thing) or type(thing) in (range, slice, pathlib.PosixPath)):
            return False
        if type(thing) in (str, bytes) and len(thing) > _MAX_TEXT:
            return False
    return True
