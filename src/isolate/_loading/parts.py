"""Looks through Subset and ConcatDataset, so that reports and options speak of the dataset that holds the sample."""

from __future__ import annotations

import bisect
import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from isolate._calls.function import Sandboxed, unwrap
from isolate._options import Options, read_options, takes_dataset
from isolate._state.targets import target_for


def layers_of(dataset: Any) -> list[Any]:
    """The dataset and all that it is made of, outermost first."""
    return [dataset, *(layer for inner in _inner(unwrap(dataset)) for layer in layers_of(inner))]


def parts_of(dataset: Any) -> list[Any]:
    """The datasets at the bottom, without their proxies, in order and each once."""
    return list({id(layer): layer for layer in map(unwrap, layers_of(dataset)) if not _inner(layer)}.values())


def trail(dataset: Any, index: Any) -> Iterator[tuple[Any, Any]]:
    """Each layer that `dataset[index]` goes through, without its proxy, and the index there."""
    yield (dataset := unwrap(dataset)), index
    if type(dataset) is Subset and hasattr(index, "__index__"):
        yield from trail(dataset.dataset, dataset.indices[index])
    elif type(dataset) is ConcatDataset and hasattr(index, "__index__"):
        index = index + len(dataset) if index < 0 else index
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        yield from trail(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))


def locate(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The part that `dataset[index]` loads from, and the index there."""
    return list(trail(dataset, index))[-1]


def loads_whole_batches(dataset: Any) -> bool:
    """Whether it has a __getitems__ that is more than Subset's loop."""
    while type(dataset := unwrap(dataset)) is Subset:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def decorator_options(dataset: Any) -> Options | None:
    """Those of its first decorator, which the loader takes on."""
    return next((options for _, options in _decorated_layers(dataset)), None)


def self_protected(dataset: Any) -> set[int]:
    """The id() of each part whose decorator has other options than the first. It keeps those, and its own sandbox."""
    taken_on = (decorator_options(dataset), Options())
    layers = [layer for layer, options in _decorated_layers(dataset) if options not in taken_on]
    return {id(part) for layer in layers for part in parts_of(layer)}


def loader_options(dataset: Any, given: Mapping[str, Any]) -> Options:
    return read_options(given, decorator_options(dataset), may_drop=True)


def listers_of(dataset: Any, options: Options) -> list[int]:
    """The places in `layers_of(dataset)` of the layers whose indices `avoid=` lists. Raises ValueError for none."""
    if options.avoid is None:
        return []
    layers = [unwrap(layer) for layer in layers_of(dataset)]
    if owners := {id(unwrap(layer)) for layer, theirs in _decorated_layers(dataset) if theirs.avoid is options.avoid}:
        return [place for place, layer in enumerate(layers) if id(layer) in owners]
    refusals, found = [], []
    for place, layer in enumerate(layers):
        try:
            options.avoid.check_belongs_to(layer)
        except ValueError as refusal:
            refusals.append(refusal)
        else:
            found.append(place)
    if not found:
        raise refusals[-1]
    return [0] if found[0] == 0 else found


def name_parts(dataset: Any) -> list[str]:
    """Gives each part a name that all workers know it by."""
    residents = [target_for(part) for part in parts_of(dataset)]
    for target in residents:
        target.lineage = target.lineage or f"{os.getpid()}.{target.token}"
    return [str(target.lineage) for target in residents]


def set_up(setup: Any, dataset: Any) -> None:
    for arguments in [(part,) for part in parts_of(dataset)] if takes_dataset(setup) else [()]:
        setup(*arguments)


def _inner(dataset: Any) -> list[Any]:
    if type(dataset) is Subset:
        return [dataset.dataset]
    return dataset.datasets if type(dataset) is ConcatDataset else []


def _decorated_layers(dataset: Any) -> Iterator[tuple[Any, Options]]:
    for layer in layers_of(dataset):
        if layer is not unwrap(layer):
            yield layer, layer._isolate_options
        names = ("__getitem__", "__getitems__", "__iter__")
        methods = (inspect.getattr_static(type(unwrap(layer)), name, None) for name in names)
        if decorator := next((method for method in methods if isinstance(method, Sandboxed)), None):
            yield layer, decorator.options
