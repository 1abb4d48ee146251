"""Notices `cache.clear()` in the caller, where the cache is empty already because its entries are in the sandbox.

clear() makes a dict or a list free its storage. So an empty container is made to allocate storage, and a probe watches
the pointer to that storage. A set's count of used slots serves the same end.
"""

from __future__ import annotations

import weakref
from typing import Any

from isolate._native import address_of, memory_at
from isolate._state.nodes import REGION, Node

_WORD = 8


def _storage_pointer_address(container: Any) -> int:
    """In CPython's structures for both a dict and a list, the pointer is the last field but one."""
    if isinstance(container, set):
        return id(container) + object.__basicsize__
    return id(container) + (dict if isinstance(container, dict) else list).__basicsize__ - 2 * _WORD


def _pointer_after_clear(container: Any) -> bytes:
    container.clear()
    return bytes(memory_at(_storage_pointer_address(container), _WORD))


_CLEARED_POINTERS = _pointer_after_clear({0: 0}), _pointer_after_clear([0])


class ClearDetector:
    """All trackers share a container's detector, since the first to notice a clear() restores the storage."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self._pointer = memory_at(_storage_pointer_address(container), _WORD)
        self._count = bytearray(_WORD)

    def clear_count(self) -> bytes:
        """How many clear() calls have been noticed, as bytes for a probe. Restores the storage if need be."""
        container = self._container
        if self._pointer in _CLEARED_POINTERS:
            if isinstance(container, list):
                list.extend(container, filter(None, ()))
            elif isinstance(container, set):
                next(map(set.discard, [container], map(set.add, [container], [None])))
            else:  # A key is added and removed within one call into C, so that no other thread sees the key.
                next(map(dict.__delitem__, [container], map(dict.setdefault, [container], [self], [self])))
            if self._pointer not in _CLEARED_POINTERS:
                self._count[:] = (int.from_bytes(self._count, "little") + 1).to_bytes(_WORD, "little")
        return bytes(self._count)

    def probes(self, owner: Node, clear_count: bytes) -> list[list[Any]]:
        return [
            [REGION, _storage_pointer_address(self._container), None, bytes(self._pointer), owner],
            [REGION, address_of(self._count), None, clear_count, owner],
        ]


_detectors: weakref.WeakValueDictionary[int, ClearDetector] = weakref.WeakValueDictionary()


def clear_detector_for(container: Any) -> ClearDetector:
    return _detectors.get(id(container)) or _detectors.setdefault(id(container), ClearDetector(container))
