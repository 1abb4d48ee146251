"""examples/spectrogram_batcher.py, with real FFTW. It runs in a process of its own, since its control crashes."""

import ctypes.util
import importlib.util
import signal

import pytest
from scripts import ROOT, run_python, variables

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("PIL")
    or not (importlib.util.find_spec("pyfftw") or ctypes.util.find_library("fftw3")),
    reason="needs Pillow and FFTW",
)

CHECK = """
import io, numpy as np, spectrogram_batcher as example
from PIL import Image

records = example.make_records(200)
for lock in (None, "fftw"):
    seen = []
    for batch in example.make_batcher(records, lock):
        for row, index, magnitudes in zip(batch.input, batch.index.tolist(), batch.extra, strict=True):
            pixels = np.array(Image.open(io.BytesIO(records[index]))).transpose(2, 0, 1)
            assert np.array_equal(row, pixels)
            assert np.allclose(magnitudes, abs(np.fft.rfft(pixels.ravel()[:3070].reshape(307, 10))))
            seen.append(index)
    assert seen != sorted(seen) == list(range(200))
example.main()
"""
CONTROL = """
import resource, signal, spectrogram_batcher as example
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.alarm(120)  # A damaged planner can also hang.
example.main()
"""


def run(code, *words):
    return run_python(None, "-B", "-c", code, *words, env=variables(ROOT / "examples"))


def test_in_sandboxes_and_under_the_lock_every_image_and_spectrogram_is_right():
    result = run(CHECK, "--epochs", "1")
    assert (result.returncode, result.stdout, result.stderr) == (0, "epoch 0: 256 images\n", "")


def test_control_from_plain_threads_it_crashes():
    result = run(CONTROL, "threads", "--epochs", "100000")
    hung = result.returncode == -signal.SIGALRM and result.stdout.count("\n") < 10
    assert -result.returncode in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE) or hung, result.stderr
