"""Undoing a sample's draws from copies of the generators' memory."""

import random
import types

import numpy as np
import pytest

from isolate._native import address_of, probes
from isolate._state import rng_checkpoint
from isolate._state.nodes import KEYS, REGION
from isolate._state.rng_adapters import global_generators, preserving_global_states, state_of
from isolate._state.rng_checkpoint import RngCheckpoint
from isolate._state.snapshot import rngs_of

torch = pytest.importorskip("torch")
BITS = [np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64]


class Counting(random.Random):
    """Its state is not in its own memory, and it has no `gauss_next`."""

    def __init__(self, count):
        self.count = count

    def random(self):
        self.count += 1
        return self.count % 7 / 7

    def getstate(self):
        return self.count

    def setstate(self, state):
        self.count = state


class ForeignBits(np.random.PCG64):
    pass


class Holder:
    def __init__(self):
        self.python, self.torch = random.Random(1), torch.Generator().manual_seed(2)
        self.new = [np.random.Generator(kind(3)) for kind in BITS]
        self.old = [np.random.RandomState(4), np.random.RandomState(self.new[1].bit_generator)]
        self.sequence = self.new[0].bit_generator.seed_seq

    def draws(self):
        found = [random.random, np.random.rand, np.random.randn, lambda: np.random.rand(700), lambda: torch.rand(700)]
        found += [lambda: random.gauss(0, 1), lambda: self.python.gauss(0, 1), lambda: random.getrandbits(30_000)]
        found += [lambda: torch.randn(()), lambda: torch.randn(3, generator=self.torch), lambda: self.sequence.spawn(1)]
        found += [one.standard_normal for one in (*self.new, *self.old)]
        return found + [lambda one=one: one.random(dtype=np.float32) for one in self.new]

    def other_changes(self, number):
        return [
            lambda: random.seed(number),
            lambda: np.random.seed(number),
            lambda: torch.manual_seed(number),
            lambda: torch.randn((), dtype=torch.float64),
            lambda: np.random.binomial(number + 100, 0.3),
            lambda: np.random.set_bit_generator(BITS[number % 5](number)),
            lambda: self.old[0].seed(number),
            lambda: self.new[3].bit_generator.advance(number << 70),
            lambda: setattr(self.new[1].bit_generator, "state", np.random.PCG64(number).state),
        ]


@pytest.fixture(autouse=True)
def own_draws():
    with preserving_global_states():
        yield


@pytest.mark.parametrize("seed", range(4))
def test_any_series_of_draws_and_seeds_is_undone(seed):
    holder, chooser = Holder(), random.Random(seed)
    holder.counting, holder.foreign = Counting(5), np.random.Generator(ForeignBits(6))
    generators = [*global_generators().values(), *(rng.subject for rng in rngs_of(holder))]
    assert len(generators) >= 15
    checkpoint = RngCheckpoint(holder)

    def sample(number):
        steps = holder.draws() * 3 + [holder.counting.random, holder.foreign.random] + holder.other_changes(number)
        for step in chooser.sample(steps, chooser.randrange(6)):
            step()

    for number in range(600):
        checkpoint.save()
        if chooser.random() < 0.2:
            before = list(map(state_of, generators))
            for _ in range(2):  # as a retry does
                sample(number)
                assert checkpoint.has_drawn() or list(map(state_of, generators)) == before
                checkpoint.restore()
                assert list(map(state_of, generators)) == before
        sample(number)


def test_mere_draws_have_no_generator_asked_for_its_state():
    holder = Holder()
    del holder.old[1]  # Its bits also serve a Generator, whose 32-bit draws change more.
    checkpoint = RngCheckpoint(holder)
    asked = dict(checkpoint._states)
    for draw in holder.draws() * 5 + [lambda: torch.manual_seed(7), lambda: random.seed(7)]:
        draw()
        assert checkpoint.has_drawn()
        checkpoint.save()
        assert not checkpoint.has_drawn()
    assert [rng.path for rng, saved in asked.items() if checkpoint._states[rng] is not saved] == []


def test_memory_that_holds_only_a_part_of_the_state_fails_its_trial():
    adapter, generator = rng_checkpoint.adapter_for(random.Random()), random.Random()
    assert rng_checkpoint._try_layout(adapter, generator).windows
    halved = adapter._replace(regions=lambda one: [(address, size // 2) for address, size in adapter.regions(one)])
    assert not rng_checkpoint._try_layout(halved, generator).windows


def test_a_window_is_copied_and_the_bytes_around_it_are_compared():
    live = bytearray(b"abcdef")
    probe = [REGION, address_of(live), (2, 4), bytearray(live), "owner"]
    live[2:4] = b"XY"
    assert (probes.changed((probe,)), probes.follow((probe,)), probe[3]) == (["owner"], None, live)
    for at in 1, 4:
        live[at] += 1
        assert probes.follow((probe,)) == probes.follow((probe,)) == ["owner"]
        live[at] -= 1


@pytest.mark.parametrize("window", [None, (), (1,), (-1, 2), (3, 2), (0, 7), (0, 1 << 70), ("0", 2), (0, None), [0, 2]])
def test_a_window_that_does_not_fit_is_a_type_error(window):
    live = bytearray(6)
    with pytest.raises(TypeError):
        probes.follow(([REGION, address_of(live), window, bytearray(6), "owner"],))


def test_a_new_value_is_taken_in_but_a_lost_key_is_reported():
    thing = types.SimpleNamespace(name=1.5)
    probe = [KEYS, vars(thing), ("name",), (None,), "owner"]
    assert (probes.follow((probe,)), probe[3]) == (None, (1.5,))
    del thing.name
    assert (probes.follow((probe,)), probe[3]) == (["owner"], (1.5,))
