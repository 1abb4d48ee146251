"""Reports what in an environment can crash or hang data loading. It also holds what `check` shares with it.

The children import this package too, and must start clean, so the command is loaded only when it is asked for.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("add_arguments", "run"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import command

    return getattr(command, name)
