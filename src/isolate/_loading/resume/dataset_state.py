"""What samples have changed in the trainer's own dataset, as they do with num_workers=0. It has a Snapshot's form."""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple

from isolate._state import change_log
from isolate._state.carrying import CARRIED, GENERATOR, LOST, PROVEN, SHOWN, Change, generator_in
from isolate._state.nodes import UNBOUND, WHOLE, is_scalar
from isolate._state.rng_adapters import state_of
from isolate._state.rngs import Rng
from isolate._state.snapshot import apply_state, hand_over_root, named_nodes
from isolate._state.targets import target_for
from isolate._state.tracker import StateTracker
from isolate._supervise.subsets import parts_of


class _Changed(NamedTuple):
    """One key that samples have changed."""

    node: Any
    key: Any
    how: int
    #: Its value before that.
    own: Any


class DatasetState:
    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self.root = dataset, collate_fn
        self._tokens = {target_for(part).token for part in (dataset, *parts_of(dataset))}
        #: A change log forgets a change once the trainer's dataset has taken it on.
        self._changed: dict[change_log.Place, _Changed] = {}
        #: By the id() of each part of the dataset: its name, and the part. The generators, by name.
        self._names: dict[int, tuple[str, Any]] = {}
        self._generators: dict[str, Any] = {}
        self._walked_at: Any = None

    def note_changes(self) -> None:
        """Call it after each batch."""
        for log in list(change_log.kept):
            for place, entry in list(log.entries.items()):
                if entry.token in self._tokens and entry.how != LOST:
                    known = self._changed.get(place)
                    if known is None or known.how != entry.how:
                        self._changed[place] = _Changed(entry.node, entry.key, entry.how, (known or entry).own)

    def generators(self, occasion: Any) -> dict[Any, Any]:
        """The trainer may have given the dataset other generators since the last `occasion`."""
        self._find_parts(occasion)
        made = [generator_in(_value_of(one)) for one in self._changed.values() if one.how == GENERATOR]
        return {name: state_of(one) for name, one in self._generators.items() if not any(one is new for new in made)}

    def attributes(self, occasion: Any) -> dict[Any, Any]:
        changes = {place: change for place, one in self._changed.items() if (change := _as_it_is(one))}
        state: dict[Any, Any] = {}
        for log in list(change_log.kept):
            for place, entry in list(log.entries.items()):
                if entry.token in self._tokens and (entry.key is WHOLE or not entry.was_overwritten):
                    changes[place] = entry.how, entry.value, entry.is_named, entry.digest
                    if not log.has_seen_all(entry.token):
                        state[PROVEN] = False
        if changes:
            self._find_parts(occasion)
        for (address, key), change in changes.items():
            if address in self._names:
                state.setdefault(self._names[address][0], {})[key] = change
        return state

    def restore(self, state: dict[Any, Any]) -> None:
        hand_over_root(self.root)
        for one in self._changed.values():
            if one.key is not WHOLE:
                one.node.put(one.key, one.own)
        nodes: dict[str, Any] = named_nodes(self.root)
        self._changed = {
            (id(node.live), key): _Changed(node, key, change[0], UNBOUND if key is WHOLE else node.get(key))
            for name, saved in state.items()
            if isinstance(saved, dict) and name in nodes
            for node in [nodes[name]]
            for key, change in saved.items()
            if change[0] != LOST
        }
        apply_state(nodes, state)
        hand_over_root(self.root)
        self._walked_at = None

    def _find_parts(self, occasion: Any) -> None:
        """A walk takes milliseconds. The sandbox's tracker makes one whenever the trainer has assigned an object."""
        if self._walked_at != (occasion, StateTracker.walks):
            self._walked_at = occasion, StateTracker.walks
            nodes = {name: node for name, node in named_nodes(self.root).items() if isinstance(node.number, int)}
            self._names = {id(node.live): (name, node.live) for name, node in reversed(nodes.items())}
            self._generators = {name: node.subject for name, node in nodes.items() if isinstance(node, Rng)}


def _value_of(changed: _Changed) -> Any:
    return changed.node.copy() if changed.key is WHOLE else changed.node.get(changed.key)


def _as_it_is(changed: _Changed) -> Change | None:
    value = _value_of(changed)
    if value is changed.own:
        return None
    if is_scalar(value) or value is UNBOUND:
        return SHOWN, value, True, None
    if changed.how == SHOWN:  # The trainer has put an object there.
        return None
    try:
        return GENERATOR if generator_in(value) is not None else CARRIED, pickle.dumps(value), True, None
    except Exception:
        return LOST, None, True, None
