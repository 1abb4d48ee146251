"""What `lock_module` costs, and how much stays parallel under it: python bench/lock_module.py [--rounds N]

A library cannot be unlocked, so each contender has a copy of its own, or a process of its own. The contenders take
turns within each round. Each ratio is the median of the rounds' ratios.
"""

import ctypes
import hashlib
import multiprocessing
import subprocess
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import netCDF4
import numpy as np
from measure import interleaved, read_arguments, speed_up

import isolate

CALLS_FROM_C, CALLS_FROM_PYTHON = 2_000_000, 200_000
LIBRARY = "int NAME(int value) { return value; }"
CALLER = "int NAME(int); void loop(int count) { while (count--) NAME(count); }"
FILES, ROWS, COLUMNS, SAMPLES = 8, 16, 32_768, 160


def compile_library(folder, name):
    """The library, and a caller of it. Each has a function of its own name, so the loader shares nothing."""
    words = ["cc", "-O2", "-shared", "-fPIC", f"-DNAME={name}", "-xc", "-"]
    subprocess.run([*words, "-o", f"{folder}/{name}.so"], input=LIBRARY, text=True, check=True)
    linked = ["-xnone", f"{folder}/{name}.so", "-o", f"{folder}/{name}_caller.so"]
    subprocess.run([*words, *linked], input=CALLER, text=True, check=True)
    return ctypes.CDLL(f"{folder}/{name}.so"), ctypes.CDLL(f"{folder}/{name}_caller.so")


def uncontended_calls(folder, rounds):
    (plain, plain_caller), (guarded, guarded_caller), (exempt, exempt_caller) = (
        compile_library(folder, name) for name in ("plain", "guarded", "exempt")
    )
    isolate.lock_module(guarded)
    isolate.lock_module(exempt, exempt="exempt")

    def from_python(function):
        return partial(timeit.Timer(partial(function, 1)).timeit, CALLS_FROM_PYTHON)

    from_c = {"no lock": plain_caller, "lock_module": guarded_caller, "lock_module, exempt": exempt_caller}
    through_ctypes = {
        "no lock": plain.plain,
        "lock_module": guarded.guarded,
        "locked_library": isolate.locked_library(plain, "plain").plain,
    }
    for title, calls, contenders in (
        ("A call from C", CALLS_FROM_C, {name: partial(one.loop, CALLS_FROM_C) for name, one in from_c.items()}),
        ("A call through ctypes", CALLS_FROM_PYTHON, {name: from_python(one) for name, one in through_ctypes.items()}),
    ):
        each = {name: taken[:, 0] / calls * 1e9 for name, taken in interleaved(contenders, rounds).items()}
        print(f"\n{title:34}{'wall ns':>9}{'ns more':>9}{'/ no lock':>11}")
        for name, taken in each.items():
            more, ratio = np.median(taken - each["no lock"]), np.median(taken / each["no lock"])
            print(f"{name:34}{np.median(taken):9.1f}{more:9.1f}{ratio:11.2f}")
    print("Target: lock_module at most 100 ns more.")


class Fields:
    """Reads a row from a file of its own, and then hashes, which needs no GIL."""

    def __init__(self, folder, hashed_bytes):
        self.folder, self.data = folder, bytes(hashed_bytes)

    def read(self, index):
        with netCDF4.Dataset(f"{self.folder}/{index % FILES}.nc") as file:
            return int(file["v"][index % ROWS].sum())

    def __getitem__(self, index):
        return self.read(index), hashlib.sha256(self.data).digest()


def make_fields(folder):
    for number in range(FILES):
        with netCDF4.Dataset(f"{folder}/{number}.nc", "w") as file:
            file.createDimension("t", ROWS), file.createDimension("x", COLUMNS)
            variable = file.createVariable("v", "i4", ("t", "x"), zlib=True, chunksizes=(1, COLUMNS))
            variable[:] = np.random.default_rng(number).integers(0, 99, (ROWS, COLUMNS))
    size = 1 << 22
    for _ in range(4):  # Hashing pushes netCDF out of the caches, so the share is not linear in the size.
        share = netcdf_share((folder, size))
        size = int(size * 4 * share / (1 - share))
    return folder, size


def load(arguments, threads, is_locked=False):
    fields = Fields(*arguments)
    sample = isolate.locked("netcdf")(fields.__getitem__) if is_locked else fields.__getitem__
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(sample, range(SAMPLES)))


def netcdf_share(arguments):
    fields, reading, start = Fields(*arguments), 0.0, time.perf_counter()
    for index in range(SAMPLES):
        reading -= time.perf_counter()
        fields.read(index)
        reading += time.perf_counter()
        hashlib.sha256(fields.data)
    return reading / (time.perf_counter() - start)


def threads_on_netcdf(folder, rounds):
    arguments = make_fields(folder)
    expected = load(arguments, 1)
    spawn = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, spawn) as plain,
        ProcessPoolExecutor(1, spawn, initializer=isolate.lock_module, initargs=("netCDF4",)) as guarded,
    ):

        def run(process, *how):
            assert process.submit(load, arguments, *how).result() == expected

        contenders = {
            "1 thread, no lock": partial(run, plain, 1),
            "1 thread, lock_module": partial(run, guarded, 1),
            "2 threads, lock_module": partial(run, guarded, 2),
            "2 threads, locked __getitem__": partial(run, plain, 2, True),
        }
        times = interleaved(contenders, rounds)
        share = plain.submit(netcdf_share, arguments).result()
    print(f"\n{f'A sample that is {share:.0%} netCDF':34}{'wall ms':>9}{'CPU ms':>9}{'speed-up':>11}")
    for name, taken in times.items():
        wall, cpu = np.median(taken, axis=0) * 1e3 / SAMPLES
        ratio, spread = speed_up(taken, times["1 thread, no lock"])
        print(f"{name:34}{wall:9.2f}{cpu:9.2f}{ratio:11.2f}  {spread}")
    print("Target: 2 threads under lock_module at least 1.6 times as fast.")


def main():
    rounds = read_arguments(__doc__, rounds=15).rounds
    with tempfile.TemporaryDirectory() as folder:
        uncontended_calls(folder, rounds)
        threads_on_netcdf(folder, rounds)


if __name__ == "__main__":
    main()
