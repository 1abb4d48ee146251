"""What real datasets do. Each story is told plain and sandboxed, and must come out the same, bit for bit."""

import collections
import contextlib
import dataclasses
import functools
import multiprocessing
import os
import random
import sys
import types

import numpy as np
import pytest
from marks import both_starts
from same_support import assert_same, one_fresh_sandbox

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.xdist_group("habits"),  # One process runs them all, so that they share one fresh sandbox.
    pytest.mark.filterwarnings("error:isolate. Data"),
]

LEVEL = 0
CONFIG = types.SimpleNamespace(gain=1)
STORIES = []


def story(function):
    STORIES.append(function)
    return function


@pytest.fixture(scope="module", autouse=True)
def _shared_sandbox():
    with one_fresh_sandbox():
        yield


def dataset(protect, getitem, **attributes):
    made = type("Data", (), {"__getitem__": protect(getitem)})()
    vars(made).update(attributes)
    return made


def set_level(level):
    global LEVEL
    LEVEL = level


def add_level(value):
    return value + LEVEL


class Flip:
    strength = 1

    def __init__(self, p):
        self.p = p

    def __call__(self, value):
        return -value * self.strength if random.random() < self.p else value


@story
def global_generators(protect):
    data = dataset(protect, lambda self, i: (random.gauss(0, 1), np.random.normal(), torch.randn(1), torch.rand(20)))
    for index in range(3):
        yield data[index]
        yield random.gauss(0, 1), np.random.normal(), torch.randn(1)  # These use up the cached Gaussians.
        yield data[index]
    for _ in range(2):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        yield data[0]


@story
def own_generators(protect):
    def draw(self, index):
        others = [generator.random(dtype="f4") for generator in self.others]
        return self.python.gauss(0, 1), self.legacy.normal(), torch.rand(1, generator=self.torch), others

    kinds = np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64
    data = dataset(protect, draw, python=random.Random(1), legacy=np.random.RandomState(2), torch=torch.Generator())
    data.others = [np.random.Generator(kind(3)) for kind in kinds]
    for _ in range(2):
        yield data[0], data[1], draw(data, 0), data[2]
        data.python.seed(5), data.legacy.seed(5), data.torch.manual_seed(5)
        data.others[0] = np.random.default_rng(5)


@story
def changes_from_outside(protect):
    def getitem(self, index):
        return self.epoch, [step(index) for step in self.steps], dict(self.table), self.weights * 1, sorted(self.skip)

    data = dataset(protect, getitem, epoch=0, steps=[Flip(1)], table={"a": 1}, weights=np.ones(3), skip=set())
    for change in (
        lambda: None,
        lambda: setattr(data, "epoch", 1),
        lambda: setattr(data, "epoch", True),
        lambda: setattr(data.steps[0], "p", 0),
        lambda: data.steps.append(Flip(1)),
        lambda: setattr(data.steps[1], "p", 0.5),
        lambda: data.steps.append(functools.partial(pow, 2)),
        lambda: data.steps.reverse(),
        lambda: data.table.update(b=[2]),
        lambda: data.table["b"].append(3),
        lambda: data.table.update(a=data.table.pop("a")),
        lambda: data.weights.fill(2),
        lambda: data.skip.add(4),
    ):
        change()
        yield data[3]


@story
def a_long_list_is_shuffled_between_epochs(protect):
    data = dataset(protect, lambda self, i: self.names[i], names=[f"{at}.jpg" for at in range(50_000)])
    for _ in range(3):
        yield [data[index] for index in range(20)]
        random.shuffle(data.names)


@story
def an_array_of_objects_is_shuffled(protect):
    paths = np.array([f"{at}.jpg" for at in range(20)], dtype=object)
    data = dataset(protect, lambda self, i: (self.paths[i], self.some[i]), paths=paths, some=paths[::2])
    for _ in range(3):
        yield data[0], data[1]
        np.random.shuffle(paths)


@story
def a_table_is_relabelled(protect):
    table = pytest.importorskip("pandas").DataFrame({"path": ["a", "b"], "label": [0, 1]})
    table["kind"], table["size"] = table["path"].astype("category"), table["label"].astype("Int64")
    data = dataset(protect, lambda self, i: str(self.table.iloc[i].to_dict()), table=table)
    yield data[0]
    for column, value in {"label": 5, "path": "c", "kind": "b", "size": None}.items():
        table.loc[0, column] = value
        yield data[0]
    table["weight"] = 0.5
    yield data[0]
    del table["kind"]
    yield data[0]


@story
def an_epoch_in_shared_memory(protect):
    def getitem(self, index):
        self.served[0] += 1
        return self.epoch.value, self.tensor.clone(), self.array[:]

    shared = {"epoch": multiprocessing.Value("i"), "array": multiprocessing.Array("d", 2)}
    data = dataset(protect, getitem, tensor=torch.zeros(2).share_memory_(), **shared)
    data.served = torch.zeros(1).share_memory_()
    for epoch in range(3):
        data.epoch.value = data.tensor[1] = data.array[1] = epoch
        yield data[0], data.served


def cached(self, index):
    if index not in self.cache:
        self.cache[index] = random.random() + self.epoch
    return self.cache[index]


@story
def a_cache_outlives_other_changes(protect):
    data = dataset(protect, cached, cache={}, epoch=0)
    for epoch in range(3):
        data.epoch, data.steps, data.cache[-1] = epoch, [Flip(epoch)], epoch
        yield [data[index] for index in (-1, 0, epoch)]


@story
def a_cache_is_emptied(protect):
    for cache in ({}, collections.OrderedDict(), collections.defaultdict(int), {9: 1.0}):
        data = dataset(protect, cached, cache=cache, epoch=0)
        for _ in range(3):
            yield data[0], data[0]
            data.cache.clear()
        data.cache = {}
        yield data[0]


@story
def a_history_is_emptied(protect):
    def getitem(self, index):
        self.order.append(index)
        return list(self.order)

    data = dataset(protect, getitem, order=[])
    for epoch in range(3):
        yield data[epoch], data[10]
        data.order.clear()


@story
def something_lazy_is_reset(protect):
    def getitem(self, index):
        if self.order is None:
            self.order = np.random.permutation(10)
        return self.order[index]

    data = dataset(protect, getitem, order=None)
    for _ in range(3):
        yield data[0], data[1]
        data.order = None


@story
def a_counter_is_reset(protect):
    def getitem(self, index):
        self.position += 1
        self.totals["sum"] += index / 2
        return self.position, self.totals["sum"]

    data = dataset(protect, getitem, position=0, totals={"sum": 0})
    for _ in range(3):
        yield data[1], data[2], data.position, data.totals
        data.position = data.totals["sum"] = 0


@story
def a_counter_beside_a_buffer_is_reset(protect):
    def getitem(self, index):
        self.offset += 5
        self.last = np.arange(self.offset)
        return self.last

    data = dataset(protect, getitem, offset=0, last=None)
    for _ in range(3):
        yield data[0], data[1]
        data.offset = 0


@story
def a_counter_starts_from_the_class(protect):
    class Data:
        served = 0

        @protect
        def __getitem__(self, index):
            self.served += 1
            return self.served

    data = Data()
    yield data[0], data[0], data.served, Data.served
    data.served = 0
    yield data[0], data.served


@story
def an_exception_is_caught(protect):
    def getitem(self, index):
        self.tries += 1
        if (drawn := random.random()) < 0.5:
            raise KeyError(drawn)
        return drawn

    data = dataset(protect, getitem, tries=0)
    for index in range(8):
        try:
            yield data[index]
        except KeyError as error:
            yield error.args, data.tries


@story
def globals_change(protect):
    factor = 1
    data = dataset(protect, lambda self, i: (LEVEL, add_level(i), CONFIG.gain, factor, self.flip(1)), flip=Flip(1))
    for step in (1, 2, 3, 1):
        set_level(step)
        CONFIG.gain = Flip.strength = factor = step
        yield data[0]


@story
def a_new_transform_reads_what_changed_before_it_came(protect):
    set_level(0)
    data = dataset(protect, lambda self, i: self.transform(i), transform=abs)
    yield data[1]
    for step, transform in enumerate((add_level, Flip(1), lambda value: value * LEVEL, lambda value: value - LEVEL)):
        set_level(step + 2)
        Flip.strength = step + 2
        data.transform = transform
        yield data[1]
        set_level(step + 20)
        yield data[1]
    Flip.strength = 1


@story
def torch_modes_change(protect):
    def getitem(self, index):
        product = torch.rand(4, 4) @ torch.rand(4, 4)
        return product, torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    @contextlib.contextmanager
    def doubles():
        torch.set_default_dtype(torch.float64)
        yield
        torch.set_default_dtype(torch.float32)

    data = dataset(protect, getitem)
    half = functools.partial(torch.autocast, "cpu", torch.float16)
    for mode in (lambda: torch.autocast("cpu"), half, torch.no_grad, torch.inference_mode, doubles):
        with mode():
            sample = data[0]
        yield sample, data[0]


@story
def the_process_changes(protect):
    data = dataset(protect, lambda self, i: (os.getcwd(), os.environ.get("SPLIT"), np.geterr()["divide"]))
    yield data[0]
    with pytest.MonkeyPatch.context() as patch, np.errstate(divide="raise"):
        patch.chdir(sys.prefix)
        patch.setenv("SPLIT", "test")
        inside = data[0]
    yield inside, data[0]


@story
def it_calls_itself(protect):
    class Data:
        def __init__(self):
            self.scale = 1
            self.first = self[0]
            self.scale = 2

        @protect
        def __getitem__(self, index):
            return self[index + 1] if random.random() < 0.5 else index * self.scale

    data = Data()
    yield data.first, [data[index] for index in range(8)]


@story
def it_is_subclassed_and_wrapped(protect):
    class Base(torch.utils.data.Dataset):
        def __init__(self, offset):
            self.offset = offset

        def __len__(self):
            return 4

        @protect
        def __getitem__(self, index):
            return self.load(index) + random.random()

        def load(self, index):
            return index + self.offset

    class Child(Base):
        def load(self, index):
            return -super().load(index)

        def __getitem__(self, index):
            return super().__getitem__(index) * 2

    class Forwarding:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(vars(self).get("inner"), name)

        def __len__(self):
            return len(self.inner)

        def __getitem__(self, index):
            return self.inner[index] + 100

    parts = [torch.utils.data.Subset(Base(10), [3, 1]), Child(20), Forwarding(Base(30))]
    for data in (*parts, torch.utils.data.ConcatDataset(parts)):
        yield list(torch.utils.data.DataLoader(data, batch_size=2, shuffle=True))


@story
def it_is_a_dataclass_or_has_slots(protect):
    for options in ({}, {"slots": True}, {"frozen": True}):

        @dataclasses.dataclass(**options)
        class Data:
            scale: int

            @protect
            def __getitem__(self, index):
                return index * self.scale

        data = Data(2)
        yield data[3], dataclasses.replace(data, scale=4)[3]
        object.__setattr__(data, "scale", 5)
        yield data[3]


@story
def results_of_many_types(protect):
    pillow = pytest.importorskip("PIL.Image")
    Pair = collections.namedtuple("Pair", "left right")

    @dataclasses.dataclass
    class Sample:
        pair: Pair

    class Mask(torch.Tensor):
        pass

    def getitem(self, index):
        values = np.random.random((4, 6))
        return [
            Sample(Pair(values.T, values[::-1, ::2])),
            pillow.fromarray((values * 255).astype("u1")).convert("P"),
            np.ma.masked_less(values, 0.5),
            np.array([(1, 2.5, "a")], dtype=[("id", ">i2"), ("x", "f4"), ("name", "U3")]),
            torch.from_numpy(values).to_sparse(),
            torch.from_numpy(values).bfloat16(),
            torch.from_numpy(values).as_subclass(Mask),
            torch.rand(300, 300)[::2],
            np.float32(index),
        ]

    data = dataset(protect, getitem)
    samples = [data[0], data[1]]
    yield samples
    yield isinstance(samples[0][0], Sample), isinstance(samples[0][0].pair, Pair), isinstance(samples[0][6], Mask)


@both_starts
@pytest.mark.parametrize("told", STORIES, ids=lambda told: told.__name__)
def test_the_story_is_the_same(told, start):
    assert_same(told, start=start)
