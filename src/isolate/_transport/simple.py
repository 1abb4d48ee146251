"""The types that native/speedups/simple.c needs to write and read plain messages without pickle."""

from __future__ import annotations

import functools
import pickle
import sys
from types import ModuleType
from typing import Any

import numpy as np

from isolate._native import simple

_PICKLE_START = pickle.PROTO[0]
_DTYPES = tuple(np.dtype(code) for code in "fldBi?hebHILqQFD")  # the common ones first


@functools.cache
def _tensors() -> ModuleType:
    from isolate._transport import tensors

    return tensors


def _describe_tensor(thing: Any) -> Any:
    return _tensors().dense_memory(thing) if type(thing) is getattr(sys.modules.get("torch"), "Tensor", None) else None


def _make_tensor(array: Any) -> Any:
    return _tensors().torch.from_numpy(array)


TYPES = (np.ndarray, _DTYPES, tuple(dtype.type for dtype in _DTYPES), "dtype", _describe_tensor, _make_tensor)


def decode(body: Any, buffers: list[Any] | None = None) -> Any:
    """A message in either encoding."""
    if body[0] == _PICKLE_START:
        return pickle.loads(body, buffers=buffers)
    return simple.unpack(bytes(body), TYPES, buffers)
