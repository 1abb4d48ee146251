"""The one door to the C helper. Its functions take integers and bytes, and return a negative errno on failure."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
from typing import Any

_helper: Any = importlib.import_module("isolate._helper")
_ffi: Any = _helper.ffi
lib: Any = _helper.lib


def _module(name: str) -> Any:
    """Loads one of the CPython modules that share the helper's file."""
    loader = importlib.machinery.ExtensionFileLoader(f"isolate.{name}", _helper.__file__)
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path))
    loader.exec_module(module)
    return module


packets = _module("_packets")
probes = _module("_probes")
simple = _module("_simple")


def checked(code: int) -> int:
    """Passes a helper function's result on, or raises the OSError that it stands for."""
    if code < 0:
        raise OSError(-code, os.strerror(-code))
    return code


def address_of(buffer: Any) -> int:
    return int(_ffi.cast("uintptr_t", _ffi.from_buffer(buffer)))


def memory_at(address: int, size: int) -> memoryview:
    """A writable view of memory that the caller keeps mapped."""
    return memoryview(_ffi.buffer(_ffi.cast("char *", address), size))
