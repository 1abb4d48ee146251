"""`max_failures=`: shares, and which failures are of one sample."""

import random

import numpy as np
import pytest
from bad_files import Counted, Files, flat, missing, name_of, samples
from run_logs import start_new_run

import isolate

torch = pytest.importorskip("torch")
pandas = pytest.importorskip("pandas")
data = torch.utils.data
QUICK = {"start": "fork", "retries": 0}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def boxed(dataset, **options):
    return isolate.sandboxed(dataset, on_crash=missing, **QUICK, **options)


def test_a_share_is_rounded_down():
    dataset = boxed(Files(10, [1, 2, 3]), max_failures=0.29)
    assert [dataset[1], dataset[2]] == [-1, -1]
    for _ in range(2):
        with pytest.raises(isolate.CrashError, match=r"3 samples are bad.*max_failures=0\.29 allows: 2 of 10"):
            dataset[3]
    assert dataset[1] == -1


def shards():
    return [Files(4, [1] * (number < 3), f"shard{number}") for number in range(25)]


LOADERS = {
    "workers": lambda **options: isolate.DataLoader(data.ConcatDataset(shards()), 4, num_workers=1, **options),
    "no workers": lambda **options: isolate.DataLoader(data.ConcatDataset(shards()), 4, **options),
    "wrapped whole": lambda **options: data.DataLoader(isolate.sandboxed(data.ConcatDataset(shards()), **options), 4),
    "wrapped parts": lambda **options: data.DataLoader(
        data.ConcatDataset([isolate.sandboxed(one, **options) for one in shards()]), 4
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_share_is_one_of_all_the_parts(kind):
    assert flat(LOADERS[kind](on_crash=missing, max_failures=0.03, **QUICK)).count(-1) == 3
    with pytest.raises(isolate.CrashError, match="2 of 100"):
        flat(LOADERS[kind](on_crash=missing, max_failures=0.02, **QUICK))


def test_a_share_needs_a_length():
    class Endless:
        def __getitem__(self, index):
            return index

    for make in (lambda: boxed(abs, max_failures=0.1), lambda: boxed(Endless(), max_failures=0.1)):
        with pytest.raises(ValueError, match=r"share of the dataset, but (abs|Endless) has no length"):
            make()


class Ordered(Files):
    def name(self, index):
        return self.files[self.order[index]]


class Table(Files):
    def name(self, index):
        return self.table["file"].iloc[index]


class Hidden(Counted):
    def name(self, index):
        return (index + self.start) % self.length

    def __getitem__(self, index):
        return super().__getitem__(self.name(index) - self.start)


def roll_table(dataset, epoch):
    dataset.table = pandas.DataFrame({"file": np.roll(dataset.files, epoch), "weight": float(epoch)})


SHUFFLES = {
    "list": (Files, lambda dataset, epoch: random.Random(epoch).shuffle(dataset.files), None),
    "described": (Files, lambda dataset, epoch: random.Random(epoch).shuffle(dataset.files), name_of),
    "order": (Ordered, lambda dataset, epoch: setattr(dataset, "order", torch.arange(8).roll(epoch)), None),
    "table": (Table, roll_table, None),
    "no lists": (Hidden, lambda dataset, epoch: setattr(dataset, "start", epoch), name_of),
}


@pytest.mark.parametrize("name", SHUFFLES)
def test_a_bad_file_counts_once_wherever_it_moves(name, caplog):
    kind, shuffle, describe = SHUFFLES[name]
    original = kind(8, [2, 3])
    dataset = boxed(original, max_failures=2, describe=describe)
    for epoch in range(6):
        shuffle(original, epoch)
        assert sorted(samples(dataset)) == [-1, -1, 0, 1, 4, 5, 6, 7]
    assert len(isolate.failures()) == len(caplog.records) == 2


@pytest.mark.parametrize("describe", [None, lambda dataset, index: "a cat"])
@pytest.mark.parametrize("kind", [Files, Counted])
def test_samples_with_equal_labels_count_apart(kind, describe):
    with pytest.raises(isolate.CrashError, match="3 samples are bad"):
        samples(boxed(kind(8, [1, 4, 6]), max_failures=2, describe=describe))


def test_another_bad_file_counts_though_a_shuffle_puts_it_in_the_first_ones_place():
    dataset = boxed(Files(8, [1, 6]), max_failures=1)
    assert dataset[1] == -1
    dataset.files.reverse()
    with pytest.raises(isolate.CrashError, match="2 samples are bad"):
        dataset[1]


def test_a_restarted_job_ends_where_an_unbroken_one_does():
    def job(indices, **options):
        start_new_run()
        dataset = boxed(Files(9, [1, 3, 5, 7]), max_failures=2, **options)
        for index in indices:
            try:
                dataset[index]
            except isolate.CrashError:
                return index

    assert job(range(9)) == 5
    assert (job(range(4)), job(range(4, 9))) == (None, None)
    assert job(range(4), remember="bad") is None
    assert [job(indices, remember="bad") for indices in (range(4, 9), range(2, 9), range(9))] == [5, 5, 5]
