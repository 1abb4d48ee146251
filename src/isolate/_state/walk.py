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
from isolate._state.nodes import Array, Node, OpaqueContainer
from isolate._state.records import MAX_ARRAY_BYTES, ObjectArray, PandasTable, is_pandas_table
from isolate._state.rng_adapters import adapter_for
from isolate._state.rngs import Rng
from isolate._state.tables import MAX_TABLE

#: Objects from these packages are not watched: they change by themselves, or are shared between processes already.
_OPAQUE_PACKAGES = {
    *("logging", "threading", "queue", "multiprocessing", "concurrent", "asyncio", "socket", "weakref", "tempfile"),
    *("ctypes", "cffi", "numba", "pathlib", "enum", "typing", "os", "io", "_io", "_pytest", "tqdm", "IPython"),
}
_LIBRARY_FOLDERS = (
    os.path.dirname(os.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


class Tuple(Node):
    def children(self) -> Iterable[tuple[Any, Any]]:
        return enumerate(tuple.__iter__(self.subject))


class Wrapper(Node):
    """An object that only holds a few others and never changes, such as a bound method or a partial."""

    def __init__(self, subject: Any) -> None:
        super().__init__(subject)
        names = next(names for kind, names in _WRAPPERS.items() if issubclass(type(subject), kind))
        self._held = [(name, getattr(subject, name)) for name in names]

    def children(self) -> Iterable[tuple[Any, Any]]:
        return self._held

    def drop_subject(self) -> None:
        self.subject = None


class Function(Node):
    """Leads to the variables that a function's code names."""

    def children(self) -> Iterable[tuple[Any, Any]]:
        function = self.subject
        found: list[tuple[Any, Any]] = [(None, getattr(function, "__wrapped__", None))]
        if is_library_module(function.__globals__):
            return found
        variables = function.__globals__
        global_names, attributes = _names_in(function.__code__)
        names = [name for name in global_names if name in variables or name not in vars(builtins)]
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


def declare_wrapper(kind: type, *attributes: str) -> None:
    """Has the walk look through one of isolate's own classes, to these attributes only."""
    _WRAPPERS[kind] = attributes


def node_classes_for(thing: Any) -> list[type[Node]]:
    """The classes of node that watch this object. A subclass of dict, for one, has both entries and attributes."""
    kind = type(thing)
    if kind is tables.Namespace:
        return [tables.Globals] if thing.names else []
    if kind is types.FunctionType:
        return [Function]
    if kind is types.CellType:
        return [tables.Slots]
    if issubclass(kind, type):
        return [tables.ClassAttributes] if is_user_class(thing) else []
    if issubclass(kind, tuple(_WRAPPERS)):
        return [Wrapper]
    if adapter_for(thing):
        return [Rng]
    if is_pandas_table(thing):
        return [PandasTable]
    if kind is np.ndarray and thing.dtype == object:
        return [ObjectArray] if thing.flags.writeable and thing.nbytes <= MAX_ARRAY_BYTES else []
    if issubclass(kind, (np.ndarray, bytearray, getattr(sys.modules.get("torch"), "Tensor", bytearray))):
        return [Array] if _is_private_array(thing) else []
    if kind is types.ModuleType or str(kind.__module__).partition(".")[0] in (*_OPAQUE_PACKAGES, "isolate"):
        return []
    node_classes: list[type[Node]] = []
    if issubclass(kind, tuple):
        node_classes += [Tuple] * (len(thing) <= MAX_TABLE)
    elif issubclass(kind, dict | list):
        node_classes.append(
            OpaqueContainer if len(thing) > MAX_TABLE else tables.Dict if issubclass(kind, dict) else tables.List
        )
    elif issubclass(kind, set | collections.deque):
        node_classes.append(OpaqueContainer)
    if kind.__dictoffset__ and kind is not collections.OrderedDict:
        node_classes.append(Attributes)
    if tables.slot_names(kind):
        node_classes.append(tables.Slots)
    return node_classes


def identity(thing: Any, node_class: type[Node]) -> tuple[Any, ...]:
    return (id(thing.variables), *thing[1:]) if node_class is tables.Globals else (id(thing), node_class)


def is_user_class(kind: type) -> bool:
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
    global_names = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    all_names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = _names_in(constant)
            global_names.update(inner[0])
            all_names.update(inner[1])
    return tuple(sorted(global_names)), tuple(sorted(all_names))
