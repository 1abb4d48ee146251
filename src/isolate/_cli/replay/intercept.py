"""Runs before the script under `replay --rerun`, and watches each way in which the script can begin to load."""

from __future__ import annotations

import functools
import importlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from isolate._imports import when_imported
from isolate._startup.environment import RERUN

from .withhold import FileGuard


def start() -> None:
    FileGuard(json.loads(os.environ[RERUN])["folder"]).install()
    when_imported("torch", _watch_torch)
    when_imported("isolate._calls.function", lambda: _before(_class("_calls.function", "Sandboxed"), "__call__"))
    when_imported("isolate._loading.batcher", lambda: _before(_class("_loading.batcher", "Batcher"), "__iter__"))


def _class(module: str, name: str) -> Any:
    return getattr(sys.modules[f"isolate.{module}"], name)


def _search() -> Any:
    """Imported late, since it brings numpy, which the script may want to configure first."""
    return importlib.import_module("isolate._cli.replay.search").search()


def _watch_torch() -> None:
    from torch import autograd
    from torch.optim.optimizer import register_optimizer_step_pre_hook
    from torch.utils.data import DataLoader

    initialise: Callable[..., None] = DataLoader.__init__
    watched: set[type] = set()

    @functools.wraps(initialise)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        owner = next(kind for kind in type(self).__mro__ if "__iter__" in vars(kind))  # A subclass may have its own.
        if owner not in watched:
            watched.add(owner)
            _before(owner, "__iter__")
        initialise(self, *args, **kwargs)

    DataLoader.__init__ = __init__  # type: ignore[method-assign, assignment]
    register_optimizer_step_pre_hook(lambda *_: _search().before_training())
    for name in ("backward", "grad"):  # A script may update its weights with no optimizer.
        _before(autograd, name)


def _before(owner: Any, name: str) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if name == "__iter__":
            _search().before_pass(args[0])
            return _counted(method(*args, **kwargs))
        if name == "__call__":
            _search().before_call(args[0], args[1:])
        elif name == "__next__":
            _search().before_batch()
        else:
            _search().before_training()
        return method(*args, **kwargs)

    setattr(owner, name, watched)


def _counted(batches: Any) -> Any:
    """Frameworks look into a loader's iterator, so it keeps its class if that can be watched."""
    owner = next((kind for kind in type(batches).__mro__ if "__next__" in vars(kind)), None)
    if owner and inspect.isfunction(vars(owner)["__next__"]):
        _watch_batches(owner)
        return batches
    return _each(batches)


@functools.cache
def _watch_batches(owner: type) -> None:
    _before(owner, "__next__")


def _each(batches: Any) -> Iterator[Any]:
    for batch in batches:
        _search().before_batch()
        yield batch
