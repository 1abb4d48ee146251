"""A resumed loader gives the rest of an unbroken run, with any sampler and from any batch."""

import itertools
import random

import pytest
import resume_support as support
import torch
from loader_support import Noisy, Numbers, flat
from resume_support import assert_resumes_anywhere, seed_all, tell_sampler, through_a_file, train
from torch.utils import data

import isolate


def seeded():
    return torch.Generator().manual_seed(4)


SAMPLERS = {
    "in order": lambda: {},
    "shuffle": lambda: {"shuffle": True},
    "shuffle with a generator": lambda: {"shuffle": True, "generator": seeded()},
    "with replacement": lambda: {"sampler": data.RandomSampler(range(10), True, generator=seeded())},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(1, 11), 10)},
    "subset": lambda: {"sampler": data.SubsetRandomSampler(range(1, 10))},
    **{
        kind.__name__: lambda kind=kind: {"sampler": kind()}
        for kind in (
            support.CountsEpochs,
            support.ShufflesInPlace,
            support.OwnGenerator,
            support.LateGenerator,
            support.DrawsAsItGoes,
            support.InChunks,
            support.WithHelper,
            support.Positioned,
            support.Lagging,
            support.OnlyEpoch,
            support.OnlyPosition,
        )
    },
    "eager batches": lambda: {"batch_sampler": support.EagerBatches(), "batch_size": 1},
    "no batches": lambda: {"shuffle": True, "batch_size": None},
}


def fill(record, options, out):
    out.copy_(record["noise"])


def batcher(workers=1, **arguments):
    if "batch_sampler" in arguments:
        del arguments["batch_size"]
    return isolate.Batcher(Noisy(10), fill, shape=4, dtype=torch.float64, num_workers=workers, **arguments)


def test_without_the_state_a_restarted_job_differs():
    def make():
        return isolate.DataLoader(Noisy(10), 3, shuffle=True, num_workers=1)

    seen, checkpoints = train(make(), 1)
    epoch, _, generators = checkpoints[2][1]
    assert train(make(), 1, (epoch, {}, generators))[0][-2:] != seen[-2:]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", SAMPLERS)
def test_dataloader_resumes(name, workers):
    def make():
        prefetch = {"prefetch_factor": 1} if workers else {}
        return isolate.DataLoader(Noisy(10), num_workers=workers, **{"batch_size": 3, **prefetch, **SAMPLERS[name]()})

    assert_resumes_anywhere(make, every=4 if name == "no batches" else 1 + workers)


@pytest.mark.parametrize("name", [name for name in SAMPLERS if "shuffle" not in name and name != "no batches"])
def test_batcher_resumes(name, monkeypatch):
    monkeypatch.setenv("ISOLATE", "off")  # Its batches are the same, and come sooner.
    assert_resumes_anywhere(lambda: batcher(**{"batch_size": 3, **SAMPLERS[name]()}))


@pytest.mark.filterwarnings("error:isolate")
@pytest.mark.parametrize("sampler", ["permutation", "label-uniform"])
def test_batcher_resumes_with_another_number_of_workers(sampler):
    arguments = {"batch_size": 3, "sampler": sampler, "labels": [0, 1] * 5}
    assert_resumes_anywhere(lambda: batcher(1, **arguments), make_again=lambda: batcher(3, **arguments))


@pytest.mark.parametrize("size", [2, 5, 10])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_with_a_state_whose_last_batch_is_full(size, workers):
    assert_resumes_anywhere(
        lambda: isolate.DataLoader(Noisy(10), size, sampler=support.Positioned(), num_workers=workers), 3, every=2
    )


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("has_state", [False, True])
def test_a_sampler_that_is_told_the_epoch(workers, has_state):
    samplers = pytest.importorskip("torchdata.stateful_dataloader.sampler")
    kind = samplers.StatefulDistributedSampler if has_state else data.DistributedSampler

    def make():
        return isolate.DataLoader(Noisy(20), 3, sampler=kind(range(20), 2, 1), num_workers=workers)

    assert_resumes_anywhere(make, at_epoch=tell_sampler)


def test_the_epoch_is_restored_for_a_pass_that_begins_before_it_is_set():
    first, second = (isolate.DataLoader(Numbers(20), 2, sampler=data.DistributedSampler(range(20), 1, 0)) for _ in "ab")
    first.sampler.set_epoch(5)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert flat(second) == flat(batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_endless_sampler(workers):
    assert_resumes_anywhere(
        lambda: isolate.DataLoader(Noisy(10), 2, sampler=support.Endless(), num_workers=workers), steps=8
    )


def test_a_sampler_with_a_state_is_not_run_again():
    def make():
        sampler = support.Positioned()
        sampler.length = 1000
        return isolate.DataLoader(Numbers(1000), 10, sampler=sampler)

    first, second = make(), make()
    batches = iter(first)
    assert len(list(itertools.islice(batches, 90))) == 90
    second.load_state_dict(through_a_file(first.state_dict()))
    assert flat(second) == flat(batches)
    assert len(second.sampler.given) < 200


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_that_follows_the_trainer(workers):
    def run(state=None):
        loader = isolate.DataLoader(Numbers(10), sampler=support.FollowsTheLoss(), num_workers=workers)
        loader.load_state_dict(state or {})
        for batch in loader:
            loader.sampler.state["loss"] += 3 * batch.item() + 1
            yield batch.item(), loader.state_dict()

    steps = list(run())
    for done, (_, state) in enumerate(steps, 1):
        assert [index for index, _ in run(state)] == [index for index, _ in steps[done:]]


def test_a_list_that_the_program_shuffles():
    def make():
        return isolate.DataLoader(Noisy(10), 3, sampler=list(range(10)))

    def shuffle(loader, epoch):
        if not loader.state_dict()["is_in_pass"]:
            random.shuffle(loader.sampler)

    assert_resumes_anywhere(make, at_epoch=shuffle)


def test_a_sampler_that_cannot_be_repeated_is_refused_until_the_state_is_dropped():
    first, second = (isolate.DataLoader(Numbers(10), 5, sampler=support.Unrepeatable()) for _ in "ab")
    assert len(list(itertools.islice(first, 2))) == 2
    second.load_state_dict(first.state_dict())
    for _ in range(2):
        with pytest.raises(ValueError, match="the sampler gives other batches when it is run again"):
            iter(second)
    second.load_state_dict({})
    assert sorted(flat(second)) == list(range(10))


def test_earlier_passes_that_cannot_be_repeated_are_named():
    first, second = (isolate.DataLoader(Numbers(10), 5, sampler=support.WithHelper()) for _ in "ab")
    list(first)
    second.sampler.helper.epochs = 7
    with pytest.warns(RuntimeWarning, match="could not be brought through its earlier passes"):
        second.load_state_dict(first.state_dict())


def test_set_epoch_for_another_epoch_leaves_the_position_out_and_says_so():
    first, second = (isolate.DataLoader(Numbers(20), 2, sampler=data.DistributedSampler(range(20), 1, 0)) for _ in "ab")
    next(iter(first))
    second.load_state_dict(first.state_dict())
    first.sampler.set_epoch(1), second.sampler.set_epoch(1)
    with pytest.warns(RuntimeWarning, match="has asked for another epoch"):
        assert flat(second) == flat(first)


def test_a_resumed_pass_with_nothing_left_is_explained(caplog):
    first, second = (isolate.DataLoader(Numbers(4), 2) for _ in "ab")
    assert len(list(itertools.islice(first, 2))) == 2
    second.load_state_dict(first.state_dict())
    assert (flat(second), flat(second)) == ([], [0, 1, 2, 3])
    assert caplog.text.count("this pass over the loader is empty") == 1


def test_too_many_turns_with_the_trainer_are_named_on_saving_and_on_loading(caplog, monkeypatch):
    monkeypatch.setattr("isolate._loading.resume.sampler_pass._MAX_RNG_BYTES", 10_000)
    with pytest.warns(RuntimeWarning, match="Give the sampler a generator of its own"):
        assert_resumes_anywhere(
            lambda: isolate.DataLoader(Noisy(10), 2, sampler=support.Endless(), num_workers=1), steps=6, every=2
        )
    assert "Give the sampler a generator of its own" in caplog.text


def test_taking_states_changes_no_batch():
    def run(kind):
        seed_all(0)
        loader = kind(Noisy(10), 3, sampler=support.DrawsAsItGoes())
        for batch in loader:
            getattr(loader, "state_dict", dict)()
            yield support.plain(batch)

    assert list(run(isolate.DataLoader)) == list(run(data.DataLoader))
