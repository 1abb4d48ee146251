"""A gradient that could reach only a copy of a tensor is refused, where it would have reached the tensor."""

import pickle

import pytest
from marks import both_starts
from sandbox_support import LARGE

import isolate

torch = pytest.importorskip("torch")
data = torch.utils.data
refused = pytest.raises(pickle.PicklingError, match=r"requires a gradient.*\.detach\(\)")


class Made(data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        sample = {"input": torch.ones(2, requires_grad=True)}
        sample["cycle"] = sample
        return sample


class Yielded(data.IterableDataset):
    def __iter__(self):
        for _ in range(2):
            yield {"input": torch.ones(2, requires_grad=True)}


def same(batch):
    return batch


@pytest.mark.parametrize("options", [{}, {"sample_timeout": 60}])
def test_a_tensor_that_the_dataset_holds_is_refused_without_workers(options):
    held = torch.ones(2, requires_grad=True)
    next(iter(data.DataLoader([held], None))).sum().backward()
    assert held.grad.tolist() == [1, 1]
    with refused:
        list(isolate.DataLoader([held], None, **options))


@both_starts
def test_the_sandbox_goes_on_after_the_refusal(start):
    dataset = isolate.sandboxed([torch.nn.Parameter(torch.ones(LARGE)), torch.zeros(LARGE)], start=start)
    with refused:
        dataset[0]
    assert torch.equal(dataset[1], torch.zeros(LARGE))


def test_an_argument_that_comes_back_is_refused():
    with refused:
        isolate.sandboxed(same)(torch.ones(2, requires_grad=True))


@pytest.mark.parametrize("kind", [Made, Yielded])
@pytest.mark.parametrize(
    "load",
    [
        lambda dataset: data.DataLoader(isolate.sandboxed(dataset), None, collate_fn=same),
        lambda dataset: isolate.DataLoader(dataset, None, collate_fn=same),
        lambda dataset: isolate.DataLoader(dataset, None, collate_fn=same, sample_timeout=60),
    ],
)
def test_a_tensor_that_the_sample_has_made_gets_its_gradient(kind, load):
    inputs = [sample["input"] for sample in load(kind())]
    torch.stack(inputs).sum().backward()
    assert [one.grad.tolist() for one in inputs] == [[1, 1]] * 2


@pytest.mark.parametrize(
    ("loader", "wrap"), [(data.DataLoader, same), (isolate.DataLoader, same), (data.DataLoader, isolate.sandboxed)]
)
def test_workers_send_a_copy(loader, wrap):
    held = torch.ones(2, requires_grad=True)
    (copy,) = loader(wrap([held]), None, num_workers=1)
    copy.sum().backward()
    assert copy.grad.tolist() == [1, 1] and held.grad is None


def test_a_state_dict_may_hold_parameters():
    class Learned(Made):
        scale = torch.nn.Parameter(torch.ones(1))

        def state_dict(self):
            return {"scale": self.scale}

    dataset = isolate.sandboxed(Learned())
    dataset[0]
    assert dataset.state_dict()["scale"].requires_grad
