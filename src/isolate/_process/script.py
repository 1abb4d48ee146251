"""Decides whether a fresh interpreter may import the caller's script, and imports it."""

from __future__ import annotations

import ast
import os
import sys
import threading
import traceback
import types
from typing import NamedTuple


class Script(NamedTuple):
    #: None if the script must not run again.
    path: str | None = None
    package: str | None = None
    #: The classes and functions that importing it defines.
    names: frozenset[str] = frozenset()


def importable_script() -> Script:
    """The script may be imported only if it is now inside its `if __name__ == "__main__":`, or has been imported."""
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None)
    module = getattr(getattr(main, "__spec__", None), "name", None)
    if not path or "ipykernel" in sys.modules or (module and module.rpartition(".")[2] == "__main__"):
        return Script()
    try:
        with open(path, "rb") as file:
            statements = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):
        return Script()
    guards = [statement for statement in statements if is_main_guard(statement)]
    if main.__name__ != "__mp_main__" and not _running_inside(guards, path, statements):
        return Script()
    outside = _definitions([statement for statement in statements if statement not in guards])
    return Script(os.path.abspath(path), main.__package__, frozenset(outside - _definitions(guards)))


def import_script(script: Script) -> None:
    """Imports the script as __mp_main__, as multiprocessing does.

    multiprocessing's own code is not used, because it gives the functions other globals than the module's.
    """
    if script.path:
        module = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__mp_main__")
        module.__file__, module.__package__ = script.path, script.package
        with open(script.path, "rb") as file:
            code = compile(file.read(), script.path, "exec", dont_inherit=True)
        exec(code, vars(module))


def is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) in (
        "__name__ == '__main__'",
        "'__main__' == __name__",
    )


def _running_inside(guards: list[ast.stmt], path: str, statements: list[ast.stmt]) -> bool:
    # An import would run the statements after the last guard, and they may be the rest of the job.
    if not guards or statements[-1] is not guards[-1]:
        return False
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    lines = [
        line
        for outer, line in (traceback.walk_stack(frame) if frame else ())
        if outer.f_code.co_name == "<module>" and outer.f_code.co_filename == path
    ]
    # A worker that a thread has forked has no frame of the script.
    return not lines or any(guard.lineno <= lines[-1] <= (guard.end_lineno or 0) for guard in guards)


def _definitions(statements: list[ast.stmt]) -> set[str]:
    names = set()
    for statement in statements:
        if isinstance(statement, ast.ClassDef | ast.FunctionDef):
            names.add(statement.name)
        elif isinstance(statement, ast.Assign):  # such as a namedtuple
            names.update(target.id for target in statement.targets if isinstance(target, ast.Name))
        elif isinstance(statement, ast.If):
            names |= _definitions(statement.body)
    return names
