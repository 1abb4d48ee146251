"""state_dict() describes what the caller has been given, and load_state_dict() reaches the sandbox."""

import collections
import dataclasses
import itertools
import os
import pickle
import signal
import threading

import numpy as np
import pytest
import stream_support as streams
from same_support import assert_same, plain
from stream_support import Crashes, Log

import isolate


def instance(protect, kind, method):
    return lambda *args: protect(kind(*args))


def whole_class(protect, kind, method):
    return protect(kind)


def one_method(protect, kind, method):
    return type("Data", (kind,), {method: protect(getattr(kind, method))})


def subclass_with_its_own(protect, kind, method):
    class Data(one_method(protect, kind, method)):
        def state_dict(self):
            return {"inner": super().state_dict()}

        def load_state_dict(self, state):
            super().load_state_dict(state["inner"])

    return Data


each_way = pytest.mark.parametrize("wrap", [instance, whole_class, one_method, subclass_with_its_own])


@each_way
def test_a_stream_is_saved_and_loaded(wrap):
    def story(protect):
        make = wrap(protect, streams.Whole, "__iter__")
        first, second = make(9), make(9)
        save = first.state_dict
        yield save()
        rows = iter(first)
        yield next(rows), next(rows), first.state_dict(), save()
        early = pickle.dumps(first.state_dict())
        second.load_state_dict(pickle.loads(early))
        yield second.state_dict(), list(second), second.state_dict()
        yield list(rows), first.state_dict()
        first.load_state_dict(pickle.loads(early))
        yield first.state_dict(), list(itertools.islice(first, 3)), first.state_dict()

    assert_same(story)


def test_control_the_original_does_not_follow_its_stream():
    original = streams.Whole(9)
    proxy = isolate.sandboxed(original)
    list(proxy)
    assert (original.state_dict(), proxy.state_dict()) == ({"next": 0}, {"next": 9})


class Positioned:
    """Each pass goes on from `position`, which changes along with a buffer."""

    def __init__(self):
        self.position, self.buffer = 0, None

    def __iter__(self):
        while self.position < 9:
            self.buffer = np.full(2, self.position)
            self.position += 1
            yield self.buffer

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@each_way
@pytest.mark.parametrize("is_closed", [True, False])
def test_the_state_that_was_just_saved_is_loaded(wrap, is_closed):
    def story(protect):
        dataset = wrap(protect, Positioned, "__iter__")()
        rows = iter(dataset)
        yield next(rows), next(rows)
        if is_closed:
            rows.close()
        dataset.load_state_dict(dataset.state_dict())
        yield list(dataset)

    assert_same(story)


def test_a_load_in_mid_pass_reaches_the_stream_and_its_successor(tmp_path):
    class Data(Positioned):
        def __iter__(self):
            return (read(int(row[0])) for row in super().__iter__())

    read = Crashes([6], tmp_path)
    dataset = isolate.sandboxed(Data())
    rows = iter(dataset)
    assert (next(rows), next(rows)) == (0, 1)
    dataset.load_state_dict({"position": 6})
    assert list(rows) == [6, 7, 8]
    assert read.have_struck


@pytest.mark.parametrize("wrap", [instance, whole_class, one_method])
def test_an_iterator_is_saved_and_loaded(tmp_path, wrap):
    def story(protect):
        dataset = wrap(protect, streams.WithCursor, "__iter__")(9, int if protect is plain else crashes)
        first, second = iter(dataset), iter(dataset)
        yield hasattr(dataset, "state_dict"), next(first), next(first), first.state_dict()
        second.load_state_dict(first.state_dict())
        yield list(second), second.state_dict(), list(second)
        second.load_state_dict({"next": 7})
        yield list(second)

    crashes = Crashes([2, 8], tmp_path)
    assert_same(story)
    assert crashes.have_struck


class Counted:
    def __init__(self):
        self.seen = collections.deque()

    def __len__(self):
        return 9

    def __getitem__(self, index):
        self.seen.append(index)
        return sum(self.seen)

    def state_dict(self):
        return {"seen": np.array(self.seen, int)}

    def load_state_dict(self, state):
        state["seen"] += 0  # It may write to what it is given.
        self.seen.clear()
        self.seen.extend(state["seen"].tolist())


@each_way
def test_an_indexed_dataset_is_saved_and_loaded(wrap):
    def story(protect):
        dataset = wrap(protect, Counted, "__getitem__")()
        empty = dataset.state_dict()
        yield dataset[3], dataset[4], (saved := dataset.state_dict())
        dataset.load_state_dict(empty)
        yield dataset[1]
        dataset.load_state_dict(saved)
        yield dataset[1], dataset.state_dict()

    assert_same(story)


@pytest.mark.parametrize("wrap", [instance, whole_class, one_method])
def test_nothing_gains_a_state_dict(wrap):
    dataset = wrap(isolate.sandboxed, streams.Rows, "__iter__")(3)
    for thing in (dataset, iter(dataset), iter(isolate.sandboxed(streams.Whole(3)))):
        assert not hasattr(thing, "state_dict")
        assert not hasattr(thing, "load_state_dict")


def test_other_bases_and_remade_classes_keep_their_state_dict():
    class Other(streams.Whole):
        def state_dict(self):
            return "other", super().state_dict()

    class Both(isolate.sandboxed(streams.Whole), Other):
        pass

    @dataclasses.dataclass(slots=True)
    class Remade(Positioned):
        position: int = 7

        @isolate.sandboxed
        def __iter__(self):
            return Positioned.__iter__(self)

    both, remade = Both(3), Remade()
    assert (list(both), both.state_dict()) == ([0, 1, 2], ("other", {"next": 3}))
    assert (len(list(remade)), remade.state_dict()) == (2, {"position": 9})


def test_a_module_keeps_its_own_state_dict():
    torch = pytest.importorskip("torch")
    layers = isolate.sandboxed(torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(1, 1)))
    layers[0]
    layers.state_dict(destination=(found := {}))
    assert list(found) == ["1.weight", "1.bias"]


def test_the_state_outlives_the_sandbox(tmp_path):
    log = Log(tmp_path / "log", Crashes([7]))
    dataset = isolate.sandboxed(streams.Whole(9, log), start="fork")
    rows = iter(dataset)
    assert list(itertools.islice(rows, 3)) == [0, 1, 2]
    (pid,) = log.rows_by_process()
    os.kill(pid, signal.SIGKILL)
    assert dataset.state_dict() == {"next": 3}
    with pytest.raises(isolate.CrashError):
        list(rows)
    assert dataset.state_dict() == {"next": 7}


def test_a_state_that_is_lost_raises_until_another_is_loaded():
    dataset = isolate.sandboxed(streams.Unrepeatable(9, Crashes([7])))
    with pytest.raises(isolate.CrashError):
        list(dataset)
    with pytest.raises(isolate.SandboxError, match="cannot be resumed"):
        dataset.state_dict()
    dataset.load_state_dict({"next": 8})
    assert dataset.state_dict() == {"next": 8}
    assert [row for row, _ in dataset] == [8]


def test_another_thread_gets_the_state_of_the_stream():
    dataset, found = isolate.sandboxed(streams.Whole(9)), []
    rows = iter(dataset)
    next(rows)
    thread = threading.Thread(target=lambda: found.append(dataset.state_dict()))
    thread.start()
    thread.join()
    assert (found, next(rows)) == ([{"next": 1}], 1)


@pytest.mark.parametrize("wrap", [instance, whole_class, one_method])
@pytest.mark.parametrize("kind", [streams.Whole, streams.WithCursor])
def test_a_stock_worker_gets_the_state_of_its_stream(kind, wrap):
    """As torchdata's StatefulDataLoader asks for it, after each batch."""
    data = pytest.importorskip("torch.utils.data")

    class Saving(data.IterableDataset):
        def __init__(self, inner):
            self.inner = inner

        def __iter__(self):
            rows = iter(self.inner)
            stateful = rows if hasattr(rows, "state_dict") else self.inner
            return ((row, stateful.state_dict()) for row in rows)

    def story(protect):
        dataset = wrap(protect, kind, "__iter__")(5)
        yield next(iter(dataset)), list(data.DataLoader(Saving(dataset), 2, num_workers=1))

    assert_same(story)
