"""A processor hook that calls FFTW, whose planner is not thread-safe.

For each record it decodes a 32x32 PNG, takes a spectrogram with window and stride 10, and copies the pixels into its
slot of the batch.

    python examples/spectrogram_batcher.py            # in sandboxes
    python examples/spectrogram_batcher.py lock       # in threads, under FFTW's lock
    python examples/spectrogram_batcher.py threads    # in plain threads: a segfault or a double free

It needs Pillow, and pyFFTW or the system's libfftw3.
"""

import argparse
import ctypes.util
import importlib.util
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cffi
import numpy as np
import torch
from PIL import Image

import isolate

SHAPE = (3, 32, 32)
OPTIONS = {"window": 10, "stride": 10}
FFTW_ESTIMATE = 64


def find_fftw():
    pyfftw = importlib.util.find_spec("pyfftw")
    bundled = Path(pyfftw.origin).parent.parent.glob("py[fF]*.libs/libfftw3-*") if pyfftw else ()
    if path := next(map(str, bundled), None) or ctypes.util.find_library("fftw3"):
        return path
    raise SystemExit("FFTW is missing: pip install pyfftw, or install libfftw3")


ffi = cffi.FFI()
ffi.cdef("""
    void *fftw_plan_dft_r2c_1d(int size, void *input, void *output, unsigned flags);
    void fftw_execute(void *plan);
    void fftw_destroy_plan(void *plan);
""")
fftw = ffi.dlopen(find_fftw())


def spectrogram(signal, window, stride):
    """It makes a plan for each frame, as a simple wrapper of FFTW does."""
    frames = np.lib.stride_tricks.sliding_window_view(signal, window)[::stride].astype(np.float64)
    spectra = np.empty((len(frames), window // 2 + 1), np.complex128)
    for frame, spectrum in zip(frames, spectra, strict=True):
        plan = fftw.fftw_plan_dft_r2c_1d(window, ffi.from_buffer(frame), ffi.from_buffer(spectrum), FFTW_ESTIMATE)
        fftw.fftw_execute(plan)
        fftw.fftw_destroy_plan(plan)
    return np.abs(spectra)


def processor(png, options, out):
    pixels = np.array(Image.open(io.BytesIO(png))).transpose(2, 0, 1)
    magnitudes = spectrogram(pixels.ravel(), options["window"], options["stride"])
    out.copy_(torch.from_numpy(pixels))
    return True, magnitudes


def make_records(count):
    records = []
    for pixels in np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        records.append(file.getvalue())
    return records


def make_batcher(records, lock=None):
    return isolate.Batcher(
        records, processor, shape=SHAPE, options=OPTIONS, batch_size=32, sampler="permutation", num_workers=4, lock=lock
    )


def epoch_in_plain_threads(records):
    with ThreadPoolExecutor(4) as threads:
        return sum(kept for kept, _ in threads.map(lambda png: processor(png, OPTIONS, torch.empty(SHAPE)), records))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("way", nargs="?", choices=["sandboxes", "lock", "threads"], default="sandboxes")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    records = make_records(256)
    batcher = make_batcher(records, lock="fftw" if arguments.way == "lock" else None)
    for epoch in range(arguments.epochs):
        if arguments.way == "threads":
            count = epoch_in_plain_threads(records)
        else:
            count = sum(len(batch.input) for batch in batcher)
        print(f"epoch {epoch}: {count} images", flush=True)


if __name__ == "__main__":
    main()
