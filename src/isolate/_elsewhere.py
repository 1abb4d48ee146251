"""Stands in for subprocess mode where it cannot work, so that a shared codebase still runs with ISOLATE=off."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

from isolate._errors import SandboxError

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


def __getattr__(name: str) -> Any:
    """The loaders are made when they are first used, since they import torch."""
    if name not in ("Batcher", "DataLoader"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, _batcher() if name == "Batcher" else _data_loader())


def _batcher() -> type:
    import torch

    from isolate._loading import batch_buffer, batches, samplers
    from isolate._state.rng_adapters import global_states_kept
    from isolate.locks import locked

    ignored = _LOADER_OPTIONS - {"sample_timeout"} | {"timeout", "num_workers", "prefetch_factor"}

    class Batcher(batches.Batches):
        """Fills each batch in this thread. It takes the options of workers and sandboxes, and ignores them."""

        __qualname__ = "Batcher"

        def __init__(
            self,
            dataset: Any,
            processor: Any,
            *,
            shape: Any,
            dtype: Any = torch.float32,
            options: Any = None,
            lock: str | None = None,
            **more: Any,
        ) -> None:
            if lock is None:
                _require_off("isolate.Batcher")
            super().__init__(dataset, processor, **{key: value for key, value in more.items() if key not in ignored})
            self._processor, self._options, self._shape, self._dtype = processor, options, shape, dtype
            self._lock = contextlib.nullcontext() if lock is None else locked(lock)

        def __iter__(self) -> Iterator[batches.Batch]:
            epoch = self._begin_epoch()
            order = samplers.seeded_batches(self.batch_sampler, samplers.seed_for(self.seed, epoch), self._lock)
            pending = (functools.partial(self._fill, epoch, *batch) for batch in enumerate(order))
            return map(self._finish, filter(None, map(batches.filled, pending)))

        def _fill(self, epoch: int, number: int, indices: list[Any]) -> Any:
            layout = batch_buffer.layout_of(self._shape(number) if callable(self._shape) else self._shape, self._dtype)
            memory = batch_buffer.Slots(layout, len(indices), batch_buffer.plain_memory)
            with self._lock, global_states_kept():
                samplers.seed_globals(samplers.seed_for(self.seed, epoch, number))
                return None, memory.fill(self.dataset, indices, self._processor, self._options)

    return Batcher


def _data_loader() -> Any:
    from torch.utils import data

    class DataLoader(data.DataLoader):  # type: ignore[type-arg]
        """torch's DataLoader. It takes isolate's options, and ignores them."""

        __qualname__ = "DataLoader"

        # Lightning rebuilds a loader by its signature.
        @functools.wraps(data.DataLoader.__init__)  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            _require_off("isolate.DataLoader")
            super().__init__(*args, **{key: value for key, value in kwargs.items() if key not in _LOADER_OPTIONS})

    return DataLoader
