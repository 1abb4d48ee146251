"""Notices `cache.clear()` in the caller, whose cache is empty already because the entries are the sandbox's.

clear() makes a dict or a list give up its storage. So an empty one is given some, and the pointer to it is watched.
"""

from __future__ import annotations

import weakref
from typing import Any

from isolate._native import address_of, memory_at
from isolate._state.nodes import REGION, Node

_WORD = 8


def _pointer_in(container: Any) -> int:
    """In both structures it is the last field but one."""
    return id(container) + (dict if isinstance(container, dict) else list).__basicsize__ - 2 * _WORD


def _bare(container: Any) -> bytes:
    container.clear()
    return bytes(memory_at(_pointer_in(container), _WORD))


_BARE = _bare({0: 0}), _bare([0])


class Tripwire:
    """One to a container, since the first watch to notice sets it again and would hide it from other threads'."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self._pointer = memory_at(_pointer_in(container), _WORD)
        self._count = bytearray(_WORD)

    def clearings(self) -> bytes:
        """Something new after each clear()."""
        container = self._container
        if self._pointer in _BARE:
            if isinstance(container, list):
                list.extend(container, filter(None, ()))
            else:  # In one call from C, so that no other thread sees the key.
                next(map(dict.__delitem__, [container], map(dict.setdefault, [container], [self], [self])))
            if self._pointer not in _BARE:
                self._count[:] = (int.from_bytes(self._count, "little") + 1).to_bytes(_WORD, "little")
        return bytes(self._count)

    def probes(self, owner: Node, clearings: bytes) -> list[list[Any]]:
        return [
            [REGION, _pointer_in(self._container), None, bytes(self._pointer), owner],
            [REGION, address_of(self._count), None, clearings, owner],
        ]


_wires: weakref.WeakValueDictionary[int, Tripwire] = weakref.WeakValueDictionary()


def tripwire_for(container: Any) -> Tripwire:
    return _wires.get(id(container)) or _wires.setdefault(id(container), Tripwire(container))
