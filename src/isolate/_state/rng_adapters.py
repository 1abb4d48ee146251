"""How to read, set and seed each class of random generator, and the global ones."""

from __future__ import annotations

import array
import contextlib
import importlib
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from isolate import _torch_internals

#: NumPy 1 neither pickles a bit generator's SeedSequence, nor has a way to replace it.
IS_NUMPY_1 = np.__version__.startswith("1.")
# `isolate check` replaces the functions that draw, but not those that return a state.
GLOBAL_LEGACY: Any = np.random.get_state.__self__  # type: ignore[attr-defined]


class RngAdapter(NamedTuple):
    """How to handle one class of generator. Report files store what `get` returns, so `put` must take all old forms."""

    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object]
    seed: Callable[[Any, int], object]
    #: (address, size) of the memory that holds its state: first its own, then that of each of its inner parts.
    regions: Callable[[Any], list[tuple[int, int]]]
    #: To test `regions`: a new generator of the same kind, and a series of draws that must each change its memory.
    new_like: Callable[[Any], Any]
    draws: tuple[Callable[[Any], object], ...]
    #: The objects inside it, which can be replaced or shared with other generators, and their keys in its state.
    parts: Callable[[Any], tuple[Any, ...]] = lambda _: ()
    part_keys: tuple[str, ...] = ()


def _object_memory(thing: Any) -> tuple[int, int]:
    """An object's memory, after its reference count and type. None has none."""
    return id(thing) + object.__basicsize__, type(thing).__basicsize__ - object.__basicsize__


def _get_python(generator: random.Random) -> Any:
    version, words, gaussian = random.Random.getstate(generator)
    return version, array.array("I", words).tobytes(), gaussian


def _put_python(generator: random.Random, state: Any) -> None:
    random.Random.setstate(generator, (state[0], tuple(array.array("I", state[1])), state[2]))


def _put_subclass(generator: random.Random, state: Any) -> None:
    if isinstance(state, dict):
        generator.setstate(state["state"])
        vars(generator)["gauss_next"] = state["gauss_next"]
    else:
        _put_python(generator, state)


def _put_sequence(sequence: Any, state: Any) -> None:
    with contextlib.suppress(ValueError):  # Entropy may be an array.
        if sequence.state == state:
            return
    # Its fields are read-only, and others may hold this very object.
    sequence.__setstate__(np.random.SeedSequence(**state).__reduce__()[2])


def _seed_sequence(sequence: Any, seed: int) -> None:
    """Only its next children change. Its entropy is a constant, from which a dataset may derive fixed seeds."""
    _put_sequence(sequence, {**sequence.state, "n_children_spawned": seed % 2**31})


def _sequence_of(bits: Any) -> Any:
    """None after `np.random.seed()` and the like, which leave nothing to spawn from."""
    return sequence if isinstance(sequence := bits.seed_seq, np.random.SeedSequence) else None


def _with_sequence(state: Any, bits: Any) -> Any:
    state["seed_seq"] = (sequence := _sequence_of(bits)) and sequence.state
    return state


def _put_sequence_of(bits: Any, state: Any) -> None:
    if "seed_seq" not in state:
        return
    sequence, wanted = _sequence_of(bits), state["seed_seq"]
    if sequence and wanted:
        _put_sequence(sequence, wanted)
    elif (sequence or wanted) and not IS_NUMPY_1:
        bits.__setstate__((bits.state, wanted and np.random.SeedSequence(**wanted)))


def _put_bits(bits: Any, state: Any) -> None:
    bits.state = state
    _put_sequence_of(bits, state)


def _seed_bits(bits: Any, seed: int) -> None:
    bits.state = type(bits)(seed).state
    if sequence := _sequence_of(bits):
        _seed_sequence(sequence, seed)


def _get_legacy(generator: Any) -> Any:
    state, kind = generator.get_state(legacy=False), type(generator._bit_generator)
    if state["bit_generator"] == "MT19937":  # NumPy sets its words one by one, which is far quicker from a list.
        state["state"]["key"] = state["state"]["key"].tobytes()
    if not kind.__module__.startswith("numpy."):
        state["class"] = kind.__module__, kind.__name__
    return _with_sequence(state, generator._bit_generator)


def _put_legacy(generator: Any, state: Any) -> None:
    """A bit generator that was replaced is replaced here too, since the old one may still be in use."""
    if state["bit_generator"] == "MT19937":
        state["state"]["key"] = np.frombuffer(state["state"]["key"], np.uint32).tolist()
    module, name = state.get("class") or ("numpy.random", state["bit_generator"])
    if state.get("replaced") or type(generator._bit_generator).__name__ != name:
        np.random.RandomState.__init__(generator, _bit_generator_class(module, name)(0))
    generator.set_state(state)
    _put_sequence_of(generator._bit_generator, state)


def _bit_generator_class(module: str, name: str) -> Any:
    with contextlib.suppress(ImportError):
        importlib.import_module(module)
    kinds = [np.random.BitGenerator]
    for kind in kinds:
        if kind.__name__ == name and kind.__module__.startswith(module):
            return kind
        kinds += kind.__subclasses__()
    raise ValueError(f"the bit generator {module}.{name} cannot be found")


def _seed_legacy(generator: Any, seed: int) -> None:
    _seed_bits(generator._bit_generator, seed)
    generator.set_state({**generator._bit_generator.state, "has_gauss": 0, "gauss": 0.0})


def _legacy_parts(generator: Any) -> tuple[Any, ...]:
    return generator._bit_generator, _sequence_of(generator._bit_generator)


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
#: A subclass with a getstate() of its own may keep its state anywhere, so no memory stands for it.
_PYTHON_SUBCLASS = _PYTHON._replace(
    get=lambda generator: {"state": generator.getstate(), "gauss_next": vars(generator).get("gauss_next")},
    put=_put_subclass,
    seed=lambda generator, seed: generator.seed(seed),
    regions=lambda generator: [],
)
_SEQUENCE = RngAdapter(
    lambda sequence: sequence.state,
    _put_sequence,
    _seed_sequence,
    lambda sequence: [_object_memory(sequence)],
    lambda sequence: np.random.SeedSequence(0),
    (lambda sequence: sequence.spawn(1),) * 2,
)
_BITS = RngAdapter(
    lambda bits: _with_sequence(bits.state, bits),
    _put_bits,
    _seed_bits,
    lambda bits: [_object_memory(bits), _object_memory(_sequence_of(bits))],
    lambda bits: type(bits)(0),
    (*(lambda bits: np.random.Generator(bits).random(dtype=np.float32),) * 3, lambda bits: bits.spawn(1)),
    lambda bits: (_sequence_of(bits),),
    ("seed_seq",),
)
_LEGACY = RngAdapter(
    _get_legacy,
    _put_legacy,
    _seed_legacy,
    lambda generator: [_object_memory(part) for part in (generator, *_legacy_parts(generator))],
    lambda generator: np.random.RandomState(type(generator._bit_generator)(0)),
    (np.random.RandomState.standard_normal,) * 3,  # The second draw only uses up the cached Gaussian.
    _legacy_parts,
    ("state", "seed_seq"),
)
_TORCH = RngAdapter(
    lambda generator: generator.get_state().numpy().tobytes(),
    _put_torch,
    lambda generator, seed: generator.manual_seed(seed),
    lambda generator: [_torch_internals.generator_memory(generator)],
    lambda generator: sys.modules["torch"].Generator(),
    (lambda generator: generator.manual_seed(1), *(_draw_torch,) * 3),
)


def adapter_for(thing: Any) -> RngAdapter | None:
    kind = type(thing)
    if issubclass(kind, random.Random):
        if issubclass(kind, random.SystemRandom):
            return None
        if kind.getstate is not random.Random.getstate:
            with contextlib.suppress(Exception):  # It may refuse, as SystemRandom does.
                pickle.dumps(thing.getstate())
                return _PYTHON_SUBCLASS
        return _PYTHON
    if issubclass(kind, np.random.SeedSequence):
        return _SEQUENCE
    if issubclass(kind, np.random.BitGenerator):
        return _BITS
    if issubclass(kind, np.random.RandomState):
        return _LEGACY
    if issubclass(kind, getattr(sys.modules.get("torch"), "Generator", ())) and thing.device.type == "cpu":
        return _TORCH
    return None


def state_of(generator: Any) -> bytes:
    adapter = adapter_for(generator)
    assert adapter
    return pickle.dumps(adapter.get(generator))


def global_generators() -> dict[str, Any]:
    found = {"random": random.getstate.__self__, "numpy": GLOBAL_LEGACY}  # type: ignore[attr-defined]
    if torch := _torch_internals.loaded():
        found["torch"] = torch.default_generator
    return found


def make_global(bits: Any) -> bool:
    """Like `np.random.set_bit_generator()`, but it keeps the cached Gaussian. False if there was nothing to do."""
    if bits is GLOBAL_LEGACY._bit_generator:
        return False
    state = GLOBAL_LEGACY.get_state(legacy=False)
    np.random.RandomState.__init__(GLOBAL_LEGACY, bits)
    GLOBAL_LEGACY.set_state({**bits.state, "has_gauss": state["has_gauss"], "gauss": state["gauss"]})
    return True


def global_states() -> dict[str, bytes]:
    return {name: state_of(generator) for name, generator in global_generators().items()}


def set_global_states(states: dict[str, bytes]) -> None:
    for name, generator in global_generators().items():
        if name in states and (adapter := adapter_for(generator)):
            adapter.put(generator, pickle.loads(states[name]))


@contextlib.contextmanager
def preserving_global_states() -> Iterator[None]:
    rewind = save_states(())
    try:
        yield
    finally:
        rewind()


def save_states(rngs: Sequence[Any]) -> Callable[[], None]:
    """Returns a function that undoes all later draws, from the global generators and from these Rng nodes."""
    own, shared = [rng.delta() for rng in rngs], global_states()
    bits = GLOBAL_LEGACY._bit_generator

    def rewind() -> None:
        make_global(bits)
        set_global_states(shared)
        for rng, state in zip(rngs, own, strict=True):
            rng.apply(state)

    return rewind
