"""What a loader takes over from the decorators on its dataset, and on the datasets inside that."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from isolate._calls.datasets import DATASET_METHODS
from isolate._options import Options, takes_dataset
from isolate._state.origins import method_of
from isolate._supervise.budget import check_share, is_share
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
    """The places in `layers_of(dataset)` of the layers whose indices `avoid=` lists. It also reads `remember=`.

    A loader calls it before it starts workers. Raises ValueError for an option that does not fit the dataset.
    """
    for part in parts_of(dataset) if is_share(options) else ():
        check_share(options, part, type(part).__name__)
    if not (options.avoid or options.remember):
        return []
    # These need the C helper, and a Batcher must import this module on systems without one.
    from isolate._supervise.avoided import layers_for
    from isolate._supervise.known_samples import known_samples

    known_samples(dataset, options).recall()
    if options.avoid is None:
        return []
    owners = [(unwrap(one), theirs) for one, theirs in _decorated_layers(dataset) if theirs.avoid is options.avoid]
    if not owners:
        return layers_for(options.avoid, dataset, options.describe, is_loader=True, is_strict=True)
    listed = set()
    for owner, theirs in owners:
        layers = layers_of(owner)
        listed |= {id(unwrap(layers[place])) for place in layers_for(options.avoid, owner, theirs.describe)}
    return [place for place, layer in enumerate(layers_of(dataset)) if id(unwrap(layer)) in listed]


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
