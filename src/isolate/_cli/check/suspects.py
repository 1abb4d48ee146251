"""Chooses the modules that `lock_module` is tried on, inside a trial's process, and locks them."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable
from types import ModuleType

import isolate
from isolate._diagnosis.distributions import distribution_of
from isolate.locks._module import libraries_behind

from ..flag_checks import lock_in_child

#: Every dataset uses these, and they are thread-safe.
_NOT_SUSPECTED = {"isolate", "numpy", "torch", *sys.stdlib_module_names}


def lock_suspects(blamed: str | None, dataset_modules: Iterable[str]) -> list[str]:
    """Returns the modules that it has locked. `blamed` is a distribution with its version, or a library's file.

    A damaged heap, an exception or a wrong value blames no library. The suspects are then the modules that the
    dataset's own module is, or has imported.
    """
    names = _used_by(dataset_modules)
    if blamed:
        loaded = {name for name in sys.modules.copy() if name.isidentifier() and name not in _NOT_SUSPECTED}
        for name in [*names, *sorted(loaded - set(names))]:
            if _is_blamed(name, blamed) and _try_lock(name):
                return _names_that_work(name)
    return [part for name in filter(_try_lock, names) for part in _names_that_work(name)]


def _names_that_work(package: str) -> list[str]:
    """At the top of a script, a package that does not import its native parts by itself has nothing to lock."""
    if not hasattr(sys.modules[package], "__path__") or not lock_in_child(package, sys.path)[0]:
        return [package]
    first_with: dict[str, str] = {}
    for name in sorted(sys.modules.copy(), key=lambda name: (name.count("._"), len(name))):
        for path in _libraries_of(name) if name.startswith(f"{package}.") else ():
            first_with.setdefault(path, name)
    return sorted(set(first_with.values())) or [package]


def _used_by(modules: Iterable[str]) -> list[str]:
    names = list(modules)
    for value in [value for name in names for value in list(vars(sys.modules[name]).values())]:
        if issubclass(type(value), ModuleType):
            names.append(value.__name__)
        elif issubclass(type(value), type) or type(value).__name__.endswith(("function", "function_or_method")):
            names.append(str(value.__module__))
    packages = dict.fromkeys(name.partition(".")[0] for name in names)
    return [name for name in packages if name in sys.modules and name not in _NOT_SUSPECTED]


def _libraries_of(name: str) -> list[str]:
    module = sys.modules[name]
    return libraries_behind(module, name) if issubclass(type(module), ModuleType) else []


def _is_blamed(name: str, blamed: str) -> bool:
    if not (libraries := _libraries_of(name)):
        return False
    paths = [*libraries, str(getattr(sys.modules[name], "__file__", ""))]
    return any(blamed in (os.path.basename(path), " ".join(distribution_of(path) or ())) for path in paths)


def _try_lock(name: str) -> bool:
    with contextlib.suppress(RuntimeError):
        return bool(isolate.lock_module(name))
    return False
