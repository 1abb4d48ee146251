"""The demo's datasets. It runs as a script of its own, as `scenes.py SCENE plain|protected`, and prints JSON lines."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import json
import logging
import os
import resource
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import isolate

BAD_SAMPLE = 57
_FORWARD, _ESTIMATE = -1, 64


class Spectra:
    """FFTW's planner is not thread-safe, and every sample makes a plan."""

    def __init__(self, protect: bool = False) -> None:
        spec = importlib.util.find_spec("pyfftw")
        assert spec and spec.origin
        bundled = sorted(Path(spec.origin).parent.parent.glob("py[fF]*.libs/libfftw3-*"))
        fftw: Any = ctypes.CDLL(str(bundled[0]) if bundled else "libfftw3.so.3")
        fftw.fftw_plan_dft_1d.restype = ctypes.c_void_p
        fftw.fftw_plan_dft_1d.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint]
        fftw.fftw_execute.argtypes = fftw.fftw_destroy_plan.argtypes = [ctypes.c_void_p]
        self.fftw = isolate.locked_library(fftw, "fftw") if protect else fftw

    def signal(self, index: int) -> Any:
        return np.sin(np.arange(256 + 6 * (index % 400)) * (index + 1.0)).astype(np.complex128)

    def __getitem__(self, index: int) -> Any:
        signal = self.signal(index)
        spectrum = np.empty_like(signal)
        plan = self.fftw.fftw_plan_dft_1d(len(signal), signal.ctypes.data, spectrum.ctypes.data, _FORWARD, _ESTIMATE)
        self.fftw.fftw_execute(plan)
        self.fftw.fftw_destroy_plan(plan)
        return np.abs(spectrum[:64])


class Scans:
    """Open3D gives an empty cloud for a missing file, and select_by_index does not check its indices."""

    def __init__(self) -> None:
        import open3d

        self.files = [f"scans/{index:04}.ply" for index in range(512)]
        os.makedirs("scans", exist_ok=True)
        for index, file in enumerate(self.files):
            if index != BAD_SAMPLE and not os.path.exists(file):
                points = open3d.utility.Vector3dVector(np.random.default_rng(index).random((4096, 3)))
                open3d.io.write_point_cloud(file, open3d.geometry.PointCloud(points))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        import open3d

        cloud = open3d.io.read_point_cloud(self.files[index])
        cloud = cloud.select_by_index(list(range(0, 4096, 4)))
        return index, np.asarray(cloud.points)


def splat(grid: Any, cells: Any) -> None:
    for cell in cells:
        grid[cell] += 1


@functools.cache
def compiled_splat() -> Any:
    import numba

    return numba.njit("void(float32[:], int64[:])")(splat)


class Voxels:
    """numba does not check bounds, and one sample has a point that lies far outside the grid."""

    def __init__(self) -> None:
        compiled_splat()
        self.files = [f"sweeps/{index:04}.bin" for index in range(512)]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        cells = np.random.default_rng(index).integers(0, 32**3, 100_000)
        if index == BAD_SAMPLE:
            cells[0] = 1 << 44
        grid = np.zeros(32**3, np.float32)
        compiled_splat()(grid, cells)
        return index, grid


def emit(**facts: Any) -> None:
    print(f"\n{json.dumps(facts)}", flush=True)


def timed(load: Callable[[], Iterable[Any]]) -> tuple[list[Any], float]:
    started = time.perf_counter()
    samples = list(load())
    return samples, time.perf_counter() - started


def load_in_threads(protect: bool) -> None:
    dataset, indices = Spectra(protect), range(3000)
    for _ in range(1 if protect else 20):  # A race may need several epochs.
        with ThreadPoolExecutor(4) as threads:
            spectra, seconds = timed(lambda: threads.map(dataset.__getitem__, indices))
        wanted = (np.abs(np.fft.fft(dataset.signal(index))[:64]) for index in indices)
        if wrong := sum(not np.allclose(*pair, atol=1e-6) for pair in zip(spectra, wanted, strict=True)):
            return emit(wrong=f"{wrong} of {len(indices)} spectra differ from NumPy's")
    if protect:
        plain_seconds = timed(lambda: map(Spectra().__getitem__, indices))[1]
        emit(rate=len(indices) / seconds, plain_rate=len(indices) / plain_seconds)
    return emit(right=f"all {len(indices)} spectra equal NumPy's")


def load_in_workers(dataset_class: Any, protect: bool) -> None:
    from torch.utils.data import DataLoader

    def two_epochs(dataset: Any, indices: Iterable[int]) -> tuple[list[Any], list[Any], float]:
        """The samples of each epoch, and how many seconds the second epoch took."""
        loader = DataLoader(dataset, batch_size=16, sampler=list(indices), num_workers=2, persistent_workers=True)

        def epoch() -> list[Any]:
            return [(int(index), data) for batch in loader for index, data in zip(*batch, strict=True)]

        return epoch(), *timed(epoch)

    original = dataset_class()
    everything = range(len(original))
    good = [index for index in everything if index != BAD_SAMPLE]
    if not protect:
        try:
            two_epochs(original, everything)
        except (RuntimeError, OSError, EOFError) as error:  # The type depends on how torch notices the death.
            return emit(wrong=f"the epoch ends in {type(error).__name__}: {str(error).strip()}")
        return emit(right="it loads")

    dataset = isolate.sandboxed(original, on_crash="replace", describe=file_of, report_dir="reports")
    first, second, seconds = two_epochs(dataset, everything)
    _, plain, plain_seconds = two_epochs(original, good)
    emit(rate=len(second) / seconds, plain_rate=len(plain) / plain_seconds)
    emit(reports=[str(failure) for failure in isolate.failures()])
    if [failure.index for failure in isolate.failures()] != [BAD_SAMPLE]:
        return emit(wrong=f"sample {BAD_SAMPLE} is not the one bad sample that was found")
    wanted = dict(plain)
    for samples in (first, second):
        kept = [index for position, (index, _) in enumerate(samples) if position != BAD_SAMPLE]
        if kept != good or samples[BAD_SAMPLE][0] == BAD_SAMPLE:
            return emit(wrong="samples are missing or out of order")
        if not all(data.equal(wanted[index]) for index, data in samples):
            return emit(wrong="samples differ from those that are loaded without isolate")
    return emit(right=f"two whole epochs; {len(good)} samples are unchanged, and another stands in for the bad one")


def file_of(dataset: Any, index: int) -> str:
    return str(dataset.files[index])


SCENES: dict[str, Callable[[bool], None]] = {
    "fftw": load_in_threads,
    "open3d": functools.partial(load_in_workers, Scans),
    "numba": functools.partial(load_in_workers, Voxels),
}

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    logging.getLogger("isolate").setLevel(logging.ERROR)
    try:
        SCENES[sys.argv[1]](sys.argv[2] == "protected")
    except (ImportError, OSError) as error:
        if isinstance(error, OSError) and "cannot open shared object" not in str(error):
            raise
        emit(missing=str(error))
