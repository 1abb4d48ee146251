"""Finds the callable that `module:factory` or `file.py:factory` names."""

from __future__ import annotations

import importlib
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from . import CannotRun

FACTORY_HELP = "module:name or file.py:name of a callable that takes no arguments and returns the dataset"


def split_factory(text: str) -> tuple[str, str]:
    """Returns the module or file, and the name in it. Imports nothing."""
    source, _, name = text.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise CannotRun(
            f"{text!r} names no factory. Write module:factory or file.py:factory, "
            "where the factory is a function or class that takes no arguments and returns the dataset."
        )
    if source.endswith(".py"):
        if not os.path.isfile(source):
            raise CannotRun(f"there is no file {os.path.abspath(source)}")
    elif os.sep in source or not all(source.split(".")):
        raise CannotRun(f"{source!r} is neither a module's name nor a file that ends in .py")
    return source, name


def load_factory(text: str) -> Callable[[], Any]:
    """Imports the factory's module in this process, under a name by which other processes can import it too."""
    source, name = split_factory(text)
    found: Any = _import_file(Path(source)) if source.endswith(".py") else _import(source)
    for part in name.split("."):
        try:
            found = getattr(found, part)
        except AttributeError:
            raise CannotRun(f"{source} has no {name!r}{_suggestions(found)}") from None
    if not callable(found):
        raise CannotRun(
            f"{text} is a {type(found).__name__} object, which cannot be called. "
            f"Name a function that returns the dataset, such as `def make(): return {name}`."
        )
    factory: Callable[[], Any] = found
    return factory


def _import_file(path: Path) -> ModuleType:
    path = Path(os.path.abspath(path))
    if "." in path.stem:
        raise CannotRun(f"{path.name} cannot be imported, because of the dot in {path.stem!r}. Rename the file.")
    folder, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():  # The file may use relative imports.
        folder, parts = folder.parent, [folder.name, *parts]
    name = ".".join(parts)
    sys.path.insert(0, str(folder))
    if path.parent != folder:  # A script inside a package may import its neighbours by their bare names.
        sys.path.append(str(path.parent))
    module = _import(name)
    origin = getattr(module, "__file__", None)
    if origin is None or not os.path.samefile(origin, path):
        raise CannotRun(f"{path.name} has the name of another module ({origin or 'built in'}). Rename the file.")
    return module


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise CannotRun(
                f"{sys.executable} finds no module {error.name!r}. "
                "Run from the folder that holds it, or name its file: path/to/file.py:factory."
            ) from None
        advice = ""
        if isinstance(error, SystemExit):
            advice = '\nPut the code that runs it as a script under `if __name__ == "__main__":`.'
        raise CannotRun(f"importing {name} raised {type(error).__name__}: {error}{_location(error)}{advice}") from error


def _location(error: BaseException) -> str:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith("<") and frame.filename not in (__file__, importlib.__file__)
    ]
    return f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""


def _suggestions(owner: Any) -> str:
    names = [
        name
        for name, value in getattr(owner, "__dict__", {}).items()
        if callable(value) and name[0] != "_" and getattr(value, "__module__", None) == getattr(owner, "__name__", "")
    ]
    return f". It defines {', '.join(names[:12])}." if names else ""
