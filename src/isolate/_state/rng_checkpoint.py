"""The states of the random generators before a sample, so that the draws of a failed attempt can be undone.

Asking the global generators for their states takes far longer than a small sample. So the bytes that draws change are
copied instead, and become a state only when draws are undone. Any other change has the generator asked after all.
"""

from __future__ import annotations

import contextlib
import copy
from typing import Any, NamedTuple

import numpy as np

from isolate._native import memory_at, probes
from isolate._state.nodes import KEYS, REGION, UNBOUND
from isolate._state.rng_adapters import GLOBAL_LEGACY, RngAdapter, adapter_for, global_generators, make_global, state_of
from isolate._state.rngs import Rng
from isolate._state.snapshot import rngs_of

#: Where in a region of a generator's memory the bytes that draws change begin and end.
Window = tuple[int, int]


class _Layout(NamedTuple):
    """Of one class of generator. Without windows, its memory does not stand for its state."""

    windows: list[Window]
    #: Copies of memory are written only into this generator, never into one of the user's.
    scratch: Any = None

    def state_with(self, adapter: RngAdapter, state: Any, images: list[Any]) -> Any:
        """An earlier state, with the draws that the `images` of its regions show."""
        state = copy.deepcopy(state)  # An adapter may alter it.
        if not self.windows:
            return state
        adapter.put(self.scratch, state)
        for region, image, (start, end) in zip(adapter.regions(self.scratch), images, self.windows, strict=False):
            if end <= min(region[1], len(image)):  # A part may be missing.
                memory_at(*region)[start:end] = image[start:end]
        return adapter.get(self.scratch)


_layouts: dict[tuple[type, type], _Layout] = {}


def _layout_of(adapter: RngAdapter, generator: Any) -> _Layout:
    bits = getattr(generator, "_bit_generator", generator)
    if (key := (type(generator), type(bits))) not in _layouts:
        _layouts[key] = _Layout([])
        # Another library's bit generator may keep pointers among its numbers.
        if not isinstance(bits, np.random.BitGenerator) or type(bits).__module__.startswith("numpy."):
            with contextlib.suppress(Exception):
                _layouts[key] = _try_layout(adapter, generator)
    return _layouts[key]


def _try_layout(adapter: RngAdapter, generator: Any) -> _Layout:
    """Sees which bytes some draws change, and whether those bring another generator into the same state."""
    drawing = adapter.new_like(generator)
    first, images = adapter.get(drawing), []
    for draw in (lambda _: None, *adapter.draws):
        draw(drawing)
        images.append([bytes(memory_at(*region)) for region in adapter.regions(drawing)])
    layout = _Layout([_window(versions) for versions in zip(*images, strict=True)], adapter.new_like(generator))
    layout.state_with(adapter, first, images[-1])
    return layout if state_of(layout.scratch) == state_of(drawing) else _Layout([])


def _window(versions: tuple[bytes, ...]) -> Window:
    """In whole words, since a trial changes only the low bytes of a counter."""
    table = np.array([np.frombuffer(one, np.uint8) for one in versions])
    words = np.flatnonzero((table != table[0]).any(axis=0)) // 8
    return (int(words[0]) * 8, min(int(words[-1] + 1) * 8, table.shape[1])) if len(words) else (0, 0)


class RngCheckpoint:
    """Of the global generators, and those that `root` holds."""

    def __init__(self, root: Any) -> None:
        self._root = root
        #: What each generator has last given when asked. Its probes hold the draws since then. The nodes are its own,
        #: since a Reporter finds changes by what its nodes remember.
        self._states: dict[Rng, tuple[Any, _Layout]] = {}
        self.find_generators()

    def find_generators(self) -> list[str]:
        """Saves all states. Returns the paths of the generators that are new."""
        known = {id(rng.subject) for rng in self._states}
        rngs = [*map(Rng, global_generators().values()), *rngs_of(self._root)]
        self._adapters: dict[Rng, Any] = {rng: adapter_for(rng.subject) for rng in rngs}
        self._probes = tuple(probe for rng in rngs for probe in rng.probes)
        self._states = {}
        self._ask(rngs)
        return [rng.path for rng in rngs if rng.path and id(rng.subject) not in known]

    def save(self) -> None:
        if changed := probes.follow(self._probes):
            self._ask(changed)

    def has_drawn(self) -> bool:
        return bool(probes.changed(self._probes))

    def restore(self) -> None:
        changed = probes.changed(self._probes) or []
        make_global(self._global_bits)
        for rng in dict.fromkeys(changed):
            adapter, (state, layout) = self._adapters[rng], self._states[rng]
            adapter.put(rng.subject, layout.state_with(adapter, state, [probe[3] for probe in rng.probes]))
            for kind, attributes, names, values, _ in rng.probes:
                if kind == KEYS and UNBOUND not in values:  # Python's cached Gaussian
                    attributes.update(zip(names, values, strict=True))
        self._ask(changed)

    def _ask(self, rngs: list[Rng]) -> None:
        self._global_bits = GLOBAL_LEGACY._bit_generator
        for rng in dict.fromkeys(rngs):
            rng.remember()
            adapter = self._adapters[rng]
            layout = _layout_of(adapter, rng.subject) if rng.probes[0][0] == REGION else _Layout([])
            self._states[rng] = adapter.get(rng.subject), layout
            for probe, window in zip(rng.probes, layout.windows, strict=False):
                if 0 < window[1] <= len(probe[3]):
                    probe[2:4] = window, bytearray(probe[3])
