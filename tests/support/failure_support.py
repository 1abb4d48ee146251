"""What the tests of failures, replay and scan share."""

import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import isolate

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent


def needs(*modules):
    # Not importorskip: importing these libraries here would spoil the forks of later tests.
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


def variables(folder):
    path = os.pathsep.join([str(SUPPORT), str(Path(isolate.__file__).parent.parent)])
    # OpenMP's threads spin while they wait, which on a busy machine slows Open3D a hundredfold.
    return {**os.environ, "OMP_WAIT_POLICY": "passive", "PYTHONPATH": path, "XDG_CACHE_HOME": str(folder / "cache")}


def python(folder, *words, **options):
    command = [sys.executable, *map(str, words)]
    options = {"cwd": folder, "env": variables(folder), "timeout": 150, **options}
    return subprocess.run(command, capture_output=True, text=True, **options)


def script(folder, code, *words, name="train.py", status=0):
    (folder / name).write_text(textwrap.dedent(code))
    result = python(folder, name, *words)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def command(folder, *words, **options):
    return python(folder, "-m", "isolate", *words, **options)


@pytest.fixture(autouse=True)
def own_reports(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def new_failures():
    """A function that gives what isolate.failures() has gained in this test."""
    before = len(isolate.failures())
    return lambda: isolate.failures()[before:]
