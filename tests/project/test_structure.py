"""The shape of the package: its public names, the direction of its imports, and what importing it does."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import isolate

PACKAGE = Path(isolate.__file__).parent
PUBLIC = [
    "Batcher",
    "CrashError",
    "DataLoader",
    "Failure",
    "HangError",
    "SandboxError",
    "failures",
    "lock_fftw_planner",
    "locked",
    "locked_library",
    "note",
    "refresh",
    "sandboxed",
]
MAY_IMPORT = {
    "locks": set(),
    "_transport": set(),
    "_diagnosis": set(),
    "_process": {"_transport", "_diagnosis"},
    "_state": {"_process", "_transport", "_diagnosis"},
    "_supervise": {"_state", "_process", "_transport", "_diagnosis", "_calls"},
    "_calls": {"_supervise", "_state", "_process", "_transport", "_diagnosis"},
    "_loading": {"_calls", "_supervise", "_state", "_process", "_transport", "_diagnosis", "locks"},
    "_cli": {"_calls", "_supervise", "_state", "_process", "_diagnosis", "locks"},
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
