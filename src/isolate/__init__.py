"""Run native code under a lock or in a sandbox, and learn which sample and which library failed."""

import importlib as _importlib
import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING

__all__ = [
    "Batcher",
    "CrashError",
    "DataLoader",
    "Failure",
    "HangError",
    "SandboxError",
    "failures",
    "lock_fftw_planner",
    "locked",
    "locked_library",
    "note",
    "refresh",
    "sandboxed",
]

# Each name is imported when it is first used, so that `import isolate` is quick and changes nothing.
_HOMES = {
    "locks": ("lock_fftw_planner", "locked", "locked_library"),
    "diagnosis.errors": ("CrashError", "HangError", "SandboxError"),
    "diagnosis.failure": ("Failure",),
    "data.decorator": ("note", "refresh", "sandboxed"),
    "data.loading.batcher": ("Batcher",),
    "data.loading.dataloader": ("DataLoader",),
    "data.ledger": ("failures",),
}

if _TYPE_CHECKING:
    from isolate.data.decorator import note, refresh, sandboxed
    from isolate.data.ledger import failures
    from isolate.data.loading.batcher import Batcher
    from isolate.data.loading.dataloader import DataLoader
    from isolate.diagnosis.errors import CrashError, HangError, SandboxError
    from isolate.diagnosis.failure import Failure
    from isolate.locks import lock_fftw_planner, locked, locked_library
else:

    def __getattr__(name: str) -> object:
        home = next((home for home, names in _HOMES.items() if name in names), None)
        if home is None:
            raise AttributeError(f"module 'isolate' has no attribute {name!r}")
        if _sys.platform != "linux" and home.startswith("data."):
            home = "_elsewhere"
        globals()[name] = getattr(_importlib.import_module(f"isolate.{home}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
