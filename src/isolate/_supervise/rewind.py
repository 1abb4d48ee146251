"""What a stream shares with its caller: random generators, and the numbers and strings that show on the dataset.

Both have moved on when the stream is resumed. They are put back while its items are made again, and forward after.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

from isolate._native import probes
from isolate._state.nodes import is_scalar
from isolate._state.rng_adapters import global_generators
from isolate._state.rngs import Rng
from isolate._state.snapshot import rngs_of
from isolate._supervise.subsets import unwrap

#: The states of some generators, by their keys in a SharedRngs. For a stream those are places, the global ones first.
RngStates = dict[Any, bytes]

#: Scalars are looked for in this many of the nearest objects, dicts and lists, of at most this many entries.
_MAX_CONTAINERS = 64
_MAX_ENTRIES = 256
_ABSENT = object()

#: In a sandbox that has resumed from a state_dict(): each scalar that this has set, as (its dict, its key, the value
#: before, the value after).
set_by_resume: list[tuple[Any, Any, Any, Any]] = []


class SharedRngs:
    """For a stream or a sampler that may be run again. The caller's draws between two of its steps are not made again,
    so the states after them are noted.
    """

    def __init__(self, rngs: dict[Any, Rng]) -> None:
        self._rngs = rngs
        self._set_by_caller: dict[Any, bytes] = {}
        self.forget(())

    @classmethod
    def of(cls, root: Any) -> SharedRngs:
        return cls(dict(enumerate([*map(Rng, global_generators().values()), *rngs_of(root)])))

    def forget(self, keys: Collection[Any]) -> bool:
        """Stops watching those. Returns whether any are left."""
        self._rngs = {key: rng for key, rng in self._rngs.items() if key not in keys}
        self._keys = {rng: key for key, rng in self._rngs.items()}
        self._probes = tuple(probe for rng in self._keys for probe in rng.probes)
        return bool(self._rngs)

    def states(self) -> RngStates:
        return {key: rng.delta() for key, rng in self._rngs.items()}

    def apply(self, states: RngStates) -> None:
        for key, state in states.items():
            self._rngs[key].apply(state)

    def take_all_as_set_by_caller(self) -> None:
        self._set_by_caller = {rng: rng.delta() for rng in self._keys}

    def before_step(self) -> None:
        for rng in dict.fromkeys(probes.changed(self._probes) or ()):
            self._set_by_caller[rng] = rng.delta()

    def after_step(self) -> RngStates | None:
        """The states that the step began with, of the generators that both it and the caller have drawn from."""
        found = {}
        for rng in probes.changed(self._probes) or ():
            rng.remember()
            if state := self._set_by_caller.pop(rng, None):
                found[self._keys[rng]] = state
        return found or None

    @contextlib.contextmanager
    def rewound(self, states: RngStates) -> Iterator[None]:
        now = self.states()
        # If the dataset has gained a generator since, the places of its generators no longer agree.
        known = len(states) if len(states) == len(now) else len(global_generators())
        self.apply({place: state for place, state in states.items() if place < known})
        yield
        self.apply(now)
        self.take_all_as_set_by_caller()


def own_attributes(dataset: Any) -> dict[Any, Any]:
    """A copy, which is cheap enough to take after every step."""
    return found.copy() if type(found := _container(dataset)) is dict else {}


@contextlib.contextmanager
def scalars_rewound(dataset: Any, changes: dict[str, tuple[Any, Any]]) -> Iterator[None]:
    attributes = _container(dataset) if changes else {}
    attributes.update({name: before for name, (before, _) in changes.items()})
    yield
    attributes.update({name: now for name, (_, now) in changes.items()})


def watch_resume(dataset: Any) -> Callable[[], None]:
    """Returns a function that notes, in `set_by_resume`, the scalars that have been set since."""
    copies = [(container, container.copy()) for container in _containers(dataset) if type(container) is dict]

    def note() -> None:
        set_by_resume[:] = [
            (container, key, before.get(key, _ABSENT), value)
            for container, before in copies
            for key, value in list(container.items())
            if is_scalar(value) and value is not before.get(key, _ABSENT)
        ]

    return note


def hiding_resume(report: Callable[[], Any]) -> Any:
    """Calls `report` as if the dataset had not been resumed. Otherwise a value such as `self.skip`, which only
    load_state_dict() sets, would reach the next sandbox, and cut the next pass short.
    """
    set_by_resume[:] = [entry for entry in set_by_resume if entry[0].get(entry[1], _ABSENT) is entry[3]]
    for container, key, before, _ in set_by_resume:
        if before is _ABSENT:
            del container[key]
        else:
            container[key] = before
    try:
        return report()
    finally:
        for container, key, _, after in set_by_resume:
            container[key] = after


def _containers(dataset: Any) -> list[Any]:
    """The nearest dicts and lists, and the dicts of the nearest objects' attributes."""
    found = [_container(dataset) or ()]
    for container in found:
        for value in list(container.values() if type(container) is dict else container):
            inner = len(found) < _MAX_CONTAINERS and not is_scalar(value) and _container(value)
            if inner and not any(inner is other for other in found):
                found.append(inner)
    return found


def _container(thing: Any) -> Any:
    kind = type(thing := unwrap(thing))
    if kind not in (dict, list):
        try:
            thing = {} if issubclass(kind, type | types.ModuleType) else object.__getattribute__(thing, "__dict__")
        except Exception:
            return None
    return thing if type(thing) in (dict, list) and len(thing) <= _MAX_ENTRIES else None
