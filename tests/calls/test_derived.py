"""What a sandboxed dataset derives from itself is sandboxed too, and nothing else is."""

import collections
import copy
import dataclasses
import inspect
import multiprocessing
import os
import pickle
import random
import threading
import weakref

import cloudpickle
import faults
import numpy as np
import pytest
from marks import needs
from sandbox_support import run

import isolate

torch = pytest.importorskip("torch")
data = torch.utils.data
Splits = collections.namedtuple("Splits", "train test")


class Records:
    """A library's dataset that is none of torch's. The record 13 crashes."""

    def __init__(self, values):
        self.values = list(values)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        if isinstance(index, slice):
            return Records(self.values[index])
        if self.values[index] == 13:
            faults.library().segfault()
        return self.values[index], os.getpid()

    def __add__(self, other):
        return type(self)(self.values + other.values)

    def select(self, indices, *, scale=1):
        """Takes some records."""
        return Records(self.values[index] * scale for index in indices)

    def reverse(self):
        self.values.reverse()
        return self

    def give(self, make):
        return make(self)

    @property
    def head(self):
        return self[:2]

    @classmethod
    def of(cls, *values):
        return cls(values)


class Streamed(data.IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (self.source[index] for index in range(len(self.source)))


def values(dataset):
    samples = list(dataset)
    assert os.getpid() not in [pid for _, pid in samples]
    return [value for value, _ in samples]


@pytest.fixture
def records():
    return isolate.sandboxed(Records(range(4)))


def test_methods_properties_slices_and_sums_stay_sandboxed(records):
    assert Records(range(4)).select([1])[0] == (1, os.getpid())
    assert values(records.select([3, 1, 2], scale=2)[1:].select([1, 0])) == [4, 2]
    assert (values(records.head), values(records.head + records[3:])) == ([0, 1], [0, 1, 3])
    assert records.reverse() is records and values(records) == [3, 2, 1, 0]


def test_containers_of_datasets_keep_their_types(records):
    folds = records.give(lambda self: {"folds": [Splits(self[:1], self[1:2])], "seed": 7})
    ((train, test),) = folds["folds"]
    assert (type(folds["folds"][0]), folds["seed"], values(train), values(test)) == (Splits, 7, [0], [1])
    halves = records.give(lambda self: data.random_split(self, [2, 2]))
    assert [(type(half), half.dataset is records) for half in halves] == [(data.Subset, True)] * 2


def test_nothing_else_is_wrapped(records):
    for thing in ([1, 2], {"size": [3]}, torch.ones(2), np.ones(2), "text", iter([1]), len, Records):
        assert records.give(lambda self, thing=thing: thing) is thing
    assert type(records.of(1)) is Records
    for values in (np.ones(4), torch.ones(4), [1.0] * 4):
        assert type(isolate.sandboxed(values)[:2]) is type(values)
    assert type(isolate.sandboxed(np.ones(4)).copy()) is np.ndarray
    assert type(isolate.sandboxed([data.TensorDataset(torch.ones(1))])[0]) is data.TensorDataset
    subset = data.Subset(Records([1]), [0])
    assert isolate.sandboxed(subset).dataset is subset.dataset


def test_a_method_looks_like_the_originals(records):
    method, plain = records.select, Records([]).select
    assert inspect.ismethod(method) and method == records.select and weakref.WeakMethod(method)() == method
    for fact in (inspect.signature, inspect.getdoc, lambda one: one.__name__):
        assert fact(method) == fact(plain)
    for dumps in (pickle.dumps, cloudpickle.dumps):
        assert values(pickle.loads(dumps(method))([2])) == [2]


def test_the_options_follow(new_failures):
    records = isolate.sandboxed(Records([1, 13]), on_crash=lambda failure: (-1, 0), describe=lambda one, at: len(one))
    assert values(records.select([1, 0, 0])) == [-1, 1, 1]
    assert [(failure.index, failure.description) for failure in new_failures()] == [(0, "3")]


def test_a_list_to_avoid_is_not_applied_to_other_records():
    records = isolate.sandboxed(Records([1, 2]), on_crash=lambda failure: (-1, 0), avoid=[0])
    with pytest.warns(RuntimeWarning, match="without avoid=") as caught:
        assert [values(records.select([1, 0])) for _ in range(2)] == [[2, 1]] * 2
    assert len(caught) == 1
    assert values(records.give(lambda self: data.Subset(self, [1, 0]))) == [2, -1]


def test_an_iterable_takes_the_options_that_it_can():
    records = isolate.sandboxed(Records([1, 2]), on_crash="replace", setup=lambda dataset: dataset.reverse())
    with pytest.warns(RuntimeWarning, match='on_crash="raise"'):
        stream = records.give(Streamed)
    assert values(stream) == [2, 1]


class Drawn(Records):
    """Its slices hold a handle, and take a random draw."""

    def __init__(self, values):
        super().__init__(values)
        self.lock, self.rng, self.slices = threading.Lock(), random.Random(0), 0

    def __getitem__(self, index):
        if not isinstance(index, slice):
            return self.values[index] + self.rng.random() + random.random() + self.slices, os.getpid()
        self.slices += 1
        part = copy.copy(self)
        part.values = [value + self.rng.random() + random.random() for value in self.values[index]]
        return part


@pytest.mark.parametrize("make", [lambda values: isolate.sandboxed(Drawn(values)), isolate.sandboxed(Drawn)])
def test_a_slice_need_not_pickle_and_draws_once(make):
    def use(dataset):
        random.seed(0)
        return [dataset[0], dataset[1:][0], dataset[1], dataset[2:][0], dataset[2]]

    assert values(use(make(range(3)))) == [value for value, _ in use(Drawn(range(3)))]


def test_a_slice_that_leaves_a_sandboxed_class_is_told_of():
    with pytest.warns(RuntimeWarning, match="a slice of a sandboxed Records is a plain Records"):
        assert isolate.sandboxed(Records)(range(3))[1:].values == [1, 2]


LIBRARY_PRELUDE = """
        import torch

        def is_protected(sample):
            return int(sample) != os.getpid()
"""


@pytest.mark.slow
@needs("datasets", "pandas")
def test_hugging_face(tmp_path):
    code = """
        import datasets, pandas
        from datasets.distributed import split_dataset_by_node

        def load(rows):
            if 13 in rows["x"]:
                faults.library().segfault()
            return {"x": rows["x"], "pid": [os.getpid()] * len(rows["x"])}

        table = datasets.Dataset.from_dict({"x": list(range(16)), "name": ["a"] * 16})
        plain = table.select(range(8)).with_transform(load)
        for derive in [
            lambda one: one.shuffle(seed=0).select([3, 1]),
            lambda one: one.with_format(None).map(lambda row: {"x": row["x"] + 1}).with_transform(load),
            lambda one: one.filter(lambda row: row["x"] % 2),
            lambda one: one.remove_columns("name").shard(2, 1),
            lambda one: one.train_test_split(0.5, seed=0).shuffle(seed=1)["test"],
            lambda one: split_dataset_by_node(one, 0, 2),
            lambda one: torch.utils.data.random_split(one, [4, 4], torch.Generator())[0],
        ]:
            want, got = list(derive(plain)), list(derive(isolate.sandboxed(plain)))
            assert [row["x"] for row in got] == [row["x"] for row in want]
            assert all(is_protected(row["pid"]) for row in got) and not is_protected(want[0]["pid"])

        proxy = isolate.sandboxed(table, on_crash=lambda failure: {"x": -1})
        assert [proxy.with_transform(load).select([13, 2])[at]["x"] for at in (0, 1)] == [-1, 2]
        assert type(proxy.train_test_split(0.5)) is datasets.DatasetDict
        assert type(proxy.to_pandas()) is pandas.DataFrame and type(proxy.features) is datasets.Features
        assert proxy[:2] == table[:2] and type(proxy["x"]) is type(table["x"]) and proxy.to_list() == table.to_list()
        for combine in (datasets.concatenate_datasets, datasets.interleave_datasets):
            combined = combine([proxy, proxy])
            assert type(combined) is datasets.Dataset and combined[:] == combine([table, table])[:]

        def stream(one):
            return one.to_iterable_dataset().map(lambda row: {"pid": os.getpid()}).shuffle(seed=0).skip(1).take(3)

        want, got = list(stream(table)), list(stream(proxy))
        assert [row["x"] for row in got] == [row["x"] for row in want] and all(is_protected(row["pid"]) for row in got)
    """
    run(tmp_path, LIBRARY_PRELUDE + code)


@pytest.mark.slow
@needs("torch_geometric", "monai")
def test_slices_of_pyg_and_monai(tmp_path):
    code = """
        import monai.data, torch_geometric.data as geometric

        class Graphs(geometric.Dataset):
            def len(self):
                return 6

            def get(self, index):
                return geometric.Data(y=index, pid=os.getpid())

        for graphs in (isolate.sandboxed(Graphs()), isolate.sandboxed(Graphs)()):
            graphs.lock = threading.Lock()
            for index in (slice(1, 3), [1, 2], torch.tensor([1, 2]), np.array([1, 2])):
                assert [(one.y, is_protected(one.pid)) for one in graphs[index]] == [(1, True), (2, True)]
            shuffled, order = graphs.shuffle(return_perm=True)
            assert [(one.y, is_protected(one.pid)) for one in shuffled] == [(at, True) for at in order.tolist()]
            assert type(graphs[torch.tensor(1)]) is geometric.Data
        assert not is_protected(Graphs()[1:][0].pid)

        scans = isolate.sandboxed(monai.data.Dataset(range(6), lambda value: (value, os.getpid())))
        for part in (scans[1:3], scans[[1, 2]]):
            assert type(part) is torch.utils.data.Subset and part.dataset is scans
            assert [(value, is_protected(pid)) for value, pid in part] == [(1, True), (2, True)]
    """
    run(tmp_path, LIBRARY_PRELUDE + code)


@pytest.mark.slow
@needs("webdataset")
def test_webdataset_and_data_pipes(tmp_path):
    code = """
        import webdataset

        with webdataset.TarWriter("shard.tar") as writer:
            for index in range(6):
                writer.write({"__key__": str(index), "cls": index})

        def batches(one):
            one = one.decode().shuffle(4, seed=1).map(lambda sample: (sample["cls"], os.getpid())).batched(2)
            assert one.with_epoch(4) is one and len(one.with_length(4, silent=True)) == 4
            return [(labels.tolist(), is_protected(pids[0])) for labels, pids in one]

        want = batches(webdataset.WebDataset("shard.tar", shardshuffle=False))
        got = batches(isolate.sandboxed(webdataset.WebDataset("shard.tar", shardshuffle=False)))
        assert got == [(labels, True) for labels, was_protected in want if not was_protected] and len(got) == 4

        pipe = isolate.sandboxed(torch.utils.data.datapipes.iter.IterableWrapper(range(2)))
        assert [is_protected(pid) for pid in pipe.map(lambda _: os.getpid())] == [True, True]
    """
    run(tmp_path, LIBRARY_PRELUDE + code)


class Episodes(data.Dataset):
    def __init__(self):
        self.calls = multiprocessing.Value("i", 0)

    def __getitem__(self, indices):
        self.calls.value += 1
        return data.TensorDataset(torch.tensor([os.getpid()]))


def test_a_dataset_that_indices_have_decoded_is_made_once_and_in_the_sandbox():
    episodes = isolate.sandboxed(Episodes())
    assert (episodes[[0, 1]].tensors[0].item() != os.getpid(), episodes.calls.value) == (True, 1)


@dataclasses.dataclass
class Words:
    words: list

    def __getitem__(self, index):
        return Words(self.words[index]) if isinstance(index, slice) else os.getpid()

    def __mul__(self, times):
        return Words(self.words * times)

    def __iadd__(self, other):
        self.words += other.words
        return self

    def __str__(self):
        return " ".join(self.words)


def test_a_derived_dataset_has_its_classs_operators():
    words = before = isolate.sandboxed(Words(["a", "b"]))
    assert (words[:1] == words[:1], words[:1] != words[1:], str(words[:1] * 2)) == (True, True, "a a")
    assert (words[:1] * 2)[0] != os.getpid()
    words += type(words)(["c"])
    assert (words is before, str(words), {words: 1}[words]) == (True, "a b c", 1)
