"""isolate.DataLoader gives what torch's does."""

import collections
import copy
import itertools
import multiprocessing
import os
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from loader_support import (
    Fault,
    Noisy,
    Numbers,
    Padded,
    Pids,
    Resumable,
    Stream,
    as_it_is,
    draws,
    flat,
    lists,
    outcomes,
    plain,
)
from marks import many_workers
from processes import wait_until
from same_support import seed_everything
from torch.utils import data

import isolate

pytestmark = many_workers
EXAMPLES = int(os.environ.get("LOADER_EXAMPLES", "40"))
QUICK = settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


class Lazy:
    """A sampler that draws from a global generator as it goes, in between the trainer's own draws."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return (random.randrange(self.length) for _ in range(self.length))


def noisy_collate(samples):
    return {"samples": samples, "noise": draws()}


def initialise(worker):
    dataset = data.get_worker_info().dataset
    if isinstance(dataset, Noisy):
        dataset.offset = 1000 * (worker + 1)
    np.random.seed(random.getrandbits(32))


def chunks(length, form):
    return [form(list(range(start, min(start + 3, length)))) for start in range(0, length, 3)]


MAPS = {
    "plain": Noisy,
    "getitems": Padded,
    "subset": lambda length: data.Subset(Padded(length + 2), range(length + 1, 1, -1)),
    "concat": lambda length: Noisy(length // 2) + Noisy(length - length // 2),
}
ORDERS = {
    "linear": lambda length: {},
    "shuffle": lambda length: {"shuffle": True},
    "lazy": lambda length: {"sampler": Lazy(length)},
    "weighted": lambda length: {"sampler": data.WeightedRandomSampler([1.0] * length, length)},
    "lists": lambda length: {"batch_sampler": chunks(length, list)},
    "tensors": lambda length: {"batch_sampler": chunks(length, torch.tensor)},
    "arrays": lambda length: {"batch_sampler": chunks(length, np.array)},
}


@st.composite
def arguments(draw):
    found = {
        "batch_size": draw(st.sampled_from([None, 1, 3, 4])),
        "num_workers": draw(st.sampled_from([0, 1, 2, 3])),
        "collate_fn": draw(st.sampled_from([None, noisy_collate])),
        "worker_init_fn": draw(st.sampled_from([None, initialise])),
        "generator": draw(st.booleans()),
    }
    found["drop_last"] = bool(found["batch_size"]) and draw(st.booleans())
    if found["num_workers"]:
        found["persistent_workers"] = draw(st.booleans())
        found["prefetch_factor"] = draw(st.sampled_from([None, 1, 3]))
        found["timeout"] = draw(st.sampled_from([0, 150]))
    return found


def history(kind, dataset, given, stops):
    """All that a trainer sees, over an epoch for each of `stops`."""
    seed_everything(3)
    generator = torch.Generator().manual_seed(5) if given.get("generator") else None
    loader = kind(dataset, **{**given, "generator": generator})
    seen = []
    for stop in stops:
        seen.append([(plain(batch), draws()) for batch in itertools.islice(loader, stop)])
        seen.append((draws(), generator and plain(generator.get_state())))
    return seen


STOPS = st.lists(st.sampled_from([None, None, 1, 2]), min_size=1, max_size=3)


@QUICK
@given(
    arguments(), st.sampled_from(list(MAPS)), st.sampled_from(list(ORDERS)), st.integers(1, 14), STOPS, st.booleans()
)
def test_an_indexed_dataset_gives_the_same(given, dataset, order, length, stops, replaces):
    def run(kind, **ours):
        ordering = ORDERS[order](length)
        batching = {"batch_size": 1, "drop_last": False} if "batch_sampler" in ordering else {}
        return history(kind, MAPS[dataset](length), {**given, **ordering, **batching, **ours}, stops)

    assert run(isolate.DataLoader, on_crash="replace" if replaces else "raise") == run(data.DataLoader)


@settings(QUICK, max_examples=EXAMPLES // 2)
@given(arguments(), st.sampled_from([Stream, Resumable]), st.integers(0, 14), STOPS)
def test_an_iterable_gives_the_same(given, kind, length, stops):
    if given.get("persistent_workers"):  # How far torch's workers read ahead of an early exit is a matter of timing.
        stops = [None] * len(stops)
    ours, theirs = (
        history(one, kind(length, noisy=True), given, stops) for one in (isolate.DataLoader, data.DataLoader)
    )
    assert ours == theirs


@pytest.mark.parametrize("given", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_a_data_pipe_is_shuffled_and_sharded_the_same(given):
    def run(kind):
        pipe = data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
        return history(kind, pipe, {"batch_size": 3, **given}, [None, None])

    assert run(isolate.DataLoader) == run(data.DataLoader)


def test_spawned_workers_give_the_same():
    given = {"batch_size": 3, "num_workers": 1, "shuffle": True, "worker_init_fn": initialise}
    ours = history(isolate.DataLoader, Padded(), {**given, "multiprocessing_context": "spawn"}, [None])
    assert ours == history(data.DataLoader, Padded(), given, [None])


Pair = collections.namedtuple("Pair", "left right")
SAMPLES = [
    lambda i: torch.full((130, 130), i, dtype=torch.bfloat16),
    lambda i: torch.full((200, 300), float(i)).t()[::2],
    lambda i: np.full((120, 120), i, np.float32).T,
    lambda i: np.array(i),
    lambda i: np.zeros((0, 3)),
    lambda i: np.array([i], np.uint16),
    lambda i: torch.tensor([i], dtype=torch.int32 if i % 2 else torch.float64),
    lambda i: Pair(np.float32(i), (b"x", [i, True])),
    lambda i: torch.tensor([i + 1j]),
]


@pytest.mark.parametrize("workers", [0, 1])
def test_samples_of_each_kind_are_collated_the_same(workers):
    dataset = [[make(index) for make in SAMPLES] for index in range(6)]
    ours, theirs = (kind(dataset, 4, num_workers=workers) for kind in (isolate.DataLoader, data.DataLoader))
    assert plain(list(ours)) == plain(list(theirs))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_keeps_its_type_and_the_pass_goes_on(workers):
    before = len(isolate.failures())
    loader = isolate.DataLoader(Numbers(6, [2], Fault("raise")), 2, num_workers=workers, on_crash="replace")
    first, error, last = outcomes(loader)
    assert (first, type(error), last) == ([0, 1], KeyError, [4, 5])
    assert "loader_support.py" in str(error.__cause__)
    assert len(isolate.failures()) == before


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stray_stop_iteration_does_not_end_the_pass_in_silence(workers):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(isolate.DataLoader(Numbers(6, [2], Fault("stop")), 2, num_workers=workers))


class Gated(Numbers):
    def __init__(self, gate):
        super().__init__(8)
        self.gate = gate

    def sample(self, index):
        wait_until(lambda: index or self.gate.exists())
        return index


needs_in_order = pytest.mark.skipif(
    not hasattr(data.DataLoader([]), "in_order"), reason="this torch's DataLoader has no in_order="
)


@needs_in_order
def test_out_of_order_a_slow_batch_holds_up_no_other(tmp_path):
    batches = iter(isolate.DataLoader(Gated(tmp_path / "gate"), num_workers=2, prefetch_factor=1, in_order=False))
    assert flat(itertools.islice(batches, 7)) == [1, 2, 3, 4, 5, 6, 7]
    (tmp_path / "gate").touch()
    assert flat(batches) == [0]


@needs_in_order
def test_out_of_order_an_iterable_gives_everything():
    assert sorted(flat(isolate.DataLoader(Stream(23), 2, num_workers=3, in_order=False))) == list(range(23))


def test_timeout_is_torchs_and_blames_no_sample(tmp_path):
    before = len(isolate.failures())
    loader = isolate.DataLoader(Gated(tmp_path / "gate"), num_workers=1, timeout=0.2, persistent_workers=True)
    with pytest.raises(RuntimeError, match=r"DataLoader timed out after 0\.2 seconds"):
        next(iter(loader))
    with pytest.raises(RuntimeError, match="timed out"):  # while it waits for the last epoch's batches
        iter(loader)
    assert len(isolate.failures()) == before


def test_persistent_workers_stay_and_others_do_not():
    def workers(loader):
        return {pid for _, pids, _ in loader for pid in pids.tolist()}

    kept = isolate.DataLoader(Pids(), 2, num_workers=2, persistent_workers=True)
    renewed = isolate.DataLoader(Pids(), 2, num_workers=2)
    assert workers(kept) == workers(kept)
    assert len(workers(renewed) | workers(renewed)) == 4


def test_workers_read_ahead_as_far_as_prefetch_factor_says():
    asked = []
    sampler = (asked.append(index) or index for index in range(100))
    batches = iter(isolate.DataLoader(Numbers(100), sampler=sampler, num_workers=2, prefetch_factor=3))
    assert len(asked) == 6
    assert next(batches).tolist() == [0]
    assert len(asked) == 7


class Counting(Numbers):
    def __init__(self, seen, queue):
        super().__init__(60)
        self.seen, self.queue = seen, queue

    def sample(self, index):
        self.seen[index] = index
        self.queue.put(index)
        return self.seen[index]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_managers_dict_and_a_queue_work_in_workers(workers):
    with multiprocessing.get_context("fork").Manager() as manager:
        seen, queue = manager.dict({-1: -1}), multiprocessing.get_context("fork").Queue()
        queue.put(len(seen))  # The trainer now has a connection to the one, and a thread for the other.
        assert flat(isolate.DataLoader(Counting(seen, queue), 5, num_workers=workers)) == list(range(60))
        assert len(seen) == 61
        assert sorted(queue.get(timeout=60) for _ in range(61)) == sorted([1, *range(60)])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_change_between_epochs_is_seen(workers):
    dataset = Noisy(2)
    loader = isolate.DataLoader(dataset, 2, num_workers=workers)
    assert next(iter(loader))["index"].tolist() == [0, 1]
    dataset.offset, dataset.length = 10, 3
    assert [batch["index"].tolist() for batch in loader] == [[10, 11], [12]]
    loader.collate_fn = len
    assert list(loader) == [2, 1]


def test_without_workers_a_shuffle_in_place_and_a_refresh_are_seen():
    records = list(range(100_000))
    loader = isolate.DataLoader(data.StackDataset(records), 2, sampler=[50_000, 50_001])
    for epoch in range(60):
        records[50_000] = epoch
        assert next(iter(loader))[0].tolist() == [epoch, 50_001]
    part = Pids(1)
    loader = isolate.DataLoader(data.Subset(part, [0]), None)
    first, second = list(loader), list(loader)
    isolate.refresh(part)
    assert first == second != list(loader)


def test_a_loader_with_persistent_workers_can_be_copied():
    loader = isolate.DataLoader(Numbers(7), 2, num_workers=1, persistent_workers=True, retries=3)
    assert isinstance(loader, data.DataLoader)
    assert len(loader) == len(iter(loader)) == 4
    for other in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert (other.retries, other.on_crash, lists(other)) == (3, "raise", lists(loader))


@pytest.mark.skipif(torch.cuda.is_available(), reason="has an accelerator")
def test_pin_memory_without_an_accelerator_warns_as_torch_does():
    said = []
    for kind in (isolate.DataLoader, data.DataLoader):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            assert flat(kind(Numbers(3), pin_memory=True)) == [0, 1, 2]
        said.append([str(one.message) for one in caught if one.category is UserWarning])
    assert said[0] == said[1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an accelerator")
@pytest.mark.parametrize("workers", [0, 2])
def test_pin_memory(workers):
    dataset = [{"x": torch.full((200, 200), float(index))} for index in range(8)]
    batches = list(isolate.DataLoader(dataset, 2, num_workers=workers, pin_memory=True))
    assert [(batch["x"].is_pinned(), batch["x"].cuda().mean().item()) for batch in batches] == [
        (True, start + 0.5) for start in range(0, 8, 2)
    ]


def test_with_isolate_off_it_runs_as_torchs(monkeypatch):
    monkeypatch.setenv("ISOLATE", "off")
    assert {pid for _, pid, _ in isolate.DataLoader(Pids(), None, on_crash="drop")} == {os.getpid()}


@pytest.mark.parametrize(
    ("dataset", "given", "error", "words"),
    [
        (Numbers, {"on_crash": "skip"}, ValueError, "'raise', 'replace', 'drop'"),
        (Numbers, {"sample_timeout": 0}, ValueError, "sample_timeout must be more than 0"),
        (Numbers, {"retries": -1}, ValueError, "at least 0"),
        (Numbers, {"on_crahs": "drop"}, TypeError, "on_crahs"),
        (Numbers, {"shuffle": True, "sampler": [0]}, ValueError, "mutually exclusive"),
        (Numbers, {"avoid": "missing.json"}, ValueError, "cannot be read"),
        (Numbers, {"timeout": 1}, ValueError, "sample_timeout="),
        (Numbers, {"num_workers": 1, "prefetch_factor": 0}, ValueError, "at least 1"),
        (Stream, {"on_crash": "replace"}, ValueError, "has no index"),
        (Stream, {"avoid": [1]}, ValueError, "has no index"),
    ],
)
def test_refusals(dataset, given, error, words):
    with pytest.raises(error, match=words):
        iter(isolate.DataLoader(dataset(), **given))


def test_an_option_cannot_be_set_later_to_no_effect():
    with pytest.raises(ValueError, match="Pass on_crash= to a new one"):
        isolate.DataLoader(Numbers()).on_crash = "drop"


def test_a_batch_that_does_not_pickle_is_explained():
    loader = isolate.DataLoader([{"rows": (n for n in ())}], num_workers=1, collate_fn=as_it_is)
    with pytest.raises(pickle.PicklingError, match=r"\['rows'\]"):
        list(loader)


class Warns(Numbers):
    def sample(self, index):
        warnings.warn("an odd record", stacklevel=1)
        print("loading", index)
        return index


def test_a_workers_output_and_warnings_reach_the_trainer(capsys):
    with pytest.warns(UserWarning, match="an odd record"):
        list(isolate.DataLoader(Warns(2), num_workers=1))
    assert capsys.readouterr().out == "loading 0\nloading 1\n"
