"""A worker copies a large sample into its batch at once and frees it, unless anything else could still change it."""

import collections
import itertools
import tracemalloc
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from same_support import bits

import isolate
from isolate._native import lib, rows

torch = pytest.importorskip("torch")
data = torch.utils.data
pytestmark = pytest.mark.filterwarnings("ignore:isolate", "ignore:The given NumPy array is not writable")

SHAPE = 3, 200, 250
Pair = collections.namedtuple("Pair", "image label")


class Made(data.Dataset):
    def __init__(self, make):
        self.make = make
        self.array, self.tensor, self.record = np.zeros(SHAPE), torch.zeros(SHAPE), {"x": np.zeros(SHAPE)}
        self.kept = []

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.array[:] = self.tensor[:] = self.record["x"][:] = index
        for earlier in self.kept:
            earlier.fill_(7) if isinstance(earlier, torch.UntypedStorage) else earlier.__iadd__(1)
        return self.make(self, index)


def array(index):
    return np.arange(np.prod(SHAPE), dtype=float).reshape(SHAPE) + index


def tensor(index):
    return torch.tensor(array(index))


def keeping(make, part=lambda value: value):
    def sample(dataset, index):
        dataset.kept.append(part(value := make(index)))
        return value

    return sample


SAMPLES = {
    "an array": lambda _, index: array(index),
    "a tensor": lambda _, index: tensor(index),
    "nested": lambda _, index: ({"x": array(index), "y": [tensor(index), index]}, "name", array(-index) > 9),
    "a named tuple": lambda _, index: Pair(array(index), index),
    "other strides": lambda _, index: (array(index).T, array(index)[:, ::2], tensor(index).permute(2, 0, 1)),
    "channels last": lambda _, index: tensor(index)[None].contiguous(memory_format=torch.channels_last),
    "from bytes": lambda _, index: np.frombuffer(array(index).tobytes()),
    "bfloat16 and complex": lambda _, index: (tensor(index).bfloat16(), tensor(index) * 1j),
    "one array twice": lambda _, index: [array(index)] * 2,
    "types that differ": lambda _, index: array(index).astype("d" if index % 8 < 3 else "f"),
    "the dataset's array": lambda dataset, _: dataset.array,
    "a view of that": lambda dataset, _: dataset.array[1:].T,
    "a tensor over that": lambda dataset, _: torch.from_numpy(dataset.array),
    "the dataset's tensor": lambda dataset, _: (dataset.tensor, dataset.tensor[1:], dataset.tensor.detach()),
    "an array over that": lambda dataset, _: dataset.tensor.numpy(),
    "the dataset's record": lambda dataset, _: dataset.record,
    "now new and now not": lambda dataset, index: dataset.array if index % 3 == 1 else array(index),
    "a kept array": keeping(array),
    "a kept view": keeping(array, lambda value: value[0]),
    "a kept base": keeping(lambda index: array(index)[1:], lambda value: value.base),
    "a kept tensor": keeping(tensor),
    "a kept alias": keeping(tensor, torch.Tensor.detach),
    "a kept array over a tensor": keeping(tensor, torch.Tensor.numpy),
    "a kept storage": keeping(tensor, torch.Tensor.untyped_storage),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_the_batches_are_torchs(name):
    ours, torchs = (
        bits(list(kind(Made(SAMPLES[name]), 8, num_workers=1))) for kind in (isolate.DataLoader, data.DataLoader)
    )
    assert ours == torchs


def test_large_tensors_load_with_a_torch_that_does_not_count_the_users_of_a_storage(monkeypatch):
    monkeypatch.delattr(torch._C, "_storage_Use_Count", raising=False)
    test_the_batches_are_torchs("a tensor")


def test_shapes_that_differ_raise_torchs_error():
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        list(isolate.DataLoader(Made(lambda _, index: array(0)[index % 2 :]), 8, num_workers=1))


def test_a_bad_sample_in_the_middle_leaves_the_others_right():
    dataset = Made(lambda _, index: 1 / 0 if index == 11 else array(index))
    loader = isolate.DataLoader(dataset, 8, num_workers=1, on_crash="drop", catch=ZeroDivisionError)
    assert bits(torch.cat(list(loader))) == bits(torch.stack([tensor(index) for index in range(20) if index != 11]))


@pytest.mark.parametrize(("kind", "most"), [(isolate.DataLoader, 1), (data.DataLoader, 8)], ids=["ours", "torch's"])
def test_a_worker_holds_one_array_at_a_time(kind, most):
    def sample(_, index):
        return {"x": np.full(SHAPE, index), "held": tracemalloc.get_traced_memory()[0] // array(0).nbytes}

    def start_tracing(_):
        ForkingPickler.dumps(torch.zeros(0))  # In torch 2.4, the first tensor that is sent imports megabytes.
        tracemalloc.start()

    loader = kind(Made(sample), 8, num_workers=1, worker_init_fn=start_tracing)
    assert max(max(batch["held"]) for batch in loader) == most


@pytest.mark.skipif(not hasattr(torch._C, "_storage_Use_Count"), reason="this torch does not count a storage's users")
def test_a_worker_frees_a_tensor_before_it_makes_the_next():
    storages = []

    def sample(_, index):
        alive = sum(not storage.expired() for storage in storages)
        made = tensor(index)
        storages.append(torch.multiprocessing.reductions.StorageWeakRef(made.untyped_storage()))
        return made, alive

    ours, torchs = (kind(Made(sample), 8, num_workers=1) for kind in (isolate.DataLoader, data.DataLoader))
    assert [max(max(alive) for _, alive in loader) for loader in (ours, torchs)] == [0, 7]


def test_small_and_large_rows_are_copied_within_their_bounds():
    for size, offset in itertools.product([0, 1, 63, 64, 65, 1000], [0, 1, 17, 63]):
        source, target = np.arange(size, dtype=np.uint8), np.full(offset + size, 255, np.uint8)
        lib.isolate_copy_past_cache(target.ctypes.data + offset, source.ctypes.data, size)
        assert target.tolist() == [255] * offset + source.tolist()
    alike, whole = tuple(np.arange(6.0).reshape(2, 3) + row for row in range(3)), np.empty((3, 2, 3))
    assert rows.stack(alike, whole) and bits(whole) == bits(np.stack(alike))
    others = np.zeros((3, 2)), np.zeros((2, 4)), np.zeros(6), np.zeros((2, 3), "q"), np.zeros((3, 2)).T, [[0.0] * 3] * 2
    assert not any(rows.stack((*alike[:2], other), whole) for other in others)
    assert not rows.stack(alike * 2, whole)
