"""A type that is registered with multiprocessing's ForkingPickler crosses as it does from torch's workers."""

import multiprocessing
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
from marks import needs
from sandbox_support import run

import isolate

torch = pytest.importorskip("torch")
both_loaders = pytest.mark.parametrize(
    "loader", [torch.utils.data.DataLoader, isolate.DataLoader], ids=["torch", "own"]
)


class Handle:
    def __init__(self, value):
        self.value, self.lock = value, threading.Lock()


class Guarded(torch.Tensor):
    pass


def guarded(values):
    tensor = torch.tensor(values).as_subclass(Guarded)
    tensor.lock = threading.Lock()
    return tensor


def register(worker=None):
    ForkingPickler.register(Handle, lambda handle: (Handle, (handle.value,)))
    ForkingPickler.register(Guarded, lambda tensor: (guarded, (tensor.tolist(),)))


@pytest.fixture(autouse=True)
def registrations():
    yield
    for kind in (Handle, Guarded):
        ForkingPickler._extra_reducers.pop(kind, None)


@both_loaders
@pytest.mark.parametrize("in_worker", [False, True])
def test_from_a_worker(loader, in_worker):
    start = register if in_worker else register()
    handle, tensor = loader([Handle(7), guarded([8])], None, num_workers=1, worker_init_fn=start)
    assert (handle.value, type(tensor), tensor.tolist()) == (7, Guarded, [8])


@pytest.mark.parametrize("options", [{}, {"sample_timeout": 60}])
def test_without_workers(options):
    register()
    (batch,) = isolate.DataLoader([Handle(0), Handle(1)], 2, collate_fn=list, **options)
    assert [handle.value for handle in batch] == [0, 1]


def test_a_registration_counts_after_the_type_has_been_refused():
    @isolate.sandboxed
    def make(registers):
        if registers:
            register()
        return Handle(3)

    with pytest.raises(pickle.PicklingError, match=r"result\.lock"):
        make(False)
    assert make(True).value == 3


class Pipes:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        reader, writer = multiprocessing.Pipe(duplex=False)
        writer.send("hello")
        return reader


@both_loaders
def test_a_connection_brings_its_descriptor(loader):
    assert [reader.recv() for reader in loader(Pipes(), None, num_workers=1)] == ["hello"]


@pytest.mark.slow
@needs("monai")
def test_monais_tensors_still_come_without_their_whole_storage(tmp_path):
    code = """
        from multiprocessing.reduction import ForkingPickler
        import torch
        from monai.data import MetaTensor

        assert MetaTensor in ForkingPickler._extra_reducers
        got = isolate.sandboxed(lambda: MetaTensor(torch.ones(100, 100), meta={"name": "a"})[:2])()
        assert (type(got), got.meta["name"], got.untyped_storage().nbytes()) == (MetaTensor, "a", 800)
    """
    run(tmp_path, code)
