"""Finds samples that may replace a bad one without reaching into another split of the dataset."""

from __future__ import annotations

import itertools
import random
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from isolate import _torch_internals
from isolate._supervise.fingerprint import index_key, length_of
from isolate._supervise.run_log import warn_once
from isolate._supervise.subsets import indices_in, inner_datasets, is_subset, unwrap

_DRAWS = 256


def replacement_candidates(dataset: Any, index: Any, served: Sequence[Any]) -> Iterator[Any]:
    """Best first. They follow from the index, and use none of the user's generators."""
    chooser = random.Random(str(index_key(index)))
    subset, batch = _callers(dataset)
    if subset is not None:
        # The dataset may be one part in a thousand, so the subset is gone through in full if need be.
        length = len(subset)
        start = chooser.randrange(length)
        places = itertools.chain(chooser.sample(range(length), min(length, _DRAWS)), range(start, length), range(start))
        yield from indices_in(dataset, subset, places, subclasses=True)
        return
    # A worker serves one loader. In the trainer, only the batch is surely from the split that is being loaded.
    safe = [*batch, *served] if _torch_internals.worker_info() else batch
    safe = [other for other in safe if index_key(other) != index_key(index)]
    yield from chooser.sample(safe, min(len(safe), _DRAWS))
    name = type(dataset).__name__
    warn_once(
        ("unknown split", name),
        f"it is not known which part of {name} is being loaded, so a replacement may come from any of it. If it also "
        "holds your validation split, load it through a Subset or isolate.DataLoader.",
    )
    yield from chooser.sample(served, min(len(served), 16))
    if isinstance(index_key(index), int) and (size := length_of(dataset)):
        yield from chooser.sample(range(size), min(size, _DRAWS))


def _callers(dataset: Any) -> tuple[Any, list[Any]]:
    """The outermost Subset on the stack that leads to the dataset, and the dataset's indices in the present batch."""
    subset, inner, batch = None, dataset, []
    is_hidden = False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if fetched := _torch_internals.batch_being_fetched(frame):
            batch = list(indices_in(dataset, *fetched, subclasses=True))
            break
        caller = frame.f_locals.get("self") if frame.f_code.co_name in ("__getitem__", "__getitems__") else None
        narrows = is_subset(caller, subclasses=True)
        if any(unwrap(part) is inner for part in inner_datasets(caller, subclasses=True)):
            subset, inner = caller if narrows else subset, caller
        elif narrows and caller is not inner:
            is_hidden = True  # It narrows the choice further, through a wrapper that we cannot follow.
    return None if is_hidden else subset, batch
