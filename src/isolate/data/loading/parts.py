"""Looks through Subset and ConcatDataset, so that reports and options speak of the dataset that holds the sample."""

from __future__ import annotations

import bisect
import inspect
from collections.abc import Mapping
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from isolate.data.function import Sandboxed, unwrap
from isolate.data.options import Options, read_options


def parts_of(dataset: Any) -> list[Any]:
    """The datasets at the bottom, without their proxies, in order and each once."""
    return list({id(layer): layer for layer in map(unwrap, _layers(dataset)) if not _inner(layer)}.values())


def locate(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The part that `dataset[index]` loads from, and the index there."""
    while _inner(dataset := unwrap(dataset)) and hasattr(index, "__index__"):
        if type(dataset) is Subset:
            dataset, index = dataset.dataset, dataset.indices[index]
        else:
            index = index + len(dataset) if index < 0 else index
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            dataset, index = dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0)
    return dataset, index


def loads_whole_batches(dataset: Any) -> bool:
    """Whether it has a __getitems__ that is more than Subset's loop."""
    while type(dataset := unwrap(dataset)) is Subset:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def decorators_of(dataset: Any) -> list[Sandboxed]:
    found: list[Sandboxed] = []
    for layer in _layers(dataset):
        found += getattr(layer, "_isolate_methods", {}).values() if layer is not unwrap(layer) else ()
        for name in ("__getitem__", "__getitems__", "__iter__"):
            if isinstance(method := inspect.getattr_static(type(unwrap(layer)), name, None), Sandboxed):
                found.append(method)
    return found


def loader_options(dataset: Any, given: Mapping[str, Any]) -> Options:
    """What the loader was given, over the options of the dataset's first decorator."""
    decorators = decorators_of(dataset)
    return read_options(given, decorators[0].options if decorators else None, may_drop=True)


def _inner(dataset: Any) -> list[Any]:
    if type(dataset) is Subset:
        return [dataset.dataset]
    return dataset.datasets if type(dataset) is ConcatDataset else []


def _layers(dataset: Any) -> list[Any]:
    return [dataset, *(layer for inner in _inner(unwrap(dataset)) for layer in _layers(inner))]
