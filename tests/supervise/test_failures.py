"""Blame, policies and limits, with the test as the caller."""

import json
import os
import random
import signal
import stat

import faults
import numpy as np
import psutil
import pytest
from failure_datasets import Batched, Plain, file_of, misbehave, tries
from scripts import run_script

import isolate
from isolate._process import watchdog

pytestmark = pytest.mark.filterwarnings("ignore:isolate. it is not known which part")


def boxed(dataset, **options):
    return isolate.sandboxed(dataset, **{"start": "fork", **options})


def failure_of(dataset, index, kind=isolate.CrashError):
    with pytest.raises(kind) as caught:
        dataset[index]
    assert str(caught.value.failure) in str(caught.value)
    return caught.value.failure


def test_the_report_names_sample_library_line_and_note():
    dataset = isolate.sandboxed(Plain(9, {5: "segfault"}), describe=file_of)
    text = str(failure_of(dataset, 5))
    assert text.startswith("Plain[5] (scans/0005.ply) crashed in libfaults.so: SIGSEGV at address 0x0\n")
    assert "in misbehave: getattr(library, fault)()" in text
    assert "note         file='scans/0005.ply'" in text
    assert "confirmed    it crashes again alone, in a fresh interpreter" in text
    assert dataset[6] == 6


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("abort_now", "signal", "SIGABRT"),
        ("exit", "exit", "giving up with code 3"),
        ("overflow_stack", "signal", "stack overflow"),
        ("smash_stack", "signal", "SIGSEGV"),
        ("call_null", "signal", "a call through a null pointer"),
        ("crash_in_thread", "signal", "in a background thread"),
        ("deadlock", "deadlock", "deadlock (libfaults.so)"),
        ("spin", "timeout", "spin (libfaults.so)"),
        ("runaway", "memory", "max_memory"),
    ],
)
def test_every_way_to_fail_costs_one_sample(fault, cause, words):
    timeout = 0.5 if fault == "spin" else None
    dataset = boxed(Plain(4, {2: fault}), on_crash=lambda failure: failure, timeout=timeout, max_memory="40MB")
    first, second, failure, last = (dataset[index] for index in range(4))
    assert (first, second, last) == (0, 1, 3)
    assert (failure.index, failure.cause, failure.note) == (2, cause, {"file": "scans/0002.ply"})
    assert words in str(failure)
    assert "failure_datasets.py" in str(failure)


def test_a_note_does_not_outlive_its_sample():
    @isolate.sandboxed(start="fork", retries=0)
    def load(index):
        isolate.note(file="good") if index == 0 else misbehave("segfault")

    load(0)
    with pytest.raises(isolate.CrashError) as caught:
        load(1)
    assert caught.value.failure.note == {}
    assert str(caught.value).endswith("on_crash=lambda failure: ...")


def test_a_broken_describe_does_not_hide_the_report():
    assert "describe= raised IndexError" in str(
        failure_of(boxed(Plain(2, {1: "exit"}), describe=lambda d, i: [][i]), 1)
    )


@pytest.mark.parametrize(("retries", "confirmed"), [(0, None), (1, "fork"), (3, "fork")])
def test_retries(tmp_path, retries, confirmed):
    failure = failure_of(boxed(Plain(3, {1: "segfault"}, tmp_path / "diary"), retries=retries), 1)
    assert tries(tmp_path / "diary") == [1] * (retries + 1)
    assert failure.confirmed == confirmed


@pytest.mark.slow
def test_a_known_site_skips_the_fresh_interpreter():
    class Own(Plain):
        pass

    dataset = isolate.sandboxed(Own(9, {1: "abort_now", 2: "abort_now"}))
    assert [failure_of(dataset, index).confirmed for index in (1, 2)] == ["fresh", "fork"]


def test_the_victim_of_heap_damage_is_delivered(caplog, new_failures):
    dataset = boxed(Plain(9, {3: "damage", 6: "trip"}), on_crash="replace")
    assert [dataset[index] for index in range(9)] == list(range(9))
    assert new_failures() == []
    (message,) = caplog.messages
    assert "Plain[6] crashed, heap corruption noticed" in message
    assert "the latest were 0, 1, 2, 3, 4, 5" in message


def test_a_kill_from_outside_is_told_and_blames_nobody(tmp_path, caplog, new_failures):
    @isolate.sandboxed(on_crash=lambda failure: None)
    def load(index):
        if index == 1 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            misbehave("kill")
        return index

    assert [load(index) for index in range(3)] == [0, 1, 2]
    assert new_failures() == []
    (message,) = caplog.messages
    assert "load(1) was killed: SIGKILL" in message


def test_a_sandbox_that_died_between_samples_is_told(caplog):
    whose = isolate.sandboxed(lambda: os.getpid())
    first = psutil.Process(whose())
    first.send_signal(signal.SIGKILL)
    os.waitid(os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)
    assert whose() != first.pid
    assert "was killed" in caplog.text


def test_a_sample_that_is_always_killed_is_not_called_confirmed():
    failure = failure_of(boxed(Plain(3, {1: "kill"}), on_crash="replace"), 1)
    assert (failure.cause, failure.confirmed) == ("killed", None)


def test_python_exceptions_are_not_replaced():
    with pytest.raises(KeyError, match="no such label"):
        boxed(Plain(3, {1: "raise"}), on_crash="replace")[1]


def test_a_replacement_uses_none_of_the_callers_generators():
    dataset = boxed(Plain(50, {5: "segfault"}), on_crash="replace")
    before = random.getstate(), np.random.get_state()[1].tolist()
    with pytest.warns(RuntimeWarning, match="load it through a Subset"):
        named = boxed(type("Unsplit", (Plain,), {})(50, {5: "segfault"}), on_crash="replace")
        assert named[5] != 5
    assert dataset[5] in set(range(50)) - {5}
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_bad_sample_is_tried_and_logged_once(tmp_path, caplog, new_failures):
    dataset = boxed(Plain(6, {2: "spin", 4: "segfault"}, tmp_path / "diary"), on_crash=lambda _: -1, timeout=0.5)
    for _ in range(3):
        assert [dataset[index] for index in range(6)] == [0, 1, -1, 3, -1, 5]
    assert [tries(tmp_path / "diary").count(index) for index in (2, 4)] == [1, 2]
    assert [failure.index for failure in new_failures()] == [2, 4]
    assert len(caplog.messages) == 2


def test_a_remembered_index_is_tried_again_after_a_change():
    dataset = boxed(Plain(6, {2: "segfault"}), on_crash=lambda _: -1)
    assert dataset[2] == -1
    dataset.faults = {}
    assert dataset[2] == 2


def test_a_mended_file_is_tried_again_after_refresh(tmp_path):
    class Files:
        @isolate.sandboxed(on_crash=lambda _: "bad", start="fork")
        def __getitem__(self, index):
            return "good" if (tmp_path / "mended").exists() else misbehave("segfault")

    dataset = Files()
    assert dataset[0] == "bad"
    (tmp_path / "mended").touch()
    assert dataset[0] == "bad"
    isolate.refresh(dataset)
    assert dataset[0] == "good"


def test_two_datasets_of_a_class_do_not_share_their_bad_samples():
    train, validation = (boxed(Plain(6, faults), on_crash=lambda _: -1) for faults in ({2: "exit"}, {}))
    assert (train[2], validation[2]) == (-1, 2)


def test_max_failures_counts_distinct_samples():
    dataset = boxed(Plain(9, dict.fromkeys([1, 2, 3], "segfault")), on_crash=lambda _: -1, max_failures=2)
    assert [dataset[index] for index in (1, 2, 1, 2)] == [-1] * 4
    with pytest.raises(isolate.CrashError, match=r"more than max_failures=2\. The first was:\nPlain\[1\]"):
        dataset[3]


def test_calls_with_arrays_of_one_shape_count_apart(new_failures):
    @isolate.sandboxed(on_crash=lambda _: -1, max_failures=2, start="fork")
    def decode(array):
        misbehave("segfault")

    assert [decode(np.full(3, value)) for value in (1, 2, 1)] == [-1] * 3
    assert len(new_failures()) == 2
    with pytest.raises(isolate.CrashError, match="max_failures"):
        decode(np.full(3, 3))


@pytest.mark.slow
@pytest.mark.parametrize(("length", "max_failures"), [(1000, 20), (1000, None), (3, 20)])
def test_a_dataset_where_everything_fails_stops_with_the_first_report(tmp_path, length, max_failures):
    original = Plain(length, dict.fromkeys(range(length), "segfault"), tmp_path / "diary")
    failure = failure_of(boxed(original, on_crash="replace", max_failures=max_failures), 2)
    assert (failure.index, failure.library) == (2, "libfaults.so")
    assert len(set(tries(tmp_path / "diary"))) <= 33


def test_max_calls_renews_between_samples():
    load = isolate.sandboxed(lambda index: (index, os.getpid()), max_calls=4)
    indices, processes = zip(*map(load, range(10)), strict=True)
    assert indices == tuple(range(10))
    assert [processes.count(one) for one in dict.fromkeys(processes)] == [4, 4, 2]


@pytest.mark.slow
def test_a_leak_of_350_kb_a_call_leaves_memory_flat(caplog):
    def load(index):
        faults.library().leak(350_000)
        return index, psutil.Process().memory_info().rss

    def growth(**options):
        indices, sizes = zip(*map(isolate.sandboxed(load, **options), range(600)), strict=True)
        assert indices == tuple(range(600))
        return max(sizes) - sizes[0]

    assert growth() > 180e6
    assert growth(max_memory="30MB") < 40e6
    assert caplog.messages == []


def test_a_slow_sample_is_reported_once_and_left_alone(monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "SLOW_SECONDS", 0.1)
    wait = isolate.sandboxed(lambda milliseconds: faults.library().poll_ms(milliseconds))
    assert wait(1500) == 0
    (message,) = caplog.messages
    assert "<lambda>(1500) has run for" in message


def test_a_report_file_is_private_and_holds_no_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("STORE_KEY", "hunter2hunter2")
    failure = failure_of(boxed(Plain(3, {1: "exit"}), env={"OTHER": "hunter3"}, report_dir=tmp_path / "kept"), 1)
    (path,) = (tmp_path / "kept").iterdir()
    assert (str(path), stat.S_IMODE(path.stat().st_mode)) == (failure.report, 0o600)
    assert "hunter" not in path.read_text()
    assert json.loads(path.read_text())["version"] == 1


def test_getitems_blames_one_sample_of_its_batch(tmp_path):
    dataset = boxed(Batched(9, {4: "segfault"}, tmp_path / "diary"), on_crash=lambda failure: -failure.index)
    for _ in range(2):
        assert dataset.__getitems__([3, 4, 5]) == [3, -4, 5]
    assert tries(tmp_path / "diary").count(4) == 3


def test_getitems_tells_of_a_batch_whose_samples_pass_alone(caplog, new_failures):
    dataset = boxed(Batched(9, {1: "damage", 4: "trip"}), on_crash="replace")
    assert dataset.__getitems__([0, 1, 2]) + dataset.__getitems__([3, 4, 5]) == list(range(6))
    assert new_failures() == []
    (message,) = caplog.messages
    assert "the latest were 0, 1, 2" in message


def test_getitems_with_no_retries_runs_each_sample_once(tmp_path):
    dataset = boxed(Batched(9, {4: "segfault"}, tmp_path / "diary"), on_crash=lambda _: -1, retries=0)
    assert dataset.__getitems__([3, 4, 5]) == [3, -1, 5]
    assert tries(tmp_path / "diary") == [3, 4, 5]


class Finished(Plain):
    def __getitems__(self, indices):
        return np.array([self[index] for index in indices]), random.random()


@pytest.mark.parametrize("indices", [[], [2], [0, 1, 2], [3, 4, 5]])
def test_getitems_may_return_a_finished_batch_of_any_size_also_after_a_crash(indices):
    dataset = boxed(Finished(9, {4: "segfault"}), on_crash="replace")
    random.seed(0)
    rows, drawn = dataset.__getitems__(indices)
    assert drawn == random.Random(0).random()
    assert [row == index for row, index in zip(rows, indices, strict=True)] == [index != 4 for index in indices]


@pytest.mark.parametrize("options", [{"retries": 0}, {"on_crash": lambda _: -1}])
def test_a_finished_batch_is_never_put_together_from_single_samples(options):
    with pytest.raises(isolate.SandboxError, match="returns tuple, not a list with one sample for each index"):
        boxed(Finished(9, {4: "segfault"}), **options).__getitems__([0, 1] if "retries" in options else [3, 4])


def test_avoid_takes_plain_indices(tmp_path):
    original = Plain(5, {2: "segfault"}, tmp_path / "diary")
    dataset = boxed(original, avoid=[2], on_crash=lambda _: -1)
    assert [dataset[index] for index in range(5)] == [0, 1, -1, 3, 4]
    assert str(failure_of(boxed(original, avoid=[2]), 2)).startswith("Plain[2] is listed as bad\n")
    assert 2 not in tries(tmp_path / "diary")


def test_a_clean_run_says_nothing_at_exit(tmp_path):
    code = "import isolate; print(isolate.sandboxed(abs, on_crash=print)(-1), isolate.failures())"
    result = run_script(tmp_path, code)
    assert (result.stdout, result.stderr) == ("1 []\n", "")
