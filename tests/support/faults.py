"""Loads faults.c, a real C library that crashes, hangs and leaks on demand."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_name("faults.c")
# Unoptimised and unprotected, so that each fault happens as written.
FLAGS = ["-shared", "-fPIC", "-pthread", "-O0", "-g", "-fno-stack-protector", "-U_FORTIFY_SOURCE", "-Wall", "-Wextra"]
SIGNATURES = {
    "segfault": (None, []),
    "abort_now": (None, []),
    "exit_with": (None, [ctypes.c_int]),
    "overflow_stack": (None, []),
    "smash_stack": (None, []),
    "call_null": (None, []),
    "crash_in_thread": (None, []),
    "damage_heap": (None, []),
    "use_heap": (None, []),
    "overflow_block": (None, []),
    "spin": (None, []),
    "deadlock": (None, []),
    "poll_ms": (ctypes.c_int, [ctypes.c_int]),
    "leak": (None, [ctypes.c_size_t]),
    "race": (ctypes.c_int, [ctypes.c_int]),
    "fork_and_return": (ctypes.c_int, []),
    "scribble": (None, [ctypes.c_void_p, ctypes.c_size_t]),
}


@functools.cache
def library_path():
    """The path of libfaults.so, as a string. It is built once for each version of the source."""
    key = hashlib.sha256(SOURCE.read_bytes() + " ".join(FLAGS).encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir(), f"isolate-faults-{os.getuid()}-{key}")
    path = folder / "libfaults.so"
    if not path.exists():
        folder.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch, path.name)
            subprocess.run(["cc", *FLAGS, "-o", built, SOURCE], check=True)
            # A link, unlike a rename, never replaces a file that another process has loaded.
            try:
                os.link(built, path)
            except FileExistsError:
                return str(path)
    return str(path)


@functools.cache
def library(hold_gil=False):
    """The library. Its calls release the GIL unless `hold_gil` is set."""
    handle = (ctypes.PyDLL if hold_gil else ctypes.CDLL)(library_path())
    for name, (result, arguments) in SIGNATURES.items():
        function = getattr(handle, name)
        function.restype, function.argtypes = result, arguments
    return handle
