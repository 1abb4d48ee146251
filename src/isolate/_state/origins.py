"""Whose code a class or module is, and whether it may keep state where isolate cannot see it."""

from __future__ import annotations

import builtins
import functools
import io
import os
import sys
import types
from collections.abc import Collection
from typing import Any

_LIBRARY_FOLDERS = (
    os.path.dirname(os.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
#: Objects from these packages are not looked into. They are constants, are shared between processes already, or change
#: by themselves in ways that no sample depends on.
INERT_PACKAGES = {
    *("logging", "threading", "multiprocessing", "weakref", "pathlib", "enum", "typing", "os", "tqdm", "IPython"),
    *("re", "datetime", "decimal", "fractions", "uuid", "operator", "_struct", "_pytest", "isolate"),
}
#: Nor are objects from these, but they have state that matters.
STATEFUL_PACKAGES = {"queue", "concurrent", "asyncio", "socket", "tempfile", "ctypes", "cffi", "numba", "io", "_io"}
#: All that these packages' objects and functions change is in plain sight: in arrays, generators and attributes.
_PLAIN_PACKAGES = {"builtins", "collections", "types", "abc", "argparse", "random", "_random", "numpy", "torch"}
#: The functions of `os` that give out a descriptor or move its position.
_DESCRIPTOR_CALLS = {"open", "dup", "pipe", "memfd_create", "read", "readv", "lseek", "write"}
#: Py_TPFLAGS_HEAPTYPE
_MADE_AT_RUN_TIME = 1 << 9


def package_of(kind: type) -> str:
    """Empty if the class names none. Python then says "builtins", as it does for most of PyO3's classes."""
    package = str(kind.__module__).partition(".")[0]
    if package == "builtins" and kind.__flags__ & _MADE_AT_RUN_TIME and vars(builtins).get(kind.__name__) is not kind:
        return ""
    return package


def method_of(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def is_user_class(kind: type) -> bool:
    """Whether a class is from the user's own code, as opposed to an installed package."""
    module = sys.modules.get(str(kind.__module__))
    return module is None or not is_library_module(vars(module))


def is_library_module(variables: dict[str, Any]) -> bool:
    if variables.get("__name__") in ("__main__", "__mp_main__"):
        return False
    path = variables.get("__file__")
    if not isinstance(path, str):
        return getattr(variables.get("__spec__"), "origin", None) in ("built-in", "frozen")
    is_installed = path.startswith(_LIBRARY_FOLDERS) or "/site-packages/" in path or "/dist-packages/" in path
    return is_installed or path.endswith(".so")


def uses_descriptors(module: str, names: Collection[str]) -> bool:
    return module in ("os", "posix") and not _DESCRIPTOR_CALLS.isdisjoint(names)


def is_opaque_module(module: str, names: Collection[str] = ()) -> bool:
    """Whether code that uses these names of a library's module may change something out of sight."""
    package = module.partition(".")[0]
    if package == "ctypes":
        return any("dll" in name.lower() for name in names)
    is_known = package in sys.stdlib_module_names or package in INERT_PACKAGES or package in _PLAIN_PACKAGES
    return not is_known or uses_descriptors(module, names)


def is_opaque(thing: Any) -> bool:
    """Whether an object may have state beyond its entries and attributes, as a native reader has its position."""
    kind = type(thing)
    if issubclass(kind, type):
        return not is_user_class(thing) and is_opaque_module(package_of(thing))
    if kind is types.ModuleType:
        return is_opaque_module(thing.__name__)
    if kind is types.FunctionType:
        return is_library_module(thing.__globals__) and is_opaque_module(str(thing.__module__))
    if kind is types.BuiltinFunctionType:
        if isinstance(thing.__self__, types.ModuleType | None):
            return is_opaque_module(str(thing.__module__), [thing.__name__])
        return is_opaque(thing.__self__)
    return _has_opaque_instances(kind)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _has_opaque_instances(kind: type) -> bool:
    if package_of(kind) in INERT_PACKAGES:
        return kind.__module__ == "multiprocessing.managers"
    if kind.__module__ == "_thread":
        return False
    for base in kind.__mro__:
        is_ours = is_user_class(base) and (base.__dictoffset__ or "__slots__" in vars(base))
        if not is_ours and ("__next__" in vars(base) or package_of(base) not in (*_PLAIN_PACKAGES, *INERT_PACKAGES)):
            return True
    return False


def is_cursor(thing: Any, reads: bool = False) -> bool:
    """Whether it is a native iterator or a queue, which gives something else after each use.

    So does a file or a video reader, if the dataset's code `reads` from anything.
    """
    if issubclass(type(thing), io.IOBase):
        return reads and not thing.closed and thing.readable()
    if package_of(type(thing)) in ("queue", "_queue"):
        return True
    is_reader = reads and hasattr(type(thing), "read")
    return (is_reader or hasattr(type(thing), "__next__")) and not type(thing).__dictoffset__
