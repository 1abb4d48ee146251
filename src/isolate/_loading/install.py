"""`isolate.install`. Like the hooks that it sets, it does not import torch."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from isolate._loading import torch_hooks
from isolate._options import LOADER_OPTIONS, SharedOptions, read_options

if TYPE_CHECKING:
    from typing_extensions import Unpack


def install(
    *, sample_timeout: float | None = None, **options: Unpack[SharedOptions]
) -> contextlib.AbstractContextManager[None]:
    """Protects every torch DataLoader of this process from its next pass on, whoever has built it.

    It takes the options of `isolate.DataLoader`. They apply where a loader or a decorator has not set its own. A second
    call keeps the options that it does not give. As a context manager, it undoes itself.
    """
    given: dict[str, Any] = {**options, **({} if sample_timeout is None else {"sample_timeout": sample_timeout})}
    checked = read_options(given, may_drop=True, names=LOADER_OPTIONS)
    return _Installation({LOADER_OPTIONS[name]: getattr(checked, LOADER_OPTIONS[name]) for name in given})


class _Installation:
    def __init__(self, options: dict[str, Any]) -> None:
        torch_hooks.add_installation(self, options)

    def __enter__(self) -> None:
        """It has been in force since the call."""

    def __exit__(self, *error: object) -> None:
        torch_hooks.remove_installation(self)
