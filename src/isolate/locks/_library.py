"""`locked_library`: a cffi or ctypes handle whose unsafe entry points wait for the library's lock."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar, cast

from isolate.locks._locked import Guard, LockedCallable, Scope, locked

Handle = TypeVar("Handle")

#: Only execution is thread-safe, in double, single, long double and quad precision.
FFTW_THREAD_SAFE = ("fftw_execute*", "fftw[flq]_execute*")


def locked_library(
    handle: Handle, name: str, *, exempt: str | Iterable[str] | None = None, scope: Scope = "process"
) -> Handle:
    """Returns a proxy for a cffi or ctypes handle, whose functions run under `locked(name, scope=scope)`.

    `exempt` names the functions that need no lock, with shell-style wildcards. By default these are FFTW's `execute`
    functions if `name` is "fftw", and none otherwise. Constants and variables pass through.
    """
    if handle is None or isinstance(handle, str | bytes | os.PathLike) or type(handle).__name__ == "FFI":
        raise TypeError(
            f"locked_library takes a loaded library first, not {type(handle).__name__}: "
            "pass what ffi.dlopen or ctypes.CDLL returns, or a compiled module's lib"
        )
    if not isinstance(name, str):
        raise TypeError(f'locked_library takes the name of the lock second, such as "fftw", not {type(name).__name__}')
    default = FFTW_THREAD_SAFE if name.lower().startswith("fftw") else ()
    patterns = default if exempt is None else read_patterns(exempt)
    return cast(Handle, LockedLibrary(handle, locked(name, scope=scope), patterns))


def read_patterns(exempt: str | Iterable[str]) -> tuple[str, ...]:
    patterns = tuple(exempt) if isinstance(exempt, Iterable) and not isinstance(exempt, str) else (exempt,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f'exempt takes names or patterns, as in exempt=["lib_version", "lib_read_*"], not {exempt!r}')
    return patterns


def _is_function(value: object) -> bool:
    backend = sys.modules.get("_cffi_backend")
    if backend and isinstance(value, backend.FFI.CData):  # all of cffi's values claim to be callable
        return backend.typeof(value).kind == "function" and bool(value)
    return callable(value) and not isinstance(value, type)


class _LockedFunction(LockedCallable):
    __slots__ = ()

    @property
    def _as_parameter_(self) -> Any:
        """What ctypes passes when this is given to C as a function pointer."""
        return self.__wrapped__


class LockedLibrary:
    def __init__(self, handle: Any, guard: Guard, exempt: tuple[str, ...]) -> None:
        vars(self).update(__wrapped__=handle, _LockedLibrary__guard=guard, _LockedLibrary__exempt=exempt)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__wrapped__, name)
        if not _is_function(value):
            return value
        function = self.__guarded(name, value)
        # A variable that points to a function gives a new object each time, and may change.
        if getattr(self.__wrapped__, name) is value:
            vars(self)[name] = function
        return function

    def __getitem__(self, name: str) -> Any:
        return self.__guarded(str(name), self.__wrapped__[name])

    def __guarded(self, name: str, function: Any) -> Any:
        if any(fnmatchcase(name, pattern) for pattern in self.__exempt):
            return function
        return _LockedFunction(function, self.__guard)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)
        vars(self).pop(name, None)

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return LockedLibrary, (self.__wrapped__, self.__guard, self.__exempt)

    def __repr__(self) -> str:
        return f"<{self.__wrapped__!r} under {self.__guard!r}>"
