"""What a loader takes over from the decorators on its dataset, and on the datasets inside that."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from isolate._calls.datasets import DATASET_METHODS
from isolate._options import Options, takes_dataset
from isolate._state.origins import method_of
from isolate._supervise.subsets import layers_of, parts_of, unwrap


def decorator_options(dataset: Any) -> Options | None:
    """Those of its first decorator, which the loader takes on."""
    return next((options for _, options in _decorated_layers(dataset)), None)


def self_protected(dataset: Any) -> set[int]:
    """The id() of each part whose decorator has other options than the first. It keeps those, and its own sandbox."""
    decorated = list(_decorated_layers(dataset))
    taken_on = [Options(), *(options for _, options in decorated[:1])]
    layers = [layer for layer, options in decorated if options not in taken_on]
    return {id(part) for layer in layers for part in parts_of(layer)}


def avoid_layers(dataset: Any, options: Options) -> list[int]:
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


def set_up_parts(setup: Any, dataset: Any) -> None:
    """Runs setup= as each part's own decorator would."""
    for arguments in [(part,) for part in parts_of(dataset)] if takes_dataset(setup) else [()]:
        setup(*arguments)


def _decorated_layers(dataset: Any) -> Iterator[tuple[Any, Options]]:
    options_of: Any = functools.cache(_options_of_class)  # A ConcatDataset may have thousands of parts of a class.
    for layer in layers_of(dataset):
        if layer is not (inner := unwrap(layer)):
            yield layer, layer._isolate_options
        if options := options_of(type(inner)):
            yield layer, options


def _options_of_class(kind: type) -> Options | None:
    found = (getattr(method_of(kind, name), "options", None) for name in DATASET_METHODS)
    return next((one for one in found if isinstance(one, Options)), None)
