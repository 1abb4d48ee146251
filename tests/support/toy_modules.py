"""Builds the library in toy/, and a module for it with each kind of binding. Each is built once for each Python."""

import fcntl
import functools
import hashlib
import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
from pathlib import Path

import pytest
from scripts import run_code, variables

SOURCES = Path(__file__).with_name("toy")
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
DECLARATIONS = "int toy_race(int); int toy_sleep(int);"
IN_PYTHON = {
    "with_ctypes": "import ctypes; library = ctypes.CDLL(PATH); race = library.toy_race",
    "with_cffi": f"import cffi; ffi = cffi.FFI(); ffi.cdef({DECLARATIONS!r}); library = ffi.dlopen(PATH)\n"
    "race = library.toy_race",
    "with_cffi_abi": "from _abi import ffi; library = ffi.dlopen(PATH); race = library.toy_race",
    "with_cffi_api": "from _api import lib as library; race = library.toy_race",
}
#: What `by_hand` is also built as.
VARIANTS = {"without_plt": ["-fno-plt", "-Wl,-z,now,-z,relro"], "lazy": ["-Wl,-z,lazy"], "second": []}

PRELUDE = """
import ctypes, gc, os, resource, signal, sys, threading, time, warnings
from concurrent.futures import ThreadPoolExecutor
import isolate
from lock_support import in_thread, wrong_answers
from processes import wait_until

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
PATH = os.environ["TOY"]
warnings.filterwarnings("error", "The global interpreter lock")
toy = ctypes.CDLL(PATH, os.RTLD_LAZY)
inside, overlaps, flag = (ctypes.c_int.in_dll(toy, name) for name in ("toy_inside", "toy_overlaps", "toy_flag"))
Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)

def enter(function, *arguments):
    '''Returns once another thread is in the library.'''
    future = in_thread(function, *arguments)
    wait_until(lambda: inside.value)
    return future
"""

lockable_system = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "aarch64") or platform.libc_ver()[0] != "glibc", reason="has no trampoline"
)


@functools.cache
def folder():
    texts = [path.read_bytes() for path in sorted([*SOURCES.iterdir(), Path(__file__)])]
    key = hashlib.sha256(b"".join([*texts, os.fsencode(sys.prefix + sys.version)])).hexdigest()[:16]
    path = Path(tempfile.gettempdir(), f"isolate-toy-{os.getuid()}-{key}")
    path.mkdir(mode=0o700, exist_ok=True)
    return path


def _run(*words):
    # A sanitizer's runtime would only slow the compiler down.
    subprocess.run(list(map(str, words)), check=True, cwd=folder(), env=variables(LD_PRELOAD=None))


def _compile(output, *words, links=("-ltoy",)):
    flags = ["-shared", "-fPIC", "-pthread", "-std=c++17", f"-I{SOURCES}", f"-I{sysconfig.get_path('include')}"]
    _run(*os.environ.get("CXX", "c++").split(), *flags, *words, "-o", output, "-L.", *links, "-Wl,-rpath,$ORIGIN")


def _build(name):
    if name == "libtoy":
        _compile("libtoy.so", "-O2", "-fopenmp", SOURCES / "toy.cpp", links=())
    elif name in ("by_hand", "static", *VARIANTS):
        links = [SOURCES / "toy.cpp", "-fopenmp"] if name == "static" else ["-ltoy", *VARIANTS.get(name, [])]
        _compile(name + SUFFIX, "-O2", f"-DINITIALISE=PyInit_{name}", SOURCES / "by_hand.cpp", links=links)
    elif name == "with_cython":
        _run(sys.executable, "-m", "cython", "--cplus", SOURCES / "with_cython.pyx", "-o", "with_cython.cpp")
        _compile(name + SUFFIX, "with_cython.cpp")
    elif name == "with_pybind11":
        _compile(name + SUFFIX, f"-I{__import__('pybind11').get_include()}", SOURCES / "with_pybind11.cpp")
    elif name == "with_nanobind":
        home = Path(__import__("nanobind").include_dir()).parent
        words = [f"-I{home}/include", f"-I{home}/ext/robin_map/include", home / "src/nb_combined.cpp"]
        words += ["-DNB_FREE_THREADED"] * bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
        _compile(name + SUFFIX, "-fvisibility=hidden", *words, SOURCES / "with_nanobind.cpp")
    else:
        _build_for_cffi(name)
        (folder() / f"{name}.py").write_text(IN_PYTHON[name].replace("PATH", repr(library_path())))


def _build_for_cffi(name):
    ffi = __import__("cffi").FFI()
    ffi.cdef(DECLARATIONS)
    if name == "with_cffi_abi":
        ffi.set_source("_abi", None)
        ffi.emit_python_code(str(folder() / "_abi.py"))
    elif name == "with_cffi_api":
        ffi.set_source("_api", '#include "toy.h"')
        ffi.emit_c_code(str(folder() / "_api.cpp"))
        _compile("_api" + SUFFIX, "-D_CFFI_NO_LIMITED_API=", "_api.cpp")


def build(*names):
    for name in ("libtoy", *names):
        if name in ("with_cython", "with_pybind11", "with_nanobind"):
            pytest.importorskip(name.removeprefix("with_").replace("cython", "Cython"))
        with open(folder() / f"{name}.built", "a+") as mark:
            fcntl.flock(mark, fcntl.LOCK_EX)
            if not os.fstat(mark.fileno()).st_size:
                _build(name)
                mark.write("yes")


def library_path():
    return os.path.realpath(folder() / "libtoy.so")


def toy_variables(*names):
    build(*names)
    return variables(folder(), TOY=library_path())


def run_with_toy(code, *words, modules=("by_hand",), **options):
    return run_code(PRELUDE + textwrap.dedent(code), *words, env=toy_variables(*modules), **options)
