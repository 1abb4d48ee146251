"""How to read, set and seed each class of random generator, and the global ones."""

from __future__ import annotations

import array
import contextlib
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from isolate import _torch_internals


class RngAdapter(NamedTuple):
    """How to handle one class of generator. Report files store what `get` returns, so that form must never change."""

    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object]
    seed: Callable[[Any, int], object]
    #: (address, size) of the memory that holds its state.
    regions: Callable[[Any], list[tuple[int, int]]]
    #: To test `regions`: a new generator of the same kind, and a series of draws that must each change its memory.
    new_like: Callable[[Any], Any]
    draws: tuple[Callable[[Any], object], ...]


def _object_memory(thing: Any) -> tuple[int, int]:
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


_PYTHON = RngAdapter(
    _get_python,
    _put_python,
    random.Random.seed,
    lambda generator: [_object_memory(generator)],
    lambda generator: random.Random(),
    (random.Random.random,) * 2,
)
_BITS = RngAdapter(
    lambda bits: bits.state,
    lambda bits, state: setattr(bits, "state", state),
    _seed_bits,
    lambda bits: [_object_memory(bits)],
    lambda bits: type(bits)(0),
    (lambda bits: np.random.Generator(bits).random(dtype=np.float32),) * 3,
)
_LEGACY = RngAdapter(
    _get_legacy,
    _put_legacy,
    _seed_legacy,
    lambda generator: [_object_memory(generator), _object_memory(generator._bit_generator)],
    lambda generator: np.random.RandomState(type(generator._bit_generator)(0)),
    (np.random.RandomState.standard_normal,) * 3,  # The second draw only uses up the cached Gaussian.
)
_TORCH = RngAdapter(
    lambda generator: generator.get_state().numpy().tobytes(),
    _put_torch,
    lambda generator, seed: generator.manual_seed(seed),
    lambda generator: [_torch_internals.generator_memory(generator)],
    lambda generator: type(generator)(),
    (_draw_torch,) * 3,
)


def adapter_for(thing: Any) -> RngAdapter | None:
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


def state_of(generator: Any) -> bytes:
    adapter = adapter_for(generator)
    assert adapter
    return pickle.dumps(adapter.get(generator))


def global_generators() -> dict[str, Any]:
    # `isolate check` replaces the functions that draw, but not these two.
    found = {"random": random.getstate.__self__, "numpy": np.random.get_state.__self__}  # type: ignore[attr-defined]
    if torch := _torch_internals.loaded():
        found["torch"] = torch.default_generator
    return found


def global_states() -> dict[str, bytes]:
    return {name: state_of(generator) for name, generator in global_generators().items()}


def set_global_states(states: dict[str, bytes]) -> None:
    for name, generator in global_generators().items():
        if name in states and (adapter := adapter_for(generator)):
            adapter.put(generator, pickle.loads(states[name]))


@contextlib.contextmanager
def preserving_global_states() -> Iterator[None]:
    states = global_states()
    try:
        yield
    finally:
        set_global_states(states)


def save_states(rngs: Sequence[Any]) -> Callable[[], None]:
    """Returns a function that undoes all later draws, from the global generators and from these Rng nodes."""
    own, shared = [rng.delta() for rng in rngs], global_states()

    def rewind() -> None:
        set_global_states(shared)
        for rng, state in zip(rngs, own, strict=True):
            rng.apply(state)

    return rewind
