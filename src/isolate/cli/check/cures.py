"""Applies a cure inside a trial's process, through the public interface, as the user would."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import isolate

from .orders import DECORATED_LOADER, DECORATOR, LOADER, LOCK, SANDBOX, Orders
from .seeds import Seeded

SANDBOXES = (SANDBOX, DECORATOR)
api: Any = isolate

_originals: dict[Any, Any] = {}


def prepare(orders: Orders) -> None:
    """The decorator has to be on the class before the factory runs, since it records the constructor's arguments."""
    if orders.cure not in (DECORATOR, DECORATED_LOADER):
        return
    for module, name in orders.classes:
        kind: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        _originals[kind] = kind.__getitem__
        kind.__getitem__ = decorated = api.sandboxed(kind.__getitem__)
        decorated.__set_name__(kind, "__getitem__")


@contextlib.contextmanager
def unprotected(orders: Orders) -> Iterator[None]:
    """A cure must hold even if the trainer has called the library itself."""
    decorated = {kind: vars(kind)["__getitem__"] for kind in _originals}
    for kind, original in _originals.items():
        kind.__getitem__ = original
    yield
    for kind, method in decorated.items():
        kind.__getitem__ = method


def seeds_inside(orders: Orders) -> bool:
    """Whether each sample is seeded where no other thread can interfere."""
    return orders.cure in (LOCK, SANDBOX)


def for_threads(orders: Orders, dataset: Seeded) -> Callable[[int], Any]:
    if orders.cure == LOCK:
        return isolate.locked("dataset")(dataset.__getitem__)
    load: Callable[[int], Any] = (api.sandboxed(dataset) if orders.cure == SANDBOX else dataset).__getitem__
    return load


def for_workers(orders: Orders, dataset: Seeded) -> tuple[Callable[..., Any], Any]:
    if orders.cure in (LOADER, DECORATED_LOADER):
        return api.DataLoader, dataset
    from torch.utils.data import DataLoader

    return DataLoader, api.sandboxed(dataset) if orders.cure == SANDBOX else dataset
