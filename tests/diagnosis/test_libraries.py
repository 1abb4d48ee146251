"""Reports on real libraries, each in an interpreter of its own."""

import ast
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from diagnosis_support import fresh_death_of, fresh_victim, report_of
from marks import needs
from scripts import run_code

from isolate._diagnosis.examine import examine_stuck
from isolate._diagnosis.slow import describe_slow


@needs("open3d")
def test_open3d_on_an_empty_cloud(tmp_path):
    code = """\
import open3d
box.arm()
cloud = open3d.io.read_point_cloud("missing.ply")
cloud = cloud.select_by_index([0])
"""
    incident = fresh_death_of(tmp_path, code, "clouds.py")
    assert incident.library.startswith("open3d")
    report = report_of(incident)
    version = importlib.metadata.version(incident.library)
    assert report.startswith(f"Scans[57] crashed in {incident.library} {version}: SIGSEGV at address 0x0\n")
    assert "  your code    clouds.py:8 in <module>: cloud = cloud.select_by_index([0])\n" in report
    assert "[Open3D WARNING] Read PLY failed" in report


@needs("numba")
def test_a_crash_in_numba_code(tmp_path):
    code = """\
import numba, numpy
poke = numba.njit(lambda array, at: array[at])
poke(numpy.zeros(3), 1 << 43)
"""
    incident = fresh_death_of(tmp_path, code)
    assert (incident.library, incident.library_version) == (
        "code compiled by numba",
        importlib.metadata.version("numba"),
    )
    assert incident.python_stack[0].endswith("poke(numpy.zeros(3), 1 << 43)")
    assert "NUMBA_BOUNDSCHECK" in incident.hint


@needs("numba")
def test_an_endless_loop_in_numba_code(tmp_path):
    code = """\
import math, numba
@numba.njit("float64(float64)")
def wrap(angle):
    while angle > math.pi:
        angle -= 2 * math.pi
    return angle
box.progress[0] = 2
wrap(math.inf)
"""
    with fresh_victim(tmp_path, code) as victim:
        victim.wait_until_spinning(step=2)
        incident = victim.examine_stuck()
    assert incident.library == "code compiled by numba"
    assert incident.python_stack[0].endswith("wrap(math.inf)")


@needs("numba")
def test_numbas_workqueue_gets_its_hint(tmp_path):
    code = """\
import threading, numba, numpy
numba.config.THREADING_LAYER = "workqueue"
add = numba.njit("float64[:](float64[:])", parallel=True, nogil=True)(lambda array: array + 1)
def work():
    while True:
        add(numpy.zeros(100_000))
threading.Thread(target=work).start()
work()
"""
    incident = fresh_death_of(tmp_path, code)
    assert incident.library == "numba"
    assert "workqueue" in incident.hint


def built(folder, compiler, name, source, *flags):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    (folder / name).write_text(source)
    subprocess.run([compiler, "-shared", "-fPIC", *flags, "-o", folder / "libown.so", folder / name], check=True)
    return f"import ctypes; own = ctypes.CDLL({str(folder / 'libown.so')!r})\n"


@pytest.mark.skipif(
    "gomp" not in Path(sys.prefix, "lib", "libgomp.so.1").resolve().name,
    reason="conda has put LLVM's OpenMP, which survives a fork, in the place of GNU's",
)
def test_openmp_after_a_fork_gets_its_hint(tmp_path):
    source = "int count;\nvoid run(void) {\n#pragma omp parallel num_threads(2)\ncount++;\n}"
    code = built(tmp_path, "gcc", "own.c", source, "-fopenmp")
    code += """\
import os
own.run()
if child := os.fork():
    os.waitpid(child, 0)
else:
    ctypes.CDLL(None).prctl(1, 9)  # dies with its parent
    box.arm()
    box.progress[1] = os.getpid()
    own.run()
"""
    with fresh_victim(tmp_path, code) as victim:
        victim.wait_until(lambda: "waiting for a lock" in describe_slow(victim.box.progress[1]))
        incident = examine_stuck(victim.box, victim.box.progress[1], "deadlock", None, b"")
    assert incident.library == "libown.so"
    assert "OpenMP's threads do not survive a fork" in incident.hint


def test_an_uncaught_exception_has_demangled_frames(tmp_path):
    source = """\
#include <vector>
namespace mesh { template <class T> struct Cloud { T pick(int at) const { return std::vector<T>().at(at); } }; }
extern "C" int run() { return mesh::Cloud<int>().pick(1); }
"""
    incident = fresh_death_of(tmp_path, built(tmp_path, "c++", "own.cc", source) + "own.run()")
    assert incident.library == "libown.so"
    assert "mesh::Cloud::pick (libown.so)" in report_of(incident)
    assert "C++ exception" in incident.hint


@pytest.mark.parametrize("runtime_loaded", [False, True])
def test_symbols_become_bare_names_without_loading_the_runtime(runtime_loaded):
    names = {
        "_ZNK8geometry10PointCloud13SelectByIndexERKSt6vectorImSaImEEb": "geometry::PointCloud::SelectByIndex",
        "_Z3maxIiET_S0_S0_": "max",
        "_ZN12_GLOBAL__N_14loadEv.cold": "load",
        "_ZN1AlsEi": "A::operator<<",
        "_ZZNK1A1fEvENKUlvE_clEv": "A::f::{lambda#1}::operator()",
        "_Znwm": "operator new",
        "_ZN4core9panicking5panic17h0123456789abcdefE": "core::panicking::panic",
        "_Znonsense": "_Znonsense",
        "plain": "plain",
    }
    code = f"""\
import ctypes
from isolate._maps import loaded_libraries
from isolate._diagnosis.demangle import demangle
if {runtime_loaded}:
    ctypes.CDLL("libstdc++.so.6")
print([demangle({list(names)}), bool(loaded_libraries("libstdc++"))])
"""
    printed = run_code(code).stdout
    assert ast.literal_eval(printed) == [list(names.values()), runtime_loaded]
