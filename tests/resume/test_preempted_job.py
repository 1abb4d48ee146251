"""The example's job, killed at ten random moments, ends with the weights of an unbroken run."""

import random
import signal
import subprocess
import time

import pytest
from marks import needs
from scripts import ROOT, run_python, start_python

EXAMPLE = ROOT / "examples" / "preempted_training.py"
pytestmark = [needs("torch", "PIL"), pytest.mark.timeout(600)]


def kill_after(folder, steps, seconds):
    with start_python(folder, EXAMPLE, ".", text=True, stderr=subprocess.DEVNULL) as job:
        lines = [job.stdout.readline() for _ in range(steps)]
        time.sleep(seconds)
        job.kill()
        return job.wait(), lines


def test_ten_kills_change_no_weight(tmp_path):
    import torch

    for name in ("unbroken", "killed", "forgetful"):
        (tmp_path / name).mkdir()
    unbroken = run_python(tmp_path / "unbroken", EXAMPLE, ".", status=0)
    steps, weights = unbroken.stdout.splitlines()[:-1], unbroken.stdout.splitlines()[-1]
    assert (len(steps), weights.endswith("bad samples 5")) == (60, True)
    assert "057.jpg) exited in pillow" in unbroken.stderr
    assert "image file is truncated" in unbroken.stderr
    assert "Empty JPEG image" in unbroken.stderr

    moments = random.Random(14)
    for _ in range(10):
        status, lines = kill_after(tmp_path / "killed", moments.randint(1, 4), moments.uniform(0, 0.004))
        assert status in (-signal.SIGKILL, 0)  # On a busy machine, the job may outrun this process.
        assert {line.strip() for line in lines} <= {*steps, weights, ""}
    last = run_python(tmp_path / "killed", EXAMPLE, ".", status=0)
    assert last.stdout.splitlines()[-1] == weights

    (tmp_path / "killed" / "checkpoint.pt").unlink()  # A new job knows every bad file, and loads none of them.
    again = run_python(tmp_path / "killed", EXAMPLE, ".", status=0)
    assert again.stdout == unbroken.stdout
    assert "Empty JPEG image" not in again.stderr

    kill_after(tmp_path / "forgetful", 3, 0)
    checkpoint = torch.load(path := tmp_path / "forgetful" / "checkpoint.pt", weights_only=True)
    torch.save({**checkpoint, "loader": {}}, path)
    assert run_python(tmp_path / "forgetful", EXAMPLE, ".", status=0).stdout.splitlines()[-1] != weights
