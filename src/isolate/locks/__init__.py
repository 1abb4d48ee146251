"""The per-library lock, its fork policy and the library proxy."""

from isolate.locks._fftw import lock_fftw_planner
from isolate.locks._library import locked_library
from isolate.locks._locked import locked
from isolate.locks._process import LockLostInFork

__all__ = ["LockLostInFork", "lock_fftw_planner", "locked", "locked_library"]
