"""Batcher's samplers. Order and draws follow from the seed and the epoch."""

import collections
import random

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from loader_support import draws, flat
from torch.utils import data

import isolate

LABELS = ["rare"] * 2 + ["some"] * 28 + ["most"] * 570
NAMES = ["linear", "permutation", "uniform", "label-uniform", "label-permutation", "label-distribution"]


def drawing(record, options, out):
    return True, [*draws(), options.random()]


def batcher(length, **given):
    batching = {} if "batch_sampler" in given else {"batch_size": 50}
    given = {"shape": (), "seed": 0, "options": np.random.default_rng(0), **batching, **given}
    return isolate.Batcher(range(length), drawing, **given)


def order(source):
    return flat(batch.index for batch in source)


def in_threads(sampler, **given):
    return batcher(len(LABELS), sampler=sampler, labels=LABELS, lock="order-test", **given)


def test_linear_permutation_and_uniform():
    assert order(in_threads("linear")) == order(in_threads(None)) == list(range(600))
    shuffled, drawn = order(in_threads("permutation")), order(in_threads("uniform"))
    assert shuffled != sorted(shuffled) == list(range(600))
    assert len(drawn) == 600
    assert 340 < len(set(drawn)) < 420  # 1 - 1/e of them


def shares(indices):
    return collections.Counter(LABELS[index] for index in indices)


def test_label_uniform_draws_each_label_as_often_and_any_of_its_samples():
    drawn = order(in_threads("label-uniform"))
    assert all(160 < count < 240 for count in shares(drawn).values())
    assert set(drawn) >= {0, 1, 2, 29}


def test_label_permutation_gives_each_label_in_each_round_and_repeats_a_sample_only_after_all_others():
    drawn = order(in_threads("label-permutation"))
    assert all(len(shares(drawn[start : start + 3])) == 3 for start in range(0, 600, 3))
    some = [index for index in drawn if LABELS[index] == "some"]
    assert sorted(some[:28]) == sorted(some[28:56]) == list(range(2, 30))
    assert some[:28] != some[28:56]
    assert len({index for index in drawn if LABELS[index] == "most"}) == 200


@pytest.mark.parametrize("weights", [{"rare": 3, "some": 1, "most": 0}, [0, 3, 1]])
def test_label_distribution_follows_the_weights(weights):
    counts = shares(order(in_threads("label-distribution", weights=weights)))
    assert counts.keys() == {"rare", "some"}
    assert 410 < counts["rare"] < 490


def test_a_replacement_has_a_label_that_may_be_drawn():
    given = {"sampler": "label-distribution", "labels": LABELS, "weights": [0, 1, 0], "avoid": [0]}
    assert set(order(batcher(600, on_crash="replace", **given))) == {1}


class Lazy:
    """It draws from a global generator as it goes."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return ([random.randrange(self.length), np.random.randint(self.length)] for _ in range(40))


def ordering(name, length):
    if name in NAMES:
        weights = {"weights": [1, 2, 3]} if name == "label-distribution" else {}
        return {"sampler": name, "labels": torch.arange(length) % 3, "batch_size": 4, **weights}
    return {
        "random": {"sampler": data.RandomSampler(range(length)), "batch_size": 3},
        "weighted": {"sampler": data.WeightedRandomSampler([1.0] * length, length), "batch_size": 3},
        "distributed": {"sampler": data.DistributedSampler(range(length), 2, 1), "batch_size": 3},
        "lazy": {"batch_sampler": Lazy(length)},
    }[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NAMES, "random", "weighted", "distributed", "lazy"])
@settings(max_examples=2, derandomize=True, database=None, deadline=None, phases=[Phase.generate])
@given(st.integers(12, 30), st.integers(0, 2**70), st.integers(0, 1000))
def test_order_and_draws_depend_on_the_seed_and_epoch_alone(name, length, seed, epoch):
    def run(seed=seed, epoch=epoch, **given):
        source = batcher(length, seed=seed, **ordering(name, length), **given)
        source.set_epoch(epoch)
        seen = [(batch.index.tolist(), batch.extra, draws())[:2] for batch in source]  # The trainer draws too.
        return [indices for indices, _ in seen], [extra for _, extras in seen for extra in extras]

    indices, drawn = run(num_workers=1)
    assert run(num_workers=3, prefetch_factor=1) == (indices, drawn)
    assert run(num_workers=3, lock="order-test")[0] == indices
    assert len({value for extra in drawn for value in extra}) == 4 * len(drawn)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ISOLATE", "off")
        assert run() == (indices, drawn)
        for other_indices, other_drawn in (run(epoch=epoch + 1), run(seed=seed + 1)):
            assert other_drawn != drawn
            assert other_indices != indices or name in ("linear", "distributed")


def test_each_pass_is_the_next_epoch_unless_set_epoch_says_otherwise():
    source = in_threads("permutation")
    first, second = order(source), order(source)
    source.set_epoch(0)
    assert first != second
    assert [order(source), order(source)] == [first, second]


def test_without_a_seed_it_follows_torchs():
    def run(seed):
        torch.manual_seed(seed)
        return order(in_threads("permutation", seed=None))

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize("told", ["nobody", "batcher", "sampler"])
def test_a_distributed_sampler_learns_the_epoch(told):
    sampler, reference = (data.DistributedSampler(range(20), 2, 0) for _ in range(2))
    source, other = batcher(20, sampler=sampler), batcher(20, sampler=reference)
    for epoch in [0, 1, 2] if told == "nobody" else [5, 9, 2]:
        if told != "nobody":
            (source if told == "batcher" else sampler).set_epoch(epoch)
        other.set_epoch(epoch)
        batches = [(batch.index.tolist(), batch.extra) for batch in source]
        assert batches == [(batch.index.tolist(), batch.extra) for batch in other]
        assert batches[0][0] == list(reference)


def test_any_batch_sampler_works():
    batches = [torch.tensor([4, 4]), [], np.array([1]), (0, 2, 3), range(2)]
    source = batcher(5, batch_sampler=batches)
    assert [batch.index.tolist() for batch in source] == [[4, 4], [1], [0, 2, 3], [0, 1]]
    assert len(source) == 5
