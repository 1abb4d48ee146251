"""Gives torch an accelerator, through its interface for vendors, so that its own code pins memory on any machine."""

import ctypes
import functools
import hashlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
import types
from pathlib import Path

import torch

SOURCE = Path(__file__).with_suffix(".cpp")


@functools.cache
def library():
    """It is built once for each version of the source and of torch."""
    home = Path(torch.__file__).parent
    key = hashlib.sha256(SOURCE.read_bytes() + f"{home} {torch.__version__}".encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir(), f"isolate-accelerator-{os.getuid()}-{key}")
    if not (path := folder / "libaccelerator.so").exists():
        folder.mkdir(mode=0o700, exist_ok=True)
        flags = ["-std=c++20", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"]
        built = folder / f"{os.getpid()}.so"
        headers = [f"-I{home}/include", f"-I{sys.prefix}/include"]  # conda keeps them in the latter.
        linked = [f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["c++", *flags, *headers, SOURCE, *linked, "-o", built], check=True)
        built.rename(path)
    return ctypes.CDLL(str(path))


def plug_in():
    """It cannot be undone."""
    module = types.ModuleType("pretend")
    module.is_available = module.is_initialized = lambda: True
    module._is_in_bad_fork, module.manual_seed_all, module.device_count = bool, bool, lambda: 2
    torch.utils.rename_privateuse1_backend("pretend")
    torch._register_device_module("pretend", module)
    library().plug_in()
    torch.empty(1).pin_memory()  # torch takes no memory for pinned until it has started the backend.


def device_of(tensor):
    """The device that was current when it was pinned."""
    return library().device_of(ctypes.c_void_p(tensor.data_ptr()))


def accelerated(test):
    """Runs the test in a fork, with the accelerator."""

    def in_fork(writer, arguments):
        try:
            torch.set_num_threads(1)  # OpenMP's pool may be lost.
            plug_in()
            test(**arguments)
            writer.send(None)
        except BaseException:
            writer.send(traceback.format_exc())

    @functools.wraps(test)
    def run(**arguments):
        library()
        reader, writer = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(target=in_fork, args=(writer, arguments))
        process.start()
        try:
            writer.close()
            failure = reader.recv()
            assert failure is None, failure
            process.join()
            assert process.exitcode == 0
        finally:
            process.kill()
            process.join()

    return run
