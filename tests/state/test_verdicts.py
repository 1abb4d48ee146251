"""A bad sample is passed over without a try only while its index is sure to mean the same record."""

import io
import multiprocessing
import os
import signal
import types

import numpy as np
import pytest

import isolate

torch = pytest.importorskip("torch")
pandas = pytest.importorskip("pandas")

GLOBAL = types.SimpleNamespace(order=None)
LENGTH = 4


class Data:
    """The record 1 is bad. `find(order, index)` gives the record at an index."""

    def __init__(self, order, find, log):
        self.order, self.find, self.log, self.cache = order, find, str(log), {}

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        record = int(self.find(self.order, index))
        if record == 1:
            with open(self.log, "a") as file:
                file.write("x")
            os.kill(os.getpid(), signal.SIGSEGV)
        return self.cache.setdefault(record, record)


def fill(order, records):
    order[-LENGTH:] = records


def from_end(order, index):
    return order[index - LENGTH]


def in_global(_, records):
    GLOBAL.order = tuple(records)


ORDERS = {
    "the end of a long list": (lambda: [0] * 5000, fill, from_end),
    "a list beyond the limit": (lambda: [0] * 2_000_000, fill, from_end),
    "a tensor": (lambda: torch.zeros(100), lambda order, records: fill(order, torch.tensor(records)), from_end),
    "shared memory": (lambda: multiprocessing.Array("i", LENGTH), fill, from_end),
    "a table": (
        lambda: pandas.DataFrame({"id": np.zeros(LENGTH)}),
        lambda table, records: table.__setitem__("id", records),
        lambda table, index: table.iat[index, 0],
    ),
    "a private attribute, far down": (
        lambda: [[[[[types.SimpleNamespace()]]]]],
        lambda order, records: setattr(order[0][0][0][0][0], "_order", records),
        lambda order, index: order[0][0][0][0][0]._order[index],
    ),
    "a module's variable": (lambda: None, in_global, lambda _, index: GLOBAL.order[index]),
    "an environment variable": (
        lambda: None,
        lambda _, records: os.environ.update(ORDER="".join(map(str, records))),
        lambda _, index: os.environ["ORDER"][index],
    ),
    "a native object": (
        io.BytesIO,
        lambda file, records: file.seek(0) + file.write(bytes(records)),
        lambda file, index: file.getvalue()[index],
    ),
}


def epoch(dataset, workers):
    loader = isolate.DataLoader(dataset, 2, num_workers=workers, on_crash="drop", start="fork", max_failures=None)
    return sorted(int(record) for batch in loader for record in batch)


@pytest.mark.parametrize("name", ORDERS)
def test_no_good_record_is_lost_after_a_reshuffle(tmp_path, monkeypatch, name):
    monkeypatch.setenv("ORDER", "")
    make, reshuffle, find = ORDERS[name]
    dataset = Data(make(), find, tmp_path / "log")
    for records in ([0, 1, 2, 3], [1, 2, 3, 0], [3, 0, 1, 2]):
        reshuffle(dataset.order, records)
        assert epoch(dataset, workers=1) == [0, 2, 3]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_callers_entries_count_in_a_dict_that_samples_fill_too(tmp_path, workers):
    dataset = Data({}, lambda order, index: order.setdefault(index, index), tmp_path / "log")
    assert epoch(dataset, workers) == [0, 2, 3]
    dataset.order.update({0: 1, 1: 0})
    assert epoch(dataset, workers) == [0, 2, 3]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_record_is_not_tried_again_while_nothing_but_a_cache_changes(tmp_path, workers):
    dataset = Data(torch.arange(LENGTH).roll(2), from_end, tmp_path / "log")
    assert epoch(dataset, workers) == [0, 2, 3]
    tries = (tmp_path / "log").read_text()
    assert epoch(dataset, workers) == epoch(dataset, workers) == [0, 2, 3]
    assert (tmp_path / "log").read_text() == tries
