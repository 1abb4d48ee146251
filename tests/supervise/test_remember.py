"""`remember=`, and the same entries in a loader's state. `start_new_run()` stands for a restart in most tests."""

import dataclasses
import json
import multiprocessing
import os
import resource
import signal
from pathlib import Path

import pytest
from bad_files import Counted, Files, crash, flat, missing, name_of, samples, tried
from run_logs import start_new_run
from scripts import run_script

import isolate
from isolate._loading.known_bad import KnownBad
from isolate._options import Options
from isolate._supervise import remember_file

torch = pytest.importorskip("torch")
data = torch.utils.data
FILE = Path("run/deep/bad.json")
GIVEN = {"on_crash": missing, "start": "fork", "remember": FILE}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(dataset, **options):
    start_new_run()
    return samples(isolate.sandboxed(dataset, **GIVEN | options))


def entries():
    return [json.loads(line) for line in FILE.read_text().splitlines()[1:]]


def installed(dataset):
    with isolate.install(**GIVEN):
        return flat(data.DataLoader(dataset, 2, num_workers=1))


WAYS = {
    "proxy": lambda dataset: samples(isolate.sandboxed(dataset, **GIVEN)),
    "stock": lambda dataset: flat(data.DataLoader(isolate.sandboxed(dataset, **GIVEN), 2, num_workers=2)),
    "wrapped subset": lambda dataset: samples(isolate.sandboxed(data.Subset(dataset, range(7, -1, -1)), **GIVEN))[::-1],
    "workers": lambda dataset: flat(isolate.DataLoader(dataset, 2, num_workers=2, **GIVEN)),
    "no workers": lambda dataset: flat(isolate.DataLoader(dataset, 2, **GIVEN)),
    "install": installed,
}


@pytest.mark.parametrize("kind", [Files, Counted])
@pytest.mark.parametrize("first", WAYS)
def test_a_restarted_job_does_not_load_them_again(first, kind):
    wanted = [0, -1, 2, 3, 4, 5, -1, 7]
    assert WAYS[first](kind(8, [1, 6])) == wanted
    assert len(tried()) == 2
    for second in (first, "proxy"):
        start_new_run()
        assert WAYS[second](kind(8, [1, 6])) == wanted
        assert (tried(), len(isolate.failures()), len(entries())) == (set(), 2, 2)
    assert job(kind(8, [1, 6]), remember=None) == wanted
    assert len(tried()) == 2


def test_a_batcher_remembers():
    for wanted in ({"train/1.jpg"}, set()):
        start_new_run()
        given = GIVEN | {"on_crash": "drop", "batch_size": 4, "shape": (1,), "sampler": "linear", "num_workers": 1}
        batcher = isolate.Batcher(Files(4, [1]), lambda *_: True, **given)
        assert (sum(len(batch.index) for batch in batcher), tried()) == (3, wanted)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_new_process_remembers_under_the_stock_loader(tmp_path, start):
    code = f"""
    import isolate, torch
    from bad_files import *
    @isolate.sandboxed(on_crash=missing, start="fork", remember="bad.json")
    class Data(Files):
        pass
    if __name__ == "__main__":
        loader = torch.utils.data.DataLoader(Data(4, [1]), 2, num_workers=1, multiprocessing_context={start!r})
        print(flat(loader), tried(), len(isolate.failures()))
    """
    assert run_script(tmp_path, code).stdout == "[0, -1, 2, 3] {'train/1.jpg'} 1\n"
    assert run_script(tmp_path, code).stdout == "[0, -1, 2, 3] set() 1\n"


@pytest.mark.parametrize(
    ("train", "val"),
    [
        (lambda: Files(4, [1]), lambda: Files(4, [2], "val")),
        (lambda: Counted(4, [1, 6]), lambda: Counted(4, [1, 6], 4)),
    ],
)
def test_two_splits_of_one_class_and_length_share_a_file(train, val):
    for count in (1, 0):
        assert [number == -1 for number in job(train(), max_failures=1)] == [False, True, False, False]
        assert (len(tried()), len(isolate.failures())) == (count, 1)
        assert [number == -1 for number in job(val(), max_failures=1)] == [False, False, True, False]
        assert (len(tried()), len(isolate.failures())) == (count, 1)


@pytest.mark.parametrize("describe", [None, name_of])
def test_an_entry_is_never_applied_to_another_record(describe):
    job(Files(4, [1]), describe=describe)
    tried()
    (shuffled := Files(4, [1])).files.reverse()
    assert job(shuffled, describe=describe, max_failures=1) == [3, 2, -1, 0]
    assert (tried(), len(isolate.failures())) == ({"train/1.jpg"}, 1)
    (edited := Files(4, [1])).files[1] = "train/9.jpg"
    assert (job(edited, describe=describe), isolate.failures()) == ([0, 9, 2, 3], [])


def test_a_change_to_a_long_dataset_shows_at_once():
    class Shifted(Files):
        shift = 0

        def name(self, index):
            return self.files[index + self.shift]

    dataset = isolate.sandboxed(Shifted(5000, [1]), **GIVEN)
    assert ([dataset[1], tried()], [dataset[1], tried()]) == ([-1, {"train/1.jpg"}], [-1, set()])
    dataset.shift = 1
    assert dataset[1] == 2
    dataset.shift = 0
    dataset.files.reverse()
    assert dataset[1] == 4998


class OnDisk:
    def __init__(self, root):
        self.root, self.names = root, ["a.txt", "b.txt"]

    def __len__(self):
        return 2

    def __getitem__(self, index):
        text = Path(self.root, self.names[index]).read_text()
        return int(text) if text.isdigit() else crash(self.names[index])


def test_a_repaired_or_moved_file_is_tried_again():
    Path("data").mkdir()
    Path("data/a.txt").write_text("1")
    Path("data/b.txt").write_text("?")
    assert [(job(OnDisk("data")), tried()) for _ in range(2)] == [([1, -1], {"b.txt"}), ([1, -1], set())]
    os.rename("data", "moved")
    assert [(job(OnDisk("moved")), tried()) for _ in range(2)] == [([1, -1], {"b.txt"}), ([1, -1], set())]
    Path("moved/b.txt").write_text("22")
    assert (job(OnDisk("moved")), isolate.failures()) == ([1, 22], [])


@pytest.mark.parametrize("is_before_reading", [False, True])
def test_refresh_reaches_the_file(is_before_reading):
    kind = isolate.sandboxed(Files, **GIVEN)
    samples(dataset := kind(4, [1]))
    if is_before_reading:
        start_new_run()
        dataset = kind(4, [1])
    isolate.refresh(dataset)
    assert dataset[0] == 0
    tried()
    for wanted in ({"train/1.jpg"}, set()):
        start_new_run()
        assert (samples(kind(4, [1])), tried()) == ([0, -1, 2, 3], wanted)


def test_a_sample_that_was_raised_is_remembered_for_a_run_that_goes_on():
    for _ in range(2):
        with pytest.raises(isolate.CrashError):
            job(Files(4, [1]), on_crash="raise")
        assert (tried(), len(entries())) == ({"train/1.jpg"}, 1)
    assert (job(Files(4, [1])), tried()) == ([0, -1, 2, 3], set())


def test_a_sample_that_passes_on_retry_is_not_remembered():
    class Once(Counted):
        def __getitem__(self, index):
            return index if os.path.exists("tries") else crash(index)

    assert (job(Once(2)), entries()) == ([0, 1], [])


def test_a_dataset_that_cannot_be_compared_asks_for_describe():
    def make():
        dataset = Files(4, [1])
        dataset.more = [0] * 2_000_000
        return dataset

    with pytest.warns(RuntimeWarning, match=r"loaded again after a restart\. Give describe="):
        job(make())
    assert [(job(make(), describe=name_of)[1], len(tried())) for _ in range(2)] == [(-1, 1), (-1, 0)]


@pytest.mark.parametrize(
    "text", ["3\n7\n", "3", '{"format": "isolate-avoid", "version": 1, "samples": [\n]}\n', "\0\1"]
)
def test_another_file_is_left_alone(text):
    Path("other").write_text(text)
    for make in (isolate.sandboxed, isolate.DataLoader):
        with pytest.raises(ValueError, match=r"not a file that remember= has written.*go to avoid="):
            make(Files(), remember="other")
    with pytest.raises(ValueError, match="left as it is"):
        remember_file.append("other", [])
    assert Path("other").read_text() == text


def test_what_cannot_be_remembered_is_refused():
    with pytest.raises(ValueError, match="is a folder"):
        isolate.sandboxed(Files(), remember=".")
    with pytest.raises(ValueError, match="needs __getitem__"):
        isolate.sandboxed(abs, remember="bad")
    Path("newer").write_text('{"format": "isolate-remember", "version": 2}\n')
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        isolate.sandboxed(Files(), remember="newer")


def test_a_file_that_cannot_be_written_is_told_once(caplog):
    assert job(Files(4, [1, 2]), remember="/proc/run/bad.json") == [0, -1, -1, 3]
    assert sum("remember= cannot write" in message for message in caplog.messages) == 1


def test_a_damaged_line_is_named_and_the_others_hold():
    job(Files(4, [1, 2]))
    header, first, second = FILE.read_text().splitlines()
    FILE.write_text("\ufeff" + "\r\n".join([header, first[:50], "", second]))
    tried()
    with pytest.warns(RuntimeWarning, match="damaged at line 2"):
        job(Files(4, [1, 2]))
    assert tried() == {"train/1.jpg"}
    assert [entry.index for entry in remember_file.read(str(FILE)).entries] == [2, 1]


def write_many(entry, indices):
    for index in indices:
        remember_file.append(str(FILE), [dataclasses.replace(entry, index=index)])


def die_while_writing(entry):
    """The kernel cuts the write short at the limit, and ends the process when it writes on."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (FILE.stat().st_size + 100,) * 2)
    write_many(entry, [999])


def test_many_writers_follow_one_that_died_in_mid_write(monkeypatch):
    job(Files(4, [0]))
    (entry,) = remember_file.read(str(FILE)).entries
    (victim := multiprocessing.Process(target=die_while_writing, args=[entry])).start()
    victim.join()
    assert victim.exitcode == -signal.SIGXFSZ
    assert not FILE.read_text().endswith("\n")
    assert len(os.listdir(FILE.parent)) == 2
    assert remember_file.read(str(FILE))[:2] == ([entry], [])
    writers = [multiprocessing.Process(target=write_many, args=[entry, range(at, 201, 4)]) for at in range(1, 5)]
    for step in ("start", "join"):
        for writer in writers:
            getattr(writer, step)()
    assert sorted(one["index"] for one in entries()) == list(range(201))
    assert os.listdir(FILE.parent) == [FILE.name]


def test_ranks_that_name_one_file_share_the_budget():
    def other_rank():
        job(Files(4, [1, 2]), avoid=[2])

    dataset = isolate.sandboxed(Files(4, [1, 2]), max_failures=1, **GIVEN)
    assert dataset[0] == 0
    (rank := multiprocessing.Process(target=other_rank)).start()
    rank.join()
    with pytest.raises(isolate.CrashError, match=r"2 samples are bad.*delete the lines"):
        dataset[2]


@pytest.mark.parametrize("remember", [None, FILE])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loaders_bad_samples_can_be_dumped_and_loaded(workers, remember):
    def build():
        start_new_run()
        dataset = data.Subset(data.ConcatDataset([Files(3, [1]), Counted(3, [2]), Counted(3, [], 3)]), range(9))
        loader = isolate.DataLoader(dataset, 3, num_workers=workers, **GIVEN | {"remember": remember})
        return loader, KnownBad(dataset, Options())

    loader, known = build()
    assert (known.count(), known.dump()) == (0, "")
    first, text = flat(loader), known.dump()
    assert (known.count(), len(tried()), known.dump() is text) == (2, 2, True)
    loader, known = build()
    for one in ("", text, text):
        known.load(one)
    assert (known.count(), known.dump(), len(isolate.failures())) == (2, text, 2)
    assert (flat(loader), tried(), len(isolate.failures())) == (first, set(), 2)
    (other := KnownBad(Files(3, [], "val"), Options())).load(text)
    assert other.count() == 0
    with pytest.raises(ValueError, match="damaged"):
        known.load(text[:-20])
