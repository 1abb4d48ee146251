"""Run native code under a lock or in a sandbox, and learn which sample and which library failed."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from isolate.locks import lock_fftw_planner, locked, locked_library

__all__ = ["lock_fftw_planner", "locked", "locked_library"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'isolate' has no attribute {name!r}")
    from isolate import locks

    globals()[name] = getattr(locks, name)
    return globals()[name]
