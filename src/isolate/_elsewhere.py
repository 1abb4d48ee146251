"""Stands in for subprocess mode where it cannot work, so that a shared codebase still runs with ISOLATE=off."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from isolate.diagnosis.errors import SandboxError

#: What isolate.DataLoader takes beyond torch's arguments.
_LOADER_OPTIONS = frozenset(
    "on_crash sample_timeout retries max_failures describe start setup env python max_memory max_calls report_dir "  # noqa: SIM905
    "avoid".split()
)


def _require_off(what: str) -> None:
    if os.environ.get("ISOLATE") != "off":
        raise SandboxError(
            f"{what} needs Linux, and this is {sys.platform}. Set ISOLATE=off to run the same code without a sandbox."
        )


def sandboxed(*target: Any, **options: Any) -> Any:
    _require_off("isolate.sandboxed")
    return target[0] if target else lambda later: later


def note(**facts: Any) -> None:
    """There is no report to keep them for."""


def refresh(dataset: Any) -> None:
    """There is no sandbox to renew."""


def failures() -> list[Any]:
    return []


class Batcher:
    """Not available on this system."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise SandboxError(
            f"isolate.Batcher needs Linux, and this is {sys.platform}. Call the processor from the __getitem__ of a "
            "dataset instead, and load that with torch's DataLoader."
        )


def __getattr__(name: str) -> Any:
    """DataLoader is made when it is first used, since it imports torch."""
    if name != "DataLoader":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torch.utils import data

    class DataLoader(data.DataLoader):  # type: ignore[type-arg]
        """torch's DataLoader. It takes isolate's options, and ignores them."""

        __qualname__ = "DataLoader"

        # Lightning rebuilds a loader by its signature.
        @functools.wraps(data.DataLoader.__init__)  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            _require_off("isolate.DataLoader")
            super().__init__(*args, **{key: value for key, value in kwargs.items() if key not in _LOADER_OPTIONS})

    return globals().setdefault(name, DataLoader)
