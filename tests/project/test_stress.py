"""The short, seeded form of bench/stress.py."""

import re
import subprocess
import sys

import pytest
from sandbox_support import TESTS, variables


def stress(folder, *words):
    command = [sys.executable, TESTS.parent / "bench" / "stress.py", *words]
    result = subprocess.run(command, capture_output=True, text=True, env=variables(folder))
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("way", ["decorator", "loader"])
def test_no_sample_is_lost_doubled_or_altered_and_nothing_leaks(tmp_path, way):
    if way == "loader":
        pytest.importorskip("torch")
    report = stress(tmp_path, way, "--samples=10000", "--faults=24", "--seed=1")
    assert re.search(r"10,000 samples in \d+ s, 0 wrong", report) and "SIGKILL" in report
    assert "6 reply, 6 request, 6 sample" in report and " start\n" in report


def test_memory_is_linear(tmp_path):
    assert "entries in a dataset" in stress(tmp_path, "linear", "--scale=0.1")
