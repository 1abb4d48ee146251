"""The ways in which datasets keep state, as mixins that the oracle combines into one dataset.

A habit's `build` sets its attributes, and its `read` gives one field of the sample from those attributes alone. Each
of its other public methods is a change that the trainer makes from outside, and takes a number.
"""

import dataclasses
import inspect
import io
import mmap
import os
import random

import numpy as np
import pandas as pd
import torch

RECORDS = 12
SHARD = 4
LARGE = 3000
#: The file that readers open. Each byte is a record.
CONTENT = bytes(range(100, 100 + RECORDS))


@dataclasses.dataclass(frozen=True)
class Habit:
    mixin: type
    #: A warning excuses the habit's field only if it names one of these.
    attributes: tuple[str, ...]
    #: No warning excuses the field.
    is_exact: bool
    #: A dataset that has only typical habits must give no warning.
    is_typical: bool

    @property
    def changes(self):
        methods = [name for name, _ in inspect.getmembers(self.mixin, inspect.isfunction)]
        return [name for name in methods if name not in ("build", "read") and not name.startswith("_")]


HABITS = {}
#: A dataset has exactly one of these. Its `read` gives the record at an index.
ORDERS = {}


def habit(*attributes, exact=False, typical=False, table=HABITS):
    def register(mixin):
        table[mixin.__name__] = Habit(mixin, attributes, is_exact=exact or typical, is_typical=typical)
        return mixin

    return register


def spread(number):
    """The place of a record in a large container. The places reach from its first entry almost to its last."""
    return number % RECORDS * (LARGE // (RECORDS - 1))


def permutation(seed, length=RECORDS):
    return random.Random(seed).sample(range(length), length)


def worker_seed():
    info = torch.utils.data.get_worker_info()
    return info.seed % 2**32 if info else 0


# Plain data, which only the trainer changes.


@habit("files", typical=True)
class FileNames:
    def build(self):
        self.files = [f"scans/{number:04}.ply" for number in range(LARGE)]

    def read(self, record):
        return self.files[spread(record)]


@habit("labels", "class_names", "class_weights", typical=True)
class Labels:
    def build(self):
        self.labels = [record % 3 for record in range(RECORDS)]
        self.class_names = {0: "cat", 1: "dog", 2: "owl"}
        self.class_weights = np.ones(3)

    def read(self, record):
        label = self.labels[record]
        return label, self.class_names[label], float(self.class_weights[label])

    def relabel(self, number):
        self.labels[number % RECORDS] = number // RECORDS % 3

    def rebind(self, number):
        self.labels = [record % 3 for record in permutation(number)]

    def rename(self, number):
        self.class_names[number % 3] = f"class {number}"

    def reweigh(self, number):
        self.class_weights[number % 3] = number


@habit("epoch", "split", "excluded", "mean", typical=True)
class Settings:
    def build(self):
        self.epoch, self.split, self.excluded, self.mean = 0, "train", set(), torch.zeros(2)

    def read(self, record):
        return self.epoch, self.split, record in self.excluded, self.mean.tolist()

    def next_epoch(self, number):
        self.epoch += 1

    def set_split(self, number):
        self.split = f"fold {number}"

    def exclude(self, number):
        self.excluded.symmetric_difference_update({number % RECORDS})

    def set_mean(self, number):
        self.mean[number % 2] = number


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, value):
        return value * self.factor


class Noise:
    def __init__(self, seed):
        self.options, self.rng = {"sigma": 1.0}, np.random.default_rng(seed)

    def __call__(self, value):
        return value + self.rng.normal(scale=self.options["sigma"])


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, value):
        for transform in self.transforms:
            value = transform(value)
        return value


@habit("transform", typical=True)
class Transforms:
    def build(self):
        self.transform = Compose(Scale(2), Noise(0))

    def read(self, record):
        return self.transform(record + 1)

    def set_factor(self, number):
        self.transform.transforms[0].factor = number

    def set_sigma(self, number):
        self.transform.transforms[1].options["sigma"] = number

    def append(self, number):
        self.transform.transforms.append(Noise(number))

    def rebind(self, number):
        self.transform = Compose(Scale(number), Noise(number))

    def reseed(self, number):
        self.transform.transforms[1].rng = np.random.default_rng(number)


# Pure caches. The trainer empties a cache whenever it changes what the entries depend on.


@habit("cache", "gain", typical=True)
class DictCache:
    def build(self):
        self.cache, self.gain = {}, 1

    def read(self, record):
        if record not in self.cache:
            self.cache[record] = np.full(2, (record + 1) * self.gain)
        return self.cache[record].tolist()

    def clear(self, number):
        self.gain = number
        self.cache.clear()

    def rebind(self, number):
        self.cache, self.gain = {}, number


@habit("decoded", "bias", typical=True)
class ListCache:
    def build(self):
        self.decoded, self.bias = [None] * RECORDS, 0

    def read(self, record):
        if self.decoded[record] is None:
            self.decoded[record] = record + self.bias
        return self.decoded[record]

    def rebind(self, number):
        self.decoded, self.bias = [None] * RECORDS, number


@habit("window", "width", typical=True)
class SlotCache:
    def build(self):
        self.window, self.width = None, 1

    def read(self, record):
        if self.window is None:
            self.window = np.linspace(0, self.width, RECORDS)
        return float(self.window[record])

    def clear(self, number):
        self.window, self.width = None, number


# Random generators. A normal draw leaves a second value in the generator, which is part of its state.


class GlobalGenerators:
    def build(self):
        pass

    def reseed(self, number):
        random.seed(number)
        np.random.seed(number)
        torch.manual_seed(number)

    def set_bit_generator(self, number):
        is_default = isinstance(np.random.get_bit_generator(), np.random.MT19937)
        np.random.set_bit_generator(np.random.PCG64(number) if is_default else np.random.MT19937(number))


@habit(typical=True)
class GlobalUniformDraws(GlobalGenerators):
    def read(self, record):
        return random.random(), np.random.random(), torch.rand(1).item()


@habit(typical=True)
class GlobalNormalDraws(GlobalGenerators):
    def read(self, record):
        return random.gauss(0, 1), np.random.normal(), torch.randn(1).item()


@habit("numpy_rng", "legacy_rng", "python_rng", "torch_rng", typical=True)
class OwnGenerators:
    def build(self):
        OwnGenerators.rebind(self, 0)

    def read(self, record):
        from_numpy = self.numpy_rng.random(dtype=np.float32), self.legacy_rng.normal()
        return *from_numpy, self.python_rng.gauss(0, 1), torch.rand(1, generator=self.torch_rng).item()

    def rebind(self, number):
        self.numpy_rng, self.legacy_rng = np.random.default_rng(number), np.random.RandomState(number)
        self.python_rng, self.torch_rng = random.Random(number), torch.Generator().manual_seed(number)

    def reseed(self, number):
        self.numpy_rng.bit_generator.state = np.random.PCG64(number).state
        self.legacy_rng.seed(number)
        self.python_rng.seed(number)
        self.torch_rng.manual_seed(number)

    def draw(self, number):
        OwnGenerators.read(self, number)


@habit("parent_rng", typical=True)
class SpawnedGenerators:
    """The count of children is in the seed sequence, and not in the generator's `.state`."""

    def build(self):
        self.parent_rng = np.random.default_rng(0)

    def read(self, record):
        return self.parent_rng.spawn(1)[0].random()

    def reseed(self, number):
        self.parent_rng = np.random.default_rng(number)


@habit("lazy_numpy_rng", typical=True)
class LazyNumpyGenerator:
    lazy_numpy_rng = None

    def build(self):
        pass

    def read(self, record):
        if self.lazy_numpy_rng is None:
            self.lazy_numpy_rng = np.random.default_rng(worker_seed())
        return self.lazy_numpy_rng.random()

    def clear(self, number):
        self.lazy_numpy_rng = None

    def rebind(self, number):
        self.lazy_numpy_rng = np.random.default_rng(number)


@habit("lazy_python_rng", typical=True)
class LazyPythonGenerator:
    def build(self):
        pass

    def read(self, record):
        if not hasattr(self, "lazy_python_rng"):
            self.lazy_python_rng = random.Random(worker_seed())
        return self.lazy_python_rng.gauss(0, 1)

    def rebind(self, number):
        self.lazy_python_rng = random.Random(number)


class Jitter:
    def __init__(self):
        self.rng = None

    def __call__(self):
        if self.rng is None:
            self.rng = torch.Generator().manual_seed(worker_seed())
        return torch.rand(1, generator=self.rng).item()


@habit("jitter", typical=True)
class LazyTorchGenerator:
    def build(self):
        self.jitter = Jitter()

    def read(self, record):
        return self.jitter()

    def clear(self, number):
        self.jitter.rng = None


# State that samples change.


@habit("served")
class Counter:
    def build(self):
        self.served = 0

    def read(self, record):
        self.served += 1
        return self.served

    def reset(self, number):
        self.served = number


@habit("visits")
class VisitCounts:
    def build(self):
        self.visits = {}

    def read(self, record):
        self.visits[record] = self.visits.get(record, 0) + 1
        return self.visits[record]

    def clear(self, number):
        self.visits.clear()


@habit("history")
class History:
    def build(self):
        self.history = []

    def read(self, record):
        self.history.append(record)
        return self.history[-3:]

    def append(self, number):
        self.history.append(number)


def load_shard(shard):
    return list(CONTENT[shard * SHARD : (shard + 1) * SHARD])


@habit("shard", "rows")
class ShardCursor:
    def build(self):
        self.shard, self.rows = -1, None

    def read(self, record):
        if record // SHARD != self.shard:
            self.shard = record // SHARD
            self.rows = load_shard(self.shard)
        return self.rows[record % SHARD]

    def reset(self, number):
        self.shard = -1


@habit("buffered_shard", "shard_buffer")
class ShardBuffer:
    def build(self):
        self.buffered_shard, self.shard_buffer = -1, np.zeros(SHARD)

    def read(self, record):
        if record // SHARD != self.buffered_shard:
            self.buffered_shard = record // SHARD
            self.shard_buffer[:] = load_shard(self.buffered_shard)
        return float(self.shard_buffer[record % SHARD])

    def preload(self, number):
        self.buffered_shard = number % (RECORDS // SHARD)
        self.shard_buffer[:] = load_shard(self.buffered_shard)


@habit("scratch")
class ScratchBuffer:
    def build(self):
        self.scratch = np.zeros(3)

    def read(self, record):
        return np.multiply([1, 2, 3], record, out=self.scratch).tolist()


@habit("points")
class ArrayInPlace:
    def build(self):
        self.points = np.zeros((RECORDS, 2))

    def read(self, record):
        self.points[record] += 1
        return self.points[record].tolist()

    def set_row(self, number):
        self.points[number % RECORDS] = number


@habit("totals")
class TensorInPlace:
    def build(self):
        self.totals = torch.zeros(2)

    def read(self, record):
        return self.totals.add_(record).tolist()

    def zero(self, number):
        self.totals.zero_()


@habit("ring", "ring_end")
class BytesInPlace:
    def build(self):
        self.ring, self.ring_end = bytearray(4), 0

    def read(self, record):
        self.ring[self.ring_end] = record
        self.ring_end = (self.ring_end + 1) % len(self.ring)
        return bytes(self.ring)

    def set_byte(self, number):
        self.ring[number % 4] = number % 256


class RunningMean:
    def __init__(self):
        self.count, self.total = 0, np.zeros(1)

    def add(self, value):
        self.count += 1
        self.total = self.total + value
        return float(self.total[0] / self.count)


class Normalizer:
    def __init__(self):
        self.statistics = {"mean": RunningMean()}


@habit("normalizer")
class NestedHelper:
    def build(self):
        self.normalizer = Normalizer()

    def read(self, record):
        return self.normalizer.statistics["mean"].add(record)

    def reset(self, number):
        self.normalizer.statistics["mean"] = RunningMean()


class ShardReader:
    __slots__ = ("rows", "shard")

    def __init__(self):
        self.shard, self.rows = -1, []

    def get(self, record):
        if record // SHARD != self.shard:
            self.shard = record // SHARD
            self.rows[:] = load_shard(self.shard)
        return self.rows[record % SHARD]


@habit("reader", "last_record")
class HelperWithSlots:
    def build(self):
        self.reader, self.last_record = ShardReader(), None

    def read(self, record):
        before, self.last_record = self.last_record, record
        return before, self.reader.get(record)

    def rebind(self, number):
        self.reader = ShardReader()


# Handles, and positions in native readers. A reader seeks only if it is not at the record already.


@habit("stream", "stream_position")
class NativeReader:
    def build(self):
        self.stream, self.stream_position = io.BytesIO(CONTENT), 0

    def read(self, record):
        if record != self.stream_position:
            self.stream.seek(record)
        self.stream_position = record + 1
        return self.stream.read(1)

    def rewind(self, number):
        self.stream_position = self.stream.seek(0)


@habit("descriptor", "descriptor_position")
class InheritedDescriptor:
    """Forks share the offset, so with workers even the plain dataset is wrong."""

    def build(self):
        self.descriptor, self.descriptor_position = os.open(self.path, os.O_RDONLY), 0

    def read(self, record):
        if record != self.descriptor_position:
            os.lseek(self.descriptor, record, os.SEEK_SET)
        self.descriptor_position = record + 1
        return os.read(self.descriptor, 1)


class PicklesWithoutHandles:
    def __getstate__(self):
        closed = {"file": None, "file_owner": None, "mapping": None, "is_mapped": False}
        return {name: closed.get(name, value) for name, value in vars(self).items()}


@habit("file", "file_owner", "file_position")
class FilePerProcess(PicklesWithoutHandles):
    def build(self):
        self.file, self.file_owner, self.file_position = None, None, 0

    def read(self, record):
        if self.file_owner != os.getpid():
            self.file, self.file_owner, self.file_position = io.FileIO(self.path), os.getpid(), 0
        if record != self.file_position:
            self.file.seek(record)
        self.file_position = record + 1
        return self.file.read(1)


@habit("mapping", "is_mapped", "mapping_position")
class LazyHandle(PicklesWithoutHandles):
    def build(self):
        self.mapping, self.is_mapped, self.mapping_position = None, False, 0

    def read(self, record):
        if not self.is_mapped:
            with open(self.path, "rb") as file:
                self.mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self.is_mapped, self.mapping_position = True, 0
        if record != self.mapping_position:
            self.mapping.seek(record)
        self.mapping_position = record + 1
        return self.mapping.read(1)

    def close(self, number):
        self.mapping, self.is_mapped = None, False


# Large containers, which only the trainer changes.


@habit("weights")
class LargeList:
    def build(self):
        self.weights = [1.0 + place for place in range(LARGE)]

    def read(self, record):
        return self.weights[spread(record)], len(self.weights)

    def update_twice(self, number):
        """The second float gets the address that the original had."""
        self.weights[spread(number)] *= 0.5
        self.weights[spread(number)] += number

    def append(self, number):
        self.weights.append(float(number))


@habit("captions")
class LargeDict:
    def build(self):
        self.captions = {place: f"caption {place}" for place in range(LARGE)}

    def read(self, record):
        return self.captions.get(spread(record))

    def set_entry(self, number):
        self.captions[spread(number)] = f"edit {number}"

    def remove_entry(self, number):
        self.captions.pop(spread(number), None)


@habit("kept")
class LargeSet:
    def build(self):
        self.kept = set(range(LARGE))

    def read(self, record):
        return spread(record) in self.kept

    def swap_entry(self, number):
        """The size stays the same."""
        self.kept.symmetric_difference_update({spread(number), -1 - spread(number)})


@habit("annotations")
class LargeAnnotations:
    """A thousand records hold more objects than isolate watches, and must not crowd out another habit's."""

    def build(self):
        self.annotations = [{"boxes": [[0, 0, 1, place]], "tags": ["a"], "size": [4, 3]} for place in range(LARGE // 3)]

    def read(self, record):
        return repr(self.annotations[spread(record) // 3])

    def move_box(self, number):
        self.annotations[spread(number) // 3]["boxes"][0][0] = number

    def set_entry(self, number):
        self.annotations[spread(number) // 3] = {"boxes": [[number, 0, 1, 1]]}


@habit("table")
class LargeTable:
    def build(self):
        self.table = pd.DataFrame({"score": np.arange(float(LARGE)), "name": [f"row {row}" for row in range(LARGE)]})

    def read(self, record):
        row = spread(record)
        return float(self.table.iat[row, 0]), self.table.iat[row, 1], int(self.table.index[row]), list(self.table)

    def set_number(self, number):
        self.table.iat[spread(number), 0] = -number

    def set_text(self, number):
        self.table.iat[spread(number), 1] = f"edit {number}"

    def set_column(self, number):
        self.table["score"] = np.arange(float(LARGE)) + number

    def set_index(self, number):
        self.table.index = np.arange(LARGE) + number

    def rename_column(self, number):
        self.table.columns = ["score", f"name {number}"]


@habit("features", "embeddings")
class LargeArrays:
    def build(self):
        self.features, self.embeddings = np.zeros((LARGE, 16)), torch.zeros(LARGE, 4)

    def read(self, record):
        return self.features[spread(record)].tolist(), self.embeddings[spread(record)].tolist()

    def set_feature(self, number):
        self.features[spread(number), number % 16] = number

    def set_embedding(self, number):
        self.embeddings[spread(number), number % 4] = number

    def set_through_numpy(self, number):
        """This leaves the tensor's version counter as it is."""
        self.embeddings.numpy()[spread(number)] = number


# Orders.


class Order:
    """`_hold` puts a list into the kind of container that is tested."""

    _length = RECORDS

    def build(self):
        self.order = self._hold(list(range(self._length)))

    def read(self, index):
        return int(self.order[index]) % RECORDS

    def rebind(self, number):
        self.order = self._hold(permutation(number, self._length))

    def shuffle(self, number):
        self.order[:] = self._hold(permutation(number, self._length))


@habit("order", typical=True, table=ORDERS)
class ListOrder(Order):
    _hold = list


@habit("order", typical=True, table=ORDERS)
class ArrayOrder(Order):
    def _hold(self, records):
        return np.array(records)


@habit("order", typical=True, table=ORDERS)
class TensorOrder(Order):
    def _hold(self, records):
        return torch.tensor(records)


@habit("order", typical=True, table=ORDERS)
class DictOrder(Order):
    def _hold(self, records):
        return dict(enumerate(records))

    def shuffle(self, number):
        self.order.update(enumerate(permutation(number)))


class Shuffler:
    """No container holds this order: it is computed from a number."""

    def __init__(self, shift):
        self.shift = shift

    def __getitem__(self, index):
        return index + self.shift


@habit("order", typical=True, table=ORDERS)
class HelperOrder(Order):
    def _hold(self, records):
        return Shuffler(records[0])

    def shuffle(self, number):
        self.order.shift = number


@habit("order", exact=True, table=ORDERS)
class TableOrder(Order):
    def _hold(self, records):
        return pd.DataFrame({"record": records})

    def read(self, index):
        return int(self.order.iat[index, 0])

    def shuffle(self, number):
        self.order.iloc[:, 0] = permutation(number)


@habit("order", table=ORDERS)
class LargeListOrder(ListOrder):
    _length = LARGE


@habit("order", table=ORDERS)
class LargeArrayOrder(ArrayOrder):
    _length = LARGE
