"""The modules that this process locks, so that another interpreter can lock them when it imports them."""

from __future__ import annotations

import functools
import sys

import isolate
from isolate._imports import when_imported

#: Each module's name, and its `exempt=`.
requests: dict[str, tuple[str, ...] | None] = {}


def lock_when_imported(name: str, exempt: tuple[str, ...] | None = None) -> None:
    if name != "__main__":  # That is another module here.
        requests[name] = exempt
        when_imported(name, functools.partial(_lock, name, exempt))


def _lock(name: str, exempt: tuple[str, ...] | None) -> None:
    try:
        isolate.lock_module(name, exempt=exempt)
    except RuntimeError as error:
        print(f"isolate: {error}", file=sys.stderr)  # Whoever imports it may catch every exception.
        raise
