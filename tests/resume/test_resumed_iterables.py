"""A state holds each worker's place in an IterableDataset, and a resumed one is checked."""

import itertools
import os
import random

import pytest
import torch
from loader_support import Fault, Resumable, Stream, flat
from resume_support import assert_resumes_anywhere, through_a_file
from torch.utils import data

import isolate


class Uneven(Stream):
    def share(self):
        info = data.get_worker_info()
        return range(3 + 5 * (info.id if info else 1))


class CountsEpochs(data.IterableDataset):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return (100 * self.epoch + index for index in range(5))


class Buffered(Resumable):
    """Its state leaves out its shuffle buffer."""

    def __iter__(self):
        buffer, rng = [], random.Random(0)
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) == 8:
                yield buffer.pop(rng.randrange(8))
        yield from buffer


class Unrepeatable(data.IterableDataset):
    def __iter__(self):
        return (int.from_bytes(os.urandom(4), "little") for _ in range(10))


class Noted(Resumable):
    def __init__(self, length, file):
        super().__init__(length)
        self.file = str(file)

    def __iter__(self):
        for sample in super().__iter__():
            with open(self.file, "a") as file:
                print(sample, file=file)
            yield sample


WAYS = {"no workers": {}, "two": {"num_workers": 2}, "persistent": {"num_workers": 2, "persistent_workers": True}}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "dataset", [lambda: Stream(11, noisy=True), Uneven, CountsEpochs], ids=["noisy", "uneven", "counts epochs"]
)
def test_without_a_state_dict_it_is_made_again(dataset, way):
    assert_resumes_anywhere(lambda: isolate.DataLoader(dataset(), 2, **WAYS[way]), every=1 + (way == "two"))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", [Resumable, Buffered])
def test_with_a_state_dict_even_a_partial_one(kind, way):
    assert_resumes_anywhere(lambda: isolate.DataLoader(kind(300, noisy=True), 20, **WAYS[way]), every=7)


def test_the_loaders_generator_goes_on():
    assert_resumes_anywhere(
        lambda: isolate.DataLoader(Stream(6, noisy=True), 2, num_workers=1, generator=torch.Generator().manual_seed(1))
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_only_the_overlap_is_loaded_again(tmp_path, workers):
    first, second = (isolate.DataLoader(Noted(1000, tmp_path / name), 10, num_workers=workers) for name in "ab")
    seen = flat(itertools.islice(first, 90))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert seen + flat(second) == list(range(1000))
    assert 600 <= int((tmp_path / "b").read_text().split()[0]) < 900


@pytest.mark.parametrize("workers", [0, 2])
def test_a_crash_after_the_resume_is_survived(tmp_path, workers):
    first = isolate.DataLoader(Stream(20), 2, num_workers=workers)
    second = isolate.DataLoader(Stream(20, [15], Fault(once=tmp_path / "once")), 2, num_workers=workers)
    seen = flat(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert seen + flat(second) == flat(first)
    assert second.stats()["restarts"] == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_one_that_gives_other_samples_is_refused(workers):
    first, second = (isolate.DataLoader(Unrepeatable(), 2, num_workers=workers) for _ in "ab")
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(isolate.SandboxError, match=r"from the loaded state.* it gave other samples than before"):
        list(second)


def test_one_that_is_too_far_from_its_start_is_named_on_saving_and_refused_on_loading(caplog):
    first, second = (isolate.DataLoader(Stream(200_000), 30_000, num_workers=1) for _ in "ab")
    assert len(list(itertools.islice(first, 4))) == 4
    state = first.state_dict()
    assert "will not be able to go on from this loader's state" in caplog.text
    with pytest.raises(ValueError, match=r"it has no state_dict\(\) to go on from, and its start is over 100,000"):
        second.load_state_dict(state)


@pytest.mark.parametrize("shuffles", [False, True])
def test_hugging_faces_streaming(shuffles):
    datasets = pytest.importorskip("datasets")

    def make():
        stream = datasets.Dataset.from_dict({"x": list(range(400))}).to_iterable_dataset(num_shards=4)
        return isolate.DataLoader(stream.shuffle(seed=1, buffer_size=16) if shuffles else stream, 25, num_workers=2)

    assert_resumes_anywhere(make, 1, every=6)
