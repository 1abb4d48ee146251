"""What a state holds of the workers and of the dataset, and which batch it counts as the last."""

import itertools
import os
import random
import time

import numpy as np
import pytest
import torch
from loader_support import Fault, Noisy, Numbers, Padded, flat, lists, outcomes
from resume_support import assert_resumes_anywhere, through_a_file
from torch.utils import data

import isolate


class Counting:
    """It makes a generator on first use, and counts its calls."""

    def __init__(self):
        self.rng, self.calls, self.recent = None, 0, []

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.rng = self.rng or random.Random(3)
        self.calls += 1
        self.recent = [*self.recent[-1:], index]
        return index, self.calls, self.rng.random(), self.recent[0]


class Reseeded(Numbers):
    def __init__(self):
        super().__init__(10)
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.rng = np.random.default_rng(epoch)

    def sample(self, index):
        return index, self.rng.random()


class Logged(Numbers):
    def __init__(self, folder):
        super().__init__(20)
        self.folder = str(folder)

    def sample(self, index):
        os.close(os.open(f"{self.folder}/{index}", os.O_CREAT))
        return index


class SlowFirst(Numbers):
    def __init__(self, gate):
        super().__init__(12)
        self.gate = str(gate)

    def sample(self, index):
        while index == 0 and not os.path.exists(self.gate):
            time.sleep(0.01)
        return index


class NoisyCollate:
    def __init__(self):
        self.rng = torch.Generator().manual_seed(2)

    def __call__(self, samples):
        return samples, torch.rand(2, generator=self.rng)


WAYS = {
    "no workers": {},
    "no workers, each sample alone": {"sample_timeout": 60},
    "three workers": {"num_workers": 3},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "renewed": {"num_workers": 2, "max_calls": 2},
    "renewed without workers": {"max_calls": 4},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dataset", [lambda: Noisy(10), Counting], ids=["noisy", "counting"])
def test_generators_and_attributes_go_on(dataset, way):
    assert_resumes_anywhere(lambda: isolate.DataLoader(dataset(), 2, shuffle=True, **WAYS[way]), every=2)


class CountsBesideNativeCode(Numbers):
    calls = 0

    def sample(self, index):
        self.calls += 1
        return self.calls


@pytest.mark.parametrize("workers", [0, 1])
def test_a_count_that_cannot_be_carried_is_named(workers):
    first, second = (isolate.DataLoader(CountsBesideNativeCode(), 2, num_workers=workers) for _ in "ab")
    next(iter(first))
    with pytest.warns(RuntimeWarning, match=r"CountsBesideNativeCode\.calls has changed"):
        second.load_state_dict(first.state_dict())
        assert len(list(second)) == 5


@pytest.mark.parametrize("workers", [0, 2])
def test_parts_whole_batches_and_collate_fn(workers):
    def make():
        dataset = data.Subset(Padded(12), range(1, 11))
        return isolate.DataLoader(dataset, 3, shuffle=True, num_workers=workers, collate_fn=NoisyCollate())

    assert_resumes_anywhere(make)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_is_seeded_again_for_each_epoch(workers):
    assert_resumes_anywhere(
        lambda: isolate.DataLoader(Reseeded(), 3, num_workers=workers),
        at_epoch=lambda loader, epoch: loader.dataset.set_epoch(epoch),
    )


def test_fresh_workers():
    assert_resumes_anywhere(lambda: isolate.DataLoader(Noisy(8), 2, True, num_workers=1, start="fresh"), 1, every=9)
    forked, fresh = (isolate.DataLoader(Noisy(8), 2, True, num_workers=1, start=way) for way in ("fork", "fresh"))
    batches = iter(forked)
    next(batches)
    fresh.load_state_dict(forked.state_dict())
    assert [batch["noise"].tolist() for batch in fresh] == [batch["noise"].tolist() for batch in batches]


@pytest.mark.parametrize("way", ["no workers", "three workers", "persistent"])
def test_the_same_loader_can_be_set_back(way):
    loader = isolate.DataLoader(Counting(), 2, shuffle=True, **WAYS[way])
    assert_resumes_anywhere(lambda: loader, every=3)


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_batches_are_not_loaded_again_and_prefetched_ones_are(tmp_path, workers):
    first = isolate.DataLoader(Logged(tmp_path), 2, shuffle=True, num_workers=workers)
    seen = flat(itertools.islice(first, 4))
    state = through_a_file(first.state_dict())  # The pass has been left, and its workers are gone.
    (again := tmp_path / "again").mkdir()
    second = isolate.DataLoader(Logged(again), 2, shuffle=True, num_workers=workers)
    second.load_state_dict(state)
    rest = flat(second)
    assert sorted(seen + rest) == list(range(20))
    assert sorted(map(int, os.listdir(again))) == sorted(rest)
    assert len(flat(second)) == 20


@pytest.mark.skipif(not hasattr(data.DataLoader([]), "in_order"), reason="this torch's DataLoader has no in_order=")
def test_batches_that_came_out_of_order_are_neither_lost_nor_repeated(tmp_path):
    first, second = (isolate.DataLoader(SlowFirst(tmp_path / "gate"), num_workers=2, in_order=False) for _ in "ab")
    batches = iter(first)
    seen = flat(itertools.islice(batches, 3))
    state = first.state_dict()
    (tmp_path / "gate").touch()
    second.load_state_dict(state)
    assert 0 not in seen
    assert sorted(seen + flat(second)) == list(range(12))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("fault", ["raise", "segfault"])
def test_a_state_taken_after_an_error_has_that_batch_loaded_again(workers, fault):
    first = isolate.DataLoader(Numbers(8, [4], Fault(fault)), 2, num_workers=workers, start="fork")
    second = isolate.DataLoader(Numbers(8), 2, num_workers=workers)
    batches = iter(first)
    with pytest.raises((KeyError, isolate.CrashError)):
        list(batches)
    second.load_state_dict(first.state_dict())
    assert lists(second) == [[4, 5], [6, 7]]
    assert next(batches).tolist() == [6, 7]  # The trainer has chosen to go on without it.
    second.load_state_dict(first.state_dict())
    assert outcomes(second) == []


def test_a_worker_that_dies_before_or_after_the_state_changes_nothing(tmp_path):
    files = (tmp_path / str(number) for number in itertools.count())

    def make():
        return isolate.DataLoader(Noisy(10, [5], Fault("kill", once=next(files))), 2, True, num_workers=2)

    assert_resumes_anywhere(make, 1)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sampler", [{"shuffle": True}, {"sampler": [*range(89, -1, -1)]}], ids=["torch's", "a list"])
def test_replacements_are_the_same(workers, sampler):
    def make():
        options = {"on_crash": "replace", "avoid": [1, 2, 40, 41, 70, 88, 89]}
        return isolate.DataLoader(Noisy(90), 12, num_workers=workers, **sampler, **options)

    assert_resumes_anywhere(make, 1)


def test_batches_that_lose_all_their_samples_count():
    assert_resumes_anywhere(
        lambda: isolate.DataLoader(Noisy(10), 2, num_workers=2, on_crash="drop", avoid=[2, 3, 8, 9])
    )
