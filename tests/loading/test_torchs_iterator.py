"""What a program can observe of the iterator and of a worker, beside the batches. Each is compared with torch's."""

import collections
import copy
import dataclasses
import multiprocessing
import os
import pickle
import signal
import time
import warnings
from pathlib import Path

import pytest
import torch
from loader_support import Numbers, Pids, Stream, as_it_is, children, flat, lists
from marks import many_workers, needs, with_and_without_workers
from torch.utils import data

import isolate

pytestmark = many_workers


def same(observe):
    """What `observe(loader_class)` gives, which must be what it gives for torch's."""
    expected = observe(data.DataLoader)
    assert observe(isolate.DataLoader) == expected
    return expected


@with_and_without_workers
def test_the_iterator_is_one_of_torchs(workers):
    def observe(kind):
        batches = iter(kind(Numbers(7), 2, num_workers=workers))
        stock = [base for base in type(batches).__mro__ if base.__module__.startswith("torch")]
        with pytest.raises(NotImplementedError):
            pickle.dumps(batches)
        with torch.profiler.profile() as profile:
            next(batches)
        spans = [event.name for event in profile.events() if "DataLoader" in event.name]
        return stock, len(batches), batches._num_yielded, batches._num_workers, spans

    assert same(observe)[1:4] == (4, 1, workers)


@pytest.mark.parametrize("given", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_reset_and_next_index(given):
    def observe(kind):
        batches = iter(loader := kind(Numbers(16), 2, **given))
        first, skipped = next(batches).tolist(), batches._next_index()
        rest = lists(batches)
        batches._reset(loader)
        return first, skipped, rest, batches._num_yielded, flat(batches), loader._iterator is batches

    assert same(observe)[4] == list(range(16))


def test_workers_can_be_watched_and_shut_down():
    def observe(kind):
        before = children()
        batches = iter(loader := kind(Pids(4), num_workers=2, persistent_workers=True))
        workers = batches._workers
        seen = [int(pid) for _, pid, _ in batches]
        facts = [
            seen == [worker.pid for worker in workers] * 2,
            [(w.is_alive(), w.exitcode, w.daemon) for w in workers],
        ]
        next(iter(loader))
        loader._iterator._shutdown_workers()
        for worker in workers:
            worker.join(60)
        return facts, batches._shutdown, [(w.is_alive(), w.exitcode) for w in workers], children() - before

    assert same(observe) == ([True, [(True, None, True)] * 2], True, [(False, 0)] * 2, set())


def test_workers_end_with_their_iterator_though_their_handles_are_held():
    def observe(kind):
        batches = iter(kind(Numbers(), num_workers=2))
        next(batches)
        workers = batches._workers
        del batches
        return [(worker.join(60), worker.exitcode) for worker in workers]

    assert same(observe) == [(None, 0)] * 2


@pytest.mark.parametrize("way", ["terminate", "kill"])
def test_a_worker_that_is_ended_through_its_handle_loses_no_batch(way):
    batches = iter(isolate.DataLoader(Numbers(12), num_workers=2))
    first, (worker, _) = next(batches), batches._workers
    pid = worker.pid
    getattr(worker, way)()
    worker.join(60)
    assert not worker.is_alive()
    assert flat([first, *batches]) == list(range(12))
    assert worker.pid != pid


def process_facts(samples):
    process, parent = multiprocessing.current_process(), multiprocessing.parent_process()
    own = process.name, process._identity, process.daemon, process.pid == os.getpid(), process.is_alive()
    return own, (parent.pid, parent.name, parent.is_alive()), Path("/proc/self/comm").read_text()


def test_a_worker_knows_itself_as_a_process_of_multiprocessing():
    def observe(kind):
        last = multiprocessing.Process()._identity[-1]
        batches = iter(kind(Numbers(2), num_workers=2, collate_fn=process_facts))
        names = [worker.name for worker in batches._workers]
        return [(own[0] in names, own[1][-1] - last, own[2:], *rest) for own, *rest in batches]

    assert [(number, parent[0]) for _, number, _, parent, _ in same(observe)] == [(1, os.getpid()), (2, os.getpid())]


def time_itself(samples):
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        time.sleep(20)
    except TimeoutError:
        return "timed out"


def test_a_handler_for_the_samples_own_alarm_is_inherited():
    def on_alarm(number, frame):
        raise TimeoutError

    previous = signal.signal(signal.SIGALRM, on_alarm)
    try:
        assert same(lambda kind: list(kind([0], num_workers=1, collate_fn=time_itself))) == ["timed out"]
    finally:
        signal.signal(signal.SIGALRM, previous)


def start_child(samples):
    (child := multiprocessing.Process(target=os._exit, args=[7])).start()
    child.join()
    return child.exitcode


def test_unlike_torchs_a_worker_may_have_children():
    assert list(isolate.DataLoader([0], num_workers=1, collate_fn=start_child)) == [7]


class Tidy(data.IterableDataset):
    def __init__(self, path):
        self.path = path

    def __iter__(self):
        try:
            yield from range(100)
        finally:
            self.path.write_text("closed")


@with_and_without_workers
def test_a_generator_that_is_left_early_runs_its_finally(workers, tmp_path):
    def observe(kind):
        path = tmp_path / kind.__module__
        next(iter(kind(Tidy(path), num_workers=workers)))
        return path.read_text()

    assert same(observe) == "closed"


class Unsharded(data.IterableDataset):
    def __len__(self):
        return 3

    def __iter__(self):
        return iter(range(3))


@pytest.mark.parametrize("asks", [False, True])
def test_an_iterable_that_gives_more_than_its_length_warns(asks):
    def observe(kind):
        loader = kind(dataset, num_workers=2)
        asks and len(loader)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            list(loader)
        return [(str(one.message), one.filename) for one in seen if "Length of" in str(one.message)]

    dataset = Unsharded()
    assert len(same(observe)) == 3 * asks


@pytest.mark.parametrize("given", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_an_iterables_batch_size_is_its_batch_samplers(given):
    def observe(kind):
        loader = kind(Stream(6), 2, **given)
        return [lists(loader) for loader.batch_sampler.batch_size in (3, 6)]

    assert same(observe) == [[[0, 1, 2], [3, 4, 5]], [[0, 1, 2, 3, 4, 5]]]


Request = collections.namedtuple("Request", "rows size")


class Sized(list):
    size = None


@dataclasses.dataclass
class Order:
    rows: list


def sized(rows, size):
    (batch := Sized(rows)).size = size
    return batch


class Echo(Numbers):
    def __getitems__(self, batch):
        return type(batch).__name__, repr(batch), getattr(batch, "size", None)


@with_and_without_workers
def test_getitems_gets_what_the_batch_sampler_gives(workers):
    batches = [{"rows": [1], "size": 9}, slice(0, 2), range(2), {3}, Request([1], 8), Order([2]), sized([1], 7), "a", 4]
    found = same(lambda kind: list(kind(Echo(), batch_sampler=batches, num_workers=workers, collate_fn=as_it_is)))
    assert [name for name, *_ in found] == [type(batch).__name__ for batch in batches]


class ByRequest(Numbers):
    def __getitems__(self, batch):
        rows, size = (batch["rows"], batch["size"]) if isinstance(batch, dict) else (batch, batch.size)
        return [(self[row], size) for row in rows]


@with_and_without_workers
def test_a_dict_is_bad_as_a_whole_and_a_list_keeps_its_attributes(workers, new_failures):
    def load(batches):
        given = {"num_workers": workers, "collate_fn": as_it_is, "on_crash": "drop"}
        return list(isolate.DataLoader(ByRequest(bad=[1]), batch_sampler=batches, **given))

    assert load([{"rows": [0, 1], "size": 8}, {"rows": [2], "size": 9}]) == [[(2, 9)]]
    assert load([sized([0, 1, 2], 8)]) == [[(0, 8), (2, 8)]]
    assert [failure.label for failure in new_failures()] == ["ByRequest[{'rows': [0, 1], 'size': 8}]", "ByRequest[1]"]


class Key:
    def __init__(self, row):
        self.row = row


class ByKey(Numbers):
    def __getitems__(self, key):
        return self[key.row]


def test_a_batch_object_is_not_known_by_its_address():
    keys = (Key(row) for row in [1, *range(2, 40)])
    loader = isolate.DataLoader(ByKey(bad=[1]), batch_sampler=keys, num_workers=1, collate_fn=as_it_is, on_crash="drop")
    assert list(loader) == list(range(2, 40))


def test_a_subclasss_own_hooks_are_used():
    def observe(kind):
        class Own(kind):
            @property
            def _index_sampler(self):
                return [[3, 2], [1]]

            def _get_iterator(self):
                return (-batch for batch in super()._get_iterator())

        return lists(Own(Numbers(), num_workers=1))

    assert same(observe) == [[-3, -2], [-1]]


def rebuilt(loader):
    names = ("batch_sampler", "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn")
    return data.DataLoader(loader.dataset, **{name: getattr(loader, name) for name in names})


@with_and_without_workers
def test_a_torch_loader_that_is_rebuilt_from_ours_keeps_its_options(workers):
    ours = isolate.DataLoader(Numbers(4, [1]), 2, num_workers=workers, on_crash="drop", timeout=workers * 50.5)
    for loader in (ours, copy.copy(ours), pickle.loads(pickle.dumps(ours))):
        again = rebuilt(rebuilt(loader))
        assert (flat(again), flat(copy.deepcopy(again)), again.timeout) == ([0, 2, 3], [0, 2, 3], workers * 50.5)
    other = data.DataLoader(ours.dataset, num_workers=workers, collate_fn=ours.collate_fn, sampler=[0])
    assert type(iter(other)).__module__.startswith("torch.")


@needs("accelerate", "torchdata")
@pytest.mark.parametrize("is_stateful", [False, True])
def test_the_protection_lasts_through_accelerate(is_stateful):
    from accelerate.data_loader import prepare_data_loader, skip_first_batches

    ours = isolate.DataLoader(Numbers(6, [3]), 2, num_workers=1, on_crash=lambda failure: -1)
    prepared = prepare_data_loader(ours, use_stateful_dataloader=is_stateful)
    assert (flat(prepared), flat(skip_first_batches(prepared, 1))) == ([0, 1, 2, -1, 4, 5], [2, -1, 4, 5])


def test_a_patch_on_torchs_iterator_sees_each_batch(monkeypatch):
    kind, seen = data.dataloader._MultiProcessingDataLoaderIter, []
    original = kind.__next__
    monkeypatch.setattr(kind, "__next__", lambda self: seen.append(1) or original(self), raising=False)
    assert len(list(isolate.DataLoader(range(4), 2, num_workers=1))) == 2
    assert len(seen) == 3
