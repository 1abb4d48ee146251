"""Carries the options of an isolate.DataLoader into the torch loader that a framework builds in its place.

A framework such as Accelerate builds it from the attributes that torch's loader has, so the options travel in one of
those. It is `timeout`, which a program has no reason to copy unless it copies the whole loader.
"""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Iterator
from typing import Any

from isolate._loading import torch_hooks
from isolate._options import Options


class _Carrier:
    options: Options

    def __lt__(self, other: Any) -> bool:
        """torch's constructor checks that a timeout is not negative, which shows that a loader is being rebuilt."""
        torch_hooks.serve_rebuilt_loaders()
        return bool(without_options(self) < other)

    def __reduce__(self) -> Any:
        return _unpickle, (without_options(self), self.options)


class _WholeSeconds(_Carrier, int):
    pass


class _Seconds(_Carrier, float):
    pass


def with_options(timeout: Any, options: Options) -> Any:
    carrier = (_WholeSeconds if isinstance(timeout, numbers.Integral) else _Seconds)(timeout)
    carrier.options = options
    return carrier


def without_options(timeout: Any) -> Any:
    return timeout.real if isinstance(timeout, _Carrier) else timeout  # type: ignore[attr-defined]


def options_carried_by(loader: Any) -> Options | None:
    timeout = getattr(loader, "timeout", None)
    return timeout.options if isinstance(timeout, _Carrier) else vars(loader).get("_isolate_options")


@contextlib.contextmanager
def unnoted_by_lightning(loader: Any) -> Iterator[None]:
    """Lightning notes the arguments of loaders whose class was there when its hook began, and ours may be imported in
    the hook. It would take those of torch's constructor for ours. With no notes, it rebuilds from the attributes.
    """
    is_noted = "__pl_saved_args" in vars(loader)
    yield
    if not is_noted:
        for name in [name for name in vars(loader) if name.startswith("__pl_")]:
            del vars(loader)[name]


def _unpickle(timeout: Any, options: Options) -> Any:
    """Stored pickles may name this function."""
    torch_hooks.serve_rebuilt_loaders()
    return with_options(timeout, options)
