"""Finds samples that may stand in for a bad one without reaching into another split of the dataset."""

from __future__ import annotations

import bisect
import random
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from isolate import _torch_internals
from isolate._supervise.fingerprint import index_key, length_of
from isolate._supervise.run_log import run_log

_DRAWS = 256


def stand_ins(dataset: Any, index: Any, served: Sequence[Any], unwrap: Callable[[Any], Any]) -> Iterator[Any]:
    """Candidates, best first. They follow from the index, and use none of the user's generators."""
    chooser = random.Random(str(index_key(index)))
    subset, batch = _callers(dataset, unwrap)
    if subset is not None:
        yield from _draw_through(subset, dataset, chooser, unwrap)
        return
    # A worker serves one loader. In the trainer, only the batch is surely from the split that is being loaded.
    safe = [*batch, *served] if _torch_internals.worker_info() else batch
    safe = [other for other in safe if index_key(other) != index_key(index)]
    yield from chooser.sample(safe, min(len(safe), _DRAWS))
    name = type(dataset).__name__
    if run_log().learn("unknown split", name):
        warnings.warn(
            f"isolate: it is not known which part of {name} is being loaded, so a replacement may come from any of "
            "it. If it also holds your validation split, load it through a Subset or isolate.DataLoader.",
            RuntimeWarning,
            stacklevel=2,
        )
    yield from chooser.sample(served, min(len(served), 16))
    if isinstance(index_key(index), int) and (length := length_of(dataset)):
        yield from chooser.sample(range(length), min(length, _DRAWS))


def _callers(dataset: Any, unwrap: Callable[[Any], Any]) -> tuple[Any, list[Any]]:
    """The outermost Subset on the stack that leads to the dataset, and the dataset's indices in the present batch."""
    data = sys.modules.get("torch.utils.data")
    subset, inner = None, dataset
    is_hidden = False
    for frame, _ in traceback.walk_stack(sys._getframe()) if data else ():
        if fetched := _torch_internals.batch_being_fetched(frame):
            found = [_resolve(fetched[0], index, dataset, unwrap) for index in fetched[1]]
            return None if is_hidden else subset, [index for index in found if index is not None]
        caller: Any = frame.f_locals.get("self") if frame.f_code.co_name in ("__getitem__", "__getitems__") else None
        if data and issubclass(type(caller), data.Subset | data.ConcatDataset):
            parts = caller.datasets if isinstance(caller, data.ConcatDataset) else [caller.dataset]
            if any(unwrap(part) is inner for part in parts):
                inner = caller
                subset = caller if isinstance(caller, data.Subset) else subset
            elif isinstance(caller, data.Subset) and caller is not inner:
                is_hidden = True  # It narrows the choice further, through a wrapper that we cannot follow.
    return None if is_hidden else subset, []


def _resolve(outer: Any, index: Any, dataset: Any, unwrap: Callable[[Any], Any]) -> Any:
    """The index into `dataset` that `outer[index]` loads, or None if it loads from elsewhere."""
    data = sys.modules["torch.utils.data"]
    while (outer := unwrap(outer)) is not dataset:
        if isinstance(outer, data.Subset):
            outer, index = outer.dataset, outer.indices[index]
        elif isinstance(outer, data.ConcatDataset):
            part = bisect.bisect_right(outer.cumulative_sizes, index)
            outer, index = outer.datasets[part], index - (outer.cumulative_sizes[part - 1] if part else 0)
        else:
            return None
    return index


def _draw_through(subset: Any, dataset: Any, chooser: random.Random, unwrap: Callable[[Any], Any]) -> Iterator[Any]:
    """The dataset may be one part in a thousand, so the subset is gone through in full if need be."""
    length = len(subset)
    start = chooser.randrange(length)
    for places in (chooser.sample(range(length), min(length, _DRAWS)), range(start, length), range(start)):
        for place in places:
            if (index := _resolve(subset, place, dataset, unwrap)) is not None:
                yield index
