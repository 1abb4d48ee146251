"""Which nodes an object has, and which objects are worth looking into."""

from __future__ import annotations

import builtins
import collections
import contextvars
import dis
import functools
import itertools
import threading
import types
from collections.abc import Iterable
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any, NamedTuple

import numpy as np

from isolate._state import arrays, contents, origins, tables
from isolate._state.attributes import Attributes
from isolate._state.nodes import Node, is_scalar
from isolate._state.origins import is_library_module
from isolate._state.rng_adapters import adapter_for
from isolate._state.rngs import Rng
from isolate._state.settings import ContextVariable
from isolate._state.tables import MAX_TABLE

#: A container of more objects than this is taken for a list of records, unless code or a generator is among them.
_MAX_RECORDS = 64


class Opaque(Node):
    """An object that cannot be looked into, such as a native reader."""

    is_opaque = True

    def drop_subject(self) -> None:
        self.subject = self.live = None


class Tuple(Node):
    def children(self) -> Iterable[tuple[Any, Any]]:
        return enumerate(tuple.__iter__(self.subject))

    def path_to(self, key: Any) -> str:
        return self.path and f"{self.path}[{key}]"


class Wrapper(Node):
    """An object that only holds a few others and never changes, such as a bound method or a partial."""

    def __init__(self, subject: Any) -> None:
        super().__init__(subject)
        names = next(names for kind, names in _WRAPPERS.items() if issubclass(type(subject), kind))
        self._held = [(name, getattr(subject, name)) for name in names]

    def children(self) -> Iterable[tuple[Any, Any]]:
        return self._held

    def drop_subject(self) -> None:
        self.subject = self.live = None


class Function(Node):
    """Leads to the variables that a function's code names."""

    def __init__(self, subject: Any) -> None:
        super().__init__(subject)
        is_users = not is_library_module(subject.__globals__)
        self.names = _names_in(subject.__code__) if is_users else _Names((), (), (), ())
        libraries = {name: one.__name__ for name, one in self._modules().items() if is_library_module(vars(one))}
        libraries.update({name: name for name in self.names.imports})
        used = {
            module: [member for owner, member in self.names.members if owner == name]
            for name, module in libraries.items()
        }
        self.uses_descriptors = any(itertools.starmap(origins.uses_descriptors, used.items()))
        self.is_opaque = origins.is_opaque(subject) or any(itertools.starmap(origins.is_opaque_module, used.items()))

    def children(self) -> Iterable[tuple[Any, Any]]:
        function = self.subject
        found: list[tuple[Any, Any]] = [(None, getattr(function, "__wrapped__", None))]
        if is_library_module(function.__globals__):
            return found
        variables, modules = function.__globals__, self._modules()
        names = [name for name in self.names.globals if name in variables or name not in vars(builtins)]
        own = tuple(name for name in names if name not in modules)
        found.append(("", tables.Namespace(variables, own, id(function))))
        for name, module in modules.items():  # as in `config.level`
            if not is_library_module(vars(module)):
                used = tuple(attribute for attribute in self.names.all if attribute in vars(module))
                found.append((name, tables.Namespace(vars(module), used, 0)))
        if vars(function).keys() - {"__wrapped__"}:
            found.append((-2, vars(function)))
        return [*found, *enumerate(function.__closure__ or ()), (-1, function.__defaults__)]

    def path_to(self, key: Any) -> str:
        is_cell = isinstance(key, int) and key >= 0
        return f"{self.path}.{self.subject.__code__.co_freevars[key]}" if is_cell else self.path

    def _modules(self) -> dict[str, types.ModuleType]:
        named = ((name, self.subject.__globals__.get(name)) for name in self.names.globals)
        return {name: value for name, value in named if issubclass(type(value), types.ModuleType)}


_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    SynchronizedBase: ("_obj",),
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
    if kind is contextvars.ContextVar:
        return [ContextVariable]
    if kind is types.CellType:
        return [tables.Slots]
    if issubclass(kind, type) and origins.is_user_class(thing):
        return [tables.ClassAttributes]
    is_function = kind is types.BuiltinFunctionType and isinstance(thing.__self__, types.ModuleType | None)
    if issubclass(kind, tuple(_WRAPPERS)) and not is_function:
        return [Wrapper]
    if adapter_for(thing):
        return [Rng]
    if issubclass(kind, threading.local | threading.Event):  # A sandbox runs in a fork of the thread that calls it.
        return [Attributes]
    if arrays.is_pandas_table(kind):
        return [contents.PandasTable]
    if arrays.is_array(kind):
        return [contents.Array]
    node_classes: list[type[Node]] = []
    package = origins.package_of(kind)
    is_closed = package in origins.INERT_PACKAGES or package in origins.STATEFUL_PACKAGES
    if not (is_closed or issubclass(kind, type | types.ModuleType)):
        if issubclass(kind, set | collections.deque) or (issubclass(kind, tuple | dict | list) and _is_bulky(thing)):
            node_classes.append(contents.Collection)
        elif issubclass(kind, tuple | dict | list):
            node_classes.append(
                Tuple if issubclass(kind, tuple) else tables.Dict if issubclass(kind, dict) else tables.List
            )
        if kind.__dictoffset__ and kind is not collections.OrderedDict:
            node_classes.append(Attributes)
        if tables.slot_names(kind):
            node_classes.append(tables.Slots)
    return node_classes or [Opaque] * origins.is_opaque(thing)


def identity(thing: Any, node_class: type[Node]) -> tuple[Any, ...]:
    return (id(thing.variables), *thing[1:]) if node_class is tables.Globals else (id(thing), node_class)


def _is_bulky(container: Any) -> bool:
    base: Any = next(base for base in (dict, list, tuple) if issubclass(type(container), base))
    if not _MAX_RECORDS < base.__len__(container) <= MAX_TABLE:
        return bool(base.__len__(container) > MAX_TABLE)
    values = list(dict.values(container) if base is dict else base.__iter__(container))
    objects = list(itertools.filterfalse(is_scalar, values))
    return len(objects) > _MAX_RECORDS and not any(map(_is_active, {type(one): one for one in objects}.values()))


def _is_active(thing: Any) -> bool:
    """Whether it is a transform, a dataset or a generator."""
    kind = type(thing)
    if issubclass(kind, dict | list | tuple) or arrays.is_array(kind) or arrays.is_pandas_table(kind):
        return False
    return callable(thing) or hasattr(kind, "__getitem__") or kind is np.random.Generator or bool(adapter_for(thing))


class _Names(NamedTuple):
    globals: tuple[str, ...]
    all: tuple[str, ...]
    imports: tuple[str, ...]
    #: Such as ("os", "open").
    members: tuple[tuple[str, str], ...]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> _Names:
    steps = list(dis.get_instructions(code))
    found: tuple[set[Any], ...] = (
        {step.argval for step in steps if step.opname.endswith("_GLOBAL")},
        set(code.co_names),
        {step.argval for step in steps if step.opname == "IMPORT_NAME"},
        {
            (owner.argval, member.argval)
            for owner, member in itertools.pairwise(steps)
            if member.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM") and isinstance(owner.argval, str)
        },
    )
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            for names, inner in zip(found, _names_in(constant), strict=True):
                names.update(inner)
    return _Names(*(tuple(sorted(names)) for names in found))
