"""Applies what `avoid=` has been given to one dataset, and to the datasets that it is made of."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

from isolate._diagnosis.failure import Failure
from isolate._diagnosis.text import plain
from isolate._state.targets import Target, target_for
from isolate._supervise import records
from isolate._supervise.avoid_list import AvoidList
from isolate._supervise.bad_entry import Entry
from isolate._supervise.fingerprint import description_of, index_key, length_of, record_mark, sources_of
from isolate._supervise.known_samples import state_of
from isolate._supervise.run_log import warn_once
from isolate._supervise.subsets import inner_datasets, layers_of, trail, unwrap

Describe = Callable[[Any, Any], object] | None
#: By list and layer, the failures that are of that layer, by index. A later epoch's state must not change that.
_matched: weakref.WeakKeyDictionary[AvoidList, weakref.WeakKeyDictionary[Target, dict[Any, list[Failure]]]]
_matched = weakref.WeakKeyDictionary()


class Avoided:
    """`places` are those that `layers_for` has given."""

    def __init__(self, avoid: AvoidList, dataset: Any, places: list[int]) -> None:
        self._avoid = avoid
        layers = [unwrap(layer) for layer in layers_of(dataset)]
        # Plain indices count in the outermost layers only. Failures that come with them may be of inner ones.
        inner = {id(unwrap(one)) for place in places for one in layers_of(layers[place])[1:]} if avoid.failures else ()
        self._listed = {id(layers[place]) for place in places if id(layers[place]) not in inner}
        self._failures = {id(layers[place]): _failures_of(avoid, _Layer(layers[place], None)) for place in places}
        self._has_parts = len(layers) > 1
        #: The types of index that the list has been checked against.
        self._checked: set[type] = set()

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
        if id(layer) in self._listed:
            if type(index) not in self._checked:
                _check_kind_of_index(avoid, layer, index)
                self._checked.add(type(index))
            if key in avoid.samples and (failure := avoid.failure_at(layer, index)):
                return failure
        for failure in self._failures[id(layer)].get(key, ()):
            if _has_record(layer, key, failure):  # A shuffle may have put another one there.
                return dataclasses.replace(failure, target=type(layer).__name__, index=index)
        return None


def layers_for(
    avoid: AvoidList, dataset: Any, describe: Describe, is_loader: bool = False, is_strict: bool = False
) -> list[int]:
    """The places in `layers_of(dataset)` of the layers that the list is for. Raises ValueError if it does not fit.

    Unless it `is_strict`, the list was given to a class, and may be meant for another of its instances.
    A loader's `describe` takes the parts, and any other takes the dataset itself.
    """
    layers = [
        _Layer(layer, describe if (not inner_datasets(layer) if is_loader else not place) else None)
        for place, layer in enumerate(map(unwrap, layers_of(dataset)))
    ]
    if avoid.target is not None:
        return _scanned(avoid, layers)
    if avoid.given and not avoid.given.keys:
        _check_numbers(avoid, layers[0].dataset, is_strict)
    places = _places_of_failures(avoid, layers, is_strict) if avoid.failures else []
    return sorted({0, *places}) if avoid.is_plain else places


class _Layer:
    def __init__(self, dataset: Any, describe: Describe) -> None:
        self.dataset, self.describe = dataset, describe
        self.name, self.length = type(dataset).__name__, length_of(dataset)
        self.classes = {base.__name__ for base in type(dataset).__mro__}

    @functools.cached_property
    def settings(self) -> dict[str, str]:
        return records.settings_of(self.dataset)

    @functools.cached_property
    def state(self) -> str | None:
        return state_of(self.dataset)

    def other_dataset(self, failure: Failure, entry: Entry | None) -> str | None:
        """What shows that the failure is of another dataset."""
        name, length = (entry.dataset, entry.length) if entry else (failure.target, failure.recipe.get("length"))
        if name not in self.classes or length not in (None, self.length):
            return f"{failure.label} is of a {name}{f' of {length}' * bool(length)}, not a {self.name} of {self.length}"
        if entry is None:
            paths = failure.recipe.get("paths")
            return f"{failure.label} had other paths" if paths and paths != sources_of(self.dataset) else None
        if setting := entry.other_setting(self.settings):
            return f"the dataset of {failure.label} had another {setting}"
        return None

    def other_record(self, failure: Failure, entry: Entry | None) -> str | None:
        """Why the failure's index may not mean its sample here."""
        key = entry.index if entry else index_key(failure.index)
        if not _has_record(self.dataset, key, failure):
            return f"the index of {failure.label} holds another record now"
        if self.describe and failure.description and failure.target in self.classes:
            now = description_of(self.describe, self.dataset, failure.index)
            return None if now == failure.description else f"{failure.label} was {failure.description!r}, not {now!r}"
        if entry is None or entry.named or self.state == entry.state:
            return None
        name, holder = target_for(self.dataset).shared_name, failure.recipe["entry"].get("holder")
        if name and str(holder).endswith(f" {name}"):
            return None
        return f"the dataset of {failure.label} had other attributes, and has no names to tell its samples by"


def _failures_of(avoid: AvoidList, layer: _Layer) -> dict[Any, list[Failure]]:
    if not avoid.failures:
        return {}
    known, target = _matched.setdefault(avoid, weakref.WeakKeyDictionary()), target_for(layer.dataset)
    if target not in known:
        found: dict[Any, list[Failure]] = {}
        for group in _groups(avoid):
            for failure, entry in () if layer.other_dataset(*group[0]) else group:
                if not layer.other_record(failure, entry):
                    found.setdefault(entry.index if entry else index_key(failure.index), []).append(failure)
        known[target] = found
    return known[target]


@functools.lru_cache(maxsize=1)
def _groups(avoid: AvoidList) -> list[list[tuple[Failure, Entry | None]]]:
    """The failures by dataset, since a ConcatDataset may have thousands of parts to compare them with."""
    groups: dict[str, list[tuple[Failure, Entry | None]]] = {}
    for failure in avoid.failures:
        entry, recipe = Entry.in_failure(failure), failure.recipe
        facts = (entry.dataset, entry.length, entry.settings) if entry else (failure.target, recipe.get("length"))
        groups.setdefault(repr((facts, recipe.get("paths"))), []).append((failure, entry))
    return list(groups.values())


def _has_record(dataset: Any, key: Any, failure: Failure) -> bool:
    if "entry" in failure.recipe:
        return bool(failure.recipe["entry"]["record"] == records.record_at(dataset, key))
    return "record" not in failure.recipe or failure.recipe["record"] == record_mark(dataset, key)


def _places_of_failures(avoid: AvoidList, layers: list[_Layer], is_strict: bool) -> list[int]:
    places = []
    takers: dict[Any, Any] = {}
    for place, layer in enumerate(layers):
        found = _failures_of(avoid, layer)
        places += [place] * bool(found)
        for failure in (failure for some in found.values() for failure in some):
            taker = takers.setdefault(failure.recipe.get("entry", {}).get("sample") or id(failure), layer.dataset)
            if taker is not layer.dataset and "entry" not in failure.recipe:
                raise ValueError(f"{failure.label} in {avoid.source} {_FITS_SEVERAL}")
    # Failures of other datasets are to be expected. One that seems to be of this dataset is not left out in silence.
    reasons = []
    for group in _groups(avoid):
        left = [(one, entry) for one, entry in group if (entry.sample if entry else id(one)) not in takers]
        alike = [layer for layer in layers if left and not layer.other_dataset(*group[0])]
        reasons += [alike[0].other_record(*pair) for pair in left] if alike else []
    name = layers[0].name
    if not places:
        reason = [*reasons, layers[-1].other_dataset(*_groups(avoid)[0][0])][0]
        if avoid.is_picked and is_strict:
            raise ValueError(
                f"{avoid.source} belongs to another dataset: {reason}. Pass indices, or scan this dataset."
            )
        warn_once(
            ("avoids nothing", name, avoid.source), plain(f"{avoid.source} has no sample of this {name}: {reason}", 900)
        )
    elif reasons:
        text = f"{len(reasons)} of the samples in {avoid.source} are not avoided in this {name}: {reasons[0]}"
        warn_once(
            ("avoids less", name, avoid.source), plain(f"{text}. That is right if they are of another split.", 900)
        )
    return places


_FITS_SEVERAL = "fits several parts of the dataset. Give it to the part that it is for, with isolate.sandboxed."


def _scanned(avoid: AvoidList, layers: list[_Layer]) -> list[int]:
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
