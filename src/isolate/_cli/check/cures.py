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

from .config import DECORATED_LOADER, DECORATOR, LOADER, LOCK, MODULE_LOCK, SANDBOX, TrialConfig
from .dataset import IndexedStream
from .seeding import Seeded, ThreadSeeded

SANDBOXES = (SANDBOX, DECORATOR)
_DECORATED_VARIABLE = "ISOLATE_CHECK_DECORATED"

_originals: dict[Any, Any] = {}


def decorate_if_asked(config: TrialConfig) -> None:
    """The decorator has to be on the class before the factory runs, since it records the constructor's arguments."""
    if config.cure in (DECORATOR, DECORATED_LOADER):
        os.environ[_DECORATED_VARIABLE] = json.dumps([config.classes, _report_dir(config)])
        decorate()


def decorate() -> None:
    """Decorates the dataset's classes. Each new interpreter of the trial calls this too, as if the source had it."""
    classes, report_dir = json.loads(os.environ.get(_DECORATED_VARIABLE, "[[], null]"))
    for module, name in classes:
        kind: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        _originals[kind] = kind.__getitem__
        kind.__getitem__ = decorated = isolate.sandboxed(kind.__getitem__, report_dir=report_dir)
        decorated.__set_name__(kind, "__getitem__")


@contextlib.contextmanager
def unprotected() -> Iterator[None]:
    """Takes the decorator off for a while, since a cure must work even if the trainer has used the library itself."""
    decorated = {kind: vars(kind)["__getitem__"] for kind in _originals}
    for kind, original in _originals.items():
        kind.__getitem__ = original
    yield
    for kind, method in decorated.items():
        kind.__getitem__ = method


def can_seed_threads(config: TrialConfig) -> bool:
    """Whether each sample is seeded where no other thread can interfere."""
    return config.cure in (LOCK, SANDBOX) or (config.cure in (None, MODULE_LOCK) and config.can_seed_per_thread)


def load_function_for_threads(config: TrialConfig, dataset: Any, is_random: bool) -> Callable[[int], Any]:
    if config.cure == LOCK:
        return isolate.locked("dataset")(Seeded(dataset).__getitem__)
    if config.cure == SANDBOX and is_random:
        return isolate.sandboxed(Seeded(dataset), report_dir=_report_dir(config)).__getitem__
    if config.cure in (None, MODULE_LOCK) and config.can_seed_per_thread:
        return ThreadSeeded(dataset).__getitem__
    return Seeded(_sandbox_if_asked(config, dataset)).__getitem__


def loader_for_workers(config: TrialConfig, dataset: Any) -> tuple[Callable[..., Any], Seeded]:
    if config.cure in (LOADER, DECORATED_LOADER):
        return functools.partial(isolate.DataLoader, report_dir=_report_dir(config)), Seeded(dataset)
    from torch.utils.data import DataLoader

    return DataLoader, Seeded(_sandbox_if_asked(config, dataset))


def _sandbox_if_asked(config: TrialConfig, dataset: Any) -> Any:
    if config.cure != SANDBOX:
        return dataset
    if isinstance(dataset, IndexedStream):
        return IndexedStream(_sandbox_if_asked(config, dataset.dataset))
    return isolate.sandboxed(dataset, report_dir=_report_dir(config))


def _report_dir(config: TrialConfig) -> str:
    """A trial's failures must not push the user's own reports out of the usual folder."""
    return os.path.dirname(config.reference)
