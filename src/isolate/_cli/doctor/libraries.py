"""What is known about the native runtimes that break data loading, and whose copy a file is."""

from __future__ import annotations

import os
import re
from typing import NamedTuple


class Runtime(NamedTuple):
    kind: str
    name: str
    file_name: str


GNU_OPENMP = "GNU OpenMP"
RUNTIMES = (
    Runtime("OpenMP", GNU_OPENMP, r"libgomp[-.]"),
    Runtime("OpenMP", "Intel OpenMP", r"libiomp5?[-.]"),
    Runtime("OpenMP", "LLVM OpenMP", r"libomp[-.]"),
    Runtime("TBB", "oneTBB", r"libtbb[-.]"),
    Runtime("BLAS", "OpenBLAS", r"lib(scipy_)?openblas"),
    Runtime("BLAS", "MKL", r"libmkl_rt[-.]"),
    Runtime("BLAS", "BLIS", r"libblis[-.]"),
    Runtime("BLAS", "FlexiBLAS", r"libflexiblas[-.]"),
    Runtime("BLAS", "BLAS", r"libblas[-.]"),
    Runtime("FFTW", "FFTW", r"libfftw3[flq]?[-.]"),
)


def runtime_of(path: str) -> Runtime | None:
    return next((runtime for runtime in RUNTIMES if re.match(runtime.file_name, os.path.basename(path))), None)


def package_of(path: str) -> str | None:
    """The installed package that ships a file. Wheels keep bundled libraries in a folder such as `numpy.libs`."""
    found = re.search(r".*/(?:site|dist)-packages/([^/.]+)", path)
    return found[1] if found else None
