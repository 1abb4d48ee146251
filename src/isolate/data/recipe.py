"""What a report keeps so that `replay` can load its sample again."""

from __future__ import annotations

from typing import Any


def recipe_for(dataset: Any, function: Any) -> dict[str, Any]:
    """Called in the caller, whose generators are still as they were before the failed call."""
    thing = function if dataset is None else type(dataset)
    return {"module": thing.__module__, "name": getattr(thing, "__qualname__", None)}
