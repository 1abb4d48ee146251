"""Pickles the libraries and functions of ctypes and cffi, which a fresh interpreter loads again."""

from __future__ import annotations

import ctypes
import inspect
import operator
import pickle
import sys
from typing import Any

from isolate._maps import mappings
from isolate._native import module_locks
from isolate._state.contents import CannotTransfer
from isolate._transport import classes
from isolate._transport.arrays import Reduction

_Function: Any = ctypes._CFuncPtr  # type: ignore[attr-defined]
_DATA = ctypes.Array.__mro__[1]
_SET_WITH_THE_CLASS = ("__module__", "_type_", "_length_", "_pack_", "_anonymous_", "_flags_", "_restype_")
_RTLD_DI_LINKMAP = 2


class _LinkMap(ctypes.Structure):
    _fields_ = (("base", ctypes.c_size_t), ("name", ctypes.c_char_p), ("dynamic_section", ctypes.c_size_t))


def library_name(thing: Any) -> str | None:
    """The name by which it was loaded, if it is a library."""
    if issubclass(type(thing), ctypes.CDLL):
        return str(thing._name or "of the interpreter")
    return type(thing).__name__.removeprefix("FFILibrary_") if _is_cffi_library(thing) else None


def reduce(thing: Any, main_names: frozenset[str]) -> Reduction:
    kind = type(thing)
    if issubclass(kind, ctypes.CDLL):
        state = {name: value for name, value in vars(thing).items() if name not in ("_handle", "_FuncPtr")}
        path = thing._name and _file_at(_link_map(thing).dynamic_section)
        return _load, (kind, path, thing._FuncPtr._flags_), state, None, None, _set_attributes
    if issubclass(kind, _Function):
        return _reduce_function(thing)
    if issubclass(kind, type):
        return _reduce_type(thing, main_names)
    if kind is getattr(sys.modules.get("cffi"), "FFI", None):
        is_packed = any(getattr(declared, "packed", 0) for declared, _ in thing._parser._declarations.values())
        if is_packed or thing._included_ffis:
            raise pickle.PicklingError("an FFI with packed structs or included FFIs cannot be made again")
        return _new_ffi, (thing._cdefsources,)
    if _is_cffi_library(thing):
        ffi, loaded = _closed_over(kind.__dir__)["ffi"], _closed_over(kind.__cffi_close__)["backendlib"]
        name = repr(loaded).partition("'")[2].rpartition("'")[0]
        return _dlopen, (ffi, None if name == "<None>" else name)
    return NotImplemented


def _is_cffi_library(thing: Any) -> bool:
    return type(thing).__module__ == "cffi.api" and hasattr(type(thing), "__cffi_close__")


def _closed_over(function: Any) -> Any:
    return inspect.getclosurevars(function).nonlocals


def _reduce_function(function: Any) -> Reduction:
    kept = function._objects if isinstance(function._objects, dict) else {}
    library = next((one for one in kept.values() if isinstance(one, ctypes.CDLL)), None)
    state = {name: getattr(function, name) for name in ("argtypes", "errcheck") if getattr(function, name) is not None}
    state |= {"restype": function.restype, **vars(function)}
    if library and type(function) is library._FuncPtr and "__name__" in state:
        return ctypes.CDLL.__getitem__, (library, state["__name__"]), state, None, None, _set_attributes
    # ctypes.cast() would make the function keep itself alive.
    address = ctypes.c_size_t.from_address(ctypes.addressof(function)).value
    address = module_locks.target_of(address)
    if library is None or _file_at(address) != _file_at(_link_map(library).dynamic_section):
        raise pickle.PicklingError("it is a callback or a bare address, and not a function of a ctypes library")
    place = type(function), library, address - _link_map(library).base
    return _function_at, place, state, None, None, _set_attributes


def _reduce_type(kind: Any, main_names: frozenset[str]) -> Reduction:
    """The types that ctypes makes on demand, and others that cannot be imported. cloudpickle knows none of them."""
    if not issubclass(kind, _DATA) or kind.__module__ == "_ctypes" or classes.is_importable(kind, main_names):
        return NotImplemented
    if kind.__bases__ == (ctypes._Pointer,):
        return ctypes.POINTER, (kind._type_,)
    if kind.__bases__ == (ctypes.Array,) and kind is kind._type_ * kind._length_:
        return operator.mul, (kind._type_, kind._length_)
    members = {name: value for name, value in vars(kind).items() if not _is_made_by_ctypes(name, value)}
    if kind.__bases__ == (_Function,) and "_argtypes_" in members:
        return _function_type, (kind._restype_, kind._argtypes_, kind._flags_)
    # A structure's fields may point to the structure, so they come once it exists.
    early = {name: members.pop(name) for name in _SET_WITH_THE_CLASS if name in members}
    reduction = _new_type, (kind.__name__, kind.__bases__, early), members, None, None, _set_attributes
    return classes.by_value(kind, reduction)


def _is_made_by_ctypes(name: str, value: Any) -> bool:
    return name in ("__dict__", "__weakref__", "__ctype_be__", "__ctype_le__") or type(value) is type(_LinkMap.base)


def _link_map(library: Any) -> _LinkMap:
    found = ctypes.POINTER(_LinkMap)()
    if ctypes.CDLL(None).dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(found)):
        raise pickle.PicklingError("the loader does not know this library")
    return found.contents


def _file_at(address: int) -> str:
    """The name that it was loaded by may be relative, or lie outside the loader's search path."""
    path = next((one.path for one in mappings() if one.start <= address < one.end), "")
    if not path.startswith("/") or path.endswith(" (deleted)"):
        raise pickle.PicklingError("its library's file has been deleted or replaced")
    return path


def _load(kind: Any, path: str | None, flags: int) -> Any:
    library = kind.__new__(kind)
    try:
        ctypes.CDLL.__init__(library, path, use_errno=bool(flags & ctypes._FUNCFLAG_USE_ERRNO))  # type: ignore[attr-defined]
    except OSError as error:
        raise CannotTransfer(f"{path} cannot be loaded in a fresh interpreter: {error}. Load it in setup=.") from None
    return library


def _set_attributes(thing: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(thing, name, value)


def _function_at(kind: Any, library: Any, offset: int) -> Any:
    return kind(module_locks.stub_for(_link_map(library).base + offset))


def _new_type(name: str, bases: tuple[Any, ...], members: dict[str, Any]) -> Any:
    return type(bases[0])(name, bases, members)


def _function_type(result: Any, arguments: tuple[Any, ...], flags: int) -> Any:
    if flags & ctypes._FUNCFLAG_PYTHONAPI:  # type: ignore[attr-defined]
        return ctypes.PYFUNCTYPE(result, *arguments)
    return ctypes.CFUNCTYPE(result, *arguments, use_errno=bool(flags & ctypes._FUNCFLAG_USE_ERRNO))  # type: ignore[attr-defined]


def _new_ffi(sources: list[str]) -> Any:
    ffi = __import__("cffi").FFI()
    for source in sources:
        ffi.cdef(source, override=True)
    return ffi


def _dlopen(ffi: Any, name: str | None) -> Any:
    try:
        return ffi.dlopen(name)
    except OSError as error:
        raise CannotTransfer(f"{name} cannot be loaded in a fresh interpreter: {error}. Load it in setup=.") from None
