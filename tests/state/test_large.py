"""The caller's change to a large dataset arrives or is named, and no size makes a call or a worker read all of it."""

import dataclasses
import pathlib
import threading
import warnings

import numpy as np
import psutil
import pytest

import isolate

torch = pytest.importorskip("torch")
pandas = pytest.importorskip("pandas")

pytestmark = pytest.mark.filterwarnings("error:isolate. Data")


class Data:
    def __init__(self, records, read):
        self.records, self.read = records, read

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.read(self.records)


@dataclasses.dataclass
class Record:
    path: pathlib.Path
    boxes: list


def table():
    return pandas.DataFrame(
        {"name": [f"{row}.jpg" for row in range(2000)], "kind": pandas.Categorical(["a", "b"] * 1000)}
    )


def updated_twice(weights):
    """The second float gets the address that the original had."""
    weights[77] *= 0.5
    weights[77] += 3


CHANGES = {
    "a float at its old address": (lambda: [1.0 + at for at in range(2000)], updated_twice, lambda one: one[77]),
    "in a record": (
        lambda: [Record(pathlib.Path(str(at)), [[at]]) for at in range(2000)],
        lambda records: records[77].boxes[0].append(1),
        lambda records: records[77].boxes,
    ),
    "in a tuple's record": (
        lambda: tuple({"label": at} for at in range(2000)),
        lambda records: records[77].update(label=-1),
        lambda records: records[77],
    ),
    "a set of the same size": (
        lambda: set(range(2000)),
        lambda kept: kept.symmetric_difference_update({77, -1}),
        lambda kept: 77 in kept,
    ),
    "an array's size": (lambda: np.zeros(4_000_000, np.uint8), lambda one: one.resize(10, refcheck=False), len),
    "an array of over 64 MiB": (lambda: np.ones(9 << 20), lambda one: one.put(77, 5), lambda one: one[77]),
    "behind a read-only view": (
        lambda: np.broadcast_to(np.zeros(100), (2, 100)),
        lambda view: view.base.put(77, 5),
        lambda view: view[1, 77],
    ),
    "a tensor through NumPy": (
        lambda: torch.zeros(2000),
        lambda one: one.numpy().put(77, 5),
        lambda one: float(one[77]),
    ),
    "a square tensor's transpose": (lambda: torch.arange(4).view(2, 2), torch.Tensor.t_, torch.Tensor.tolist),
    "a table's attrs": (table, lambda one: one.attrs.update(split="test"), lambda one: dict(one.attrs)),
    "an event": (threading.Event, threading.Event.set, threading.Event.is_set),
    "a table's text": (table, lambda one: one.iat.__setitem__((77, 0), "x"), lambda one: one.iat[77, 0]),
    "a table's category": (table, lambda one: one.iat.__setitem__((77, 1), "a"), lambda one: one.iat[77, 1]),
    "a table's index name": (table, lambda one: setattr(one.index, "name", "row"), lambda one: one.index.name),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_arrives(name):
    make, change, read = CHANGES[name]
    dataset = isolate.sandboxed(Data(make(), read))
    before = dataset[0]
    change(dataset.records)
    assert dataset[1] == read(dataset.records) != before


def test_a_change_between_quick_calls_arrives_at_once_or_is_named():
    dataset = isolate.sandboxed(Data([f"{at}.jpg" for at in range(1_000_000)], lambda names: names[77]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for index in range(20):
            dataset[index]
        dataset.records[77] = "new"
        is_on_time = dataset[20] == "new"
        assert dataset[20] == "new"  # An index that comes again begins a new epoch.
    assert is_on_time or [str(one.message).split()[1] for one in caught] == ["Data.records"]


@pytest.mark.parametrize(
    "then", [lambda data: data.records.append("z"), lambda data: setattr(data, "records", [""] * 99)]
)
def test_a_later_change_does_not_hide_that_an_edit_was_missed(then):
    dataset = isolate.sandboxed(Data([f"{at}.jpg" for at in range(1_000_000)], lambda names: names[77]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(30):
            dataset[0]
        dataset.records[77] = "new"
        is_on_time = dataset[0] == "new"
        then(dataset)
        dataset[0]
    assert is_on_time or [str(one.message).split()[1] for one in caught] == ["Data.records"]


def test_a_shuffle_arrives_even_beyond_the_limit():
    dataset = isolate.sandboxed(Data(np.arange(70 << 20), lambda order: order[0]))
    with pytest.warns(RuntimeWarning, match=r"Data\.records is beyond"):
        assert dataset[0] == 0
    dataset.records += 1
    assert dataset[1] == 1


@pytest.mark.parametrize("count", [60, 1000, 1100])
def test_records_do_not_crowd_out_a_transform(count):
    def nested(depth):
        return [nested(depth - 1) for _ in range(4)] if depth else {}

    deep = options = {"p": 0.5}
    for _ in range(5):
        deep = [deep]
    records = {"records": [nested(3) for _ in range(count)], "transform": deep}
    dataset = isolate.sandboxed(Data(records, lambda records: records["transform"][0][0][0][0][0]["p"]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert dataset[0] == 0.5
        options["p"] = 1
        assert dataset[1] == 1
    # Sixty records are few enough to be watched one by one, and their parts are too many.
    assert ["Data.records['records']" in str(one.message) for one in caught] == [True] * (count == 60)


def test_a_mapping_that_was_closed_is_not_read(tmp_path):
    mapped = np.memmap(tmp_path / "labels", mode="w+", shape=100)
    mapped._mmap.close()
    for records in (mapped, [mapped] * 100):
        assert isolate.sandboxed(Data(records, len))[0] == 100


def test_the_lists_of_an_image_folder_of_imagenet_are_watched():
    samples = [(f"train/{at}.jpeg", at % 1000) for at in range(1_281_167)]
    dataset = isolate.sandboxed(Data([samples, [label for _, label in samples]], lambda lists: lists[1][77]))
    assert dataset[0] == 77
    dataset.records[1][77] = 0
    assert dataset[1] == 0


def test_emptying_a_set_that_only_the_sandbox_has_filled():
    dataset = isolate.sandboxed(Data(set(), lambda seen: seen.add(len(seen)) or len(seen)))
    for _ in range(2):
        assert [dataset[0], dataset[1]] == [1, 2]
        dataset.records.clear()


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_a_mapped_file_is_not_read(tmp_path, kind):
    path = str(tmp_path / "volumes")
    if kind == "numpy":
        np.zeros((100, 1 << 16), np.float32).tofile(path)
        volumes = list(np.memmap(path, np.float32, "r", shape=(100, 1 << 16)))
    else:
        torch.save([torch.zeros(1 << 16) for _ in range(100)], path)
        volumes = torch.load(path, mmap=True)

    def resident(_):
        return sum(one.rss for one in psutil.Process().memory_maps() if one.path == path)

    for records in (volumes, volumes[:10]):
        dataset = isolate.sandboxed(Data(records, resident))
        in_workers = isolate.DataLoader(Data(records, resident), num_workers=1)
        assert max(dataset[0], dataset[0], resident(None), *in_workers) == 0
    assert sum(float(volume.sum()) for volume in volumes) == 0
    assert resident(None) >= 100 << 18


def test_an_edit_that_a_renewed_sandbox_misses_is_named_too():
    dataset = isolate.sandboxed(Data([f"{at}.jpg" for at in range(1_000_000)], lambda names: names[77]), max_calls=6)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for index in range(8):
            dataset[index]
        dataset.records[77] = "new"
        samples = [dataset[index] for index in range(8, 14)]
    assert samples[-1] == "new"
    assert samples[0] == "new" or [str(one.message).split()[1] for one in caught] == ["Data.records"]
