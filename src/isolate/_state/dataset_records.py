"""Records the constructors of datasets that have no decorator, at a bounded cost to a program that needs no record."""

from __future__ import annotations

import collections
import functools
import gc
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from isolate._patches import Patches
from isolate._state import parts, targets
from isolate._state.construction import Construction

#: A record takes a third of a millisecond, and some programs have a dataset for each file.
_MAX_OF_A_CLASS = 2000
#: What a record may keep alive of the arguments that the dataset itself has let go.
_MAX_BYTES, _MAX_OBJECTS = 8 << 20, 5000
_CODE = (type, types.ModuleType, types.CodeType)

_patches = Patches()
#: The records that have been made of each class. None while none are wanted.
_counts: collections.Counter[type] | None = None


def start(base: Any) -> None:
    """For the subclasses of `base`. Whether any other class is a dataset shows only when it is too late."""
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
        if _counts is not None and has_constructor and not _patches.has(cls, "__init__"):
            _patches.wrap(cls, "__init__", functools.partial(_record, cls))


def _record(kind: type, call: Callable[[], None], dataset: Any, /, *args: Any, **kwargs: Any) -> None:
    counts, known = _counts, targets.by_address.get(id(dataset))
    # The arguments that a subclass passes to its base are not those of the dataset.
    if counts is None or type(dataset) is not kind or counts[kind] >= _MAX_OF_A_CLASS or (known and known.construction):
        return call()
    counts[kind] += 1
    targets.record(dataset, lambda *args, **kwargs: call(), args, kwargs)
    target = targets.target_for(dataset)
    assert target.construction
    resources = target.construction.resources
    if not (resources.opened or resources.has_threads or _is_small(target.construction, dataset)):
        target.construction = None


def _is_small(construction: Construction, dataset: Any) -> bool:
    """A program may free a table or a model once it has built a dataset from that."""
    seen = {id(dataset), *(id(part) for _, part in construction.walk(dataset))}
    pending, size = [*construction.args, *construction.kwargs.values()], 0
    for thing in pending:
        if id(thing) in seen or issubclass(type(thing), _CODE):
            continue
        seen.add(id(thing))
        size += _bytes_in(thing)
        base = parts.container_type(thing)
        if size > _MAX_BYTES or len(pending) + (base.__len__(thing) if base else 0) > _MAX_OBJECTS:
            return False
        is_function = type(thing) is types.FunctionType  # Its globals stay in any case.
        pending += (thing.__closure__ or ()) if is_function else gc.get_referents(thing)
    return True


def _bytes_in(thing: Any) -> int:
    if issubclass(type(thing), np.ndarray):
        return int(thing.nbytes)
    torch = sys.modules["torch"]
    if type(thing) in (torch.Tensor, torch.nn.Parameter):
        return int(thing.numel() * thing.element_size())
    return len(thing) if type(thing) in (str, bytes, bytearray) else 0
