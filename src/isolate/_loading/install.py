"""`isolate.install`."""

from __future__ import annotations

from typing import Any

from isolate._options import LOADER_OPTIONS, read_options


def install(**options: Any) -> Any:
    """Puts every torch DataLoader of this process on isolate's engine. It takes the options of isolate.DataLoader."""
    from torch.utils import data

    from isolate._loading import engine

    checked = read_options(options, may_drop=True, names=LOADER_OPTIONS)

    def _get_iterator(loader: Any) -> Any:
        engine.declare(loader.dataset)
        return engine.make_iterator(loader, checked)

    data.DataLoader._get_iterator = _get_iterator  # type: ignore[method-assign, assignment]
