"""Checks the names that `run --catch` and `run --lock` are given, before the script starts."""

from __future__ import annotations

import ast
import builtins
import difflib
import os
import subprocess
import sys

_IMPORT_SECONDS = 300
_IN_CHILD = """
import os, pkgutil, sys
name, problem, found = sys.argv[1], "", ""
sys.path[:0] = sys.argv[2:]
try:
    value = pkgutil.resolve_name(name)
except BaseException as error:
    problem = f"importing it raised {{type(error).__name__}}: {{error}}"
else:
{}
print(f"\\n{{(problem, found)!a}}", flush=True)
os._exit(0)
"""
_IS_EXCEPTION = """
    if not (isinstance(value, type) and issubclass(value, Exception)):
        problem = "it is not a subclass of Exception"
"""
_LOCK = """
    try:
        found = ", ".join(map(os.path.basename, __import__("isolate").lock_module(name)))
    except Exception as error:
        problem = str(error).removeprefix(f"lock_module cannot lock {name}: ")
"""


def why_not_exception(name: str, command: list[str]) -> str | None:
    """A dotted name is imported in an interpreter of its own, as the script in `command` would find it."""
    if not all(map(str.isidentifier, name.split("."))):
        return "it is not the name of a class, as OSError and PIL.UnidentifiedImageError are"
    if "." not in name:
        return _why_not_built_in(name)
    module, _, inner = name.partition(".")
    if f"{module}.py" in map(os.path.basename, _scripts_in(command)):
        return f"importing it would run the script. Write __main__.{inner}"
    return None if module == "__main__" else _try_in_child(_IS_EXCEPTION, name, _folders_of(command))[0] or None


def try_lock(name: str, command: list[str]) -> tuple[str, str]:
    """Why the module cannot be locked, or else an empty text and the files that the lock covers."""
    if not all(map(str.isidentifier, name.split("."))):
        return "it is not the name of a module as it is imported, such as netCDF4 or PIL.Image", ""
    if name == "__main__" or f"{name.partition('.')[0]}.py" in map(os.path.basename, _scripts_in(command)):
        return "that is the script. Name a module that it imports, or call isolate.lock_module in it", ""
    return lock_in_child(name, _folders_of(command))


def lock_in_child(name: str, folders: list[str]) -> tuple[str, str]:
    return _try_in_child(_LOCK, name, folders)


def _scripts_in(command: list[str]) -> list[str]:
    return [word for word in command if word.endswith(".py") and os.path.isfile(word)]


def _folders_of(command: list[str]) -> list[str]:
    return [os.path.dirname(os.path.realpath(script)) for script in _scripts_in(command)]


def _try_in_child(code: str, name: str, folders: list[str]) -> tuple[str, str]:
    words = [sys.executable, "-c", _IN_CHILD.format(code), name, *folders]
    try:
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"importing it did not end within {_IMPORT_SECONDS} s", ""
    try:
        problem, found = ast.literal_eval(done.stdout.splitlines()[-1].decode())
    except (IndexError, SyntaxError, TypeError, ValueError):
        return "importing it ended the interpreter", ""
    return problem, found


def _why_not_built_in(name: str) -> str | None:
    known = [one for one, kind in vars(builtins).items() if isinstance(kind, type) and issubclass(kind, Exception)]
    if name in known:
        return None
    guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, known, 1, 0.8))
    return (
        f"Python has no built-in subclass of Exception of that name.{guess} Name any other with its module, as in "
        f"PIL.UnidentifiedImageError, or __main__.{name} for one of the script's own"
    )
