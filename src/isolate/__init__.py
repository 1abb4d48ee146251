"""Run native code under a lock or in a sandbox, and learn which sample and which library failed."""

import importlib as _importlib
import os as _os
import sys as _sys

__all__ = [
    "Batcher",
    "CrashError",
    "DataLoader",
    "Failure",
    "HangError",
    "SandboxError",
    "failures",
    "install",
    "lock_fftw_planner",
    "lock_module",
    "locked",
    "locked_library",
    "note",
    "refresh",
    "sandboxed",
]

# Pickles from earlier releases import modules that have since moved. This folder has stand-ins under their old names.
__path__.append(_os.path.join(__path__[0], "_released"))

# Each name is imported when it is first used, so that `import isolate` is quick and changes nothing.
_HOMES = {
    "locks": ("lock_fftw_planner", "lock_module", "locked", "locked_library"),
    "_errors": ("CrashError", "HangError", "SandboxError"),
    "_diagnosis.failure": ("Failure",),
    "_calls.decorator": ("note", "refresh", "sandboxed"),
    "_loading.batcher": ("Batcher",),
    "_loading.dataloader": ("DataLoader",),
    "_loading.install": ("install",),
    "_supervise.run_log": ("failures",),
}

TYPE_CHECKING = False  # as in _imports.py
if TYPE_CHECKING:
    from isolate._calls.decorator import note, refresh, sandboxed
    from isolate._diagnosis.failure import Failure
    from isolate._errors import CrashError, HangError, SandboxError
    from isolate._loading.batcher import Batcher
    from isolate._loading.dataloader import DataLoader
    from isolate._loading.install import install
    from isolate._supervise.run_log import failures
    from isolate.locks import lock_fftw_planner, lock_module, locked, locked_library
else:
    del TYPE_CHECKING

    def __getattr__(name: str) -> object:
        home = next((home for home, names in _HOMES.items() if name in names), None)
        if home is None:
            raise AttributeError(f"module 'isolate' has no attribute {name!r}")
        if _sys.platform != "linux" and home.startswith(("_calls", "_loading", "_supervise")):
            home = "_elsewhere"
        globals()[name] = getattr(_importlib.import_module(f"isolate.{home}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
