"""Compares a sandboxed dataset with the plain one."""

import contextlib
import dataclasses
import os
import pickle
import random
import sys

import numpy as np

import isolate


def plain(target):
    return target


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def random_states():
    torch = sys.modules.get("torch")
    return bits([random.getstate(), np.random.get_state(), torch and torch.get_rng_state()])


def bits(value):
    """Something that is equal only for values of the same types and bytes."""
    kind = type(value).__qualname__
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        dense = value.detach().to_dense().contiguous().as_subclass(sys.modules["torch"].Tensor)
        raw = dense.reshape(-1).view(sys.modules["torch"].uint8).numpy().tobytes()
        return kind, str(value.dtype), str(value.layout), tuple(value.shape), value.requires_grad, raw
    if isinstance(value, np.ma.MaskedArray):
        return kind, bits(value.data), bits(value.mask), bits(value.fill_value)
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return kind, [(key, bits(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return kind, [bits(part) for part in value]
    if dataclasses.is_dataclass(value):
        return kind, bits(vars(value))
    if hasattr(value, "getpalette"):
        return kind, value.mode, value.size, value.getpalette(), value.tobytes()
    return kind, pickle.dumps(value)


def observe(story, protect):
    """All that `story(protect)` yields, each with the caller's generators at that moment."""
    seed_everything(7)
    return [(bits(seen), hash(repr(random_states()))) for seen in story(protect)]


def assert_same(story, **options):
    expected = observe(story, plain)
    assert expected
    for step, (got, wanted) in enumerate(zip(observe(story, isolate.sandboxed(**options)), expected, strict=True)):
        assert got[0] == wanted[0], f"step {step} gave another value"
        assert got[1] == wanted[1], f"step {step} left the generators in another state"


@contextlib.contextmanager
def one_fresh_sandbox():
    """A fresh sandbox takes seconds to import torch. While this is open, all targets share one."""
    anchor = isolate.sandboxed(lambda: os.getpid(), start="fresh")
    anchor()
    yield
