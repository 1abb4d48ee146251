"""The states of the random generators before a sample, so that the draws of a failed attempt can be undone."""

from __future__ import annotations

import copy
from typing import Any

from isolate._native import probes
from isolate._state.rng_adapters import GLOBAL_LEGACY, adapter_for, global_generators, make_global
from isolate._state.rngs import Rng
from isolate._state.snapshot import rngs_of


class RngCheckpoint:
    """Of the global generators, and those that `root` holds. Only one that has drawn is asked for its state again."""

    def __init__(self, root: Any) -> None:
        self._root = root
        #: The nodes are its own, since a Reporter finds changes by what its nodes remember.
        self._states: dict[Rng, Any] = {}
        self.find_generators()

    def find_generators(self) -> list[str]:
        """Saves all states. Returns the paths of the generators that are new."""
        known = {id(rng.subject) for rng in self._states}
        rngs = [*map(Rng, global_generators().values()), *rngs_of(self._root)]
        self._adapters: dict[Rng, Any] = {rng: adapter_for(rng.subject) for rng in rngs}
        self._states = {rng: adapter.get(rng.subject) for rng, adapter in self._adapters.items()}
        self._probes = tuple(probe for rng in rngs for probe in rng.probes)
        self._global_bits = GLOBAL_LEGACY._bit_generator
        return [rng.path for rng in rngs if rng.path and id(rng.subject) not in known]

    def save(self) -> None:
        if changed := probes.changed(self._probes):
            self._global_bits = GLOBAL_LEGACY._bit_generator
            for rng in dict.fromkeys(changed):
                rng.remember()
                self._states[rng] = self._adapters[rng].get(rng.subject)

    def has_drawn(self) -> bool:
        return bool(probes.changed(self._probes))

    def restore(self) -> None:
        changed = dict.fromkeys(probes.changed(self._probes) or ())
        make_global(self._global_bits)
        for rng in changed:
            self._adapters[rng].put(rng.subject, copy.deepcopy(self._states[rng]))  # An adapter may alter the state.
        for rng in changed:
            rng.remember()
