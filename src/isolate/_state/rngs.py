"""The node for a random generator, whose state is sent in either direction whenever it has changed.

Asking the three global generators for their states takes 50 µs, and comparing their memory 0.3 µs. So a change is
noticed by comparing memory, once a trial has shown that this works for the class. The state itself is always read and
set through the generator's public methods.
"""

from __future__ import annotations

import functools
import hashlib
import pickle
import random
from typing import Any

from isolate._native import memory_at, probes
from isolate._state.nodes import KEYS, POLL, REGION, Node
from isolate._state.rng_adapters import RngAdapter, adapter_for, state_of

_memory_is_usable: dict[tuple[type, type], bool] = {}


def _memory_shows_draws(adapter: RngAdapter, generator: Any) -> bool:
    key = type(generator), type(getattr(generator, "_bit_generator", None))
    if key not in _memory_is_usable:
        try:
            scratch = adapter.new_like(generator)
            images = []
            for draw in (lambda _: None, *adapter.draws):
                draw(scratch)
                images.append(tuple(bytes(memory_at(*region)) for region in adapter.regions(scratch)))
            _memory_is_usable[key] = len(set(images)) == len(images)
        except Exception:
            _memory_is_usable[key] = False
    return _memory_is_usable[key]


class Rng(Node):
    writes_back = has_reports = True
    cost = 10

    def __init__(self, subject: Any) -> None:
        super().__init__(subject)
        adapter = adapter_for(subject)
        if adapter is None:
            raise TypeError("not a random generator")
        self._adapter = adapter
        #: The sandbox's copy was seeded anew, because another thread's call was drawing from this generator.
        self.has_own_stream = False
        self.was_used = False
        self._bit_generator = getattr(subject, "_bit_generator", None)  # Held, since the probes read its memory.
        if _memory_shows_draws(adapter, subject):
            self._views = [memory_at(*region) for region in adapter.regions(subject)]
            self.probes = [[REGION, address, None, b"", self] for address, _ in adapter.regions(subject)]
            if isinstance(subject, random.Random):
                self.probes.append([KEYS, vars(subject), ("gauss_next",), (None,), self])
        else:
            self._views = []
            self.probes = [[POLL, functools.partial(state_of, subject), None, b"", self]]
        self.remember()

    def remember(self) -> None:
        for probe, view in zip(self.probes, self._views, strict=False):
            probe[3] = view.tobytes()
        for probe in self.probes[len(self._views) :]:
            probe[3] = probe[1]() if probe[0] == POLL else (self.subject.gauss_next,)

    def delta(self) -> bytes:
        self.remember()
        self.has_own_stream = False
        return pickle.dumps(self._adapter.get(self.subject))

    def apply(self, delta: bytes) -> None:
        self._adapter.put(self.subject, pickle.loads(delta))
        self.remember()

    report = delta

    def apply_report(self, report: bytes) -> None:
        # Going back to the sandbox's state would repeat what another thread has drawn meanwhile.
        if not self.has_own_stream and not probes.changed(tuple(self.probes)):
            self.apply(report)

    def summary(self) -> Any:
        return state_of(self.subject)

    def seed_for(self, salt: int) -> int:
        """A seed that follows from the present state, which is left as it is."""
        return int.from_bytes(hashlib.blake2b(state_of(self.subject) + b"%d" % salt, digest_size=7).digest(), "little")

    def reseed(self, seed: int) -> None:
        self._adapter.seed(self.subject, seed)
        self.remember()
