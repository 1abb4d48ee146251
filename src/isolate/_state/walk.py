"""Which nodes an object has, and which objects are worth looking into."""

from __future__ import annotations

import builtins
import collections
import dis
import functools
import mmap
import os
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from isolate._state import tables
from isolate._state.attributes import Attributes
from isolate._state.nodes import Array, Bulk, Node
from isolate._state.records import MAX_ARRAY_BYTES, Frame, ObjectArray, is_frame
from isolate._state.rng_adapters import adapter_for
from isolate._state.rngs import Rng
from isolate._state.tables import MAX_TABLE

#: Machinery that changes by itself, or that is shared between processes already.
_OPAQUE_PACKAGES = {
    *("logging", "threading", "queue", "multiprocessing", "concurrent", "asyncio", "socket", "weakref", "tempfile"),
    *("ctypes", "cffi", "numba", "pathlib", "enum", "typing", "os", "io", "_io", "_pytest", "tqdm", "IPython"),
}
_LIBRARY_FOLDERS = (
    os.path.dirname(os.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


class Sequence(Node):
    def children(self) -> Iterable[tuple[Any, Any]]:
        return enumerate(tuple.__iter__(self.subject))


class Wrapper(Node):
    """Something that only holds a few fixed objects."""

    def __init__(self, subject: Any) -> None:
        super().__init__(subject)
        names = next(names for kind, names in _WRAPPERS.items() if issubclass(type(subject), kind))
        self._held = [(name, getattr(subject, name)) for name in names]

    def children(self) -> Iterable[tuple[Any, Any]]:
        return self._held

    def let_go(self) -> None:
        self.subject = None


class Function(Node):
    """Leads to the variables that a function's code names."""

    def children(self) -> Iterable[tuple[Any, Any]]:
        function = self.subject
        found: list[tuple[Any, Any]] = [(None, getattr(function, "__wrapped__", None))]
        if is_library_module(function.__globals__):
            return found
        variables = function.__globals__
        named, attributes = _names_in(function.__code__)
        names = [name for name in named if name in variables or name not in vars(builtins)]
        modules = {name: variables[name] for name in names if isinstance(variables.get(name), types.ModuleType)}
        own = tuple(name for name in names if name not in modules)
        found.append(("", tables.Namespace(variables, own, id(function))))
        for name, module in modules.items():  # as in `config.level`
            if not is_library_module(vars(module)):
                used = tuple(attribute for attribute in attributes if attribute in vars(module))
                found.append((name, tables.Namespace(vars(module), used, 0)))
        return [*found, *enumerate(function.__closure__ or ()), (-1, function.__defaults__)]


_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    np.random.Generator: ("bit_generator",),
}


def declare_holder(kind: type, *attributes: str) -> None:
    """Declares one of isolate's own classes to be a mere holder of these attributes."""
    _WRAPPERS[kind] = attributes


def facets_of(thing: Any) -> list[type[Node]]:
    kind = type(thing)
    if kind is tables.Namespace:
        return [tables.Globals] if thing.names else []
    if kind is types.FunctionType:
        return [Function]
    if kind is types.CellType:
        return [tables.Slots]
    if issubclass(kind, type):
        return [tables.ClassAttributes] if is_users(thing) else []
    if issubclass(kind, tuple(_WRAPPERS)):
        return [Wrapper]
    if adapter_for(thing):
        return [Rng]
    if is_frame(thing):
        return [Frame]
    if kind is np.ndarray and thing.dtype == object:
        return [ObjectArray] if thing.flags.writeable and thing.nbytes <= MAX_ARRAY_BYTES else []
    if issubclass(kind, (np.ndarray, bytearray, getattr(sys.modules.get("torch"), "Tensor", bytearray))):
        return [Array] if _is_private_array(thing) else []
    if kind is types.ModuleType or str(kind.__module__).partition(".")[0] in (*_OPAQUE_PACKAGES, "isolate"):
        return []
    facets: list[type[Node]] = []
    if issubclass(kind, tuple):
        facets += [Sequence] * (len(thing) <= MAX_TABLE)
    elif issubclass(kind, dict | list):
        facets.append(Bulk if len(thing) > MAX_TABLE else tables.Dict if issubclass(kind, dict) else tables.List)
    elif issubclass(kind, set | collections.deque):
        facets.append(Bulk)
    if kind.__dictoffset__ and kind is not collections.OrderedDict:
        facets.append(Attributes)
    if tables.slot_names(kind):
        facets.append(tables.Slots)
    return facets


def identity(thing: Any, facet: type[Node]) -> tuple[Any, ...]:
    return (id(thing.variables), *thing[1:]) if facet is tables.Globals else (id(thing), facet)


def is_users(kind: type) -> bool:
    """Whether a class is from the user's own code, as opposed to an installed package."""
    module = sys.modules.get(str(kind.__module__))
    return module is None or not is_library_module(vars(module))


def is_library_module(variables: dict[str, Any]) -> bool:
    if variables.get("__name__") in ("__main__", "__mp_main__"):
        return False
    path = variables.get("__file__")
    if not isinstance(path, str):
        return variables.get("__name__") in sys.builtin_module_names
    return path.startswith(_LIBRARY_FOLDERS) or "/site-packages/" in path or "/dist-packages/" in path


def _is_private_array(thing: Any) -> bool:
    """Shared memory needs no watching, and writing an old copy over it would undo other processes' work."""
    if isinstance(thing, bytearray):
        return len(thing) <= MAX_ARRAY_BYTES
    if not isinstance(thing, np.ndarray):
        try:
            dense = thing.is_cpu and not (thing.is_quantized or thing.is_nested)
            return bool(dense and not thing.is_shared() and thing.data_ptr() and thing.nbytes <= MAX_ARRAY_BYTES)
        except (TypeError, RuntimeError):
            return False
    base: Any = thing
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(base, mmap.mmap | memoryview) or hasattr(base, "_b_base_") or getattr(base, "is_shared", bool)():
        return False
    return thing.flags.writeable and not thing.dtype.hasobject and 0 < thing.nbytes <= MAX_ARRAY_BYTES


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that code uses, and all the names in it."""
    named = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    every = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = _names_in(constant)
            named.update(inner[0])
            every.update(inner[1])
    return tuple(sorted(named)), tuple(sorted(every))
