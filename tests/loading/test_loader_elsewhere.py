"""What stands in for the loaders on a system that is not Linux."""

import inspect
import pickle
import random
import sys

import pytest
import torch
from loader_support import lists
from torch.utils import data

import isolate
from isolate import _elsewhere


def test_with_isolate_off_the_loader_is_torchs_and_takes_all_our_options(monkeypatch):
    monkeypatch.setenv("ISOLATE", "off")
    parameters = inspect.signature(isolate.DataLoader.__init__).parameters.values()
    options = {parameter.name: None for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    loader = _elsewhere.DataLoader(range(5), 2, drop_last=True, **options)
    assert "on_crash" in options
    assert isinstance(loader, data.DataLoader)
    assert lists(loader) == lists(pickle.loads(pickle.dumps(loader))) == [[0, 1], [2, 3]]
    with pytest.raises(TypeError, match="on_crahs"):
        _elsewhere.DataLoader(range(5), on_crahs="drop")


@pytest.mark.parametrize("sampler", ["label-uniform", data.RandomSampler(range(9))])
def test_with_isolate_off_the_batcher_gives_the_batches_that_workers_give(monkeypatch, sampler):
    def processor(record, scale, out):
        out.copy_(torch.rand(2) + random.random() + record * scale)
        return record != 4, str(record)

    def epochs(kind):
        order = {"sampler": sampler, "labels": [0, 1, 2] * 3, "batch_size": 2, "seed": 7}
        batcher = kind(range(9), processor, shape=2, options=10, num_workers=2, timeout=60, on_crash="drop", **order)
        return [[*(part.tolist() for part in batch[:3]), batch.extra] for _ in range(2) for batch in batcher]

    from_workers = epochs(isolate.Batcher)
    monkeypatch.setenv("ISOLATE", "off")
    monkeypatch.setattr(sys, "platform", "darwin")
    assert epochs(isolate.Batcher) == from_workers != []


def test_otherwise_each_refuses_and_names_the_way_out(monkeypatch):
    monkeypatch.delenv("ISOLATE", raising=False)
    batcher = isolate.Batcher
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(isolate.SandboxError, match=r"DataLoader needs Linux.*ISOLATE=off"):
        _elsewhere.DataLoader(range(5))
    with pytest.raises(isolate.SandboxError, match=r"Batcher needs Linux.*ISOLATE=off"):
        batcher(range(5), print, shape=())
