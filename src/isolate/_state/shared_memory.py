"""Keeps shared memory shared when it is sent to a running sandbox. A copy would miss later writes."""

from __future__ import annotations

import copyreg
import ctypes
import mmap
import os
import sys
import warnings
from multiprocessing import resource_tracker, shared_memory, sharedctypes, synchronize
from typing import Any

import numpy as np

from isolate._diagnosis import procfs
from isolate._maps import Mapping, mappings
from isolate._transport.arrays import Reduction

_CTYPES = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)
_BETWEEN_PROCESSES = ("multiprocessing.synchronize", "multiprocessing.queues", "multiprocessing.connection")


class Unshareable(Exception):
    """An object is shared between processes, and a running sandbox can neither attach to it nor use a new copy."""


class SharedMemory:
    """Reduces the shared objects of one pickle. It reads the process's mappings once, and only if they are needed."""

    def __init__(self, forked: bool) -> None:
        self._forked = forked
        self._mappings: list[Mapping] | None = None
        #: What could not be shared with the sandbox, in words for the log.
        self.losses: set[str] = set()
        #: Whether the sandbox can write to something that other processes see.
        self.may_be_written = False
        #: Likewise, what may not fit the handles of a dataset that is built again.
        self.mismatches: set[str] = set()

    def reduce(self, thing: Any) -> Reduction:
        if isinstance(thing, np.ndarray):
            return self._reduce_array(thing)
        if isinstance(thing, sharedctypes.SynchronizedBase):
            return self._reduce_value(thing)
        if isinstance(thing, synchronize.SemLock) and (lock := thing._semlock).name:  # type: ignore[attr-defined]
            return copyreg.__newobj__, (type(thing),), (lock.handle, lock.kind, lock.maxvalue, lock.name)  # type: ignore[attr-defined]
        if type(thing).__module__ in _BETWEEN_PROCESSES:
            raise Unshareable("only a fork can inherit it, where a multiprocessing.Manager's would do")
        if isinstance(thing, shared_memory.SharedMemory):
            self.may_be_written = True
            return _attach, (thing.name,)
        if isinstance(thing, mmap.mmap) and not thing.closed:
            self._reduce_array(np.frombuffer(thing, np.uint8))  # This raises unless it has a file to open again.
        if isinstance(thing, _CTYPES) and (region := self._file_region(ctypes.addressof(thing), ctypes.sizeof(thing))):
            kind: Any = type(thing)
            return _ctypes_at, (
                region,
                *((kind._type_, len(thing)) if isinstance(thing, ctypes.Array) else (kind, None)),
            )
        tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        if type(thing) is tensor and thing.is_cpu and not thing.is_sparse and thing.is_shared() and thing.numel():
            storage = thing.untyped_storage()
            layout = thing.dtype, thing.storage_offset(), tuple(thing.shape), thing.stride()
            if region := self._file_region(storage.data_ptr(), storage.nbytes()):
                return _tensor_at, (region, *layout)
        return NotImplemented

    def is_pointer(self, value: Any) -> bool:
        """A native handle that is kept as an integer pickles without error, but means nothing in another process."""
        return type(value) is int and value > 1 << 32 and self._mapping_at(value) is not None

    def _reduce_value(self, value: Any) -> Reduction:
        lock = value.get_lock()
        if self._forked or getattr(getattr(lock, "_semlock", None), "name", None):
            return sharedctypes.synchronized, (value.get_obj(), lock)
        self.losses.add("a multiprocessing Value or Array is shared with it, but its lock is not")
        return _without_its_lock, (value.get_obj(),)

    def _reduce_array(self, array: Any) -> Reduction:
        base = array
        while isinstance(base, np.ndarray):
            base = base.base
        if base is None or not array.size:
            return NotImplemented
        spans = [stride * (length - 1) for stride, length in zip(array.strides, array.shape, strict=True)]
        before = -sum(span for span in spans if span < 0)
        region = self._file_region(array.ctypes.data - before, sum(map(abs, spans)) + array.itemsize)
        if region is None:
            return NotImplemented
        layout = region, array.shape, array.dtype, before, array.strides
        if isinstance(array, np.memmap):
            return _memmap_at, (layout, {name: getattr(array, name) for name in ("filename", "offset", "mode")})
        return _array_at, layout

    def _mapping_at(self, address: int) -> Mapping | None:
        if self._mappings is None:
            self._mappings = mappings()
        return next((one for one in self._mappings if one.start <= address < one.end), None)

    def _file_region(self, address: int, size: int) -> tuple[str, int, int, bool] | None:
        mapping = self._mapping_at(address)
        if mapping is None or "s" not in mapping.permissions or "isolate-block" in mapping.path:
            return None
        self.may_be_written |= "w" in mapping.permissions
        return _path_to_reopen(mapping.path), mapping.offset + address - mapping.start, size, "w" in mapping.permissions


def _path_to_reopen(path: str) -> str:
    if not path.endswith(" (deleted)"):
        return path
    for descriptor, name in procfs.descriptor_names("self").items():
        if name == path:
            return f"/proc/{os.getpid()}/fd/{descriptor}"
    raise Unshareable("it lies in shared memory that has no file")


def _map(region: tuple[str, int, int, bool]) -> memoryview:
    path, offset, size, writable = region
    slack = offset % mmap.ALLOCATIONGRANULARITY
    access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
    with open(path, "r+b" if writable else "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), size + slack, access=access, offset=offset - slack))[slack:]


def _array_at(region: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, _map(region), offset, strides)


def _memmap_at(layout: Any, attributes: dict[str, Any]) -> Any:
    array = _array_at(*layout).view(np.memmap)
    vars(array).update(attributes)
    return array


def _without_its_lock(data: Any) -> Any:
    value: Any = sharedctypes.synchronized(data)
    own_lock = value.get_lock()

    def get_lock() -> Any:
        warnings.warn(
            "isolate: a fresh sandbox shares this multiprocessing Value or Array, but not its lock, so updates can be "
            'lost. Make it with multiprocessing.get_context("spawn"), whose locks can be shared.',
            RuntimeWarning,
            stacklevel=2,
        )
        return own_lock

    value.get_lock = get_lock
    return value


def _attach(name: str) -> Any:
    """Attaches without telling the resource tracker, which would remove the block when the sandbox ends."""
    register, resource_tracker.register = resource_tracker.register, lambda name, rtype: None
    try:
        return shared_memory.SharedMemory(name)
    finally:
        resource_tracker.register = register


def _ctypes_at(region: Any, kind: Any, length: int | None) -> Any:
    return (kind if length is None else kind * length).from_buffer(_map(region))


def _tensor_at(region: Any, dtype: Any, offset: int, shape: Any, strides: Any) -> Any:
    import torch

    return torch.frombuffer(_map(region), dtype=dtype).as_strided(shape, strides, offset)
