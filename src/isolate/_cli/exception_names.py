"""Checks the names that `run --catch` is given, before the script starts."""

from __future__ import annotations

import builtins
import difflib
import os
import subprocess
import sys

_IMPORT_SECONDS = 300
_CHECK = """
import os, pkgutil, sys
sys.path[:0] = sys.argv[2:]
try:
    kind = pkgutil.resolve_name(sys.argv[1])
    problem = "" if isinstance(kind, type) and issubclass(kind, Exception) else "it is not a subclass of Exception"
except BaseException as error:
    problem = f"importing it raised {type(error).__name__}: {error}"
print(f"\\n{problem!r}", flush=True)
os._exit(0)
"""


def why_not_exception(name: str, command: list[str]) -> str | None:
    """A dotted name is imported in an interpreter of its own, as the script in `command` would find it."""
    if not all(map(str.isidentifier, name.split("."))):
        return "it is not the name of a class, as OSError and PIL.UnidentifiedImageError are"
    if "." not in name:
        return _why_not_built_in(name)
    scripts = [word for word in command if word.endswith(".py") and os.path.isfile(word)]
    module, _, inner = name.partition(".")
    if f"{module}.py" in map(os.path.basename, scripts):
        return f"importing it would run the script. Write __main__.{inner}"
    if module == "__main__":
        return None
    folders = [os.path.dirname(os.path.realpath(script)) for script in scripts]
    words = [sys.executable, "-c", _CHECK, name, *folders]
    try:
        said = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, timeout=_IMPORT_SECONDS).stdout
    except subprocess.TimeoutExpired:
        return f"importing it did not end within {_IMPORT_SECONDS} s"
    lines = said.decode(errors="replace").splitlines()
    return lines[-1][1:-1] or None if lines else "importing it ended the interpreter"


def _why_not_built_in(name: str) -> str | None:
    known = [one for one, kind in vars(builtins).items() if isinstance(kind, type) and issubclass(kind, Exception)]
    if name in known:
        return None
    guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, known, 1, 0.8))
    return (
        f"Python has no built-in subclass of Exception of that name.{guess} Name any other with its module, as in "
        f"PIL.UnidentifiedImageError, or __main__.{name} for one of the script's own"
    )
