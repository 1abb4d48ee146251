"""The child that imports the user's modules, and tells what each one did to the process."""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
import threading
import time
from typing import Any

from isolate._diagnosis import procfs
from isolate._maps import loaded_libraries

from .events import Reporter, summarise
from .libraries import GNU_OPENMP, runtime_of

_OMP_PAUSE_HARD = 2


def main() -> None:
    reporter, arguments = Reporter.begin()
    for module in arguments["modules"]:
        reporter.send("importing", module=module)
        reporter.send("imported", module=module, **_import(module))
    if arguments["inspect"]:
        for subject, inspect in INSPECTIONS.items():
            reporter.send("inspecting", subject=subject)
            try:
                reporter.send("inspected", subject=subject, facts=inspect())
            except Exception as error:
                reporter.send("inspected", subject=subject, error=summarise(error))
    reporter.send("done", abruptly=True)
    os._exit(0)


def _import(module: str) -> dict[str, Any]:
    libraries, threads, numba_layer = set(loaded_libraries()), _threads(), _numba_layer()
    started = time.monotonic()
    error, missing = None, False
    try:
        importlib.import_module(module)
    except (Exception, SystemExit) as raised:
        error = summarise(raised)
        missing = isinstance(raised, ModuleNotFoundError) and f"{module}.".startswith(f"{raised.name}.")
    seconds = time.monotonic() - started
    python_names = {thread.native_id: thread.name for thread in threading.enumerate()}
    new_threads = {thread: name for thread, name in _threads().items() if thread not in threads}
    return {
        "seconds": round(seconds, 2),
        "error": error,
        "missing": missing,
        "libraries": [path for path in loaded_libraries() if path not in libraries],
        "native_threads": [name for thread, name in new_threads.items() if thread not in python_names],
        "python_threads": [python_names[thread] for thread in new_threads if thread in python_names],
        "started_numba": numba_layer is None and _numba_layer() is not None,
    }


def _threads() -> dict[int, str]:
    return {task.id: task.name for task in procfs.tasks(os.getpid())}


def _numba_layer() -> str | None:
    """The threading layer, if it has been started."""
    try:
        return str(sys.modules["numba"].threading_layer())
    except (KeyError, AttributeError, ValueError):
        return None


def _start_method() -> str:
    import multiprocessing

    return multiprocessing.get_start_method()


def _pools() -> list[dict[str, Any]]:
    import threadpoolctl  # Not earlier: it sets KMP_DUPLICATE_LIB_OK, which would hide a crash at import.

    return list(threadpoolctl.threadpool_info())


def _gnu_pools() -> dict[str, int | None]:
    """How many threads each GNU OpenMP has running, learned by stopping them. None for a copy that cannot pause."""
    running: dict[str, int | None] = {}
    for path in loaded_libraries():
        if (runtime := runtime_of(path)) and runtime.name == GNU_OPENMP:
            pause = getattr(ctypes.CDLL(path, os.RTLD_NOLOAD), "omp_pause_resource_all", None)
            running[path] = None
            if pause:
                before = set(_threads())
                pause(_OMP_PAUSE_HARD)
                time.sleep(0.05)  # A joined thread stays in /proc for a moment.
                running[path] = len(before - set(_threads()))
    return running


def _numba() -> dict[str, Any] | None:
    numba = sys.modules.get("numba")
    if numba is None:
        return None
    numba.get_num_threads()  # This makes numba choose its threading layer.
    layer = _numba_layer()
    vendor = getattr(sys.modules.get("numba.np.ufunc.omppool"), "openmp_vendor", None) if layer == "omp" else None
    return {"layer": layer, "vendor": vendor, "threads": numba.get_num_threads()}


def _fftw_lock() -> list[str]:
    import isolate

    has_fftw = any((runtime := runtime_of(path)) and runtime.kind == "FFTW" for path in loaded_libraries())
    return isolate.lock_fftw_planner() if has_fftw else []


# The order matters, because the later inspections change the process.
INSPECTIONS = {
    "start method": _start_method,
    "threadpoolctl": _pools,
    "GNU OpenMP": _gnu_pools,
    "numba": _numba,
    "FFTW": _fftw_lock,
}

if __name__ == "__main__":
    main()
