"""Says in an exception which sample or call has raised it. It runs in the process that has run the sample."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any

from isolate import _torch_internals
from isolate._diagnosis.failure import Failure
from isolate._diagnosis.origin import origin_of
from isolate._diagnosis.text import plain, safe_repr
from isolate._supervise.fingerprint import Describe, description_of, index_key, length_of
from isolate._supervise.subsets import locate, unwrap


def name_sample(error: BaseException, dataset: Any, index: Any, describe: Describe) -> None:
    """The part that holds the sample, and the index there."""
    origin = origin_of(error)
    part, inner = _locate(dataset, index)
    if isinstance(error, IndexError) and type(key := index_key(inner)) is int:
        length = length_of(part)
        origin.may_be_end = length is None or not -length <= key < length
    label = Failure(cause="exception", target=type(part).__name__, index=inner).label
    origin.sample = label if origin.may_be_end else label + _description(describe, part, inner)


def name_batch(error: BaseException, dataset: Any, indices: Sequence[Any], describe: Describe) -> None:
    """For `__getitems__`, whose indices all lie in one part."""
    if len(indices) == 1:
        name_sample(error, dataset, indices[0], describe)
    elif len(indices):
        keys = ", ".join(str(index_key(_locate(dataset, index)[1])) for index in indices)
        origin_of(error).sample = plain(f"the batch {type(_locate(dataset, indices[0])[0]).__name__}[{keys}]", 2000)


def name_call(error: BaseException, dataset: Any, method: str, args: tuple[Any, ...], describe: Describe) -> None:
    index = index_among(args)
    origin_of(error).sample = call_label(dataset, method, args) + _description(describe, dataset, index)


def name_item(error: BaseException, dataset: Any, batch: int, position: int) -> None:
    """For a loader's iterable. Each worker counts its own batches."""
    worker = _torch_internals.worker_info()
    place = f"at item {position} of batch {batch}" + (f" of worker {worker.id}" if worker else "")
    origin_of(error).sample = f"{call_label(unwrap(dataset), '__iter__', ())}, {place}"


def call_label(dataset: Any, method: str, args: tuple[Any, ...]) -> str:
    shown = ", ".join(_brief(argument) for argument in args[:4]) + ", ..." * (len(args) > 4)
    return f"{'' if dataset is None else f'{type(dataset).__name__}.'}{method}({shown})"


def index_among(args: tuple[Any, ...]) -> Any:
    """What stands for an index in a call that is not `__getitem__`."""
    return args[0] if args and isinstance(args[0], int | str) else None


def _locate(dataset: Any, index: Any) -> tuple[Any, Any]:
    try:
        return locate(dataset, index)
    except Exception:  # A Subset or a ConcatDataset has itself refused the index.
        return unwrap(dataset), index


def _description(describe: Describe, dataset: Any, index: Any) -> str:
    description = None if index is None else description_of(describe, dataset, index)
    return f" ({plain(description, 200)})" if description else ""


def _brief(argument: Any) -> str:
    if hasattr(argument, "shape") and hasattr(argument, "dtype") and len(argument.shape):
        return f"<{type(argument).__name__} {'x'.join(map(str, argument.shape))}>"
    return plain(safe_repr(argument) if isinstance(argument, str) else reprlib.repr(argument), 80)
