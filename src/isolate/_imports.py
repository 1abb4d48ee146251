"""Runs a function once a module has been imported, without importing it. It needs only the standard library."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # `python -m isolate run` imports this before the script, and typing takes 10 ms.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def when_imported(name: str, then: Callable[[], object]) -> None:
    """Calls `then` now, or else just before the program's own import of that module returns."""
    if name in sys.modules:
        then()
    else:
        finder: _Finder = _Finder(name.__eq__, lambda module: finder.remove() and then())
        sys.meta_path.insert(0, finder)


def after_imports_from(package: str, then: Callable[[Any], object]) -> None:
    """Calls `then` with each module below the package that is imported from now on."""
    sys.meta_path.insert(0, _Finder(lambda name: name.startswith(f"{package}."), then))


class _Finder:
    """It calls `then` from the loader, since programs also call find_spec just to see whether a module is installed."""

    def __init__(self, wants: Callable[[str], bool], then: Callable[[Any], object]) -> None:
        self._wants, self._then = wants, then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not self._wants(name) or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._then)
        return spec

    def remove(self) -> bool:
        if was_there := self in sys.meta_path:
            sys.meta_path.remove(self)
        return was_there


class _Loader:
    def __init__(self, loader: Any, then: Callable[[Any], object]) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)
