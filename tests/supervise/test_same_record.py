"""When a stored entry is still that of the record at its index, and when its sample earns another try."""

import argparse
import dataclasses
import errno
import os
import time
from pathlib import Path

import numpy as np
import pytest
from bad_files import Files, crash, flat, missing, name_of, samples, tried
from run_logs import start_new_run

import isolate
from isolate._supervise.avoid_list import AvoidList

torch = pytest.importorskip("torch")
GIVEN = {"on_crash": missing, "start": "fork", "retries": 0}
pytestmark = pytest.mark.filterwarnings("error:isolate")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(dataset, **options):
    tried()
    return samples(isolate.sandboxed(dataset, **GIVEN | options))


def job(dataset, **options):
    start_new_run()
    return run(dataset, remember="bad.json", **options)


class Table:
    def __init__(self, table):
        self.table = table

    def __len__(self):
        return 3

    def __getitem__(self, index):
        number = int(str(self.table["id"][index]))
        return crash(number) if number == 1 else number


def test_a_class_that_names_no_package_is_not_taken_for_plain_data():
    polars = pytest.importorskip("polars")
    dataset = isolate.sandboxed(Table(polars.DataFrame({"id": [0, 1, 2]})), **GIVEN)
    assert samples(dataset) == [0, -1, 2]
    dataset.table = polars.DataFrame({"id": [1, 2, 0]})
    assert samples(dataset) == [-1, 2, 0]


def test_datasets_that_cannot_be_compared_are_not_taken_for_equal():
    pyarrow = pytest.importorskip("pyarrow")
    run(Table(pyarrow.table({"id": [0, 1, 2]})))
    with pytest.warns(RuntimeWarning, match="cannot be compared"):
        assert run(Table(pyarrow.table({"id": [5, 6, 7]})), avoid=isolate.failures()) == [5, 6, 7]


class OnDisk:
    def __init__(self, order=(0, 1, 2), root="data"):
        self.root, self.names, self.order = root, ["0.txt", "1.txt", "2.txt"], list(order)

    def __len__(self):
        return 3

    def name(self, index):
        return os.path.join(self.root, self.names[self.order[index]])

    def __getitem__(self, index):
        text = Path(self.name(index)).read_text()
        return int(text) if text.isdigit() else crash(self.name(index))


class Native(OnDisk):
    def __getitem__(self, index):
        return super().__getitem__(index) if os.path.exists(self.name(index)) else crash(index)


def write(*texts):
    Path("data").mkdir(exist_ok=True)
    for number, text in enumerate(texts):
        Path(f"data/{number}.txt").write_text(text)


@pytest.mark.parametrize("kind", [OnDisk, Native])
def test_samples_come_back_with_their_folder(kind):
    assert job(kind(), catch=OSError) == job(kind(), catch=OSError) == [-1, -1, -1]
    assert (tried(), len(Path("bad.json").read_text().splitlines())) == (set(), 4)
    write("0", "1", "2")
    assert (job(kind(), catch=OSError, max_failures=0), isolate.failures()) == ([0, 1, 2], [])


def test_a_repair_shows_through_a_list_of_positions():
    write("?", "1", "2")
    assert job(OnDisk([2, 1, 0])) == [2, 1, -1]
    write("10")
    assert job(OnDisk([2, 1, 0])) == [2, 1, 10]


def wrapped():
    error = OSError("no image")
    error.__cause__ = ConnectionResetError()
    return error


ERRORS = {
    "errno": (lambda: OSError(errno.ESTALE, "Stale file handle"), 1),
    "no descriptors": (lambda: OSError(errno.EMFILE, "Too many open files", "a.jpg"), 1),
    "timeout": (TimeoutError, 1),
    "wrapped": (wrapped, 1),
    "missing file": (lambda: OSError(errno.ENOENT, "No such file", "a.jpg"), -1),
    "truncated": (lambda: OSError("image file is truncated"), -1),
}


class Flaky(Files):
    def __getitem__(self, index):
        if index == 1 and os.path.exists("down"):
            if not (name := Path("down").read_text()):
                time.sleep(60)
            raise ERRORS[name][0]()
        return index


@pytest.mark.parametrize("name", ERRORS)
def test_an_outage_earns_a_try_after_a_restart(name):
    Path("down").write_text(name)
    assert job(Flaky(2), catch=OSError, describe=name_of) == [0, -1]
    Path("down").unlink()
    assert job(Flaky(2), catch=Exception, describe=name_of) == [0, ERRORS[name][1]]
    assert len(isolate.failures()) == (ERRORS[name][1] == -1)


@pytest.mark.parametrize(
    ("fault", "before", "after", "words"),
    [
        ("truncated", {"catch": OSError}, {"catch": KeyError}, "catch= does not name OSError"),
        ("", {"timeout": 1}, {"timeout": 60}, "has been raised"),
    ],
)
def test_other_options_earn_a_try(fault, before, after, words, caplog):
    Path("down").write_text(fault)
    assert job(Flaky(2), **before)[1] == -1
    Path("down").unlink()
    assert job(Flaky(2), **before)[1] == -1
    assert (job(Flaky(2), **after), isolate.failures()) == ([0, 1], [])
    assert sum(words in message for message in caplog.messages) == 1


@pytest.mark.parametrize("size", [0, 2_000_000])
def test_mended_code_earns_a_try(size):
    def make(body):
        variables = {"__name__": "mended"}
        exec(f"def get(self, index):\n    return {body}", variables)
        dataset = type("Mended", (Files,), {"__getitem__": variables["get"]})(2)
        dataset.more = [0] * size
        return dataset

    assert job(make("1 // index"), catch=Exception, describe=name_of) == [-1, 1]
    assert (job(make("1 * index"), catch=Exception, describe=name_of), isolate.failures()) == ([0, 1], [])


class InJob(OnDisk):
    def __init__(self, name):
        super().__init__()
        self.run_name, self.args, self.calls = name, argparse.Namespace(out=name, seed=0), len(name)

    def __getitem__(self, index):
        self.calls += len(os.environ.get("UNSET", "x"))
        isolate.note(file=self.name(index + self.args.seed))
        return super().__getitem__(index + self.args.seed)


@pytest.mark.parametrize("describe", [None, name_of])
def test_a_new_job_cancels_no_entry_of_a_known_record(describe, monkeypatch):
    write("0", "?", "2")
    for name, wanted in (("a", {"data/1.txt"}), ("bb", set())):
        monkeypatch.setenv("SLURM_JOB_ID", name)
        dataset = InJob(name)
        dataset.run_name = name if describe else ""
        assert (job(dataset, describe=describe), tried()) == ([0, -1, 2], wanted)
    dataset.args.seed = -1
    assert job(dataset, describe=describe) == [2, 0, -1]


class Rolled(Files):
    epoch = 0

    def name(self, index):
        return self.files[(index + self.epoch) % len(self)]


def scanned(dataset):
    listed = AvoidList.for_dataset(dataset)
    listed.add(dataset, isolate.Failure(cause="exit", target=type(dataset).__name__, index=1))
    listed.save("list.json")
    return "list.json"


def failed(dataset, **options):
    run(dataset, **options)
    found = isolate.failures()
    start_new_run()
    return found


@pytest.mark.parametrize("source", [scanned, failed])
def test_avoid_outlasts_other_transforms_but_not_another_order(source):
    avoid, dataset = source(Rolled(4, [1])), Rolled(4, [1])
    dataset.transform, dataset.unrelated = torch.nn.Linear(1, 1), 7
    assert (run(dataset, avoid=avoid), tried()) == ([0, -1, 2, 3], set())
    dataset.epoch = 1
    with pytest.warns(RuntimeWarning, match="epoch has changed") as caught:
        assert run(dataset, avoid=avoid) == [-1, 2, 3, 0]
    assert len(caught) == 1


def test_avoid_follows_a_description():
    avoid, dataset = failed(Rolled(4, [1]), describe=name_of), Rolled(4, [1])
    loader = isolate.DataLoader(dataset, 2, num_workers=1, avoid=avoid, describe=name_of, **GIVEN)
    tried()
    for dataset.epoch, wanted in ((1, [-1, 2, 3, 0]), (0, [0, -1, 2, 3]), (2, [2, 3, 0, -1])):
        assert (flat(loader), tried()) == (wanted, set())


def test_avoid_follows_no_label():
    given = {"describe": lambda dataset, index: "a cat"}
    assert run(Files(4, [1]), avoid=failed(Files(4, [1]), **given), **given) == [0, -1, 2, 3]


class Rows(Files):
    def __init__(self):
        super().__init__(4, [1])
        self.files = [{**dict.fromkeys("abcdefghi", 0), "file": name} for name in self.files]

    def name(self, index):
        return self.files[index]["file"]


@pytest.mark.parametrize("source", [scanned, failed])
def test_avoid_says_when_a_shuffle_has_moved_a_wide_row(source):
    dataset = isolate.sandboxed(Rows(), avoid=source(Rows()), **GIVEN)
    assert samples(dataset) == [0, -1, 2, 3]
    dataset.files.reverse()
    with pytest.warns(RuntimeWarning, match="not avoided.*holds another record"):
        assert samples(dataset) == [3, 2, -1, 0]


def test_a_wide_row_counts_once():
    dataset = isolate.sandboxed(Rows(), max_failures=1, **GIVEN)
    for _ in range(3):
        dataset.files.append(dataset.files.pop(0))
        assert sorted(samples(dataset)) == [-1, 0, 2, 3]


def test_a_row_that_is_read_by_label_counts_once():
    class ByLabel(Files):
        def name(self, index):
            return self.table.loc[index, "file"]

    original = ByLabel(4, [1])
    table = pytest.importorskip("pandas").DataFrame({"file": original.files})
    dataset = isolate.sandboxed(original, max_failures=1, **GIVEN)
    for epoch in range(4):
        original.table = table.iloc[np.roll(range(4), epoch)]
        assert samples(dataset) == [0, -1, 2, 3]


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


@pytest.mark.parametrize("workers", [None, 0, 1])
def test_a_frozen_exception_keeps_its_type(workers):
    class Raising(Files):
        def __getitem__(self, index):
            raise FrozenError(3)

    dataset = isolate.sandboxed(Raising()) if workers is None else isolate.DataLoader(Raising(), num_workers=workers)
    with pytest.raises(FrozenError) as caught:
        next(iter(dataset))
    assert caught.value.code == 3
