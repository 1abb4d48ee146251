"""`lock_module`: one thread at a time in the native libraries behind a module, whoever calls them."""

from __future__ import annotations

import functools
import importlib
import os
import pkgutil
import platform
import sys
import warnings
from collections.abc import Iterable
from fnmatch import filter as matching
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from isolate import _locked_modules
from isolate._imports import after_imports_from
from isolate.locks._library import FFTW_THREAD_SAFE, read_patterns
from isolate.locks._locked import locked

_WAY_OUT = "Put the code that uses it under isolate.locked(...), or in isolate.sandboxed."
_MOST_CODE_OF_BINDINGS = 4 << 20
_exempt_by_name: dict[str, tuple[str, ...]] = {}


def lock_module(module: Any, *, exempt: str | Iterable[str] | None = None) -> list[str]:
    """Lets one thread at a time into the native libraries behind a module, whoever calls. Returns their paths.

    It locks single calls: a handle that threads share, or a sequence of calls, still needs `locked` or a sandbox.

    `module` is a module, its name, or a library that ctypes or cffi has opened. `exempt` names the C functions that
    need no lock, with shell-style wildcards. By default these are FFTW's `execute` functions.
    """
    patterns = FFTW_THREAD_SAFE if exempt is None else read_patterns(exempt)
    name = module if isinstance(module, str) else module.__name__ if isinstance(module, ModuleType) else None
    label = name or repr(module)
    _check_platform(label)
    if isinstance(module, str):
        if not all(map(str.isidentifier, module.split("."))):
            raise ValueError(f'lock_module takes the name of a module as it is imported, such as "netCDF4": {module!r}')
        module = importlib.import_module(module)
    paths, functions = _lock(module, name, patterns)
    if unused := [pattern for pattern in patterns if exempt is not None and not matching(functions, pattern)]:
        message = (
            f"exempt: no function of {', '.join(map(os.path.basename, paths))} matches {', '.join(map(repr, unused))}. "
            'Use the library\'s own names, as `nm -D` lists them; for C++, a pattern such as "*name*".'
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if name:
        if name not in _exempt_by_name and hasattr(module, "__path__"):
            after_imports_from(name, functools.partial(_lock_submodule, module, name))
        _exempt_by_name[name] = patterns
        _locked_modules.requests[name] = None if exempt is None else patterns
    return paths


def libraries_behind(module: ModuleType, name: str) -> list[str]:
    """What `lock_module` would lock."""
    _check_platform(name)
    from isolate.locks import _bindings, _elf

    if not (parts := _bindings.parts_of(module, name)):
        return []
    with _elf.Process() as process:
        return [library.path for library in _bindings.resolve(parts, process)[0]]


def _check_platform(label: str) -> None:
    if sys.platform != "linux":
        raise NotImplementedError(f"lock_module cannot lock {label}: it needs Linux. {_WAY_OUT}")
    try:
        from isolate._native import module_locks
    except ImportError as error:
        raise RuntimeError(f"lock_module cannot lock {label}: isolate's C helper did not load. {_WAY_OUT}") from error
    if not hasattr(module_locks, "new_stub"):
        raise NotImplementedError(
            f"lock_module cannot lock {label}: it needs glibc on x86-64 or 64-bit Arm, and this is "
            f"{platform.libc_ver()[0] or 'another C library'} on {platform.machine()}. {_WAY_OUT}"
        )


def _lock(module: Any, name: str | None, exempt: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Returns the paths of the libraries, and the names of their functions."""
    from isolate.locks import _bindings, _elf, _groups, _references

    label = name or repr(module)
    parts = _bindings.parts_of(module, name) if name else _bindings.NativeParts()
    if not name:
        parts.add_library(vars(module)["__wrapped__"] if type(module).__name__ == "LockedLibrary" else module)
        if not parts:
            raise TypeError(
                f"lock_module takes a module, its name, or a library from ctypes or cffi, not {type(module).__name__}"
            )
    with locked("isolate.lock_module"), _elf.Process() as process:
        objects, bindings = _bindings.resolve(parts, process)
        if not objects:
            raise RuntimeError(f"lock_module cannot lock {label}: {_why_unreachable(module, bindings)} {_WAY_OUT}")
        key = name or objects[0].span
        try:
            libraries = _groups.lock_libraries(key, objects, exempt, bool(bindings), process)
        except OSError as error:
            raise RuntimeError(f"lock_module cannot lock {label}: {error}. {_WAY_OUT}") from error
        except _references.UnknownLayout:
            reason = "a loaded module was made with a version of pybind11 whose functions cannot be found"
            raise RuntimeError(f"lock_module has locked only a part of {label}: {reason}. {_WAY_OUT}") from None
        gap = _gap(objects, bindings)
    if gap:
        warnings.warn(f"{label} is not fully locked: {gap}. {_WAY_OUT}", RuntimeWarning, stacklevel=3)
    functions = [one for library in libraries for function in library.functions for one in function.names]
    return [library.path for library in libraries], functions


def _gap(libraries: list[Any], bindings: list[Any]) -> str | None:
    from isolate.locks._redirect import Memory, holds_table_of

    def code_size(shared: Any) -> int:
        return sum(map(len, shared.code))

    memory = Memory()
    for binding in bindings:
        if binding.file_name.startswith("libboost_python"):
            return "Boost.Python keeps functions where they cannot be found"
        if code_size(binding) > max(_MOST_CODE_OF_BINDINGS, *map(code_size, libraries)):
            return (
                f"{binding.file_name} has {code_size(binding) >> 20} MB of code, more than any library that it calls, "
                "so it seems to have another linked in statically"
            )
        for library in libraries:
            if holds_table_of(binding, library, memory):
                return f"{binding.file_name} has a table of {library.file_name}'s functions, and may call through it"
    return None


def _lock_submodule(package: ModuleType, name: str, module: ModuleType) -> None:
    """A package may import more of its parts when they are first used, and those may bring more libraries."""
    from isolate.locks import _bindings, _elf, _groups

    parts = _bindings.NativeParts()
    parts.add_module(module, name)
    if parts:
        with _elf.Process() as process:
            is_covered = _groups.covers(name, _bindings.resolve(parts, process)[0])
        if not is_covered:
            _lock(package, name, _exempt_by_name[name])


def _is_extension(name: str) -> bool:
    return str(getattr(find_spec(name), "origin", "")).endswith(".so")


def _why_unreachable(module: Any, bindings: list[Any]) -> str:
    from isolate.locks import _bindings

    if bindings:
        files = bindings[0].file_name + " and its other extensions" * (len(bindings) > 1)
        return (
            f"{files} call{'s' * (len(bindings) == 1)} no shared library, apart from runtimes such as libc. Its native "
            "code is linked statically, or is such a runtime, so there is no boundary at which to take a lock."
        )
    if not isinstance(module, ModuleType):
        return "it is closed, or is the program itself or a runtime such as libc, which everything calls."
    if any(one.__name__ in sys.builtin_module_names for one in _bindings.modules_of(module.__name__)):
        return "it is linked statically into this Python."
    others = filter(None, map(_bindings.extension_of, _bindings.namespace_of(module).values()))
    names = sorted({one.__name__.partition(".")[0] for one in others} - sys.stdlib_module_names - {"numpy", "torch"})
    # A package such as PIL imports none of its parts by itself.
    parts = [part.name for part in pkgutil.iter_modules(getattr(module, "__path__", []), f"{module.__name__}.")]
    names += [part for part in parts if part not in sys.modules and _is_extension(part)]
    example = f", such as {' or '.join(names[:3])}" if names else ""
    return (
        "it has loaded no extension of its own, and holds no library from ctypes or cffi. Name the module or submodule "
        f"that does{example}."
    )
