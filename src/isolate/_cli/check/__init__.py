"""Loads a dataset in every way, compares the values, and tries the cures.

The children import this package too, and must start clean, so the command is loaded only when it is asked for.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("add_arguments", "run"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import command

    return getattr(command, name)
