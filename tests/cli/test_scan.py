"""`python -m isolate scan`, and the list that it writes for avoid=."""

import json
import signal
import subprocess
import sys

import pytest
from failure_datasets import Plain, file_of, spotted, tries
from scripts import FORMATS, run_command, variables

import isolate
from isolate._supervise.avoid_list import AvoidList

VERSION_1 = FORMATS / "avoid-1.json"


def scan(folder, factory, *words, status=1):
    result = run_command(folder, "scan", factory if ":" in factory else f"failure_datasets:{factory}", *words)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


def listed(folder):
    return {index: failure for index, (failure, _) in AvoidList.load(folder / "bad-samples.json").samples.items()}


def test_training_never_loads_what_the_scan_has_listed(tmp_path):
    result = scan(tmp_path, "spotted", "--workers", 3)
    assert "Plain: 3 of 300 samples are bad\n  1 x SIGSEGV in libfaults.so: 7\n" in result.stdout
    assert {index: failure.cause for index, failure in listed(tmp_path).items()} == {
        7: "signal",
        120: "exit",
        250: "signal",
    }
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad-samples.json", "cache"]

    original = spotted()
    original.diary = tmp_path / "diary"
    dataset = isolate.sandboxed(original, avoid=tmp_path / "bad-samples.json", on_crash=lambda failure: -failure.index)
    assert [index for index in range(300) if dataset[index] < 0] == [7, 120, 250]
    assert len(tries(tmp_path / "diary")) == 297

    again = run_command(tmp_path, "replay", listed(tmp_path)[120].report)
    assert again.stdout.endswith("Plain[120] fails alone.\n")


def test_a_clean_dataset_gets_an_empty_list(tmp_path):
    assert "0 of 100 samples are bad" in scan(tmp_path, "clean", status=0).stdout
    assert listed(tmp_path) == {}


def test_it_takes_the_datasets_own_options_but_not_its_list(tmp_path):
    scan(tmp_path, "mixed")
    hang, error = listed(tmp_path).values()
    assert (hang.index, hang.detail, hang.description) == (3, "no result after 1 s", "scans/0003.ply")
    assert (error.index, error.detail) == (9, "it raises KeyError: 'no such label'")
    scan(tmp_path, "with_setup")
    assert list(listed(tmp_path)) == [2]


def test_it_stops_early_if_everything_fails(tmp_path):
    result = scan(tmp_path, "hopeless", status=2)
    assert "the first 32 samples have all failed" in result.stderr
    assert "crashed in libfaults.so" in result.stderr
    assert not (tmp_path / "bad-samples.json").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_resumes_where_it_was_stopped(tmp_path, number):
    words = [sys.executable, "-m", "isolate", "scan", "failure_datasets:gated", "--workers", "1"]
    with subprocess.Popen(words, cwd=tmp_path, env=variables(), stderr=subprocess.PIPE, text=True) as first:
        assert any("at the gate" in line for line in first.stderr)
        first.send_signal(number)
        assert "Stopped after 200 of 300 samples" in first.stderr.read()
    assert first.returncode == 130
    with pytest.raises(ValueError, match="has not ended"):
        isolate.sandboxed(avoid=tmp_path / "bad-samples.json.partial")
    assert "belongs to another dataset" in scan(tmp_path, "clean", status=2).stderr

    (tmp_path / "open").touch()
    (tmp_path / "diary").unlink()
    assert "Resuming after 200 of 300" in scan(tmp_path, "gated").stderr
    assert set(tries(tmp_path / "diary")) == set(range(200, 300))
    assert list(listed(tmp_path)) == [7, 250]
    assert not (tmp_path / "bad-samples.json.partial").exists()


def test_late_damage_is_told_and_its_victim_not_listed(tmp_path):
    (tmp_path / "made.py").write_text(
        "from failure_datasets import *\ndef make(): return Plain(20, {3: 'damage', 9: 'trip'})"
    )
    result = scan(tmp_path, "made.py:make", "--workers", 1)
    assert "may damage the heap" in result.stdout
    assert listed(tmp_path) == {}


@pytest.mark.parametrize(
    ("source", "words", "refusal"),
    [
        ("return iter([])", [], "needs a dataset with a length"),
        ("raise OSError('no disk')", [], "raised OSError: no disk"),
        ("return [1]", ["-o", "missing/list.json"], "cannot be written"),
        ("return [1]", ["--max-memory", "much"], "max_memory must be"),
    ],
)
def test_what_cannot_be_scanned_is_refused(tmp_path, source, words, refusal):
    (tmp_path / "made.py").write_text(f"def make(): {source}")
    assert refusal in scan(tmp_path, "made:make", *words, status=2).stderr


def test_a_list_of_version_1_still_opens():
    dataset = isolate.sandboxed(Plain(300), avoid=VERSION_1)
    with pytest.raises(isolate.CrashError, match=r"(?s)Plain\[120\] exited in libfaults.so.*it is listed in"):
        dataset[120]
    assert dataset[121] == 121


@pytest.mark.parametrize(
    ("dataset", "words"),
    [(Plain(299), "a Plain of 299"), (range(300), "a range of 300"), (Plain(300, offset=1), "holds another record")],
)
def test_a_list_of_another_dataset_is_refused(dataset, words):
    with pytest.raises(ValueError, match=f"belongs to another dataset: .*{words}"):
        isolate.sandboxed(dataset, avoid=VERSION_1)


def test_datasets_without_lists_are_told_apart_by_path_and_description(tmp_path):
    class Folder:
        def __init__(self, root):
            self.root = root

        def __len__(self):
            return 5

        def __getitem__(self, index):
            return index

    for name in ("train", "test"):
        (tmp_path / name).mkdir()
    found = AvoidList.for_dataset(Folder(tmp_path / "train"))
    found.add(Folder(tmp_path / "train"), isolate.Failure(cause="exit", target="Folder", index=1, description="a"))
    found.save(path := tmp_path / "list.json")
    assert isolate.sandboxed(Folder(tmp_path / "train"), avoid=path)[0] == 0
    with pytest.raises(ValueError, match="its root was 'train' in the scan, and is 'test' here"):
        isolate.sandboxed(Folder(tmp_path / "test"), avoid=path)
    with pytest.raises(ValueError, match="index 1 was 'a' in the scan, and is 'b' here"):
        isolate.sandboxed(Folder(tmp_path / "train"), avoid=path, describe=lambda dataset, index: "b")[0]


def test_a_listed_index_is_loaded_once_it_holds_another_record():
    dataset = isolate.sandboxed(Plain(300), avoid=VERSION_1, on_crash=lambda _: -1, describe=file_of)
    assert dataset[7] == -1
    dataset.files.reverse()
    assert dataset[7] == 7


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[:200], "is damaged: it is not JSON"),
        (lambda text: json.dumps({**json.loads(text), "version": 2}), "has version 2.*Upgrade"),
        (lambda text: json.dumps({**json.loads(text), "samples": [3]}), "is damaged"),
        (lambda text: "[7]", "is not a list of bad samples"),
    ],
)
def test_a_damaged_or_newer_list_is_refused(tmp_path, change, words):
    (tmp_path / "list.json").write_text(change(VERSION_1.read_text()))
    with pytest.raises(ValueError, match=words):
        isolate.sandboxed(avoid=tmp_path / "list.json")
