"""The reducers that programs register with multiprocessing's ForkingPickler, which torch's workers send samples by."""

from __future__ import annotations

import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from isolate._transport.arrays import Reduction

#: multiprocessing's own table, by exact type, so it has later registrations too.
REDUCERS: dict[type, Callable[[Any], Reduction]] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
#: The types whose standard reducers hand out a descriptor, which stays open until the pickle is loaded.
_WITH_DESCRIPTOR = {("socket", "socket"), ("multiprocessing.connection", "Connection")}


def reduce_registered(thing: Any, is_reply: bool) -> Reduction:
    """NotImplemented if the codec's own way is better. A reply is the only pickle that is sure to be loaded once."""
    kind = type(thing)
    reducer = REDUCERS[kind]
    module = str(getattr(reducer, "__module__", ""))
    if module.startswith(("multiprocessing.", "torch.multiprocessing.")):
        return reducer(thing) if is_reply and (kind.__module__, kind.__name__) in _WITH_DESCRIPTOR else NotImplemented
    reduction = reducer(thing)
    torch: Any = sys.modules.get("torch")
    # A reducer that hands over a tensor's storage is there to share that memory, which the channel does without it.
    if torch and isinstance(thing, torch.Tensor) and any(map(torch.is_storage, reduction[1])):
        return NotImplemented
    return reduction
