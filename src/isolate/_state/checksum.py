"""A checksum of all that an object holds, by value, within a limit on its cost."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import pathlib
import types
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np

from isolate import _torch_internals
from isolate._native import checksums
from isolate._state import arrays, origins
from isolate._state.rng_adapters import adapter_for, state_of
from isolate._state.tables import slot_names

#: Costs are counted in steps of about 10 ns: one for each built-in object, and these for the rest.
BYTES_PER_STEP = 128
_OBJECT_COST = 8
_ARRAY_COST = 40
_WALK_COST = 600
_MAX_LEVELS = 32


class Checksum(NamedTuple):
    #: Equal for equal values, in any process. None if the cost is over the limit.
    digest: int | None
    #: If over the limit, what it costs at least.
    cost: int
    #: The id() of each leaf. They are compared before the leaves, so `==` is never called on one.
    identities: tuple[int, ...] = ()
    #: What is compared by identity. It is held, so that no other object can take its address.
    leaves: tuple[Any, ...] = ()
    #: Whether something in it may have changed unseen.
    is_opaque: bool = False


def checksum(thing: Any, limit: int, watched: Container[int] = (), reads_shared: bool = False) -> Checksum:
    """`watched` has the id() of the objects that are not looked into. Mapped files are never read.

    With `reads_shared`, other shared memory is read, and what is not counts as opaque.
    """
    digest, cost, foreign = checksums.of_value(thing, limit, np.number)
    if digest is None or not foreign:
        return Checksum(digest, cost)
    walk = _Walk(thing, cost + _WALK_COST, watched, reads_shared)
    for _ in range(_MAX_LEVELS):
        walk.cost += _OBJECT_COST * len(foreign)
        try:
            if walk.cost > limit or (level := walk.contents(foreign, limit)) is None:
                return Checksum(None, walk.cost)
        except Exception:  # An object has a known type, but cannot be read.
            break
        digest, cost, foreign = checksums.of_value((digest, level), limit - walk.cost, np.number)
        walk.cost += cost
        if digest is None:
            return Checksum(None, walk.cost)
        if not foreign:
            return Checksum(digest, walk.cost, tuple(map(id, walk.leaves)), tuple(walk.leaves), walk.is_opaque)
    return Checksum(None, 1 << 60)


def cost_of(values: Any) -> int:
    """Of reading a NumPy array."""
    is_dense = values.flags.forc and not values.dtype.hasobject
    return int(values.nbytes // BYTES_PER_STEP if is_dense else values.size)


class _Walk:
    """Puts built-in values in the place of other objects, a level at a time and a class at a time, which is quick."""

    def __init__(self, root: Any, cost: int, watched: Container[int], reads_shared: bool) -> None:
        self.cost = cost
        self.leaves: list[Any] = []
        self.is_opaque = False
        self._root = root
        self._watched = watched
        self._reads_shared = reads_shared
        self._numbers: dict[int, int] = {}
        self._held: list[Any] = []

    def contents(self, things: list[Any], limit: int) -> list[Any] | None:
        level: list[Any] = []
        kinds: dict[Any, None] = dict.fromkeys(map(type, things))
        for kind in kinds:
            alike = things if len(kinds) == 1 else [thing for thing in things if type(thing) is kind]
            if issubclass(kind, pathlib.PurePath):
                level.append(list(map(str, alike)))
                continue
            # An object that comes again stands for itself by its number, which also ends cycles.
            places = range(len(self._held), len(self._held) + len(alike))
            self._held += alike
            level.append(numbers := list(map(self._numbers.setdefault, map(id, alike), places)))
            new: list[Any] = list(itertools.compress(alike, map(operator.eq, numbers, places)))
            if any(map(self._watched.__contains__, map(id, new))):
                self.leaves += [one for one in new if id(one) in self._watched and one is not self._root]
                new = [one for one in new if id(one) not in self._watched or one is self._root]
            if arrays.is_array(kind):
                if (found := self._of_arrays(new, limit)) is None:
                    return None
                level.append(found)
            elif read := _reader_for(kind):
                level.append(list(map(read, new)))
                self.is_opaque |= bool(new) and not arrays.is_pandas_table(kind) and origins.is_opaque(new[0])
            else:
                self.leaves += new
                self.is_opaque |= any(map(origins.is_opaque, new))
                level.append([one.__qualname__ for one in new] if kind in _DEFINITIONS else None)
        return level

    def _of_arrays(self, things: list[Any], limit: int) -> list[Any] | None:
        """The cost is added up first, so that nothing is read in vain."""
        self.cost += _ARRAY_COST * len(things)
        if self.cost > limit:
            return None
        found, readable = [], []
        for thing in things:
            values = arrays.values_of(thing)
            memory = None if values is None else arrays.memory_of(thing, values)
            is_file = isinstance(arrays.owner_of(thing), np.memmap)
            if memory is arrays.Memory.PRIVATE or (
                memory is arrays.Memory.SHARED and self._reads_shared and not is_file
            ):
                self.cost += cost_of(values)
                readable.append(values)
                found.append(getattr(thing, "_mask", None))
            else:
                self.leaves.append(thing)
                is_versioned = arrays.is_tensor(type(thing)) and memory is not arrays.Memory.SHARED
                found.append(_torch_internals.version_of(thing) if is_versioned else None)
                self.is_opaque |= self._reads_shared or (
                    memory is arrays.Memory.COPY_ON_WRITE_FILE and not is_versioned
                )
        if self.cost > limit:
            return None
        return found + [
            (values.dtype.char, values.tolist() if values.dtype.hasobject else checksums.of_buffer(values, 0))
            for values in readable
        ]


_DEFINITIONS = (type, types.FunctionType, types.BuiltinFunctionType)
_NAMED_BY_REPR = {"datetime", "decimal", "fractions", "uuid", "re"}


@functools.lru_cache(maxsize=1024)
def _reader_for(kind: type) -> Callable[[Any], Any] | None:
    """What gives the contents of an object of this class. None if it can only be compared by identity."""
    package = origins.package_of(kind)
    if issubclass(kind, int):
        return hex
    if issubclass(kind, np.generic):
        return lambda value: value.item() if value.dtype.hasobject else value.tobytes()
    if kind in (complex, range, slice) or issubclass(kind, np.dtype) or package in _NAMED_BY_REPR:
        return repr
    if issubclass(kind, collections.deque | collections.OrderedDict):
        return list
    if issubclass(kind, np.random.Generator):
        return operator.attrgetter("bit_generator")
    if arrays.is_pandas_table(kind):
        return arrays.parts_of_table
    if package in ("random", "numpy", "torch") and ("random" in kind.__module__ or kind.__name__ == "Generator"):
        return lambda thing: adapter_for(thing) and state_of(thing)
    if package == "builtins" or issubclass(kind, type) or package in origins.INERT_PACKAGES | origins.STATEFUL_PACKAGES:
        return None
    if names := slot_names(kind):
        return lambda thing: ([getattr(thing, name, None) for name in names], getattr(thing, "__dict__", None))
    return vars if kind.__dictoffset__ else None
