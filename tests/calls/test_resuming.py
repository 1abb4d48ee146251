"""A sandboxed stream whose sandbox dies gives exactly the items of an undisturbed run, or raises."""

import itertools
import os
import pickle
import random
import signal

import numpy as np
import pytest
import stream_support as streams
from same_support import observe, plain
from stream_support import Crashes, Log

import isolate
from isolate._supervise.digest import UNKNOWN, Digester

KINDS = [
    streams.Rows,
    streams.Whole,
    streams.Shuffled,
    streams.Counting,
    streams.WithCursor,
    streams.RaisesOnLoad,
    streams.CrashesOnLoad,
    streams.RaisesOnSave,
]


@pytest.mark.parametrize("kind", KINDS)
def test_two_passes_are_those_of_an_undisturbed_run_while_the_caller_draws_too(tmp_path, kind):
    def run(dataset):
        random.seed(0)
        return [(item, count % 3 and random.random()) for _ in range(2) for count, item in enumerate(dataset)]

    crashes = streams.Signals([0, 5, 400, 401, 499], tmp_path)
    assert run(isolate.sandboxed(kind(500, crashes), retries=3)) == run(kind(500))
    assert crashes.have_struck


def test_control_a_partial_state_dict_alone_loses_rows():
    first, second = streams.Shuffled(100), streams.Shuffled(100)
    rows = list(itertools.islice(first, 50))
    second.load_state_dict(first.state_dict())
    assert len([*rows, *second]) < 100


def test_a_crash_before_the_first_item_of_a_later_pass_does_not_skip_an_epoch(tmp_path):
    def story(read):
        def told(protect):
            dataset = protect(streams.Rows(20, read))
            iter(dataset)
            yield list(dataset), dataset.epoch

        return told

    crashes = streams.Signals(random.Random(2).sample(range(20), 20)[:1], tmp_path)
    assert observe(story(crashes), isolate.sandboxed) == observe(story(int), plain)
    assert crashes.have_struck


@pytest.mark.parametrize("kind", [streams.Whole, streams.WithCursor])
def test_a_whole_state_dict_spares_the_replay_but_not_the_overlap(tmp_path, kind):
    log = Log(tmp_path / "log", Crashes([900], tmp_path))
    assert list(isolate.sandboxed(kind(1000, log))) == list(range(1000))
    _, successor = log.rows_by_process().values()
    assert 500 < successor[0] <= 900 - 32


@pytest.mark.parametrize("kind", [streams.Cursor, streams.Counting])
@pytest.mark.parametrize("given", [3, 700])
def test_what_the_caller_assigns_just_before_the_crash_holds(tmp_path, kind, given):
    def run(dataset):
        rows = iter(dataset)
        first = list(itertools.islice(rows, given))
        setattr(dataset, *(("next", 900) if kind is streams.Cursor else ("length", given + 9)))
        return first, list(rows)

    crashes = Crashes([900 if kind is streams.Cursor else given], tmp_path)
    assert run(isolate.sandboxed(kind(1000, crashes))) == run(kind(1000))
    assert crashes.have_struck


def test_a_count_of_passes_beside_native_code_is_named_and_its_pass_is_not_resumed(tmp_path):
    (tmp_path / "struck 7").touch()
    dataset = isolate.sandboxed(streams.Rows(20, Crashes([7], tmp_path)), start="fork")
    assert len(list(dataset)) == 20
    (tmp_path / "struck 7").unlink()
    with pytest.raises(isolate.CrashError, match="other samples"):
        list(dataset)
    with pytest.warns(RuntimeWarning, match=r"Rows\.epoch"):
        list(dataset)


def test_a_generator_function_is_replayed(tmp_path):
    def rows(read, length):
        for row in range(length):
            yield np.full(3, read(row))

    crashes = Crashes([3], tmp_path)
    assert [item[0] for item in isolate.sandboxed(rows)(crashes, length=6)] == list(range(6))
    assert crashes.have_struck


def test_a_fresh_interpreter_resumes_too(tmp_path):
    crashes = Crashes([400], tmp_path)
    assert list(isolate.sandboxed(streams.Shuffled(500, crashes), start="fresh")) == list(streams.Shuffled(500))
    assert crashes.have_struck


def test_a_kill_between_two_items(tmp_path):
    log = Log(tmp_path / "log")
    rows = iter(isolate.sandboxed(streams.Shuffled(50, log)))
    given = list(itertools.islice(rows, 20))
    (pid,) = log.rows_by_process()
    os.kill(pid, signal.SIGKILL)
    assert [*given, *rows] == list(streams.Shuffled(50))


def test_other_items_than_before_raise_the_crash(tmp_path):
    given = []
    with pytest.raises(isolate.CrashError, match="from its start, it gave other samples") as caught:
        given.extend(isolate.sandboxed(streams.Unrepeatable(500, Crashes([400], tmp_path))))
    assert [row for row, _ in given] == list(range(400))
    assert caught.value.failure.signal == "SIGSEGV"


@pytest.mark.parametrize("kind", [streams.RaisesOnLoad, streams.CrashesOnLoad, streams.Shuffled])
def test_a_row_that_always_crashes_is_what_is_reported(kind):
    with pytest.raises(isolate.CrashError, match="SIGSEGV") as caught:
        list(isolate.sandboxed(kind(500, Crashes([400])), start="fork"))
    assert caught.value.failure.confirmed == "fork"


def test_with_no_retries_nothing_runs_twice(tmp_path):
    log = Log(tmp_path / "log", Crashes([400], tmp_path, "kill"))
    with pytest.raises(isolate.CrashError, match="retries=0"):
        list(isolate.sandboxed(streams.Whole(500, log), retries=0))
    assert list(log.rows_by_process().values()) == [list(range(401))]


def test_a_generator_that_was_sent_a_value_is_not_replayed(tmp_path):
    @isolate.sandboxed
    def total(read):
        start = yield 0
        yield 0
        yield start + read(1)

    stream = total(Crashes([1], tmp_path))
    assert (next(stream), stream.send(5)) == (0, 0)
    with pytest.raises(isolate.CrashError, match="sent into it"):
        next(stream)


def test_a_row_that_always_takes_too_much_memory_is_not_tried_for_ever():
    @isolate.sandboxed(max_memory="20MB")
    def rows():
        yield 0
        held = []
        while len(held) < 2000:
            held.append(np.ones(1 << 17))
        yield 1

    with pytest.raises(isolate.CrashError, match="max_memory"):
        list(rows())


def test_a_digest_follows_the_values_and_not_which_parts_are_shared():
    digest, row = Digester().digest, {"name": "a" * 9, "image": np.zeros((300, 300))}
    assert digest([row, row]) == digest([pickle.loads(pickle.dumps(row)) for _ in range(2)])
    one_hot = [np.eye(1, 90_000, at) for at in (0, 1, 50_000, 89_999)]
    assert len({digest(value) for value in (*one_hot, 1, 1.0, "1", np.ones(1), np.ones((1, 1)))}) == 9
    assert digest(item for item in ()) == UNKNOWN


def test_a_digest_ends_on_cycles_and_on_many_paths_to_one_part():
    cycle, shared = [], [1]
    cycle.append(cycle)
    for _ in range(45):
        shared = [shared, shared]
    assert UNKNOWN not in map(Digester().digest, (cycle, shared))
