"""Programs in which threads race in real libraries: python library_races.py NAME [--lock]. Each prints "right".

Without the lock they go on until something is wrong, which may be a crash or a hang.
"""

import ctypes
import gc
import re
import resource
import signal
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import isolate
from isolate._maps import loaded_libraries

FILES, ROWS = 8, 16


def field(number):
    return np.random.default_rng(number).integers(0, 99, (ROWS, 512))


def netcdf_files(folder):
    import netCDF4

    for number in range(FILES):
        with netCDF4.Dataset(f"{folder}/{number}.nc", "w") as file:
            file.createDimension("t", ROWS), file.createDimension("x", 512)
            file.createVariable("v", "i4", ("t", "x"), zlib=True)[:] = field(number)
    return netCDF4


def netcdf(folder):
    module = netcdf_files(folder)

    def is_right(index):
        with module.Dataset(f"{folder}/{index % FILES}.nc") as file:
            return (file["v"][index % ROWS] == field(index % FILES)[index % ROWS]).all()

    return "netCDF4", is_right


def netcdf_destructors(folder):
    """Each call is under `locked`. No file is closed but by the garbage collector, which that lock does not cover."""
    module = netcdf_files(folder)

    def is_right(index):
        with isolate.locked("netcdf"):
            row = module.Dataset(f"{folder}/{index % FILES}.nc")["v"][index % ROWS]
        gc.collect(1 + (index % 64 == 0))
        return (row == field(index % FILES)[index % ROWS]).all()

    return "netCDF4", is_right


def beside_xarray(folder):
    """xarray takes locks of its own, which neither the direct calls nor the destructors know of."""
    import xarray

    module = netcdf_files(folder)

    def is_right(index):
        path = f"{folder}/{index // 2 % FILES}.nc"
        file = xarray.open_dataset(path, engine="netcdf4") if index % 2 else module.Dataset(path)
        return (np.asarray(file["v"][index % ROWS]) == field(index // 2 % FILES)[index % ROWS]).all()

    return "netCDF4", is_right


def fftw_planner(folder):
    """pyFFTW plans under a lock of its own, which the callers that use its copy through ctypes do not take."""
    import pyfftw

    fftw = ctypes.CDLL(next(path for path in loaded_libraries("libfftw3") if re.search(r"libfftw3[-.]", path)))
    fftw.fftw_plan_dft_1d.restype = pointer = ctypes.c_void_p
    fftw.fftw_plan_dft_1d.argtypes = [ctypes.c_int, pointer, pointer, ctypes.c_int, ctypes.c_uint]
    fftw.fftw_execute.argtypes = fftw.fftw_destroy_plan.argtypes = [pointer]

    def is_right(index):
        samples = np.random.default_rng(index).normal(size=200 + index % 40).astype(complex)
        spectrum = np.empty_like(samples)
        if index % 4:
            plan = fftw.fftw_plan_dft_1d(len(samples), samples.ctypes.data, spectrum.ctypes.data, -1, 64)
            fftw.fftw_execute(plan)
            fftw.fftw_destroy_plan(plan)
        else:  # Measuring runs OpenMP's threads inside the planner.
            effort, threads = ("FFTW_ESTIMATE", 1) if index % 500 else ("FFTW_MEASURE", 2)
            spectrum = pyfftw.builders.fft(samples, planner_effort=effort, threads=threads)()
        return np.allclose(spectrum, np.fft.fft(samples))

    return "pyfftw", is_right


def pdfium(folder):
    import pypdfium2

    document = pypdfium2.PdfDocument.new()
    for page in range(ROWS):
        document.new_page(100 + page, 100)
    document.save(f"{folder}/pages.pdf")

    def is_right(index):
        return pypdfium2.PdfDocument(f"{folder}/pages.pdf")[index % ROWS].render().width == 100 + index % ROWS

    return "pypdfium2", is_right


def main(name, *flags):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(dir=".") as folder, ThreadPoolExecutor(4) as pool:
        module, is_right = globals()[name](folder)
        if flags:
            isolate.lock_module(module)
        for _ in range(1 if flags else 200):
            signal.alarm(60)  # Damage can also end in a hang.
            if not all(pool.map(is_right, range(2000 if name == "fftw_planner" else 300))):
                return "wrong"
    print("right")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
