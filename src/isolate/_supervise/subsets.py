"""Looks through proxies, Subset and ConcatDataset to the dataset that holds a sample. It does not import torch.

A subclass of those two may do more than pass an index on, so it counts as one of them only with `subclasses`.
"""

from __future__ import annotations

import bisect
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any


def unwrap(thing: Any) -> Any:
    """The object that `sandboxed(thing)` was called on."""
    return thing.__wrapped__ if hasattr(type(thing), "_isolate_methods") else thing


def is_subset(dataset: Any, subclasses: bool = False) -> bool:
    return _is("Subset", dataset, subclasses)


def inner_datasets(dataset: Any, subclasses: bool = False) -> list[Any]:
    if _is("Subset", dataset, subclasses):
        return [dataset.dataset]
    return dataset.datasets if _is("ConcatDataset", dataset, subclasses) else []


def layers_of(dataset: Any, subclasses: bool = False) -> list[Any]:
    """The dataset and all that it is made of, outermost first, each with its proxy if it has one."""
    layers, pending = [], [dataset]
    while pending:
        layers.append(layer := pending.pop())
        pending += reversed(inner_datasets(unwrap(layer), subclasses))
    return layers


def parts_of(dataset: Any) -> list[Any]:
    """The datasets at the bottom, without their proxies, in order and each once."""
    return list({id(layer): layer for layer in map(unwrap, layers_of(dataset)) if not inner_datasets(layer)}.values())


def trail(dataset: Any, index: Any, subclasses: bool = False) -> Iterator[tuple[Any, Any]]:
    """Each layer that `dataset[index]` goes through, without its proxy, and the index there."""
    yield (dataset := unwrap(dataset)), index
    if not hasattr(index, "__index__"):
        return
    if _is("Subset", dataset, subclasses):
        yield from trail(dataset.dataset, dataset.indices[index], subclasses)
    elif _is("ConcatDataset", dataset, subclasses):
        yield from trail(*part_at(dataset, index + len(dataset) if index < 0 else index), subclasses)


def part_at(concatenated: Any, index: Any) -> tuple[Any, Any]:
    """The part of a ConcatDataset that an index from its start leads to, and the index there."""
    ends = concatenated.cumulative_sizes
    at = bisect.bisect_right(ends, index)
    return concatenated.datasets[at], index - (ends[at - 1] if at else 0)


def locate(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The part that `dataset[index]` loads from, and the index there."""
    return list(trail(dataset, index))[-1]


def inner_indices(dataset: Any, indices: Sequence[Any]) -> Sequence[Any]:
    """The index that `locate` gives for each of these, in a fraction of its time. Raises where that would stop."""
    if _is("Subset", dataset := unwrap(dataset), False):
        return inner_indices(dataset.dataset, list(map(dataset.indices.__getitem__, map(operator.index, indices))))
    if not _is("ConcatDataset", dataset, False):
        return indices
    found = []
    is_plain: dict[type, bool] = {}
    for index in map(operator.index, indices):
        part, inner = part_at(dataset, index + len(dataset) if index < 0 else index)
        if (kind := type(part)) not in is_plain:
            is_plain[kind] = part is unwrap(part) and not inner_datasets(part)
        found.append(inner if is_plain[kind] else inner_indices(part, [inner])[0])
    return found


def indices_in(part: Any, dataset: Any, indices: Any, subclasses: bool = False) -> Iterator[Any]:
    """For those of the dataset's indices that lead to `part`, the index there."""
    return (there for index in indices for layer, there in trail(dataset, index, subclasses) if layer is part)


def _is(name: str, dataset: Any, subclasses: bool) -> bool:
    kind = getattr(sys.modules.get("torch.utils.data"), name, None)
    return kind is not None and (issubclass(type(dataset), kind) if subclasses else type(dataset) is kind)
