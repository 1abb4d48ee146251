"""The short, seeded form of bench/stress.py."""

import re

import pytest
from scripts import ROOT, run_python


def stress(folder, *words):
    return run_python(folder, ROOT / "bench" / "stress.py", *words, status=0).stdout


@pytest.mark.parametrize("way", ["decorator", "loader"])
def test_no_sample_is_lost_doubled_or_altered_and_nothing_leaks(tmp_path, way):
    if way == "loader":
        pytest.importorskip("torch")
    report = stress(tmp_path, way, "--samples=10000", "--faults=24", "--seed=1")
    assert re.search(r"10,000 samples in \d+ s, 0 wrong", report) and "SIGKILL" in report
    assert "6 reply, 6 request, 6 sample" in report and " start\n" in report


def test_memory_is_linear(tmp_path):
    assert "entries in a dataset" in stress(tmp_path, "linear", "--scale=0.1")
