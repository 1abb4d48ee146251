"""`lock_fftw_planner`: a mutex inside each loaded FFTW, which covers callers that know nothing of isolate."""

from __future__ import annotations

import errno
import os
import re
import sys
import warnings
from typing import Any

from isolate._maps import loaded_libraries
from isolate.locks._process import LockLostInFork

_PRECISIONS = (b"fftw", b"fftwf", b"fftwl", b"fftwq")
_FILE_NAME = re.compile(r"libfftw3[flq]?[-.]")
_WAY_OUT = 'Put the calls under isolate.locked("fftw").'


def lock_fftw_planner() -> list[str]:
    """Lets one thread at a time make or destroy an FFTW plan, whoever calls FFTW. Transforms stay parallel.

    Covers every copy and precision that is loaded now, and returns their paths. Call it again after loading another.
    """
    if sys.platform != "linux":
        raise NotImplementedError(f"lock_fftw_planner needs Linux. {_WAY_OUT}")
    try:
        from isolate._native import lib, module_locks
    except ImportError as error:
        raise RuntimeError(f"lock_fftw_planner needs isolate's C helper, which did not load. {_WAY_OUT}") from error
    guarded, faults = [], []
    # Not only files named after FFTW: some extension modules link it statically.
    for path in loaded_libraries():
        is_guarded, fault = _guard(lib, path, module_locks.target_function())
        if fault:
            faults.append(f"{path!r} {fault}")
        if is_guarded:
            guarded.append(path)
    if faults:
        message = f"FFTW's planner is not fully locked: {'; '.join(faults)}. {_WAY_OUT}"
        if not guarded:
            raise RuntimeError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if not guarded:
        raise RuntimeError(
            "no copy of FFTW is loaded: call lock_fftw_planner() after importing pyfftw, or whatever else loads it. "
            f"A copy that is linked in with its symbols hidden cannot be found. {_WAY_OUT}"
        )
    return guarded


def _guard(lib: Any, path: str, real_address: int) -> tuple[bool, str | None]:
    """Returns whether the library has a planner that is now locked, and what is left unlocked in it."""
    outcomes = {lib.isolate_guard_fftw(os.fsencode(path), prefix, real_address) for prefix in _PRECISIONS}
    if -errno.ENOTRECOVERABLE in outcomes:
        raise LockLostInFork(
            "FFTW's planner was held by another thread during the fork that made this process, so it cannot be used "
            'here. Finish planning before forking, or start workers with multiprocessing_context="spawn".'
        )
    if lib.ISOLATE_FFTW_PLANNING_ONLY in outcomes:
        return True, "is a build of 3.3.5 in which destroying a plan cannot be locked"
    if lib.ISOLATE_FFTW_NO_HOOKS in outcomes:
        return False, "has no planner hooks, which came with 3.3.5"
    if -errno.ENOENT in outcomes and _FILE_NAME.match(os.path.basename(path)):
        return False, "cannot be reached, as when its file was replaced after loading"
    return lib.ISOLATE_FFTW_GUARDED in outcomes, None
