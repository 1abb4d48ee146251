"""Applies a cure inside a trial's process, through the public interface, as the user would."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import isolate

from .orders import DECORATED_LOADER, DECORATOR, LOADER, LOCK, SANDBOX, Orders
from .seeds import Seeded, ThreadSeeded
from .subject import Stream

SANDBOXES = (SANDBOX, DECORATOR)
_DECORATED = "ISOLATE_CHECK_DECORATED"

_originals: dict[Any, Any] = {}


def prepare(orders: Orders) -> None:
    """The decorator has to be on the class before the factory runs, since it records the constructor's arguments."""
    if orders.cure in (DECORATOR, DECORATED_LOADER):
        os.environ[_DECORATED] = json.dumps([orders.classes, _reports(orders)])
        decorate()


def decorate() -> None:
    """Every new interpreter of the trial calls this too, as it would read a decorator in the source."""
    classes, reports = json.loads(os.environ.get(_DECORATED, "[[], null]"))
    for module, name in classes:
        kind: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        _originals[kind] = kind.__getitem__
        kind.__getitem__ = decorated = isolate.sandboxed(kind.__getitem__, report_dir=reports)
        decorated.__set_name__(kind, "__getitem__")


@contextlib.contextmanager
def unprotected() -> Iterator[None]:
    """A cure must hold even if the trainer has called the library itself."""
    decorated = {kind: vars(kind)["__getitem__"] for kind in _originals}
    for kind, original in _originals.items():
        kind.__getitem__ = original
    yield
    for kind, method in decorated.items():
        kind.__getitem__ = method


def can_seed_threads(orders: Orders) -> bool:
    """Whether each sample is seeded where no other thread can interfere."""
    return orders.cure in (LOCK, SANDBOX) or (orders.cure is None and orders.thread_seeds)


def for_threads(orders: Orders, dataset: Any, is_random: bool) -> Callable[[int], Any]:
    if orders.cure == LOCK:
        return isolate.locked("dataset")(Seeded(dataset).__getitem__)
    if orders.cure == SANDBOX and is_random:
        return isolate.sandboxed(Seeded(dataset), report_dir=_reports(orders)).__getitem__
    if orders.cure is None and orders.thread_seeds:
        return ThreadSeeded(dataset).__getitem__
    return Seeded(_wrapped(orders, dataset)).__getitem__


def for_workers(orders: Orders, dataset: Any) -> tuple[Callable[..., Any], Seeded]:
    if orders.cure in (LOADER, DECORATED_LOADER):
        return functools.partial(isolate.DataLoader, report_dir=_reports(orders)), Seeded(dataset)
    from torch.utils.data import DataLoader

    return DataLoader, Seeded(_wrapped(orders, dataset))


def _wrapped(orders: Orders, dataset: Any) -> Any:
    if orders.cure != SANDBOX:
        return dataset
    if isinstance(dataset, Stream):
        return Stream(_wrapped(orders, dataset.dataset))
    return isolate.sandboxed(dataset, report_dir=_reports(orders))


def _reports(orders: Orders) -> str:
    """A trial's failures must not push the user's own reports out of the usual folder."""
    return os.path.dirname(orders.reference)
