"""What stands in for the loaders on a system that is not Linux."""

import inspect
import pickle

import pytest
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


def test_otherwise_each_refuses_and_names_the_way_out(monkeypatch):
    monkeypatch.delenv("ISOLATE", raising=False)
    with pytest.raises(isolate.SandboxError, match=r"DataLoader needs Linux.*ISOLATE=off"):
        _elsewhere.DataLoader(range(5))
    with pytest.raises(isolate.SandboxError, match=r"Batcher needs Linux.*torch's DataLoader"):
        _elsewhere.Batcher(range(5), print, shape=())
