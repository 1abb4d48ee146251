"""`sandboxed` on datasets, classes and functions that cannot be edited."""

import copy
import functools
import inspect
import os
import pickle

import numpy as np
import pytest
from marks import needs
from sandbox_support import run

import isolate

torch = pytest.importorskip("torch")
data = torch.utils.data


class Folder(data.Dataset):
    """A library's dataset."""

    def __init__(self, size, scale=1):
        self.size, self.scale = size, scale

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index >= self.size:
            raise IndexError(index)
        return index * self.scale, os.getpid()

    def rescale(self, scale):
        self.scale = scale


def values(samples):
    samples = list(samples)
    assert os.getpid() not in [pid for _, pid in samples]
    return [int(value) for value, _ in samples]


@pytest.fixture(params=["object", "class"])
def folder(request):
    return isolate.sandboxed(Folder(3)) if request.param == "object" else isolate.sandboxed(Folder)(3)


def test_it_reads_and_writes_like_the_original(folder):
    assert isinstance(folder, Folder) and isinstance(folder, data.Dataset)
    assert not isinstance(folder, data.IterableDataset) and not callable(folder)
    assert not hasattr(folder, "__getitems__")
    assert (len(folder), vars(folder), type(folder).__name__) == (3, {"size": 3, "scale": 1}, "Folder")
    assert "rescale" in dir(folder)
    folder.scale = 2
    assert values(folder) == [0, 2, 4]
    folder.rescale(3)
    assert values(reversed(folder)) == [6, 3, 0]
    del folder.scale
    with pytest.raises(AttributeError, match="scale"):
        folder[0]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_a_copy_is_sandboxed_and_apart(folder, clone):
    assert values(folder) == [0, 1, 2]
    other = clone(folder)
    other.scale = 5
    assert (values(other), values(folder)) == ([0, 5, 10], [0, 1, 2])


def test_it_stays_sandboxed_inside_torchs_wrappers(folder):
    assert values(folder + folder) == [0, 1, 2] * 2
    assert values(data.DataLoader(data.Subset(folder, [2, 0]), batch_size=None)) == [2, 0]
    ((batch, pids),) = data.DataLoader(isolate.sandboxed(data.Subset(folder, [2, 0])), batch_size=2)
    assert values(zip(batch, pids, strict=True)) == [2, 0]


def test_the_original_is_left_as_it_was():
    original = Folder(3)
    proxy, kind = isolate.sandboxed(original), isolate.sandboxed(Folder)
    original.scale = 4
    assert values([proxy[1], kind(2)[1]]) == [4, 1]
    assert original[1] == (4, os.getpid())
    assert (inspect.signature(kind), kind.__doc__) == (inspect.signature(Folder), Folder.__doc__)


def test_the_class_can_be_subclassed():
    class Negated(isolate.sandboxed(Folder)):
        def __getitem__(self, index):
            value, pid = super().__getitem__(index)
            return -value, pid

    assert values(Negated(3)) == [0, -1, -2]


class Stack:
    def __init__(self):
        self.scale = 1

    def __call__(self, samples):
        return torch.stack(samples) * self.scale, os.getpid()

    def method(self, samples):
        return self(samples)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("form", [lambda s: s, lambda s: s.method, lambda s: functools.partial(Stack.method, s)])
def test_a_collate_function(form, workers):
    stack = Stack()
    loader = data.DataLoader(list(torch.eye(4)), 2, collate_fn=isolate.sandboxed(form(stack)), num_workers=workers)
    for stack.scale in (1, 2):
        batches, pids = zip(*loader, strict=True)
        assert torch.equal(torch.cat(batches), torch.eye(4) * stack.scale)
        assert os.getpid() not in pids


def test_a_bound_getitem_is_served_by_one_sandbox_that_follows_its_dataset():
    folder = Folder(4)
    load = isolate.sandboxed(folder.__getitem__)
    first = [load(index) for index in range(4)]
    folder.scale = 2
    second = [load(index) for index in range(4)]
    assert (values(first), values(second)) == ([0, 1, 2, 3], [0, 2, 4, 6])
    assert len({pid for _, pid in first + second}) == 1


def test_a_write_to_an_argument_fails_instead_of_vanishing():
    with pytest.raises(ValueError, match="read-only"):
        isolate.sandboxed(lambda out: out.fill(1))(np.zeros(2))
    with pytest.raises(ValueError, match="changed in place"):
        isolate.sandboxed(lambda out: out.fill_(1))(torch.zeros(2))


@pytest.mark.parametrize(
    ("target", "words"),
    [(5, "not int 5"), ("fftw", "isolate.locked"), (object, "no __getitem__"), ((n for n in ()), "already running")],
)
def test_what_gives_no_samples_is_refused(target, words):
    with pytest.raises(TypeError, match=words):
        isolate.sandboxed(target)


@pytest.mark.slow
@needs("open3d")
def test_open3d_clouds_and_meshes_cross(tmp_path):
    code = """
        import open3d

        def make():
            mesh = open3d.geometry.TriangleMesh.create_box().paint_uniform_color([1, 0, 0.5])
            return mesh, open3d.geometry.PointCloud(mesh.vertices)

        (mesh, cloud), (plain_mesh, plain_cloud) = isolate.sandboxed(make)(), make()
        assert np.array_equal(cloud.points, plain_cloud.points)
        for field in ("vertices", "triangles", "vertex_colors"):
            assert np.array_equal(getattr(mesh, field), getattr(plain_mesh, field))
    """
    run(tmp_path, code)
