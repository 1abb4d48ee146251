"""How many bad samples `max_failures=` allows."""

from __future__ import annotations

import fractions
import traceback
from collections.abc import Iterable
from typing import Any

from isolate import _torch_internals
from isolate._options import Options
from isolate._supervise.fingerprint import length_of
from isolate._supervise.subsets import parts_of


def is_share(options: Options) -> bool:
    return options.on_crash != "raise" and 0 < (options.max_failures or 0) < 1


def check_share(options: Options, dataset: Any, name: str) -> None:
    """`dataset` is None for a function."""
    if is_share(options) and length_of(dataset) is None:
        raise ValueError(
            f"max_failures={options.max_failures} is a share of the dataset, but {name} has no length. "
            "Give a whole number of bad samples, or None for no limit."
        )


def allowed_by(share: float, parts: Iterable[Any]) -> tuple[int, int]:
    """That share of the parts' samples, rounded down, and their number. As floats, 0.29 * 100 is less than 29."""
    total = sum(length_of(part) or 0 for part in parts)
    return int(fractions.Fraction(str(share)) * total), total


def dataset_around(parts: list[Any]) -> Any:
    """The dataset of the loader that is loading from these parts, if there is one."""
    if worker := _torch_internals.worker_info():
        whole = worker.dataset
    else:
        fetched = (_torch_internals.batch_being_fetched(frame) for frame, _ in traceback.walk_stack(None))
        whole = next(filter(None, fetched), [None])[0]
    return whole if set(map(id, parts)) <= set(map(id, parts_of(whole))) else None
