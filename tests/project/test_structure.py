"""The shape of the package: its public names, the direction of its imports, and what importing it does."""

import ast
import dataclasses
import graphlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import isolate
from isolate._options import LOADER_OPTIONS, Options, SharedOptions

PACKAGE = Path(isolate.__file__).parent
PUBLIC = [
    "Batcher",
    "CrashError",
    "DataLoader",
    "Failure",
    "HangError",
    "SandboxError",
    "failures",
    "install",
    "lock_fftw_planner",
    "lock_module",
    "locked",
    "locked_library",
    "note",
    "refresh",
    "sandboxed",
]
MAY_IMPORT = {
    "locks": set(),
    "_transport": set(),
    "_startup": set(),
    "_diagnosis": {"_startup"},
    "_process": {"_transport", "_diagnosis", "_startup"},
    "_state": {"_process", "_transport", "_diagnosis"},
    "_supervise": {"_state", "_process", "_transport", "_diagnosis", "_startup"},
    "_calls": {"_supervise", "_state", "_process", "_transport", "_diagnosis"},
    "_loading": {"_calls", "_supervise", "_state", "_process", "_transport", "_diagnosis", "locks"},
    "_cli": {"_calls", "_supervise", "_state", "_process", "_diagnosis", "_startup", "locks"},
}


def imports_of(path):
    """Absolute names, with those of `from package import module`."""
    package = ["isolate", *path.relative_to(PACKAGE).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            yield from (".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names)


def test_the_public_names_are_these():
    assert isolate.__all__ == PUBLIC
    modules = {"locks", *(path.stem for path in (PACKAGE / "_released").glob("*.py"))}
    assert [name for name in dir(isolate) if not name.startswith("_") and name not in modules] == PUBLIC


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_exists_and_is_explained(name):
    if name in ("Batcher", "DataLoader"):
        pytest.importorskip("torch")
    assert getattr(isolate, name).__doc__


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_one_way(layer):
    used = {
        (name.split(".")[1], path.name)
        for path in (PACKAGE / layer).rglob("*.py")
        for name in imports_of(path)
        if name.startswith("isolate.")
    }
    assert used
    assert not [pair for pair in used if pair[0] in MAY_IMPORT.keys() - MAY_IMPORT[layer] - {layer}]


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and for type checking count too. The package's own __init__ imports on first use."""
    modules = {
        ".".join(["isolate", *path.relative_to(PACKAGE).with_suffix("").parts]).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
        if path != PACKAGE / "__init__.py"
    }
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports_of(path)} - {module}
        for module, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(modules)


def test_the_commands_drive_no_sandbox_themselves():
    inner = ("_process.sandbox", "_process.outcomes", "_supervise.slot", "_supervise.call_", "_supervise.recovery")
    used = {name.removeprefix("isolate.") for path in (PACKAGE / "_cli").rglob("*.py") for name in imports_of(path)}
    assert "_calls.bound_call.BoundCall" in used
    assert not [name for name in used if name.startswith(inner)]


def test_signatures_and_docstrings_follow_the_table_of_options():
    pytest.importorskip("torch")
    names = {field.name for field in dataclasses.fields(Options)}
    parameters = inspect.signature(isolate.DataLoader).parameters.values()
    assert {one.name for one in parameters if one.kind is one.KEYWORD_ONLY} == set(LOADER_OPTIONS)
    assert {*SharedOptions.__annotations__, "timeout"} == set(LOADER_OPTIONS.values()) == names
    assert [name for name in names if name not in isolate.sandboxed.__doc__] == []


def test_the_library_uses_torchs_private_modules_in_one_place():
    library = [path for path in PACKAGE.rglob("*.py") if "_cli" not in path.relative_to(PACKAGE).parts]
    users = {path.name for path in library for name in imports_of(path) if name.startswith("torch.") and "._" in name}
    assert users == {"_torch_internals.py"}


def test_importing_it_changes_nothing():
    script = """
import os, signal, sys, threading
def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return dict(os.environ), os.listdir("/proc/self/fd"), threading.active_count(), handlers
before = state()
import isolate
assert state() == before
assert not {"numpy", "torch", "cffi", "cloudpickle"} & set(sys.modules)
assert isolate.sandboxed(os.getpid)() != os.getpid()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
