"""Random generators, which travel both ways whenever they have moved.

Asking the three global ones for their state takes 50 µs, and comparing their memory 0.3 µs. So that is how a change is
noticed, once a trial has shown that it works for the class. The state itself always goes through public calls.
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

_readable: dict[tuple[type, type], bool] = {}


def _memory_shows_draws(family: RngAdapter, generator: Any) -> bool:
    key = type(generator), type(getattr(generator, "_bit_generator", None))
    if key not in _readable:
        try:
            spare = family.spare(generator)
            images = []
            for draw in (lambda _: None, *family.draws):
                draw(spare)
                images.append(tuple(bytes(memory_at(*region)) for region in family.regions(spare)))
            _readable[key] = len(set(images)) == len(images)
        except Exception:
            _readable[key] = False
    return _readable[key]


class Rng(Node):
    returns = reports = True
    cost = 10

    def __init__(self, subject: Any) -> None:
        super().__init__(subject)
        family = adapter_for(subject)
        if family is None:
            raise TypeError("not a random generator")
        self._family = family
        #: The sandbox was given a stream of its own, because another thread was drawing from this one.
        self.diverged = False
        self.was_used = False
        self._keeps = getattr(subject, "_bit_generator", None)  # Its memory is read, so it must not be freed.
        if _memory_shows_draws(family, subject):
            self._views = [memory_at(*region) for region in family.regions(subject)]
            self.probes = [[REGION, address, None, b"", self] for address, _ in family.regions(subject)]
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
        self.diverged = False
        return pickle.dumps(self._family.get(self.subject))

    def apply(self, delta: bytes) -> None:
        self._family.put(self.subject, pickle.loads(delta))
        self.remember()

    report = delta

    def take(self, report: bytes) -> None:
        # Going back to the sandbox's state would repeat what another thread has drawn meanwhile.
        if not self.diverged and not probes.changed(tuple(self.probes)):
            self.apply(report)

    def outline(self) -> Any:
        return state_of(self.subject)

    def seed_for(self, salt: int) -> int:
        """A seed that follows from the present state, which is left as it is."""
        return int.from_bytes(hashlib.blake2b(state_of(self.subject) + b"%d" % salt, digest_size=7).digest(), "little")

    def reseed(self, seed: int) -> None:
        self._family.seed(self.subject, seed)
        self.remember()
