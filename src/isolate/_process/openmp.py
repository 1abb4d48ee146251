"""A fork loses GNU OpenMP's pool of threads, and the child waits for them for ever. So the pool is ended first."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable

from isolate import _atfork
from isolate._diagnosis import procfs
from isolate._maps import loaded_libraries
from isolate._native import lib

_PAUSE_SOFT = 1
_once = threading.Lock()
#: The copies of libgomp that have come through a fork without our hook. Their pools may be lost already, and a pause
#: would wait for the lost threads.
_unsafe_to_pause: set[str] = set()
#: How many of the forks that led to this process are accounted for. libc counts them all, whatever the kernel shows.
_known_forks = 0


def pause_before_forks() -> None:
    """From now on, pauses each loaded copy of libgomp before every fork, the DataLoader's included."""
    if _once.acquire(blocking=False):
        _notice_other_forks()
        _atfork.register("openmp", before=_pause, after_in_child=_count_fork)


def _notice_other_forks() -> None:
    global _known_forks
    if (forks := lib.isolate_forks_since_exec()) != _known_forks:
        _unsafe_to_pause.update(loaded_libraries("libgomp"))
        _known_forks = forks


def _count_fork() -> None:
    global _known_forks
    if _known_forks >= 0:
        _known_forks += 1


@functools.lru_cache(maxsize=1)
def _loaded_copies(code_size: object) -> list[str]:
    """Reading the mappings takes milliseconds, so it is done only when the size of the loaded code has changed."""
    return loaded_libraries("libgomp")


@functools.cache
def _pause_function(path: str) -> Callable[[int], int] | None:
    """Looked up once, since that waits for any thread that is loading a library. Before GCC 9 there is no pause."""
    address = lib.isolate_find_function(os.fsencode(path), b"omp_pause_resource_all")
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(address) if address else None


def _pause() -> None:
    _notice_other_forks()
    # Only the calling thread's pool is ended, which is the only one that the child will miss.
    for path in _loaded_copies(procfs.status("/proc/self").get("VmLib") or object()):
        if path not in _unsafe_to_pause and (pause := _pause_function(path)):
            pause(_PAUSE_SOFT)
