"""Another sandbox, a worker or a copy starts from a state that the dataset really had, and a reset is named once."""

import copy
import gc
import io
import os
import pickle
import random
import signal
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
from processes import is_gone, wait_until

import isolate

torch = pytest.importorskip("torch")


class Base:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.read(index), os.getpid()


class Shards(Base):
    """`shard` describes a buffer that is filled in place."""

    def __init__(self, width=4):
        self.shard, self.buffer = -1, np.zeros(width)

    def read(self, index):
        if index // 4 != self.shard:
            self.shard = index // 4
            self.buffer[:4] = range(self.shard * 4, self.shard * 4 + 4)
        return int(self.buffer[index % 4])


class Video(Base):
    """`position` describes a native reader, and says whether a seek is needed."""

    def __init__(self):
        self.reader, self.position = io.BytesIO(bytes(range(12))), 0

    def read(self, index):
        if index != self.position:
            self.reader.seek(index)
        self.position = index + 1
        return self.reader.read(1)[0]


class Walk(Base):
    """Each sample follows from all those before it."""

    def __init__(self):
        self.steps, self.history, self.total, self.visits, self.last = 0, [], np.zeros(2), {}, None

    def read(self, index):
        self.steps += 1
        self.history.append(-index)
        self.total += index
        self.visits[index % 2] = self.visits.get(index % 2, 0) + 1
        before, self.last = self.last, [index]
        return repr((self.steps, self.history, self.total, self.visits, before))


class LazyDraws(Base):
    """Its cache is too large to carry over, and its generator is carried all the same."""

    rng = None

    def __init__(self):
        self.cache = {}

    def read(self, index):
        self.rng = self.rng or np.random.default_rng(0)
        return self.rng.random() + self.cache.setdefault(index % 3, np.full(200_000, index % 3))[0]


class Growing(Base):
    def __init__(self):
        self.text = bytearray()

    def read(self, index):
        self.text.append(index)
        return index


def killed(dataset):
    first = [dataset[index] for index in range(6)]
    os.kill(pid := first[-1][1], signal.SIGKILL)
    wait_until(lambda: is_gone(pid))
    return first + [dataset[index] for index in range(6, 12)]


def after_six(go_on):
    return lambda dataset: [dataset[index] for index in range(6)] + list(go_on(dataset, range(6, 12)))


def in_thread(dataset, indices):
    with ThreadPoolExecutor(1) as other:
        return list(other.map(dataset.__getitem__, indices))


def loader(kind, **options):
    return lambda dataset, indices: kind(dataset, None, sampler=indices, num_workers=1, collate_fn=tuple, **options)


WAYS = {
    "kill": lambda plain: killed(isolate.sandboxed(plain)),
    "renewal": lambda plain: list(map(isolate.sandboxed(plain, max_calls=5).__getitem__, range(12))),
    "worker's renewal": lambda plain: list(loader(isolate.DataLoader, max_calls=5)(plain, range(12))),
    "the trainer, after a loader": lambda plain: [
        *isolate.DataLoader(torch.utils.data.Subset(plain, range(6)), None, collate_fn=tuple),
        *map(plain.__getitem__, range(6, 12)),
    ],
    **{
        name: lambda plain, go_on=go_on: after_six(go_on)(isolate.sandboxed(plain))
        for name, go_on in {
            "thread": in_thread,
            "isolate's worker": loader(isolate.DataLoader),
            "the original": lambda dataset, indices: map(dataset.__wrapped__.__getitem__, indices),
            "pickle": lambda dataset, indices: map(pickle.loads(pickle.dumps(dataset)).__getitem__, indices),
            "copy of the original": lambda dataset, indices: map(
                copy.deepcopy(dataset.__wrapped__).__getitem__, indices
            ),
        }.items()
    },
}
each_way = pytest.mark.parametrize("way", WAYS)


def run(story, *args):
    """What it gives, and the first word of each of isolate's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = story(*args)
    return result, sorted(str(one.message).split()[1] for one in caught if str(one.message).startswith("isolate: "))


def check(way, make):
    samples, named = run(WAYS[way], make())
    assert len({pid for _, pid in samples}) > 1
    assert [value for value, _ in samples] == list(map(make().read, range(12)))
    return named


@each_way
@pytest.mark.parametrize("kind", [Shards, Walk, LazyDraws])
def test_what_can_be_kept_is_kept_without_a_warning(way, kind):
    assert check(way, kind) == []


@each_way
def test_a_position_does_not_go_without_its_reader(way):
    assert check(way, Video) == ["Video.position", "Video.reader"]


@each_way
def test_a_number_does_not_go_without_a_buffer_that_is_too_large_to_carry(way):
    assert check(way, lambda: Shards(width=200_000)) == ["Shards.buffer", "Shards.shard"]


@each_way
def test_a_buffer_that_has_grown_is_named(way):
    assert check(way, Growing) == ["Growing.text"]


@pytest.mark.parametrize(("kind", "number"), [(Shards, "shard"), (Video, "position")])
def test_half_of_a_state_gives_wrong_samples_without_isolate(kind, number):
    first, second = kind(), kind()
    assert [first.read(index) for index in range(6)] == list(range(6))
    setattr(second, number, getattr(first, number))
    assert second.read(6) != 6


@pytest.mark.parametrize("kind", [Shards, Walk, LazyDraws, Video])
def test_torchs_workers_follow_the_same_rule_and_leave_the_trainer_as_it_is(kind):
    dataset, plain = isolate.sandboxed(kind()), kind()
    samples, _ = run(after_six(loader(torch.utils.data.DataLoader)), dataset)
    assert [value for value, _ in samples] == list(map(kind().read, range(12)))
    assert dataset[6][0] == list(map(plain.read, range(7)))[-1]


def test_a_flag_is_shown_whatever_its_value_and_nothing_is_added_to_the_dataset():
    class Data:
        def __init__(self):
            self.last, self.used, self.reader = None, False, io.BytesIO()

        @isolate.sandboxed
        def __getitem__(self, index):
            self.last, self.used = index, True

    for index in (0, 3, 1 << 40):  # 3 is also the number of an open descriptor, and the last looks like an address.
        data = Data()
        data[index]
        assert vars(data) == {"last": index, "used": True, "reader": data.reader}


def test_an_integer_that_close_might_free_is_not_shown():
    class Data:
        def __init__(self):
            self.handle, self.library = None, io.BytesIO()

        @isolate.sandboxed
        def __getitem__(self, index):
            self.handle = self.handle or 7
            return self.handle

        def close(self):
            pass

    data = Data()
    assert (data[0], data.handle) == (7, None)


@pytest.mark.parametrize("way", ["kill", "renewal", "worker's renewal"])
@pytest.mark.parametrize("is_pure", [True, False])
def test_a_cache_is_named_only_if_it_fills_again_with_other_values(way, is_pure):
    class Cached(Base):
        def __init__(self):
            self.cache = {}

        def read(self, index):
            return self.cache.setdefault(index % 3, np.full(200_000, index % 3 if is_pure else random.random()))[0]

    assert run(WAYS[way], Cached())[1] == ([] if is_pure else ["Cached.cache"])


@pytest.mark.parametrize("way", ["kill", "worker's renewal"])
def test_values_made_on_first_use_in_slots_cells_and_a_threads_locals(way):
    def make():
        table = None

        class Lazy:
            __slots__ = ("__weakref__", "local", "rows")
            __len__, __getitem__ = Base.__len__, Base.__getitem__

            def read(self, index):
                nonlocal table
                table, self.rows = table or [random.Random(1).random()], getattr(self, "rows", [7])
                self.local.rng = getattr(self.local, "rng", None) or random.Random(0)
                return table[0], self.rows[0], self.local.rng.random()

        made = Lazy()
        made.local = threading.local()
        return made

    assert check(way, make) == []


def test_keys_and_values_that_cannot_be_looked_at_fail_no_sample():
    class Odd(Base):
        def __init__(self):
            self.handles, self.proxies = {}, {}

        def read(self, index):
            self.handles[threading.current_thread()] = [index]
            self.proxies[index] = weakref.proxy(Odd())
            return index

    assert "Odd.proxies" in check("renewal", Odd)


def test_a_file_that_a_sample_has_mapped_is_mapped_again_and_not_copied(tmp_path):
    class Labels(Base):
        labels = None

        def read(self, index):
            self.labels = np.memmap(tmp_path / "labels", mode="r") if self.labels is None else self.labels
            return int(self.labels[0])

    (tmp_path / "labels").write_bytes(b"\0")
    dataset = isolate.sandboxed(Labels(), max_calls=1)
    for label in range(3):
        with open(tmp_path / "labels", "r+b") as file:
            file.write(bytes([label]))
        assert dataset[0][0] == label


def test_an_iterator_is_named_although_no_attribute_changes():
    class Lines(Base):
        def __init__(self):
            self.lines = iter(range(100))

        def read(self, index):
            return next(self.lines)

    assert run(WAYS["kill"], Lines())[1] == ["Lines.lines"]


def test_an_edit_that_replaces_the_samples_edits_is_named():
    def story():
        dataset = isolate.sandboxed(Walk())
        dataset[1]
        dataset.total[0] = 5
        dataset.history.clear()
        dataset[2]

    assert run(story)[1] == ["Walk.total"]


def test_a_samples_entry_is_not_forgotten_when_the_caller_makes_its_dict_large():
    class Data(Base):
        def __init__(self):
            self.is_loaded, self.table = False, {}

        def read(self, index):
            if not self.is_loaded:
                self.is_loaded, self.table["rows"] = True, [7]
            return self.table["rows"][0]

    def story():
        dataset = isolate.sandboxed(Data(), max_calls=2)
        dataset[0]
        dataset.table.update(dict.fromkeys(range(2000)))
        return [dataset[index][0] for index in range(3)]

    assert run(story) == ([7] * 3, ["Data.is_loaded"])


def test_a_class_that_is_pickled_by_value_keeps_its_own_way_of_pickling():
    class Data:
        def __init__(self):
            self.calls = 0

        def __getitem__(self, index):
            self.calls += 1

        def __reduce_ex__(self, protocol):
            return type(self), (), {"calls": -self.calls}

    dataset = isolate.sandboxed(Data())
    dataset[0]
    assert pickle.loads(cloudpickle.dumps(dataset)).calls == -1


def test_a_pickle_of_format_1_loses_the_values_that_described_its_sandbox():
    stored = Shards()
    vars(stored).update({"shard": 1, "__isolate_borrowed__": {"shard": (-1, 1)}})
    assert isolate.sandboxed(stored)[5][0] == 5
    assert list(vars(stored)) == ["shard", "buffer"]


def test_a_dataset_that_is_freed_takes_its_parts_along():
    dataset = isolate.sandboxed(Shards(width=200_000), max_calls=2)
    run(lambda dataset: [dataset[index] for index in range(5)], dataset)
    buffer = weakref.ref(dataset.buffer)
    del dataset
    gc.collect()
    assert buffer() is None
