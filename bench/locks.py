"""What a lock costs, and whether FFTs stay parallel under one: python bench/locks.py [--rounds N]

The contenders take turns within each round. Each ratio is the median of the rounds' ratios.
"""

import ctypes
import os
import statistics
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyfftw
from measure import interleaved, read_arguments

import isolate

CALLS = 50_000
FFT_SIZE = 1 << 18
TRANSFORMS = 40
FORWARD, ESTIMATE = -1, 64


def sample(index):
    return index


def call_often(function, calls=CALLS):
    for index in range(calls):
        function(index)


def bare_wrapper(function):
    lock = threading.RLock()

    def wrapper(*args, **kwargs):
        with lock:
            return function(*args, **kwargs)

    return wrapper


def block_wrapper(function):
    def wrapper(*args, **kwargs):
        with isolate.locked("a"):
            return function(*args, **kwargs)

    return wrapper


def uncontended_calls(rounds):
    def decorated(guard):
        return guard(lambda index: index)

    contenders = {
        "bare `with RLock()`": (bare_wrapper(sample), CALLS),
        '@locked("a")': (decorated(isolate.locked("a")), CALLS),
        'locked("a")(function)': (isolate.locked("a")(sample), CALLS),
        'with locked("a")': (block_wrapper(sample), CALLS),
        '@locked("a", "b")': (decorated(isolate.locked("a", "b")), CALLS),
        '@locked("a", scope="machine")': (decorated(isolate.locked("a", scope="machine")), CALLS // 50),
    }
    times = interleaved({name: partial(call_often, *work) for name, work in contenders.items()}, rounds)
    each = {name: times[name] / calls for name, (_, calls) in contenders.items()}
    bare = next(iter(each.values()))
    print(f"\n{'An uncontended call':34}{'wall ns':>9}{'CPU ns':>9}{'wall / bare':>13}{'CPU / bare':>12}")
    for name, taken in each.items():
        wall, cpu = np.median(taken, axis=0) * 1e9
        wall_ratio, cpu_ratio = np.median(taken / bare, axis=0)
        print(f"{name:34}{wall:9.0f}{cpu:9.0f}{wall_ratio:13.2f}{cpu_ratio:12.2f}")
    print('Target: @locked("a") at most 2 times the bare wrapper.')


def load_fftw():
    """pyFFTW's bundled copy, or the system's where it was built against that."""
    bundled = Path(pyfftw.__file__).parent.parent.glob("py[fF]*.libs/libfftw3-*")
    fftw = ctypes.CDLL(str(next(bundled, "libfftw3.so.3")))
    fftw.fftw_plan_dft_1d.restype = ctypes.c_void_p
    fftw.fftw_plan_dft_1d.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint]
    fftw.fftw_execute.argtypes = fftw.fftw_destroy_plan.argtypes = [ctypes.c_void_p]
    return fftw


def large_transforms(rounds):
    handle = load_fftw()
    signal = np.random.default_rng(0).normal(size=FFT_SIZE).astype(complex)
    spectra = np.zeros((2, FFT_SIZE), complex)

    def transform(fftw, count, spectrum):
        plan = fftw.fftw_plan_dft_1d(FFT_SIZE, signal.ctypes.data, spectrum.ctypes.data, FORWARD, ESTIMATE)
        for _ in range(count):
            fftw.fftw_execute(plan)
        fftw.fftw_destroy_plan(plan)

    def share(fftw, threads):
        list(pool.map(partial(transform, fftw, TRANSFORMS // threads), spectra[:threads]))

    library = isolate.locked_library(handle, "fftw")
    contenders = {
        "1 thread, no lock": partial(share, handle, 1),
        "2 threads, locked_library": partial(share, library, 2),
        "2 threads, every call locked": partial(share, isolate.locked_library(handle, "fftw", exempt=[]), 2),
    }
    with ThreadPoolExecutor(2) as pool:
        times = interleaved(contenders, rounds)
    np.testing.assert_allclose(spectra, [np.fft.fft(signal)] * 2, atol=1e-6)
    alone = next(iter(times.values()))
    print(f"\n{f'An FFT of {FFT_SIZE} points':34}{'wall ms':>9}{'CPU ms':>9}{'speed-up':>13}{'CPU / alone':>12}")
    for name, taken in times.items():
        wall, cpu = np.median(taken, axis=0) * 1e3 / TRANSFORMS
        speed_up, cost = statistics.median(alone[:, 0] / taken[:, 0]), statistics.median(taken[:, 1] / alone[:, 1])
        print(f"{name:34}{wall:9.2f}{cpu:9.2f}{speed_up:13.2f}{cost:12.2f}")
    print(f"Target: locked_library at least 1.6 times as fast. Each thread plans once for its share of {TRANSFORMS}.")


def main():
    rounds = read_arguments(__doc__, rounds=15).rounds
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ISOLATE_LOCK_DIR"] = folder
        uncontended_calls(rounds)
    large_transforms(rounds)


if __name__ == "__main__":
    main()
