"""The ways in which a sandbox's change can reach its successor, and the pickles of the objects that are carried."""

from __future__ import annotations

import collections
import enum
import functools
import io
import pathlib
import pickle
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from isolate._state import arrays, origins
from isolate._state.nodes import WHOLE, is_scalar
from isolate._state.rng_adapters import adapter_for

#: A number or string, which the caller's object shows at once.
SHOWN = 0
#: A small object. The caller keeps its pickle, and loads that only for a successor.
CARRIED = 1
#: The same, but a successor gets it whatever else is lost.
GENERATOR = 2
#: It exists only in the sandbox.
LOST = 3
#: One of the above; the value or its pickle; whether losing it earns a warning; and a cached value's checksum.
Change = tuple[int, Any, bool, int | None]
#: A report's key for whether the sandbox has seen all that has changed.
PROVEN = None

_MAX_BYTES = 256 << 10


def generator_in(value: Any) -> Any:
    """The value if it is a random generator, or what holds its state; otherwise None."""
    generator = value.bit_generator if issubclass(type(value), np.random.Generator) else value
    return generator if adapter_for(generator) else None


def is_plain_key(key: Any) -> bool:
    """Whether a copy of a dict's key is equal to it."""
    if issubclass(type(key), tuple | frozenset):
        return all(map(is_plain_key, key))
    return key is WHOLE or is_scalar(key) or issubclass(type(key), (str, int, pathlib.PurePath, enum.Enum))


def pickle_alone(value: Any, others: Sequence[Container[int]]) -> tuple[bytes, dict[int, Any]]:
    """Also returns the mutable objects in it, by id().

    Raises if one of them is among the `others`, which a copy would no longer share, or if a copy may not be the same.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, others)
    pickler.dump(value)
    if file.tell() > _MAX_BYTES:
        raise pickle.PicklingError("too large")
    return file.getvalue(), pickler.members


@functools.lru_cache(maxsize=1024)
def _is_mutable(kind: type) -> bool:
    is_routine = hasattr(kind, "__get__") and "__call__" in vars(kind)
    is_container = issubclass(kind, list | dict | set | collections.deque) or arrays.is_array(kind)
    return is_container or (origins.is_user_class(kind) and not (is_routine or issubclass(kind, tuple | type)))


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, others: Sequence[Container[int]]) -> None:
        super().__init__(file, protocol=4)  # With 5, a read-only view would come back as one.
        self.members: dict[int, Any] = {}
        self._others = others

    def persistent_id(self, thing: Any) -> None:
        kind = type(thing)
        if not _is_mutable(kind) and (is_scalar(thing) or not adapter_for(thing)):  # type: ignore[arg-type]
            return
        owner = arrays.owner_of(thing)
        if any(id(one) in other for one in (thing, owner) for other in self._others):
            raise pickle.PicklingError("it is shared")
        if arrays.is_array(kind):
            is_view = owner is not thing and id(owner) in self.members
            if is_view or arrays.memory_of(thing, arrays.values_of(thing)) is not arrays.Memory.PRIVATE:
                raise pickle.PicklingError("its memory is shared")
        own_ways = ("__del__", "__getstate__", "__reduce__")
        if origins.is_user_class(kind) and any(
            getattr(kind, name, None) is not getattr(object, name, None) for name in own_ways
        ):
            raise pickle.PicklingError("its class may leave a handle out, or close one")
        self.members[id(owner)] = owner
