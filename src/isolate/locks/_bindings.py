"""Finds the native libraries behind a module: those that its extensions call, and those that it has opened."""

from __future__ import annotations

import ctypes
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import EXTENSION_SUFFIXES
from types import BuiltinFunctionType, ModuleType
from typing import Any

from isolate._native import module_locks
from isolate.locks._elf import Process, SharedObject, word_at

#: Everything calls these, and they are thread-safe. Some block until another thread has called them.
RUNTIME = re.compile(
    r"(ld|linux-vdso|lib(c|m|mvec|dl|rt|util|pthread|gcc_s|stdc\+\+|c\+\+|c\+\+abi|unwind|atomic|gfortran|quadmath|ffi"
    r"|gomp|omp|iomp5|tbb\w*|[alt]san|ubsan|(je|tc|mi)malloc\w*|python3\w*|torch\w*|c10\w*|cuda|cudart))[-.]"
)
#: A library that calls one of these holds the bindings themselves, as those of nanobind and Boost.Python do.
_MAKES_BINDINGS = {"PyModule_Create2", "PyModuleDef_Init", "PyCMethod_New", "PyCFunction_NewEx", "PyType_Ready"}
CtypesFunction: Any = ctypes._CFuncPtr  # type: ignore[attr-defined]


@dataclass
class NativeParts:
    """What Python objects show of native code."""

    #: Files.
    extensions: set[str] = field(default_factory=set)
    #: What ctypes and cffi have opened: by the loader's handle, by name, and by the address of a function.
    handles: set[int] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    addresses: set[int] = field(default_factory=set)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def add_module(self, module: ModuleType, package: str) -> None:
        if file := extension_file(module):
            self.extensions.add(file)
        for value in _values_in(module, package):
            self.add_library(value)
            owner = extension_of(value)
            if owner and _is_related(owner.__name__, package):
                self.extensions.add(str(owner.__file__))

    def add_library(self, value: Any) -> None:
        """It goes by the type alone, since a lazy proxy would import something to answer `isinstance`."""
        kind = type(value)
        if issubclass(kind, ctypes.CDLL):
            self.handles.add(value._handle)
        elif issubclass(kind, CtypesFunction):
            self.addresses.add(module_locks.target_of(word_at(ctypes.addressof(value))))
        elif is_cffi_library(value):
            if kind.__module__ == "cffi.api":
                value = inspect.getclosurevars(kind.__cffi_close__).nonlocals["backendlib"]
            name = repr(value).partition("'")[2].rpartition("'")[0]
            if file := extension_file(sys.modules.get(name)):
                self.extensions.add(file)
            else:
                self.names.add(name)


def module_of(value: object) -> str:
    return str(getattr(value, "__module__", ""))


def is_cffi_library(value: object) -> bool:
    kind = type(value)
    return (module_of(kind), kind.__qualname__.rpartition(".")[2]) in (
        ("_cffi_backend", "Lib"),
        ("cffi.api", "FFILibrary"),
    )


def namespace_of(value: object) -> dict[str, Any]:
    """Runs none of the object's code."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def extension_file(module: object) -> str | None:
    file = namespace_of(module).get("__file__") if issubclass(type(module), ModuleType) else None
    return file if isinstance(file, str) and file.endswith(tuple(EXTENSION_SUFFIXES)) else None


def extension_of(value: Any) -> ModuleType | None:
    """The extension module that this is, or that it comes from."""
    if type(value) is BuiltinFunctionType and extension_file(value.__self__):
        value = value.__self__
    elif type(value) is BuiltinFunctionType or issubclass(type(value), type):
        value = sys.modules.get(module_of(value))
    return value if extension_file(value) else None


def modules_of(name: str) -> list[ModuleType]:
    """The module, those below it that are imported, and a private twin such as _sqlite3."""
    return [
        module
        for key, module in sys.modules.copy().items()
        if f"{key}.".startswith((f"{name}.", f"_{name}.")) and issubclass(type(module), ModuleType)
    ]


def _is_related(name: str, package: str) -> bool:
    """A module's own extensions, and not those of NumPy, which it has merely imported."""
    top, own = (one.partition(".")[0].strip("_") for one in (name, package))
    return f"{top}_".startswith(f"{own}_")


def _values_in(module: ModuleType, package: str) -> Iterator[Any]:
    """Its globals, and what its own dicts, classes and instances hold."""
    for name, value in namespace_of(module).items():
        yield value
        home = module_of(value if issubclass(type(value), type) else type(value))
        if type(value) is dict and name != "__builtins__" and value is not sys.modules:
            yield from list(value.values())
        elif _is_related(home, package) or home.startswith("isolate.locks"):
            yield from namespace_of(value).values()


def parts_of(module: ModuleType, name: str) -> NativeParts:
    parts = NativeParts()
    for one in [module, *modules_of(name)]:
        parts.add_module(one, name)
    return parts


def resolve(parts: NativeParts, process: Process) -> tuple[list[SharedObject], list[SharedObject]]:
    """The libraries, and the objects that hold compiled bindings."""
    bindings = _distinct(map(process.named, sorted(parts.extensions)))
    opened = [*map(process.with_handle, parts.handles), *map(process.named, parts.names)]
    found = [*opened, *map(process.at, parts.addresses)]
    for binding in bindings:
        for library in _called_by(binding, process):
            if not _MAKES_BINDINGS.intersection(symbol.name for symbol in library.symbols if not symbol.is_defined):
                found.append(library)
            elif library not in bindings:
                bindings.append(library)
    libraries = [one for one in _distinct(found) if _is_lockable(one, process) and one not in bindings]
    return sorted(libraries, key=lambda library: library.path), bindings


def _is_lockable(one: SharedObject, process: Process) -> bool:
    return one is not process.program and not RUNTIME.match(one.file_name)


def _called_by(binding: SharedObject, process: Process) -> list[SharedObject]:
    found: list[SharedObject] = []
    for slot, symbol in binding.relocations():
        if not symbol.is_defined:
            address = word_at(slot)
            if address in binding.span:  # The loader binds it at its first call.
                address = process.program.look_up(symbol.name) or binding.look_up(symbol.name)
            address = module_locks.target_of(address)
            if not any(one.has_code_at(address) for one in found):
                found += [one for one in process.objects if address in one.span and one.has_code_at(address)]
    return [one for one in found if _is_lockable(one, process)]


def _distinct(objects: Iterable[SharedObject | None]) -> list[SharedObject]:
    return list(filter(None, dict.fromkeys(objects)))
