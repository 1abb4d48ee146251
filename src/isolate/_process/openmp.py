"""A fork loses GNU OpenMP's pool of threads, and the child waits for them for ever. So the pool is ended first."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading

from isolate import _atfork
from isolate._diagnosis import procfs
from isolate._maps import loaded_libraries

_PAUSE_SOFT = 1
_PF_FORKNOEXEC = 0x40
_once = threading.Lock()
#: The copies of libgomp that were loaded in a fork before our hook was registered. Their pools may be lost already, and
#: a pause would wait for the lost threads.
_unsafe_to_pause: set[str] = set()


def pause_before_forks() -> None:
    """From now on, pauses each loaded copy of libgomp before every fork, the DataLoader's included."""
    if _once.acquire(blocking=False):
        if _was_forked():
            _unsafe_to_pause.update(loaded_libraries("libgomp"))
        _atfork.register("openmp", before=_pause)


def _was_forked() -> bool:
    process = procfs.process("self")
    return process is None or bool(process.flags & _PF_FORKNOEXEC)


@functools.lru_cache(maxsize=1)
def _loaded_copies(code_size: object) -> list[str]:
    """Reading the mappings takes milliseconds, so it is done only when the size of the loaded code has changed."""
    return loaded_libraries("libgomp")


def _pause() -> None:
    # Only the calling thread's pool is ended, which is the only one that the child will miss.
    for path in _loaded_copies(procfs.status("/proc/self").get("VmLib") or object()):
        if path not in _unsafe_to_pause:
            with contextlib.suppress(OSError, AttributeError):  # Before GCC 9 there is no pause.
                ctypes.CDLL(path, mode=os.RTLD_NOLOAD).omp_pause_resource_all(_PAUSE_SOFT)
