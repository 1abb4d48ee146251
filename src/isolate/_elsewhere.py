"""Stands in for subprocess mode where it cannot work, so that a shared codebase still runs with ISOLATE=off."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any

from isolate._loading.resume.stored import UNTRACKED, untracked_state, warn_not_applied
from isolate._loading.stats import Stats
from isolate._options import LOADER_OPTIONS, require_sandboxes


def sandboxed(*target: Any, **options: Any) -> Any:
    require_sandboxes("isolate.sandboxed")
    return target[0] if target else lambda later: later


def install(**options: Any) -> contextlib.AbstractContextManager[None]:
    require_sandboxes("isolate.install")
    return contextlib.nullcontext()


def note(**facts: Any) -> None:
    """There is no report to keep them for."""


def refresh(dataset: Any) -> None:
    """There is no sandbox to renew."""


def failures() -> list[Any]:
    return []


def __getattr__(name: str) -> Any:
    """The loaders are made when they are first used, since they import torch."""
    if name == "Batcher":  # as pickles of format 1 name it
        return importlib.import_module("isolate._loading.batcher").Batcher
    if name != "DataLoader":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, _data_loader())


def _data_loader() -> Any:
    from torch.utils import data

    class DataLoader(data.DataLoader):  # type: ignore[type-arg]
        """torch's DataLoader. It takes isolate's options, and ignores them."""

        __qualname__ = "DataLoader"

        # Lightning rebuilds a loader by its signature.
        @functools.wraps(data.DataLoader.__init__)  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            require_sandboxes("isolate.DataLoader")
            super().__init__(*args, **{key: value for key, value in kwargs.items() if key not in LOADER_OPTIONS})

        def state_dict(self) -> dict[str, Any]:
            return untracked_state()

        def load_state_dict(self, state: Any) -> None:
            warn_not_applied(UNTRACKED)

        def stats(self) -> dict[str, float]:
            return Stats().as_dict(0)

    return DataLoader
