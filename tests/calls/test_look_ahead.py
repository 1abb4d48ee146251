"""Under torch's fetch loop a batch takes one round trip, and nothing else differs from one call for each sample."""

import collections
import functools
import logging
import multiprocessing
import os
import random
import signal
import time
import warnings

import faults
import numpy as np
import pytest
from failure_datasets import Plain, tries
from same_support import bits, random_states, seed_everything
from sandbox_support import block_of, blocks, mappings

import isolate
from isolate._process.sandbox import Sandbox

torch = pytest.importorskip("torch")
data = torch.utils.data
pytestmark = pytest.mark.filterwarnings("error:isolate")

SIZE, BATCH = 48, 16
Pair = collections.namedtuple("Pair", "image label")


class Made(data.Dataset):
    """`loads` counts how often each sample has begun, in any process."""

    def __init__(self, make, size=SIZE):
        self.make, self.size = make, size
        self.loads = multiprocessing.RawArray("i", size)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loads[index] += 1
        return self.make(int(index))


def drawing(index):
    return index, random.random(), np.random.random(), torch.rand(1).item()


def protected(dataset, **options):
    return isolate.sandboxed(dataset, start="fork", **options)


def epoch(dataset, **more):
    return list(data.DataLoader(dataset, BATCH, collate_fn=list, **more))


def flat(batches):
    return [sample for batch in batches for sample in batch]


@pytest.fixture
def trips(monkeypatch, only_thread):
    """Gets an entry for each request that this process sends to a sandbox."""
    sent, send, note = [], Sandbox.send, Sandbox.note_exchange
    monkeypatch.setattr(Sandbox, "send", lambda *args: sent.append(1) or send(*args))
    monkeypatch.setattr(Sandbox, "note_exchange", lambda *args: sent.append(1) or note(*args))
    return sent


def two_epochs(dataset, trips=None, **more):
    """With the generators' states afterwards. `trips` is left with those of the second."""
    seed_everything(0)
    first = epoch(dataset, **more)
    if trips:
        trips.clear()
    return bits([first, epoch(dataset, **more)]), random_states()


def as_method(dataset):
    class Decorated(Made):
        @isolate.sandboxed(start="fork")
        def __getitem__(self, index):
            return Made.__getitem__(self, index)

    return Decorated(dataset.make, dataset.size)


WAYS = {"object": protected, "method": as_method, "class": lambda one: protected(Made)(one.make, one.size)}
ORDER = list(range(SIZE))[::-1]
LAYERS = {
    "alone": lambda new: new(SIZE),
    "Subset": lambda new: data.Subset(new(SIZE), ORDER),
    "Subset by an array": lambda new: data.Subset(new(SIZE), np.array(ORDER)),
    "Subset by a tensor": lambda new: data.Subset(new(SIZE), torch.tensor(ORDER)),
    "one sample over and over": lambda new: data.Subset(new(SIZE), [3] * SIZE),
    "ConcatDataset": lambda new: data.ConcatDataset([new(20), new(8), new(20)]),
    "nested": lambda new: data.Subset(new(30) + data.Subset(new(9) + new(30), range(18)), range(-SIZE, 0)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("layers", LAYERS)
def test_a_batch_takes_one_round_trip(layers, way, trips):
    expected = two_epochs(LAYERS[layers](lambda size: Made(drawing, size)), shuffle=True)
    dataset = LAYERS[layers](lambda size: WAYS[way](Made(drawing, size)))
    assert two_epochs(dataset, trips, shuffle=True) == expected
    assert len(trips) == SIZE // BATCH


BUFFER = np.zeros(20_000)


def refilled(index):
    BUFFER[:] = index
    return BUFFER


SAMPLES = {
    "a number": lambda index: index,
    "small arrays": lambda index: {"x": np.full(9, index), "y": torch.tensor(index)},
    "large arrays": lambda index: (np.full(20_000, index), torch.full((3, 100, 100), index / 2), index),
    "arrays with gaps": lambda index: np.full((200, 200), index)[:, ::2].T,
    "a pickle": lambda index: Pair(np.full(20_000, index), {index}),
    "large bytes": lambda index: bytes([index]) * 200_000,
    "growing": lambda index: np.full(1 + 40 * index**2, index),
    "now large and now small": lambda index: np.full(20_000 if index % 20 == 5 else 2, index),
    "a leaf": lambda index: torch.full((2,), float(index), requires_grad=True),
}


@pytest.mark.parametrize("workers", [0, 2], ids=["here", "in workers"])
@pytest.mark.parametrize("kind", SAMPLES)
def test_each_kind_of_sample_is_the_plain_one_and_is_loaded_once(kind, workers):
    dataset = Made(SAMPLES[kind])
    assert two_epochs(protected(dataset), num_workers=workers) == two_epochs(Made(SAMPLES[kind]), num_workers=workers)
    assert list(dataset.loads) == [2] * SIZE


def test_a_buffer_that_is_filled_again_is_copied_after_each_sample():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert [set(one) for batch in epoch(protected(Made(refilled))) for one in batch] == [{n} for n in range(SIZE)]


def test_like_samples_share_a_block_that_is_used_again():
    dataset, before = protected(Made(lambda index: np.full(20_000, index), 20 * BATCH)), blocks()
    held = epoch(data.Subset(dataset, range(2 * BATCH)))[1]
    assert len({block_of(sample) for sample in held[:-1]} - {None}) == 1
    for _ in data.DataLoader(dataset, BATCH):
        assert len(blocks() - before) < 9
    assert [set(sample) for sample in held] == [{index} for index in range(BATCH, 2 * BATCH)]


def test_keeping_one_sample_of_each_batch_holds_only_a_few_batches():
    dataset, before = protected(Made(lambda index: np.full(200_000, index), 30 * BATCH)), blocks()
    kept = [batch[3] for batch in data.DataLoader(dataset, BATCH, collate_fn=list)]
    assert len(blocks() - before) < 10
    assert [set(sample) for sample in kept] == [{index} for index in range(3, 30 * BATCH, BATCH)]


def test_a_fork_and_its_parent_do_not_see_each_others_writes_to_a_shared_block():
    dataset = protected(Made(lambda index: np.full(20_000, index)))
    held = epoch(dataset)[1]
    child = multiprocessing.Process(target=held[3].fill, args=(-1,))
    child.start()
    child.join()
    epoch(dataset)
    assert [set(sample) for sample in held] == [{index} for index in range(BATCH, 2 * BATCH)]


class Wrapper(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return random.random(), self.inner[index]


class OwnSubset(data.Subset):
    def __getitems__(self, indices):
        return [(random.random(), self.dataset[index]) for index in indices]


class DrawnIndices:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return random.randrange(SIZE)


def with_subclass(protect):
    class Sub(protect(Made)):
        def __getitem__(self, index):
            return random.random(), super().__getitem__(index)

    return Sub(drawing)


def with_cache(protect):
    class Cached(Made):
        @functools.lru_cache(4)  # noqa: B019
        @protect
        def __getitem__(self, index):
            return Made.__getitem__(self, index)

    return data.Subset(Cached(drawing), [index // 2 for index in range(SIZE)])


def with_other_name(protect):
    def load(self, index):
        return drawing(index)

    class Named(Made):
        pass

    Named.__getitem__ = protect(load)
    return protect(Made(drawing)) + Named(None)


IN_BETWEEN = {
    "a method of another name": with_other_name,
    "a wrapper": lambda protect: Wrapper(protect(Made(drawing))),
    "a subclass": with_subclass,
    "a cache in C": with_cache,
    "a subclass of Subset": lambda protect: OwnSubset(protect(Made(drawing)), ORDER),
    "indices that run code": lambda protect: data.Subset(protect(Made(drawing)), DrawnIndices()),
    "a plain part": lambda protect: protect(Made(drawing)) + Made(drawing),
    "a part in a wrapper": lambda protect: (part := protect(Made(drawing))) + Wrapper(part),
    "a part with another sandbox": lambda protect: protect(Made(drawing)) + protect(Made(drawing), max_calls=999),
}


@pytest.mark.parametrize("name", IN_BETWEEN)
def test_code_that_runs_between_two_samples_keeps_its_turn(name):
    expected = two_epochs(IN_BETWEEN[name](lambda target, **_: target), shuffle=True)
    assert two_epochs(IN_BETWEEN[name](protected), shuffle=True) == expected


def test_a_replaced_method_of_subset_keeps_its_turn(monkeypatch):
    def run(protect):
        dataset = protect(Made(drawing))
        return two_epochs(dataset + data.Subset(dataset, ORDER), shuffle=True)

    run(protected)
    monkeypatch.setattr(data.Subset, "__getitem__", lambda self, index: (random.random(), self.dataset[index]))
    assert run(protected) == run(lambda dataset: dataset)


class Drawn(list):
    def __iter__(self):
        return (index for index in super().__iter__() if random.random() < 2)


@pytest.mark.parametrize("form", [iter, lambda batch: map(int, batch), Drawn, set, tuple, np.array, torch.tensor])
@pytest.mark.parametrize("bad", [None, 20])
def test_a_batch_in_any_form_gives_each_of_its_samples(form, bad):
    def run(dataset):
        seed_everything(0)
        batches = [form(range(first, first + BATCH)) for first in range(0, SIZE, BATCH)]
        return flat(data.DataLoader(dataset, batch_sampler=batches, collate_fn=list))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "isolate: it is not known which part")
        samples = run(protected(Made(failing_at(bad, segfault)), on_crash="replace"))
    expected = run(Made(drawing))
    assert len(samples) == SIZE and samples[:bad] == expected[:bad]
    assert [sample[0] for sample in samples[21:]] == list(range(21, SIZE))


def test_no_getitems_is_added():
    dataset = as_method(Made(abs))
    epoch(dataset)
    assert not hasattr(dataset, "__getitems__")


class Counting(data.Dataset):
    count = offset = 0

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.count += 1
        return self.count + self.offset


def test_changes_pass_in_both_directions_between_batches(trips):
    def run(dataset):
        seen = []
        for batch in data.DataLoader(dataset, BATCH):
            seen.append((batch.tolist(), dataset.count))
            dataset.offset += 100
        return seen

    assert run(protected(Counting())) == run(Counting())
    assert len(trips) == 1 + SIZE // BATCH


def failing_at(bad, fault, make=drawing):
    def sample(index):
        made = make(index)
        isolate.note(index=index)
        return fault() if index == bad else made

    return sample


def segfault():
    faults.library().segfault()


class CrashesWhenFreed:
    def __reduce__(self):
        return int, ()

    def __del__(self):
        segfault()


def scribble_and_crash():
    for start, end, permissions, _, name in mappings():
        if permissions[1] == "w" and "isolate-block" in name:
            faults.library().scribble(start, end - start)
    segfault()


FAULTS = {
    "segfault": segfault,
    "exit": lambda: os._exit(3),
    "destructor": CrashesWhenFreed,
    "scribble": scribble_and_crash,
    "spin": lambda: faults.library().spin(),
    "caught": lambda: 1 / 0,
}


@pytest.mark.parametrize("bad", [BATCH, BATCH + 5, 2 * BATCH - 1])
@pytest.mark.parametrize("make", ["drawing", "a number", "large arrays"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_sample_is_as_it_is_with_one_call_for_each(fault, make, bad, new_failures):
    def run(load):
        dataset = Made(failing_at(bad, FAULTS[fault], SAMPLES.get(make, drawing)))
        options = {"timeout": 0.3} if fault == "spin" else {"catch": ZeroDivisionError} if fault == "caught" else {}
        seed_everything(0)
        samples = load(protected(dataset, on_crash=lambda failure: "skipped", **options))
        failure = new_failures()[-1]
        facts = failure.index, failure.cause, failure.recent, failure.note, failure.confirmed
        return bits(samples), random_states(), list(dataset.loads), facts

    def in_batches(dataset):
        return flat(epoch(dataset, generator=torch.Generator()))

    ahead = run(in_batches)
    assert ahead == run(lambda dataset: [dataset[index] for index in range(SIZE)])
    assert ahead[2][:bad] + ahead[2][bad + 1 :] == [1] * (SIZE - 1) and ahead[3][0] == bad
    assert len(new_failures()) == 2


def test_a_note_does_not_pass_to_the_next_sample():
    def sample(index):
        return isolate.note(file="a.ply") if index == 20 else segfault() if index == 21 else index

    with pytest.raises(isolate.CrashError) as caught:
        epoch(protected(Made(sample)))
    assert (caught.value.failure.index, caught.value.failure.note) == (21, {})


def test_a_crash_in_another_part_names_that_part_and_its_index():
    class Other(Made):
        pass

    dataset = protected(Made(abs, 20)) + protected(Other(failing_at(9, segfault), 20))
    with pytest.raises(isolate.CrashError, match=r"Other\[9\]"):
        epoch(dataset, sampler=[0, 20, *range(10, 17), *range(25, 32)])


def test_an_exception_ends_the_batch_at_its_sample():
    def run(protect):
        dataset = Made(failing_at(20, lambda: {}["key"]))
        seed_everything(0)
        with pytest.raises(KeyError) as caught:
            epoch(protect(dataset))
        return (list(dataset.loads), random_states()), str(caught.value.__cause__) + str(vars(caught.value))

    ahead, text = run(protected)
    assert ahead == run(lambda dataset: dataset)[0]
    assert "Made[20]" in text


@pytest.mark.parametrize("value", [lambda: (n for n in ()), lambda: Unloadable()], ids=["pickle", "unpickle"])
def test_a_result_that_cannot_cross_fails_its_own_batch_only(value):
    batches = iter(data.DataLoader(protected(Made(failing_at(20, value, abs))), BATCH))
    assert next(batches).tolist() == list(range(BATCH))
    with pytest.raises(Exception, match=r"does not pickle|Made\[20\] cannot be unpickled"):
        next(batches)
    assert next(batches).tolist() == list(range(2 * BATCH, SIZE))


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def test_each_sample_has_its_own_time_limit():
    dataset = Made(lambda index: time.sleep(0.06) or index, 24)
    assert epoch(protected(dataset, timeout=0.6)) == [list(range(BATCH)), list(range(BATCH, 24))]
    assert list(dataset.loads) == [1] * 24


def test_known_and_avoided_samples_are_not_loaded(tmp_path):
    dataset = Plain(SIZE, {20: "segfault"}, tmp_path / "diary")
    sandboxed = protected(dataset, on_crash=lambda failure: -1, avoid=[7, 40])
    for _ in range(3):
        assert flat(epoch(sandboxed)) == [-1 if index in (7, 20, 40) else index for index in range(SIZE)]
    assert [tries(tmp_path / "diary").count(index) for index in (7, 20, 21, 40)] == [0, 2, 3, 0]


def test_a_sandbox_is_renewed_after_just_so_many_calls():
    processes = flat(epoch(protected(Made(lambda index: os.getpid()), max_calls=6)))
    assert list(collections.Counter(processes).values()) == [6] * (SIZE // 6)


def test_output_keeps_its_order_and_a_report_has_only_that_of_its_sample(capsys, caplog):
    def sample(index):
        if index % 3 == 0:
            print("sample", index)
        if index == 22:
            logging.getLogger("data").warning("odd")
        return segfault() if index == 27 else index

    with pytest.raises(isolate.CrashError) as caught:
        epoch(protected(Made(sample), retries=0))
    assert capsys.readouterr().out == "".join(f"sample {index}\n" for index in range(0, 28, 3))
    assert caplog.messages == ["odd"]
    assert list(caught.value.failure.output) == ["sample 27"]


def test_after_ctrl_c_no_result_is_left_for_a_later_call():
    caller = os.getpid()
    dataset = Made(lambda index: os.kill(caller, signal.SIGINT) or time.sleep(30) if index == 20 else index)
    sandboxed = protected(dataset)
    with pytest.raises(KeyboardInterrupt):
        epoch(sandboxed)
    dataset.make = lambda index: -index
    assert [sandboxed[17], *epoch(sandboxed)[1]] == [-17, *range(-BATCH, -2 * BATCH, -1)]


def test_indices_that_change_under_a_batch_give_the_new_samples_and_a_warning():
    order = torch.arange(SIZE).share_memory_().numpy()

    def sample(index):
        order[25] = 0 if index == 20 else order[25]
        return index

    with pytest.warns(RuntimeWarning, match="the indices of a batch of Made were changed"):
        batches = epoch(data.Subset(protected(Made(sample)), order))
    assert batches[1] == [0 if index == 25 else index for index in range(BATCH, 2 * BATCH)]


@pytest.mark.parametrize("layers", ["alone", "nested"])
def test_our_loader_without_workers_looks_ahead_where_it_makes_a_call_for_each_sample(layers, trips):
    def run(kind, **options):
        loader = kind(LAYERS[layers](lambda size: Made(drawing, size)), BATCH, shuffle=True, **options)
        seed_everything(0)
        first = list(loader)
        trips.clear()
        return bits([first, list(loader)]), random_states()

    assert run(data.DataLoader) == run(isolate.DataLoader, catch=OSError)
    assert len(trips) == SIZE // BATCH


def test_a_fresh_interpreter_looks_ahead_too(trips):
    dataset = isolate.sandboxed(data.TensorDataset(torch.arange(SIZE)), start="fresh")
    assert two_epochs(dataset, trips) == two_epochs(data.TensorDataset(torch.arange(SIZE)))
    assert len(trips) == SIZE // BATCH
