"""A tensor crosses as a copy, so a gradient that is meant for the original would be lost."""

from __future__ import annotations

import gc
import pickle
import weakref
from typing import Any

from isolate import _torch_internals


def refusal_for(leaves: list[weakref.ref[Any]]) -> Exception | None:
    """Call it once the result has been dropped. A tensor that went with it has nobody left to read its gradient."""
    if _torch_internals.worker_info():  # torch's workers send copies too.
        return None
    if any(leaf() is not None for leaf in leaves):
        gc.collect()
    for leaf in leaves:
        if (tensor := leaf()) is not None:
            return pickle.PicklingError(
                f"the result has a tensor of shape {tuple(tensor.shape)} that requires a gradient, and that the "
                "dataset or the caller also holds. The gradient would reach only a copy of it. Call .detach() on it; "
                "or, to train it, return its index and look it up in the training loop"
            )
    return None
