"""The only module that imports the two compiled ones.

`lib` is the cffi helper, whose functions take integers and bytes, and return a negative errno on failure. The other
names are the parts of isolate._speedups, whose functions take Python objects and raise exceptions.
"""

from __future__ import annotations

import importlib
import os

TYPE_CHECKING = False  # as in _imports.py
if TYPE_CHECKING:
    from typing import Any

_helper: Any = importlib.import_module("isolate._helper")
_speedups: Any = importlib.import_module("isolate._speedups")

_ffi: Any = _helper.ffi
lib: Any = _helper.lib
calls: Any = _speedups.calls
checksums: Any = _speedups.checksums
constructors: Any = _speedups.constructors
module_locks: Any = _speedups.module_locks
packets: Any = _speedups.packets
probes: Any = _speedups.probes
records: Any = _speedups.records
rows: Any = _speedups.rows
series: Any = _speedups.series
simple: Any = _speedups.simple
Unbound: type = _speedups.Unbound
MAX_INLINE_BYTES: int = _speedups.MAX_INLINE_BYTES
MAX_BUFFERS: int = _speedups.MAX_BUFFERS
RECORD_HEADER_BYTES: int = _speedups.RECORD_HEADER_BYTES


def checked(code: int) -> int:
    """Passes a helper function's result on, or raises the OSError that it stands for."""
    if code < 0:
        raise OSError(-code, os.strerror(-code))
    return code


def address_of(buffer: Any) -> int:
    return int(_ffi.cast("uintptr_t", _ffi.from_buffer(buffer)))


def function_address(name: str) -> int:
    """Of one of the helper's functions, for the speed-ups to call."""
    return int(_ffi.cast("uintptr_t", _ffi.addressof(lib, name)))


def memory_at(address: int, size: int) -> memoryview:
    """A writable view of memory that the caller keeps mapped."""
    return memoryview(_ffi.buffer(_ffi.cast("char *", address), size))
