"""Finds the callable that `module:factory` or `file.py:factory` names, and reads the arguments that follow it."""

from __future__ import annotations

import ast
import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from . import CannotRun

FACTORY_HELP = (
    "module:name or file.py:name of a function or class that returns the dataset, "
    """with any arguments as in 'data.py:Scans("/data", split="train")'"""
)

_FORM = re.compile(r"(.+?):([\w.]+)\s*(\(.*)?", re.DOTALL)
_EXAMPLE = """'data.py:Scans("/data/scans", split="train")'"""


class Factory(NamedTuple):
    #: The module or file.
    source: str
    name: str
    #: The arguments as they were typed, with their brackets.
    call: str


def parse_factory(text: str) -> Factory:
    """Checks all that can be checked without an import."""
    match = _FORM.fullmatch(text)
    if not match or not all(part.isidentifier() for part in match[2].split(".")):
        raise CannotRun(
            f"{text!r} names no factory. Write module:factory or file.py:factory, where the factory is a function or "
            f"class that returns the dataset. Its arguments follow in brackets: {_EXAMPLE}"
        )
    source, name, call = match.groups("")
    read_arguments(call)
    if source.endswith(".py"):
        if not os.path.isfile(source):
            raise CannotRun(f"there is no file {os.path.abspath(source)}")
    elif os.sep in source or not all(source.split(".")):
        raise CannotRun(f"{source!r} is neither a module's name nor a file that ends in .py")
    return Factory(source, name, call)


def read_arguments(call: str) -> tuple[list[Any], dict[str, Any]]:
    """Only literals are read, so nothing in the text is run."""
    advice = f"Arguments are Python literals. Quote the whole for the shell, and each string inside: {_EXAMPLE}"
    text = f"factory{call or '()'}"
    try:
        tree = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        tree = None
    if not isinstance(tree, ast.Call) or not isinstance(tree.func, ast.Name):
        raise CannotRun(f"{call} is not a list of arguments. {advice}")

    def literal(node: ast.expr) -> Any:
        try:
            return ast.literal_eval(node)
        except (ValueError, TypeError):
            raise CannotRun(f"the argument {ast.get_source_segment(text, node)} is no literal. {advice}") from None

    kwargs = {keyword.arg: literal(keyword.value) for keyword in tree.keywords if keyword.arg}
    if len(kwargs) < len(tree.keywords):
        raise CannotRun(f"each keyword in {call} must be spelled out, and only once")
    return [literal(node) for node in tree.args], kwargs


def load_factory(text: str) -> Callable[[], Any]:
    found, call = find_factory(text), parse_factory(text).call

    def factory() -> Any:
        args, kwargs = read_arguments(call)  # anew, since a constructor may change a list that it is given
        return found(*args, **kwargs)

    return factory


def find_factory(text: str) -> Any:
    """Imports the factory's module in this process, under a name by which other processes can import it too."""
    source, name, call = parse_factory(text)
    found: Any = _import_file(Path(source)) if source.endswith(".py") else _import(source)
    for part in name.split("."):
        try:
            found = getattr(found, part)
        except AttributeError:
            raise CannotRun(f"{source} has no {name!r}{_suggestions(found)}") from None
    if not callable(found):
        raise CannotRun(
            f"{source}:{name} is a {type(found).__name__} object, which cannot be called. "
            f"Name a function that returns the dataset, such as `def make(): return {name}`."
        )
    _check_arguments(found, name, call)
    return found


def _check_arguments(function: Any, name: str, call: str) -> None:
    args, kwargs = read_arguments(call)
    try:
        signature = inspect.signature(function, follow_wrapped=False)  # A decorator may supply arguments.
    except (TypeError, ValueError):  # A built-in may not tell.
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        problem = "does not take these arguments" if call else "needs arguments"
        raise CannotRun(
            f"the factory {problem}: {error}. It is {name}{signature}. Give them in brackets, as in {_EXAMPLE}"
        ) from None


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
