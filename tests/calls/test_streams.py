"""Generator functions, `__iter__` and whole iterables."""

import functools
import itertools
import multiprocessing
import os
import queue
import random
import threading

import faults
import numpy as np
import pytest
from processes import is_gone
from same_support import assert_same

import isolate
from isolate._diagnosis import deadlock


def test_draws_and_changes_interleave_as_without_isolate():
    def story(protect):
        class Data:
            def __init__(self):
                self.scale, self.position = 1, 0

            @protect
            def __iter__(self):
                for self.position in range(4):
                    yield random.random() * self.scale

        data = Data()
        for _ in range(2):
            for pair in zip(data, data, strict=True):
                data.scale += 1
                yield pair, random.random(), data.position

    assert_same(story)


def test_send_throw_and_return():
    def story(protect):
        @protect
        def echo(first):
            try:
                yield (yield first)
            except KeyError as error:
                yield error.args
            return "done"

        stream = echo(1)
        yield next(stream), stream.send(2), stream.throw(KeyError(3))
        with pytest.raises(StopIteration, match="done"):
            next(stream)

    assert_same(story)


def test_a_plain_iter_acts_when_it_is_called():
    class Shuffled:
        def __iter__(self):
            return iter(np.random.permutation(5))

    def story(protect):
        stream = iter(protect(Shuffled()))
        yield np.random.random(), list(stream)

    assert_same(story)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("persistent", [False, True])
def test_an_iterable_dataset_in_the_stock_loader(workers, persistent):
    data = pytest.importorskip("torch.utils.data")

    class Shards(data.IterableDataset):
        epoch = 0

        def __iter__(self):
            info = data.get_worker_info()
            self.epoch += 1
            for index in range(info.id, 8, info.num_workers) if info else range(8):
                yield index, self.epoch, random.random()

    def story(protect):
        for dataset in (protect(Shards)(), protect(Shards())):
            loader = data.DataLoader(dataset, 2, num_workers=workers, persistent_workers=persistent and workers > 0)
            yield list(loader), list(itertools.islice(loader, 1)), list(loader)

    assert_same(story)


def test_nothing_is_made_before_it_is_asked_for_and_leaving_closes_it():
    made, closed = multiprocessing.RawValue("i"), multiprocessing.RawValue("i")

    @isolate.sandboxed
    def endless():
        try:
            while True:
                made.value += 1
                yield os.getpid()
        finally:
            closed.value += 1

    for pid in endless():
        assert pid != os.getpid()
        if made.value == 3:
            break
    assert (made.value, closed.value) == (3, 1)


def test_its_sandbox_ends_with_the_iterable():
    iterable = isolate.sandboxed(map(lambda _: os.getpid(), range(3)))  # noqa: C417
    (pid,) = set(iterable)
    assert pid != os.getpid()
    del iterable
    assert is_gone(pid)


@pytest.mark.parametrize("size", [4, 1 << 18])
def test_a_reused_buffer_does_not_change_earlier_items(size):
    def reusing():
        buffer = np.empty(size)
        for value in range(6):
            buffer[:] = value
            yield buffer

    assert [item[-1] for item in list(reusing())] == [5] * 6
    assert [set(item) for item in list(isolate.sandboxed(reusing)())] == [{value} for value in range(6)]


def test_a_crash_says_how_far_it_came():
    @isolate.sandboxed(start="fork")
    def crashing():
        yield from (1, 2)
        faults.library().segfault()

    stream = crashing()
    assert (next(stream), next(stream)) == (1, 2)
    with pytest.raises(isolate.CrashError, match="it had given 2 items"):
        next(stream)


class TypingError(Exception):
    pass


class Prefetcher:
    """Like FFCV's loader: when its thread dies, nothing tells the consumer."""

    def __init__(self, good, monitored):
        self.good, self.monitored = good, monitored

    def __iter__(self):
        items = queue.Queue()
        if self.monitored:  # as under a progress bar
            threading.Thread(target=functools.partial(threading.Event().wait, 3600), daemon=True).start()
        threading.Thread(target=self.produce, args=[items], daemon=True).start()
        return iter(items.get, None)

    def produce(self, items):
        for item in range(self.good):
            items.put(item)
        raise TypingError("cannot compile")


@pytest.mark.parametrize(("good", "monitored"), [(0, False), (2, True)])
def test_the_exception_that_killed_the_producer_reaches_the_consumer(good, monitored, monkeypatch):
    monkeypatch.setattr(deadlock, "_STILL_SECONDS_BESIDE_TIMED_WAITS", 1.0)
    received = []
    with pytest.raises(TypingError, match="cannot compile") as caught:
        received.extend(isolate.sandboxed(Prefetcher(good, monitored)))
    assert received == list(range(good))
    assert "in produce" in str(caught.value.__cause__)
