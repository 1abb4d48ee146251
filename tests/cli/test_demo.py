"""`python -m isolate demo`."""

import pytest
from marks import needs
from scripts import run_command, variables


@pytest.mark.timeout(600)  # It starts ten interpreters, which takes minutes on a busy machine.
@needs("torch", "pyfftw", "open3d", "numba")
def test_every_fault_strikes_without_isolate_and_is_cured_with_it(tmp_path):
    result = run_command(tmp_path, "demo")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith("4 of 4 protected runs are right.\n")
    assert result.stdout.count("without isolate  the epoch ends in") == 2
    assert result.stdout.count("samples/s") == 3
    assert "Scans[57] (scans/0057.ply) crashed in open3d" in result.stdout
    assert result.stdout.count("your code    scenes.py") == 2
    assert "without isolate  the process exits with status 1" in result.stdout
    assert "Sweeps[57] crashed in code compiled by numba" in result.stdout
    assert list(tmp_path.iterdir()) == []


def test_a_missing_library_is_named(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['pyfftw'] = None")
    result = run_command(tmp_path, "demo", "--only", "fftw", env=variables(tmp_path))
    assert result.returncode == 2
    assert "pip install pyfftw" in result.stdout
