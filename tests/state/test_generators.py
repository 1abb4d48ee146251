"""Every part of a random generator's state is kept in step, so the draws are the plain dataset's."""

import pickle
import random

import faults
import numpy as np
import pytest
from marks import both_starts, needs

import isolate
from isolate._native import probes
from isolate._state import rng_adapters
from isolate._state.nodes import POLL
from isolate._state.rngs import Rng
from isolate._supervise import recipe

BIT_GENERATORS = [np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64]


@pytest.fixture(autouse=True)
def own_global_bit_generator():
    before = np.random.get_bit_generator()
    yield
    np.random.set_bit_generator(before)


class OwnBits(np.random.PCG64):
    pass


class Congruential(random.Random):
    def seed(self, seed):
        self.last = seed

    def random(self):
        self.last = self.last * 48271 % 2147483647
        return self.last / 2147483647

    def getstate(self):
        return self.last

    def setstate(self, state):
        self.last = state


class Data:
    def __init__(self, make, draw):
        self.held, self.draw = make(), draw

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index < 0:
            faults.library().segfault()
        return self.draw(self.held)


def first_word(sequence):
    return int(sequence.generate_state(1)[0])


def sharing_a_sequence():
    sequence = np.random.SeedSequence(1)
    return sequence, np.random.default_rng(sequence), np.random.Generator(np.random.Philox(sequence))


def sharing_bits():
    bits = np.random.Philox(1)
    return bits, np.random.RandomState(bits)


def torch_generator(subclass=False):
    import torch

    return (type("Own", (torch.Generator,), {}) if subclass else torch.Generator)().manual_seed(1)


def torch_normal(generator):
    import torch

    return [torch.randn(1, generator=generator, dtype=dtype).item() for dtype in (torch.float32, torch.float64)]


HABITS = {
    "control": (lambda: np.random.default_rng(1), lambda rng: rng.random()),
    "half a word": (lambda: np.random.default_rng(1), lambda rng: rng.random(dtype=np.float32)),
    "Generator.spawn": (lambda: np.random.default_rng(1), lambda rng: rng.spawn(2)[1].random()),
    "BitGenerator.spawn": (lambda: np.random.SFC64(1), lambda bits: bits.spawn(1)[0].random_raw()),
    "seed_seq.spawn": (lambda: np.random.MT19937(1), lambda bits: first_word(bits.seed_seq.spawn(1)[0])),
    "SeedSequence": (lambda: np.random.SeedSequence(1), lambda sequence: first_word(sequence.spawn(1)[0])),
    "an array as entropy": (
        lambda: np.random.SeedSequence(np.arange(5), spawn_key=(2,), pool_size=8),
        lambda sequence: first_word(sequence.spawn(1)[0]),
    ),
    "a shared SeedSequence": (
        sharing_a_sequence,
        lambda held: (first_word(held[0].spawn(1)[0]), held[1].random(), held[2].random()),
    ),
    "a shared bit generator": (sharing_bits, lambda held: (held[0].random_raw(), held[1].standard_normal())),
    "RandomState's Gaussian": (lambda: np.random.RandomState(1), lambda rng: rng.standard_normal()),
    "Random's Gaussian": (lambda: random.Random(1), lambda rng: rng.gauss(0, 1)),
    "a subclass of Random": (lambda: Congruential(1), lambda rng: rng.gauss(0, 1)),
    "the global one's children": (
        lambda: np.random.set_bit_generator(np.random.PCG64(1)),
        lambda _: np.random.get_bit_generator().spawn(1)[0].random_raw(),
    ),
}


def draws(data, dataset, with_crash):
    """Draws by the dataset and by its caller, in turns."""
    found = []
    for turn in range(3):
        found += [dataset[0], dataset[1], data.draw(data.held), dataset[2]]
        if with_crash and turn == 0:
            with pytest.raises(isolate.CrashError):
                dataset[-1]
    return found


def assert_same_draws(make, draw, start):
    plain = Data(make, draw)
    expected = draws(plain, plain, with_crash=False)
    data = Data(make, draw)
    assert draws(data, isolate.sandboxed(data, start=start, retries=0), with_crash=True) == expected


@pytest.mark.parametrize("habit", HABITS)
def test_the_draws_are_the_plain_datasets(habit):
    assert_same_draws(*HABITS[habit], "fork")


def test_the_draws_are_the_same_in_a_fresh_interpreter():
    # The subclass does not unpickle, and NumPy 1 pickles a copy of its bit generator with each RandomState.
    left_out = ["a subclass of Random", *["a shared bit generator"] * np.__version__.startswith("1.")]
    habits = [habit for name, habit in HABITS.items() if name not in left_out]
    assert_same_draws(
        lambda: [make() for make, _ in habits],
        lambda held: [draw(one) for (_, draw), one in zip(habits, held, strict=True)],
        "fresh",
    )


@needs("torch")
@pytest.mark.parametrize("subclass", [False, True])
def test_torchs_cached_gaussians(subclass):
    assert_same_draws(lambda: torch_generator(subclass), torch_normal, "fork")


def replace_and_draw(kind):
    if kind:
        np.random.set_bit_generator(kind(7))
    return np.random.standard_normal(), type(np.random.get_bit_generator()).__name__


@both_starts
@pytest.mark.parametrize("replaced_by", ["caller", "sandbox"])
def test_a_replaced_bit_generator(start, replaced_by):
    def run(call):
        np.random.set_bit_generator(np.random.MT19937(0))
        found, earlier = [call(None)], []
        for kind in [*BIT_GENERATORS, np.random.SFC64, OwnBits, np.random.MT19937]:
            earlier.append(np.random.get_bit_generator())
            found.append((call if replaced_by == "sandbox" else replace_and_draw)(kind))
            found += [call(None), call(None), np.random.rand(), call(None)]
        return found, [bits.random_raw() for bits in earlier]

    assert run(isolate.sandboxed(replace_and_draw, start=start, retries=0)) == run(replace_and_draw)


class SharesWithGlobal:
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def __getitem__(self, shares):
        if shares:
            np.random.set_bit_generator(self.rng.bit_generator)
        return np.random.standard_normal(), self.rng.random()


@both_starts
@pytest.mark.parametrize("when", ["never", "before the start", "later", "with a new generator", "in the sandbox"])
def test_the_datasets_bit_generator_becomes_the_global_one(start, when):
    def run(wrap):
        np.random.set_bit_generator(np.random.PCG64(0))
        data = SharesWithGlobal()
        if when == "before the start":
            np.random.set_bit_generator(data.rng.bit_generator)
        dataset = wrap(data)
        found = [dataset[False]]
        if when == "with a new generator":
            data.rng = np.random.default_rng(2)
        if when in ("later", "with a new generator"):
            np.random.set_bit_generator(data.rng.bit_generator)
        found += [dataset[when == "in the sandbox"], dataset[False], dataset[False], data[False], dataset[False]]
        found.append(np.random.get_bit_generator() is data.rng.bit_generator)
        np.random.set_bit_generator(np.random.PCG64(3))
        return [*found, dataset[False], dataset[False], data[False]]

    assert run(lambda data: isolate.sandboxed(data, start=start, retries=0)) == run(lambda data: data)


@pytest.mark.parametrize("kind", BIT_GENERATORS)
def test_changes_are_noticed_without_asking_for_the_state(kind):
    np.random.set_bit_generator(np.random.MT19937(0))
    node = Rng(rng_adapters.global_generators()["numpy"])
    held = tuple(node.probes)
    for change in (
        lambda: np.random.set_bit_generator(kind(0)),
        np.random.rand,
        lambda: np.random.get_bit_generator().spawn(1),
        lambda: np.random.seed(1),
    ):
        assert not probes.changed(held)
        change()
        assert probes.changed(held)
        node.remember()
    assert POLL not in [probe[0] for probe in held]


def test_preserving_the_global_states_brings_back_the_same_bit_generator():
    np.random.set_bit_generator(bits := np.random.PCG64(1))
    with rng_adapters.preserving_global_states():
        bits.spawn(1)
        np.random.rand()
        np.random.set_bit_generator(np.random.MT19937(2))
    assert np.random.get_bit_generator() is bits
    assert bits.state == np.random.PCG64(1).state and bits.seed_seq.n_children_spawned == 0


@pytest.mark.parametrize("entropy", [1, 2**127, list(range(1000))])
@pytest.mark.parametrize("kind", BIT_GENERATORS)
def test_a_report_brings_back_the_bit_generator(kind, entropy):
    np.random.set_bit_generator(kind(entropy))
    stored = recipe._encode_states(rng_adapters.global_states())
    expected = np.random.rand()
    np.random.set_bit_generator(np.random.MT19937(0))
    rng_adapters.set_global_states(recipe.decode_states(stored))
    assert np.random.rand() == expected


def test_states_stored_without_a_seed_sequence_still_load():
    bits = np.random.PCG64(1)
    rng_adapters.adapter_for(bits).put(bits, np.random.PCG64(2).state)
    assert bits.state == np.random.PCG64(2).state and bits.seed_seq.entropy == 1
    state = np.random.RandomState(3).get_state(legacy=False)
    state["state"]["key"] = state["state"]["key"].tobytes()
    rng_adapters.set_global_states({"numpy": pickle.dumps(state)})
    assert np.random.rand() == np.random.RandomState(3).rand()


def test_a_stream_of_its_own_has_other_children_and_the_same_entropy():
    bits = np.random.PCG64(1)
    node, children = Rng(bits), set()
    saved = node.delta()
    for seed in (10**15, 10**16):
        node.reseed(seed)
        children.add(bits.spawn(1)[0].random_raw())
        assert bits.seed_seq.entropy == 1
    node.apply(saved)
    assert len(children) == 2 and bits.spawn(1)[0].random_raw() == np.random.PCG64(1).spawn(1)[0].random_raw()


class CrashesOnce(Data):
    def __init__(self, make, draw, mark):
        super().__init__(make, draw)
        self.mark = mark

    def __getitem__(self, index):
        if index == 7 and not self.mark.exists():
            self.mark.touch()
            index = -1
        return super().__getitem__(index)


@needs("torch")
@pytest.mark.parametrize("habit", ["control", "Generator.spawn", "SeedSequence", "the global one's children"])
def test_a_workers_successor_goes_on_with_the_draws(tmp_path, habit):
    plain = Data(*HABITS[habit])
    expected = [plain[index] for index in range(12)]
    data = CrashesOnce(*HABITS[habit], tmp_path / "crashed")
    loader = isolate.DataLoader(data, batch_size=2, num_workers=1, collate_fn=list)
    assert [draw for batch in loader for draw in batch] == expected and data.mark.exists()
