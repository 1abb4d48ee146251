"""Finds the places where Python objects keep the address of a native function, which they took before it was locked."""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, ModuleType
from typing import Any

from isolate._native import module_locks
from isolate.locks._bindings import CtypesFunction, extension_file, is_cffi_library, module_of, namespace_of
from isolate.locks._elf import WORD, word_at

_HEADER = object.__basicsize__
_MAX_RECORD_WORDS = 24


class UnknownLayout(Exception):
    """A version of pybind11 keeps its functions in a way that is not known here."""


def stored_addresses(is_readable: Callable[[int], bool]) -> Iterator[range]:
    """Spans of memory that may hold one. Each is valid until the iterator ends, since that holds the objects."""
    readers: dict[int, Any] = {}
    for value in [*_containers(), *_members_of_extensions()]:
        kind = type(value)
        if id(kind) not in readers:
            readers[id(kind)] = _reader_for(value)
        if reader := readers[id(kind)]:
            yield from reader(value, is_readable)


def _containers() -> list[Any]:
    found: list[Any] = module_locks.tracked_objects(gc)
    if any(value is sys.modules for value in found):
        return found
    # gc.freeze() has hidden the older objects.
    seen: dict[int, Any] = {}
    layer = [sys.modules]
    while layer:
        new = {id(value): value for value in filter(gc.is_tracked, gc.get_referents(*layer)) if id(value) not in seen}
        seen |= new
        layer = list(new.values())
    return [*found, *seen.values()]


def _members_of_extensions() -> list[Any]:
    """Without a GIL, nanobind hides its functions from the garbage collector."""
    found: list[Any] = [module for module in sys.modules.copy().values() if extension_file(module)]
    seen = set(map(id, found))
    for value in found:
        is_submodule = type(value) is ModuleType and not namespace_of(value).get("__file__")
        if extension_file(value) or is_submodule or issubclass(type(value), type):
            members = list(namespace_of(value).values())
        else:
            members = gc.get_referents(value) if issubclass(type(value), property) else []
        found += [member for member in members if id(member) not in seen]
        seen.update(map(id, members))
    return found


def _reader_for(value: object) -> Any:
    kind = type(value)
    if issubclass(kind, CtypesFunction):
        return _in_ctypes
    if kind is BuiltinFunctionType:
        return _in_pybind11
    if (module_of(kind), kind.__name__) in (("nanobind", "nb_func"), ("nanobind", "nb_method")):
        return _in_object
    return _in_cffi if is_cffi_library(value) else None


def _in_ctypes(function: Any, is_readable: object) -> Iterator[range]:
    yield range(ctypes.addressof(function), ctypes.addressof(function) + WORD)


def _in_object(value: object, is_readable: object) -> Iterator[range]:
    """nanobind keeps each overload, with what it has captured, in the object itself."""
    kind = type(value)
    items = word_at(id(value) + _HEADER) if kind.__itemsize__ else 0
    yield range(id(value) + _HEADER, id(value) + kind.__basicsize__ + items * kind.__itemsize__)


def _in_cffi(library: object, is_readable: object) -> Iterator[range]:
    """A library keeps each function that it has given out."""
    backend = sys.modules["_cffi_backend"]
    held = gc.get_referents(library)
    for value in held + [one for cache in held if type(cache) is dict for one in list(cache.values())]:
        if type(value) is backend.FFI.CData and backend.typeof(value).kind == "function":
            yield from _in_object(value, is_readable)


def _in_pybind11(function: Any, is_readable: Callable[[int], bool]) -> Iterator[range]:
    """`def("name", &function)` keeps the address in a record, to which the function's `__self__` points.

    The records of the overloads form a list. Each begins with the name, and ends with the fields `def`, `scope`,
    `sibling` and `next`. The first one shares its name and its `def` with the function. That shows both that it is such
    a record, and how long.
    """
    holder = function.__self__
    kind = type(holder).__name__
    if kind != "PyCapsule" and not kind.startswith("pybind11_detail_function_record"):
        return
    record, definition = word_at(id(holder) + _HEADER), word_at(id(function) + _HEADER)
    fields = range(record, record + _MAX_RECORD_WORDS * WORD, WORD)
    end = next((at for at in fields if is_readable(at) and word_at(at) == definition), None)
    if end is None or word_at(record) != word_at(definition):
        if kind == "PyCapsule":
            return
        raise UnknownLayout
    size = end - record
    while record and is_readable(record) and is_readable(record + size + 3 * WORD):
        yield range(record, record + size)
        record = word_at(record + size + 3 * WORD)
