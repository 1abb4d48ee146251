"""Records the constructors of datasets that have no decorator, at a bounded cost to a program that needs no record."""

from __future__ import annotations

import collections
import functools
import pathlib
import weakref
from collections.abc import Callable
from typing import Any

from isolate._patches import Patches
from isolate._state import parts, targets
from isolate._state.construction import Construction
from isolate._state.nodes import UNBOUND, is_scalar

#: A record takes a third of a millisecond, and some programs have a dataset for each file.
_MAX_OF_A_CLASS = 2000
#: The most values, and the most characters in one, of an argument that only the record holds.
_MAX_VALUES, _MAX_TEXT = 10_000, 10_000

_patches = Patches()
#: The records that have been made of each class. None while none are wanted.
_counts: collections.Counter[type] | None = None


def start(base: Any) -> None:
    """For the subclasses of `base`. Another class may be no dataset, and may break if it is changed."""
    global _counts
    _counts = _counts or collections.Counter()
    if not isinstance(vars(base).get("__new__"), _DatasetHook):
        # It is never removed: CPython would then pass a constructor's arguments on to object.__new__.
        base.__new__ = _DatasetHook(base, vars(base).get("__new__"))


def stop() -> None:
    global _counts
    _counts = None
    _patches.undo()


class _DatasetHook(targets.NewHook):
    def prepare(self, made: Any, cls: Any) -> None:
        has_constructor = cls.__init__ is not object.__init__ and not str(cls.__module__).startswith("torch.")
        is_wrapped = _patches.has(cls, "__init__") or hasattr(vars(cls).get("__init__"), "_isolate_records")
        if _counts is not None and _counts[cls] < _MAX_OF_A_CLASS and has_constructor and not is_wrapped:
            _patches.wrap(cls, "__init__", functools.partial(_record, cls))


def _record(kind: type, call: Callable[[], None], dataset: Any, /, *args: Any, **kwargs: Any) -> None:
    _patches.undo_one(kind, "__init__")  # Programs read a constructor's signature, and hash or pickle its class.
    counts, known = _counts, targets.by_address.get(id(dataset))
    # The arguments that a subclass passes to its base are not those of the dataset.
    if counts is None or type(dataset) is not kind or (known and (known.construction or known.kinds)):
        return call()
    counts[kind] += 1
    target = targets.target_for(dataset)
    try:
        targets.record(dataset, lambda *args, **kwargs: call(), args, kwargs)
    finally:
        record, target.construction = target.construction, None
    assert record
    target.construction = _WeakConstruction(record, target)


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
