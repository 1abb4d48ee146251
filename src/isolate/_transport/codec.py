"""The pickler for arguments and results."""

from __future__ import annotations

import pickle
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from isolate._transport import classes
from isolate._transport.arrays import Allocator, Reduction, reduce_array, reduce_subclass
from isolate._transport.geometry import is_geometry, reduce_geometry
from isolate._transport.registered import REDUCERS, reduce_registered


@dataclass(frozen=True)
class Side:
    """Which end of which kind of sandbox this is."""

    is_caller: bool
    forked: bool
    #: The classes and functions that both ends have in __main__, because the sandbox has imported the script.
    main_names: frozenset[str] = frozenset()


class Unreadable(Exception):
    """A message came whole, but could not be unpickled here. The cause says why."""

    @classmethod
    def because_of(cls, error: Exception) -> Unreadable:
        unreadable = cls(f"{type(error).__name__}: {error}")
        unreadable.__cause__ = error
        return unreadable


def plain_memory(size: int) -> Any:
    return np.empty(size, np.uint8)


class Encoder(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles into a list of chunks. `on_buffer` may take large buffers out of band."""

    #: Whether types that are registered with multiprocessing's ForkingPickler are reduced as that would.
    _takes_registered = True

    def __init__(
        self,
        side: Side,
        allocate: Allocator = plain_memory,
        on_buffer: Callable[[pickle.PickleBuffer], bool] | None = None,
        read_only: bool = False,
    ) -> None:
        self.chunks: list[Any] = []
        super().__init__(SimpleNamespace(write=self.chunks.append), protocol=5, buffer_callback=on_buffer)
        self.side = side
        #: The tensors that require a gradient, among all that has been pickled since its user last emptied this list.
        self.leaves: list[weakref.ref[Any]] = []
        self._is_for_replies = on_buffer is not None and not side.is_caller
        self._allocate = allocate
        self._read_only = read_only
        self._reducers: dict[type, Callable[[Any], Reduction] | None] = {}
        self._importable: dict[int, Any] = {}

    def encode(self, value: Any) -> bytes:
        try:
            self.dump(value)
            return b"".join(chunk.raw() if type(chunk) is pickle.PickleBuffer else chunk for chunk in self.chunks)
        finally:
            self.reset()

    def reset(self) -> None:
        """Drops every reference to what was pickled."""
        self.chunks.clear()
        # clear_memo() would keep the memo at the size of the largest result, and sweep all of it on each call.
        self.memo: dict[int, Any] = {}

    def reducer_override(self, thing: Any) -> Reduction:
        kind = type(thing)
        if kind is np.ndarray:
            return reduce_array(thing, self._allocate, self._read_only)
        if id(thing) in self._importable:
            return NotImplemented
        if kind is FunctionType or isinstance(thing, type):
            return self._reduce_definition(thing)
        if self._is_for_replies and issubclass(kind, _tensor_class()) and thing.requires_grad:
            self.leaves.append(weakref.ref(thing))
        is_registered = kind in REDUCERS and self._takes_registered
        if is_registered and (reduction := reduce_registered(thing, self._is_for_replies)) is not NotImplemented:
            return reduction
        try:
            reducer = self._reducers[kind]
        except KeyError:
            if len(self._reducers) > 1000:  # Some code makes a class for each sample.
                self._reducers.clear()
            reducer = self._reducers[kind] = _reducer_for(kind)
        return reducer(thing) if reducer else NotImplemented

    def _reduce_definition(self, thing: Any) -> Reduction:
        side = self.side
        if classes.is_importable(thing, side.main_names):
            self._importable[id(thing)] = thing
            return NotImplemented
        if not isinstance(thing, type) or thing.__module__ == "builtins":
            return super().reducer_override(thing)
        if side.forked if side.is_caller else classes.came_from_caller(thing, side.forked):
            return classes.by_address(thing)
        reduction = super().reducer_override(thing)
        return classes.by_value(thing, reduction) if side.is_caller and reduction is not NotImplemented else reduction


def _tensor_class() -> Any:
    return getattr(sys.modules.get("torch"), "Tensor", ())


def _reducer_for(kind: type) -> Callable[[Any], Reduction] | None:
    if kind is CodeType:
        return _reduce_code
    if issubclass(kind, np.ndarray):
        return reduce_subclass
    if issubclass(kind, _tensor_class()):
        from isolate._transport.tensors import reduce_tensor

        return reduce_tensor
    return reduce_geometry if is_geometry(kind) else None


def _reduce_code(code: CodeType) -> Reduction:
    """Newer versions of cloudpickle drop the file's name, and with it the lines in tracebacks and reports."""
    return _code_in_file, (code.co_filename, *cloudpickle.Pickler.dispatch_table[CodeType](code))


def _code_in_file(filename: str, make: Callable[..., CodeType], arguments: tuple[Any, ...]) -> CodeType:
    return make(*arguments).replace(co_filename=filename)


def explain(value: Any, name: str, error: Exception, encode: Callable[[Any], object]) -> str:
    """Says which part of `value` made `encode` raise `error`, and why."""
    if isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError):
        return f"{name} is nested deeper than Python's recursion limit of {sys.getrecursionlimit()} lets it pickle"
    seen = {id(value)}
    while True:
        for step, part in _parts(value):
            if id(part) in seen:
                continue
            seen.add(id(part))
            try:
                encode(part)
            except Exception as cause:
                value, name, error = part, name + step, cause
                break
        else:
            return f"{name} (of type {type(value).__qualname__}) does not pickle: {error}"


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from ((f".{field}", part) for field, part in zip(value._fields, value, strict=True))
    elif isinstance(value, list | tuple):
        yield from ((f"[{at}]", part) for at, part in enumerate(value))
    elif not isinstance(value, type):
        yield from ((f".{field}", part) for field, part in getattr(value, "__dict__", {}).items())
        yield from ((f".{field}", getattr(value, field, None)) for field in getattr(type(value), "__slots__", ()))
