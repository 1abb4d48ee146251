"""Standard modules that isolate needs and torch does not, so a working script may have its own files of these names."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["resource", "shlex"]


def _load(name: str) -> ModuleType:
    """A private copy, which leaves the name in sys.modules to the script."""
    library = os.path.dirname(os.__file__)
    folders = [library, *(entry for entry in sys.path if str(entry).endswith("lib-dynload"))]
    spec = importlib.machinery.BuiltinImporter.find_spec(name) or importlib.machinery.PathFinder.find_spec(
        name, folders
    )
    if not (spec and spec.loader):
        return importlib.import_module(name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import resource
    import shlex
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in __all__:
            raise AttributeError(name)
        return globals().setdefault(name, _load(name))
