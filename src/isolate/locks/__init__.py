"""The per-library lock, its fork policy, the library proxy, and the lock on a whole module."""

from isolate.locks._fftw import lock_fftw_planner
from isolate.locks._library import locked_library
from isolate.locks._locked import locked
from isolate.locks._module import lock_module
from isolate.locks._process import LockLostInFork

__all__ = ["LockLostInFork", "lock_fftw_planner", "lock_module", "locked", "locked_library"]
