"""Applies what `avoid=` has been given to one dataset, and to the datasets that it is made of."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import weakref
from collections.abc import Sequence
from typing import Any

from isolate._diagnosis.failure import Failure
from isolate._diagnosis.text import plain
from isolate._state.targets import Target, target_for
from isolate._supervise import records
from isolate._supervise.avoid_list import AvoidList
from isolate._supervise.bad_entry import Entry
from isolate._supervise.fingerprint import Describe, description_of, index_key, index_keys, length_of
from isolate._supervise.run_log import run_log, warn_once
from isolate._supervise.same_record import GIVE_DESCRIBE, View
from isolate._supervise.subsets import inner_datasets, layers_of, locate, trail, unwrap

Listed = tuple[Failure, Entry | None]
#: By list and layer, the failures that were of that layer when it was first looked at.
_matched: weakref.WeakKeyDictionary[AvoidList, weakref.WeakKeyDictionary[Target, list[Listed]]]
_matched = weakref.WeakKeyDictionary()


class Avoided:
    """`places` are those that `layers_for` has given. Each entry is compared with its record whenever it comes up."""

    def __init__(
        self, avoid: AvoidList, dataset: Any, places: list[int], describe: Describe, is_loader: bool = False
    ) -> None:
        self._avoid = avoid
        views = _views_of(dataset, describe, is_loader)
        layers = [view.dataset for view in views]
        # Plain indices count in the outermost layers only. Failures that come with them may be of inner ones.
        inner = {id(unwrap(one)) for place in places for one in layers_of(layers[place])[1:]} if avoid.failures else ()
        self._listed = {id(layers[place]) for place in places if id(layers[place]) not in inner}
        #: By sample, the layer that it was first found in.
        self._owners = {_sample_of(*one): id(layers[at]) for at in places for one in _failures_of(avoid, views[at])}
        self._failures: dict[int, dict[Any, list[Listed]]] = {id(layers[place]): {} for place in places}
        #: The same by description, for a layer that has `describe=`.
        self._described: dict[int, dict[str | None, list[Listed]]] = {}
        self._views = {id(view.dataset): view for view in views}
        for place in places:
            for failure, entry in _candidates(avoid, views[place]):
                key = entry.index if entry else index_key(failure.index)
                self._failures[id(layers[place])].setdefault(key, []).append((failure, entry))
                if entry and views[place].describe and failure.description and failure.target == entry.dataset:
                    described = self._described.setdefault(id(layers[place]), {})
                    described.setdefault(failure.description, []).append((failure, entry))
        self._has_parts = len(layers) > 1
        #: The types of index that the list has been checked against.
        self._checked: set[type] = set()

    def may_list_any(self, indices: Sequence[Any]) -> bool:
        """False if `failure_at` would give None for each of them, and have nothing to check."""
        if self._has_parts or self._described or (self._listed and not self._checked.issuperset(map(type, indices))):
            return True
        tables: list[dict[Any, Any]] = [self._avoid.samples, *self._failures.values()]
        return not all(table.keys().isdisjoint(index_keys(indices)) for table in tables)

    def failure_at(self, dataset: Any, index: Any, policy: str) -> Failure | None:
        steps = [(unwrap(dataset), index)]
        if self._has_parts:
            with contextlib.suppress(Exception):  # The dataset will refuse the index itself.
                steps = list(trail(dataset, index))
        for layer, there in steps:
            if id(layer) in self._failures and (failure := self._in_layer(layer, there)):
                remark = f"it was not loaded, because it is listed in {self._avoid.source}"
                return dataclasses.replace(failure, remarks=(remark,), policy=policy)
        return None

    def _in_layer(self, layer: Any, index: Any) -> Failure | None:
        avoid, key = self._avoid, index if type(index) is int else index_key(index)
        listed = self._failures[id(layer)].get(key, [])
        if id(layer) in self._listed:
            if type(index) not in self._checked:
                _check_kind_of_index(avoid, layer, index)
                self._checked.add(type(index))
            if key in avoid.samples:
                failure, mark = avoid.samples[key]
                if failure is None:
                    return Failure(cause="listed", target=type(layer).__name__, index=index)
                listed = [(dataclasses.replace(failure, recipe={**failure.recipe, "record": mark}), None)]
        describe, doubts = self._views[id(layer)].describe, []
        described = self._described.get(id(layer), {})
        moved = described.get(description_of(describe, layer, index), []) if described else []
        if not (listed or moved):
            return None
        view = View(layer, describe)
        for failure, entry in listed:
            if not (reason := view.other_record(failure, entry)):
                return dataclasses.replace(failure, target=view.name, index=index)
            doubts.append((failure, entry, reason))
        for failure, entry in moved:
            if self._can_follow(entry, view):
                return dataclasses.replace(failure, target=view.name, index=index)
        for failure, entry, reason in doubts:
            owner = self._owners.get(sample := _sample_of(failure, entry))
            # If it was never found, `layers_for` may have said so already.
            fact = "avoids no more" if owner else "avoids less", view.name, avoid.source
            if owner in (None, id(layer)) and not run_log().knows(*fact) and not self._is_elsewhere(sample, view):
                warn_once(fact, plain(f"a sample in {avoid.source} is not avoided: {reason}", 900))
        return None

    def _can_follow(self, entry: Entry | None, view: View) -> bool:
        """The first view keeps what it has read of all the records, which a shuffle leaves true."""
        return entry is not None and self._views[id(view.dataset)].has_described(entry)

    def _is_elsewhere(self, sample: Any, view: View) -> bool:
        """Whether the sample will be avoided at another index."""
        listed = (one for some in self._failures[id(view.dataset)].values() for one in some)
        same = (one for one in listed if _sample_of(*one) == sample)
        return any(not view.other_record(*one) or self._can_follow(one[1], view) for one in same)


def layers_for(
    avoid: AvoidList, dataset: Any, describe: Describe, is_loader: bool = False, is_strict: bool = False
) -> list[int]:
    """The places in `layers_of(dataset)` of the layers that the list is for. Raises ValueError if it does not fit.

    Unless it `is_strict`, the list was given to a class, and may be meant for another of its instances.
    A loader's `describe` takes the parts, and any other takes the dataset itself.
    """
    layers = _views_of(dataset, describe, is_loader)
    if avoid.target is not None:
        places = _scanned(avoid, layers)
        _say_if_on_trust(avoid, layers[places[0]])
        return places
    if avoid.given and not avoid.given.keys:
        _check_numbers(avoid, layers[0].dataset, is_strict)
    places = _places_of_failures(avoid, layers, is_strict) if avoid.failures else []
    return sorted({0, *places}) if avoid.is_plain else places


def _views_of(dataset: Any, describe: Describe, is_loader: bool) -> list[View]:
    return [
        View(layer, describe if (not inner_datasets(layer) if is_loader else not place) else None)
        for place, layer in enumerate(map(unwrap, layers_of(dataset)))
    ]


def _sample_of(failure: Failure, entry: Entry | None) -> Any:
    return entry.sample if entry else id(failure)


def _candidates(avoid: AvoidList, layer: View) -> list[Listed]:
    """The failures of datasets like this one. A later epoch may put the record of any of them at its index."""
    return [one for group in _groups(avoid) if not layer.other_dataset(*group[0]) for one in group]


def _failures_of(avoid: AvoidList, layer: View) -> list[Listed]:
    if not avoid.failures:
        return []
    known, target = _matched.setdefault(avoid, weakref.WeakKeyDictionary()), target_for(layer.dataset)
    if target not in known:
        known[target] = [one for one in _candidates(avoid, layer) if not layer.other_record(*one)]
    return known[target]


@functools.lru_cache(maxsize=1)
def _groups(avoid: AvoidList) -> list[list[Listed]]:
    """The failures by dataset, since a ConcatDataset may have thousands of parts to compare them with."""
    groups: dict[str, list[Listed]] = {}
    for failure in avoid.failures:
        entry, recipe = Entry.in_failure(failure), failure.recipe
        facts = (entry.dataset, entry.length, entry.settings) if entry else (failure.target, recipe.get("length"))
        groups.setdefault(repr((facts, recipe.get("paths"))), []).append((failure, entry))
    return list(groups.values())


def _places_of_failures(avoid: AvoidList, layers: list[View], is_strict: bool) -> list[int]:
    places = []
    takers: dict[Any, Any] = {}
    for place, layer in enumerate(layers):
        places += [place] * bool(_candidates(avoid, layer))
        for failure, entry in _failures_of(avoid, layer):
            if takers.setdefault(_sample_of(failure, entry), layer.dataset) is not layer.dataset and not entry:
                raise ValueError(f"{failure.label} in {avoid.source} {_FITS_SEVERAL}")
    for layer in layers:  # A described sample is followed to another index.
        for _, entry in _candidates(avoid, layer) if layer.describe else ():
            if entry and entry.sample not in takers and layer.has_described(entry):
                takers[entry.sample] = layer.dataset
    # Failures of other datasets are to be expected. One that seems to be of this dataset is not left out in silence.
    reasons = []
    for group in _groups(avoid):
        left = [one for one in group if _sample_of(*one) not in takers]
        alike = [layer for layer in layers if left and not layer.other_dataset(*group[0])]
        reasons += [alike[0].other_record(*pair) for pair in left] if alike else []
    name = layers[0].name
    if not takers:
        reason = [*reasons, layers[-1].other_dataset(*_groups(avoid)[0][0])][0]
        if avoid.is_picked and is_strict:
            raise ValueError(
                f"{avoid.source} belongs to another dataset: {reason}. Pass indices, or scan this dataset."
            )
        warn_once(
            ("avoids less", name, avoid.source), plain(f"{avoid.source} has no sample of this {name}: {reason}", 900)
        )
    elif reasons:
        text = f"{len(reasons)} of the samples in {avoid.source} are not avoided in this {name}: {reasons[0]}"
        warn_once(
            ("avoids less", name, avoid.source), plain(f"{text}. That is right if they are of another split.", 900)
        )
    return places


_FITS_SEVERAL = "fits several parts of the dataset. Give it to the part that it is for, with isolate.sandboxed."


def _scanned(avoid: AvoidList, layers: list[View]) -> list[int]:
    refusals, found = [], []
    for place, layer in enumerate(layers):
        try:
            avoid.check_belongs_to(layer.dataset, layer.describe)
        except ValueError as refusal:
            refusals.append(refusal)
        else:
            found.append(place)
    if not found:
        raise refusals[-1]
    if found[0] == 0 or not avoid.samples or len({id(layers[place].dataset) for place in found}) == 1:
        return [0] if found[0] == 0 else found
    found = [place for place in found if layers[place].settings == avoid.settings] or found
    if same := [place for place in found if avoid.state and layers[place].state == avoid.state]:
        return same
    parts = list({id(layers[place].dataset): layers[place] for place in found}.values())
    values = records.values_at(records.columns_of(parts[0].dataset), next(iter(avoid.samples))).values()
    if len(parts) > 1 and not (records.names_in(values) and all(one.settings == parts[0].settings for one in parts)):
        raise ValueError(f"the list {avoid.source} {_FITS_SEVERAL}")
    return found


def _say_if_on_trust(avoid: AvoidList, layer: View) -> None:
    """A scan is applied to a dataset that has no names, since it is run for that purpose."""
    for key, (failure, _) in list(avoid.samples.items())[:1]:
        if not failure or "lists" not in failure.recipe or (layer.describe and failure.description):
            return
        part, inner = locate(layer.dataset, key)
        if records.names_in(records.values_at(records.columns_of(part), index_key(inner)).values()):
            return
        if not (avoid.state and avoid.state == layer.state) and run_log().learn("on trust", layer.name, avoid.source):
            text = f"the indices in {avoid.source} are taken on trust, so this {layer.name} must have the scan's order"
            logging.getLogger("isolate").warning("isolate: %s. %s.", plain(text, 900), GIVE_DESCRIBE)


def _check_numbers(avoid: AvoidList, dataset: Any, is_strict: bool) -> None:
    assert avoid.given
    numbers, mask, length = avoid.given.numbers, avoid.given.mask, length_of(dataset)
    name = f"this {type(dataset).__name__}"
    if length is None:
        return
    if mask is not None and mask != length:
        raise ValueError(f"the mask in {avoid.source} has {mask} entries, and {name} has {length} samples")
    if mask is None and len(numbers) == length > 2 and set(numbers) <= {0, 1}:
        raise ValueError(f"{avoid.source} has a 0 or a 1 for each sample. If it is a mask, pass it as True and False.")
    if (highest := max(numbers, default=-1)) >= length and not records.has_key(dataset, highest):
        text = f"{avoid.source} has the index {highest}, and {name} has {length} samples, counted from 0"
        if is_strict:
            raise ValueError(f"{text}. Give each dataset its own indices.")
        warn_once(("avoids beyond", name, highest), plain(text, 900))


def _check_kind_of_index(avoid: AvoidList, dataset: Any, index: Any) -> None:
    """Only the first index shows whether strings in the list are the dataset's keys, or were meant as numbers."""
    given, name = avoid.given, type(dataset).__name__
    if given and given.keys and type(index_key(index)) is int:
        if given.why_not_numbers:
            raise ValueError(
                f"{given.why_not_numbers}, and {name} is indexed by number. Pass the samples' indices, such as "
                "[i for i, file in enumerate(files) if file in bad]."
            )
        _check_numbers(avoid, dataset, is_strict=True)
    elif given and given.numbers and not given.keys and isinstance(index, str | tuple):
        text = f"{avoid.source} has only numbers, and {name} is indexed with {index!r:.100}. Pass a list of its keys."
        warn_once(("avoids no key", name), plain(text, 900))
