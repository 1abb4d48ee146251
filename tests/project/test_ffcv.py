"""examples/ffcv_loader.py, with and without isolate. It runs where FFCV is installed."""

import importlib.util
import subprocess
import sys

import pytest
from scripts import ROOT

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ffcv"), reason="needs FFCV")
EXAMPLE = [sys.executable, str(ROOT / "examples" / "ffcv_loader.py")]


def run(*words):
    return subprocess.run([*EXAMPLE, *words], capture_output=True, text=True, timeout=150)


def test_workers_beside_ffcv_die_without_isolate():
    done = run("beside", "--plain")
    assert "FFCV gave 64 rows" in done.stdout
    assert "fork() called from a process already using GNU OpenMP" in done.stderr
    assert done.returncode != 0


def test_workers_beside_ffcv_run_with_isolate():
    done = run("beside")
    assert done.stdout.splitlines() == ["FFCV gave 64 rows", "PyTorch gave 64 rows"], done.stderr


def test_a_typing_error_hangs_the_loop_without_isolate():
    with subprocess.Popen([*EXAMPLE, "typing", "--plain"], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("TypingError" in line for line in process.stderr)  # Its thread has died.
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            process.kill()


def test_a_typing_error_reaches_the_loop_with_isolate():
    done = run("typing")
    assert done.stdout.startswith("The loop got a TypingError"), done.stderr


def test_a_sound_loader_gives_the_same_two_epochs():
    plain, sandboxed = run("sound", "--plain"), run("sound")
    first, second = (line.split()[-1] for line in plain.stdout.splitlines())
    assert first != second
    assert sandboxed.stdout == plain.stdout, sandboxed.stderr
