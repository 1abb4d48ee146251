"""State that a sandbox changes, many datasets, several threads, and refresh()."""

import multiprocessing
import os
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import is_gone
from same_support import assert_same

import isolate
from isolate._supervise.thread_slots import MAX_SANDBOXES

READY = False


class Lazy:
    """Each way pairs a note that travels to the caller with something that stays in the sandbox."""

    def __init__(self, way):
        self.way = way
        self.opened, self.shard, self.descriptor = False, -1, None
        self.handle, self.table = None, {}
        self.have, self.rows = [False] * 4, np.zeros(4)

    @isolate.sandboxed
    def __getitem__(self, index):
        return getattr(self, self.way)(index)

    def flag_and_handle(self, index):
        if not self.opened:
            self.opened, self.handle = True, [7]
        return self.handle[0]

    def number_and_table(self, index):
        if self.shard != 3:
            self.shard = 3
            self.table.update(value=7)
        return self.table["value"]

    def flag_and_library(self, index):
        if not self.opened:
            self.opened, os.environ["SET_UP"] = True, "7"
        return int(os.environ["SET_UP"])

    def global_flag(self, index):
        global READY
        if not READY:
            READY, os.environ["SET_UP"] = True, "7"
        return int(os.environ["SET_UP"])

    def flags_and_rows(self, index):
        if not self.have[index]:
            self.have[index], self.rows[index] = True, 7
        return self.rows[index]

    def bare_descriptor(self, index):
        if self.descriptor is None:
            self.descriptor = os.open(__file__, os.O_RDONLY)
        return len(os.pread(self.descriptor, 7, 0))


@pytest.mark.parametrize(
    "way",
    ["flag_and_handle", "number_and_table", "flag_and_library", "global_flag", "flags_and_rows", "bare_descriptor"],
)
def test_a_new_sandbox_is_not_told_that_it_has_what_the_last_one_had(way):
    data = Lazy(way)
    assert data[1] == data[1] == 7
    isolate.refresh(data)
    assert data[1] == 7
    assert data.descriptor is None  # A __del__ here would close someone else's file.


def test_a_position_carries_over_to_a_new_sandbox():
    class Data:
        def __init__(self):
            self.last = -1

        @isolate.sandboxed(max_calls=1)
        def __getitem__(self, index):
            before, self.last = self.last, index
            return before

    data = Data()
    assert [data[index] for index in (5, 9, 2)] == [-1, 5, 9]
    assert vars(data) == {"last": 2}


def test_an_attribute_that_only_a_sandbox_had_is_missing_again_in_the_next():
    class Data:
        @isolate.sandboxed
        def __getitem__(self, index):
            self.calls = getattr(self, "calls", 0) + 1
            self.last = [index]
            return self.calls

    data = Data()
    assert (data[0], data[0], data.calls) == (1, 2, 2)
    isolate.refresh(data)
    assert data[0] == 1


def test_a_class_keeps_its_own_setattr():
    class Data:
        order = None

        def __setattr__(self, name, value):
            super().__setattr__(name, value * 2 if name == "size" else value)

        @isolate.sandboxed
        def __getitem__(self, index):
            self.order = self.order or [random.random()]
            return self.order[0]

    data = Data()
    first = data[0]
    data.size = 2
    assert (data.size, data[0]) == (4, first)
    data.order = None
    assert data[0] != first


def test_emptying_a_cache_reaches_the_sandbox_of_every_thread():
    class Data:
        @isolate.sandboxed
        def __getitem__(self, index):
            self.cache[index] = index
            return len(self.cache)

    data = Data()
    data.cache = {}
    with ThreadPoolExecutor(1) as other:
        for _ in range(2):
            assert [data[0], data[1]] == [1, 2]
            data.cache.clear()
            assert list(other.map(data.__getitem__, (0, 1))) == [1, 2]
            data.cache.clear()


def test_refresh_shows_a_change_that_is_not_watched():
    class Data:
        def __init__(self):
            self.labels = [0] * 5_000_000

        @isolate.sandboxed
        def __getitem__(self, index):
            return self.labels[index]

    data = Data()
    with pytest.warns(RuntimeWarning, match=r"Data\.labels is beyond what isolate can watch"):
        assert data[5] == 0
    data.labels[5] = 1
    assert data[5] == 0
    isolate.refresh(types.SimpleNamespace(splits={"train": [data]}))
    assert data[5] == 1


class Part:
    def __init__(self, number, peek):
        self.number = number
        if peek:
            self.first = self[0]

    @isolate.sandboxed
    def __getitem__(self, index):
        return self.number, os.getpid()


def test_a_thousand_parts_share_one_process():
    parts = [Part(number, peek=False) for number in range(1000)]
    numbers, pids = zip(*(part[0] for part in parts), strict=True)
    assert numbers == tuple(range(1000))
    assert len(set(pids)) == 1


@pytest.mark.slow
def test_parts_that_peek_at_themselves_do_not_take_turns_in_forking():
    parts = [Part(number, peek=True) for number in range(40)]
    assert sum(not is_gone(part.first[1]) for part in parts) <= MAX_SANDBOXES
    [part[0] for part in parts]
    assert len({part[0][1] for _ in range(2) for part in parts}) <= MAX_SANDBOXES


def test_a_sandbox_ends_with_its_dataset():
    class Data:
        @isolate.sandboxed(max_calls=12345)
        def __getitem__(self, index):
            self.last = [index]
            return os.getpid()

    data = Data()
    pid = data[0]
    del data
    assert is_gone(pid)


@pytest.mark.parametrize("quiet_calls", [0, 1])
def test_threads_do_not_repeat_each_others_draws(quiet_calls):
    class Data:
        def __init__(self):
            self.own = np.random.default_rng(0)
            self.together = multiprocessing.Barrier(4)

        @isolate.sandboxed
        def __getitem__(self, index):
            self.together.wait()
            return [random.random(), np.random.random(), self.own.random()] if index >= quiet_calls else []

    data, drawn = Data(), []
    between = threading.Barrier(4)

    def load():
        for index in range(25):
            drawn.extend(data[index])
            between.wait()

    with ThreadPoolExecutor(4) as pool:
        for task in [pool.submit(load) for _ in range(4)]:
            task.result()
    assert len(set(drawn)) == len(drawn) == 12 * (25 - quiet_calls)


class Model:
    def __init__(self):
        self.epoch, self.count, self.cache, self.lazy = 0, 0, {}, None
        self.rng, self.steps, self.weights = np.random.default_rng(0), [types.SimpleNamespace(p=0.5)], np.ones(4)

    def __getitem__(self, index):
        self.count += 1
        if self.lazy is None:
            self.lazy = [np.random.random()]
        if index == 3 and random.random() < 0.5:
            raise ValueError(self.rng.integers(100))
        kept = self.cache.setdefault(index, random.gauss(0, 1))
        return self.epoch, self.count, kept, self.lazy, [self.rng.random() < s.p for s in self.steps], self.weights + 0


MOVES = {
    "load": lambda data, n: data[n],
    "load twice": lambda data, n: (data[n], data[0]),
    "set epoch": lambda data, n: setattr(data, "epoch", n),
    "reset count": lambda data, n: setattr(data, "count", n),
    "reset lazy": lambda data, n: setattr(data, "lazy", None),
    "clear cache": lambda data, n: (data.cache.clear(), data[0]),
    "new cache": lambda data, n: setattr(data, "cache", {n: 0.0}),
    "fill cache": lambda data, n: data.cache.update({n: random.random()}),
    "add step": lambda data, n: data.steps.append(types.SimpleNamespace(p=n / 4)),
    "drop steps": lambda data, n: data.steps.__delitem__(slice(n, None)),
    "tune step": lambda data, n: [setattr(step, "p", n / 3) for step in data.steps[-1:]],
    "weigh": lambda data, n: data.weights.__setitem__(n, random.random()),
    "new generator": lambda data, n: setattr(data, "rng", np.random.default_rng(n)),
    "seed": lambda data, n: (random.seed(n), np.random.seed(n)),
    "draw": lambda data, n: (data.rng.random(), random.gauss(0, 1), np.random.normal()),
}


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from([*MOVES, *["load"] * 6]), st.integers(0, 3)), min_size=8, max_size=30))
def test_any_order_of_loads_and_changes_gives_the_same(moves):
    def story(protect):
        data = protect(Model)()
        for name, number in [*moves, ("load twice", 1)]:
            try:
                yield MOVES[name](data, number), data.count
            except ValueError as error:
                yield error.args

    assert_same(story)
