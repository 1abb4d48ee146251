"""The node for a random generator, whose state is sent in either direction whenever it has changed.

Asking the three global generators for their states takes 50 µs, and comparing their memory 0.3 µs. So a change is
noticed by comparing memory, once a trial has shown that this works for the class. The state itself is always read and
set through the generator's public methods.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import pickle
import random
from typing import Any

import numpy as np

from isolate._native import memory_at, probes
from isolate._state.nodes import ATTRIBUTES, KEYS, POLL, REGION, UNBOUND, Node
from isolate._state.rng_adapters import GLOBAL_LEGACY, IS_NUMPY_1, RngAdapter, adapter_for, make_global, state_of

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


def _state_and_parts(adapter: RngAdapter, generator: Any) -> tuple[Any, ...]:
    return pickle.dumps(adapter.get(generator)), *adapter.parts(generator)


class Rng(Node):
    """A bit generator may also be the one behind `np.random.rand()`, after `np.random.set_bit_generator()`. Its node
    then makes the other process's copy the global one there, or the two would draw the same numbers.
    """

    writes_back = True
    cost = 10
    #: The last bit generator that was made the global one at the caller's request, which need not be told of that.
    _made_global: Any = None

    def __init__(self, subject: Any) -> None:
        super().__init__(subject)
        adapter = adapter_for(subject)
        if adapter is None:
            raise TypeError("not a random generator")
        self._adapter = adapter
        #: The sandbox's copy was seeded anew, because another thread's call was drawing from this generator.
        self.has_own_stream = False
        self.was_used = False
        self.probes = [[REGION, id(None), None, b"", self] for _ in range(1 + len(adapter.part_keys))]
        if isinstance(subject, random.Random):
            self.probes.append([KEYS, vars(subject), ("gauss_next",), (None,), self])
        self._state_probe_count = len(self.probes)
        if isinstance(subject, np.random.BitGenerator):
            self.probes.append([ATTRIBUTES, GLOBAL_LEGACY, ("_bit_generator",), (None,), self])
        self._aim_probes()
        self.remember()
        if self.probes[-1][0] == ATTRIBUTES and (subject is GLOBAL_LEGACY._bit_generator or IS_NUMPY_1):
            self._send_with_next_call()  # A pickled copy lacks this.

    def _aim_probes(self) -> None:
        """A View holds the probes, so they are changed in place when a part of the generator has been replaced."""
        subject, adapter = self.subject, self._adapter
        parts = adapter.parts(subject)
        regions = adapter.regions(subject) if _memory_shows_draws(adapter, subject) else []
        self._views = [memory_at(*region) for region in regions]
        for probe, (address, _) in zip(self.probes, regions or [(id(None), 0)] * (1 + len(parts)), strict=False):
            probe[:4] = REGION, address, None, b""
        if not regions:
            self.probes[0][:2] = POLL, functools.partial(_state_and_parts, adapter, subject)
        self._parts = parts  # Held, since the probes read their memory.

    def _send_with_next_call(self) -> None:
        self.probes[-1][3] = (None,)

    def _state_probes(self) -> tuple[list[Any], ...]:
        return tuple(self.probes[: self._state_probe_count])

    def remember(self) -> None:
        if self._parts and self._adapter.parts(self.subject) != self._parts:
            self._aim_probes()
        for probe, view in zip(self.probes, self._views, strict=False):
            probe[3] = view.tobytes()
        for probe in self.probes[len(self._views) :]:
            if probe[0] == POLL:
                probe[3] = probe[1]()
            elif probe[0] != REGION:
                probe[3] = (getattr(self.subject if probe[0] == KEYS else probe[1], probe[2][0], UNBOUND),)

    def delta(self) -> bytes:
        before = self._parts
        self.remember()
        self.has_own_stream = False
        state = self._adapter.get(self.subject)
        if self.subject is GLOBAL_LEGACY._bit_generator:
            state["is_global"] = True
        elif isinstance(self.subject, np.random.RandomState) and self._parts[0] not in (before[0], Rng._made_global):
            state["replaced"] = True
        return pickle.dumps(state)

    def apply(self, delta: bytes) -> None:
        if self._put(pickle.loads(delta)):
            Rng._made_global = self.subject

    def _put(self, state: Any) -> bool:
        """Returns whether the generator has become the global bit generator."""
        self._adapter.put(self.subject, state)
        becomes_global = type(state) is dict and "is_global" in state and make_global(self.subject)
        self.remember()
        return becomes_global

    def report(self) -> bytes | None:
        last = self.probes[-1]
        was_never_global = last[0] == ATTRIBUTES and self.subject not in (*last[3], GLOBAL_LEGACY._bit_generator)
        if was_never_global and not probes.changed(self._state_probes()):
            self.remember()  # One other bit generator has replaced another.
            return None
        return self.delta()

    def apply_report(self, report: bytes) -> None:
        """What has changed here meanwhile is kept, or another thread's draws would be repeated. An inner part may also
        have changed by the report of a generator that shares it, and the rest of this report must then still apply.
        """
        if self.has_own_stream:
            return
        state, changed = pickle.loads(report), {}
        if probes.changed(self._state_probes()):
            parts = itertools.zip_longest((None, *self._adapter.part_keys), self._state_probes())
            changed = {key: probe[3] for key, probe in parts if probes.changed((probe,))}
            now = pickle.loads(state_of(self.subject))
            if None in changed or ("state" in changed and pickle.dumps(now["state"]) != pickle.dumps(state["state"])):
                return
            if "seed_seq" in changed:
                del state["seed_seq"]
        if self._put(state):
            self._send_with_next_call()  # The global generator will be sent as replaced, and this must follow it.
        if "seed_seq" in changed and self._views and self._parts[-1]:
            self._state_probes()[-1][3] = changed["seed_seq"]  # The sandbox has yet to get it.

    @staticmethod
    def is_only_state(report: bytes) -> bool:
        """Whether a later report makes this one needless."""
        return b"replaced" not in report

    def summary(self) -> Any:
        return state_of(self.subject)

    def seed_for(self, salt: int) -> int:
        """A seed that follows from the present state, which is left as it is."""
        return int.from_bytes(hashlib.blake2b(state_of(self.subject) + b"%d" % salt, digest_size=7).digest(), "little")

    def reseed(self, seed: int) -> None:
        self._adapter.seed(self.subject, seed)
        self.remember()
