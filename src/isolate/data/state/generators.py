"""Random generators, which travel both ways whenever they have moved.

Asking the three global ones for their state takes 50 µs, and comparing their memory 0.3 µs. So that is how a change is
noticed, once a trial has shown that it works for the class. The state itself always goes through public calls.
"""

from __future__ import annotations

import array
import contextlib
import functools
import hashlib
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from isolate._native import memory_at, probes
from isolate.data import torch_internals
from isolate.data.state.nodes import KEYS, POLL, REGION, Node


class _Family(NamedTuple):
    """How to handle one class of generator. Reports store what `get` returns, so `put` must always take that form."""

    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object]
    seed: Callable[[Any, int], object]
    #: (address, size) of the memory that holds its state.
    regions: Callable[[Any], list[tuple[int, int]]]
    #: For the trial: a new one like this, and ways to draw that each must show.
    spare: Callable[[Any], Any]
    draws: tuple[Callable[[Any], object], ...]


def _body(thing: Any) -> tuple[int, int]:
    """An object's memory, after its reference count and type."""
    return id(thing) + object.__basicsize__, type(thing).__basicsize__ - object.__basicsize__


def _get_python(generator: random.Random) -> Any:
    version, words, gaussian = random.Random.getstate(generator)
    return version, array.array("I", words).tobytes(), gaussian


def _put_python(generator: random.Random, state: Any) -> None:
    random.Random.setstate(generator, (state[0], tuple(array.array("I", state[1])), state[2]))


def _get_legacy(generator: Any) -> Any:
    state = generator.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":  # NumPy sets its words one by one, which is far quicker from a list.
        state["state"]["key"] = state["state"]["key"].tobytes()
    return state


def _put_legacy(generator: Any, state: Any) -> None:
    if state["bit_generator"] == "MT19937":
        state["state"]["key"] = np.frombuffer(state["state"]["key"], np.uint32).tolist()
    generator.set_state(state)


def _seed_bits(bits: Any, seed: int) -> None:
    bits.state = type(bits)(seed).state


def _seed_legacy(generator: Any, seed: int) -> None:
    generator.set_state(np.random.RandomState(type(generator._bit_generator)(seed)).get_state(legacy=False))


def _put_torch(generator: Any, state: bytes) -> None:
    torch = sys.modules["torch"]
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _draw_torch(generator: Any) -> object:
    return sys.modules["torch"].randn(1, generator=generator, device="cpu")


_PYTHON = _Family(
    _get_python,
    _put_python,
    random.Random.seed,
    lambda generator: [_body(generator)],
    lambda generator: random.Random(),
    (random.Random.random,) * 2,
)
_BITS = _Family(
    lambda bits: bits.state,
    lambda bits, state: setattr(bits, "state", state),
    _seed_bits,
    lambda bits: [_body(bits)],
    lambda bits: type(bits)(0),
    (lambda bits: np.random.Generator(bits).random(dtype=np.float32),) * 3,
)
_LEGACY = _Family(
    _get_legacy,
    _put_legacy,
    _seed_legacy,
    lambda generator: [_body(generator), _body(generator._bit_generator)],
    lambda generator: np.random.RandomState(type(generator._bit_generator)(0)),
    (np.random.RandomState.standard_normal,) * 3,  # The second only uses up the cached Gaussian.
)
_TORCH = _Family(
    lambda generator: generator.get_state().numpy().tobytes(),
    _put_torch,
    lambda generator, seed: generator.manual_seed(seed),
    lambda generator: [torch_internals.generator_memory(generator)],
    lambda generator: type(generator)(),
    (_draw_torch,) * 3,
)


def family_of(thing: Any) -> _Family | None:
    kind = type(thing)
    if issubclass(kind, random.Random):
        return None if issubclass(kind, random.SystemRandom) else _PYTHON
    if issubclass(kind, np.random.BitGenerator):
        return _BITS
    if issubclass(kind, np.random.RandomState):
        return _LEGACY
    if kind is getattr(sys.modules.get("torch"), "Generator", None) and thing.device.type == "cpu":
        return _TORCH
    return None


_readable: dict[tuple[type, type], bool] = {}


def _memory_shows_draws(family: _Family, generator: Any) -> bool:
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


class Generator(Node):
    returns = reports = True
    cost = 10

    def __init__(self, subject: Any) -> None:
        super().__init__(subject)
        family = family_of(subject)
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
            if family is _PYTHON:
                self.probes.append([KEYS, vars(subject), ("gauss_next",), (None,), self])
        else:
            self._views = []
            self.probes = [[POLL, functools.partial(_state, subject), None, b"", self]]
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
        return _state(self.subject)

    def seed_for(self, salt: int) -> int:
        """A seed that follows from the present state, which is left as it is."""
        return int.from_bytes(hashlib.blake2b(_state(self.subject) + b"%d" % salt, digest_size=7).digest(), "little")

    def reseed(self, seed: int) -> None:
        self._family.seed(self.subject, seed)
        self.remember()


def _state(generator: Any) -> bytes:
    family = family_of(generator)
    assert family
    return pickle.dumps(family.get(generator))


def global_generators() -> dict[str, Any]:
    found = {"random": random.random.__self__, "numpy": np.random.random.__self__}  # type: ignore[attr-defined]
    if torch := torch_internals.loaded():
        found["torch"] = torch.default_generator
    return found


def global_states() -> dict[str, bytes]:
    return {name: _state(generator) for name, generator in global_generators().items()}


def set_global_states(states: dict[str, bytes]) -> None:
    for name, generator in global_generators().items():
        if name in states and (family := family_of(generator)):
            family.put(generator, pickle.loads(states[name]))


@contextlib.contextmanager
def global_states_kept() -> Iterator[None]:
    states = global_states()
    try:
        yield
    finally:
        set_global_states(states)
