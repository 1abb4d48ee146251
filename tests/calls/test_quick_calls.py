"""A call that is like the one before it is made in C. Whatever differs sends it the long way."""

import os
import pickle
import random
import signal
import threading
import time

import faults
import numpy as np
import pytest

import isolate
from isolate._process.sandbox import Sandbox


class Scaled:
    factor, count = 1, 0

    def __getitem__(self, index):
        return index() if callable(index) else ACTIONS[index](self) if index in ACTIONS else self.factor * index


def count(dataset):
    dataset.count += 1
    return dataset.count


ACTIONS = {
    "count": count,
    "draw": lambda _: random.random(),
    "print": lambda _: print("hello"),
    "raise": lambda _: {}["key"],
    "large": lambda _: np.ones(100_000),
    "pickled": lambda _: {1, 2},
    "slow": lambda _: time.sleep(0.2) or "done",
    "spin": lambda _: faults.library().spin(),
    "crash": lambda _: faults.library().segfault(),
    "interrupt": lambda _: os.kill(os.getppid(), signal.SIGINT) or time.sleep(30),
    "process": lambda _: os.getpid(),
}


@pytest.fixture
def dataset(monkeypatch, only_thread):
    """Its latest call has been a quick one."""
    made, quick, note = isolate.sandboxed(Scaled(), start="fork", timeout=1), [], Sandbox.note_exchange
    monkeypatch.setattr(Sandbox, "note_exchange", lambda *args: quick.append(args[1]) or note(*args))
    for index in range(1000):
        assert made[index] == index
        if len(quick) > 2:
            break
    assert quick == [True] * 3
    return made


def test_the_callers_change_arrives(dataset):
    dataset.factor = 3
    assert [dataset[index] for index in range(5)] == [0, 3, 6, 9, 12]


def test_a_change_arrives_after_a_call_that_could_not_be_sent(dataset):
    dataset.factor = 3
    with pytest.raises(pickle.PicklingError):
        dataset[threading.Lock()]
    assert dataset[2000] == 6000


def test_the_sandboxs_change_shows(dataset):
    assert [(dataset["count"], dataset.count, dataset[7]) for _ in range(3)] == [(1, 1, 7), (2, 2, 7), (3, 3, 7)]


@pytest.mark.parametrize("seeds_first", [False, True])
def test_a_first_draw_is_the_callers(dataset, seeds_first):
    if seeds_first:
        random.seed(5)
    twin = random.Random()
    twin.setstate(random.getstate())
    assert [dataset["draw"], random.random(), dataset["draw"]] == [twin.random() for _ in range(3)]


def test_output_is_shown(dataset, capsys):
    dataset["print"]
    assert capsys.readouterr().out == "hello\n"


def test_other_results_and_arguments_cross(dataset):
    assert [dataset["pickled"], dataset["large"].sum(), dataset["slow"], dataset[lambda: 5]] == [{1, 2}, 1e5, "done", 5]


@pytest.mark.parametrize(
    ("action", "error"),
    [("raise", KeyError), ("crash", isolate.CrashError), ("spin", isolate.HangError), ("interrupt", KeyboardInterrupt)],
)
def test_a_failure_is_that_calls_alone(dataset, action, error):
    with pytest.raises(error):
        dataset[action]
    assert dataset[8] == 8


def test_refresh_and_a_kill_give_another_sandbox(dataset):
    first = dataset["process"]
    isolate.refresh(dataset)
    second = [dataset["process"] for _ in range(9)][-1]
    os.kill(second, signal.SIGKILL)
    assert len({first, second, dataset["process"]}) == 3


def test_another_threads_change_arrives(dataset):
    thread = threading.Thread(target=lambda: setattr(dataset, "factor", dataset[4]))
    thread.start()
    thread.join()
    assert dataset[2] == 8


def test_calls_are_quick_again_once_another_thread_has_ended(dataset, monkeypatch):
    thread = threading.Thread(target=lambda: dataset[4])
    thread.start()
    thread.join()
    quick, note = [], Sandbox.note_exchange
    monkeypatch.setattr(Sandbox, "note_exchange", lambda *args: quick.append(1) or note(*args))
    assert [dataset[index] for index in range(2000, 3000)] == list(range(2000, 3000))
    assert quick
