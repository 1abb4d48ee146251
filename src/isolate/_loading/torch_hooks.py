"""The changes that isolate makes to torch's classes, and how they are undone.

They may be made while one of isolate's own modules is importing torch. So the engine is imported only for a loader.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from isolate import _torch_internals
from isolate._imports import when_imported
from isolate._patches import Patches
from isolate._state import dataset_records

_PROTECTION = "isolate._loading.protection"

#: The options that each call of install() has given, oldest first.
_installations: dict[object, dict[str, Any]] = {}
_loader_patches = Patches()
_serves_rebuilt_loaders = False


def installed_options() -> dict[str, Any] | None:
    """None unless install() is in force."""
    given = list(_installations.values())
    return {name: value for options in given for name, value in options.items()} if given else None


def add_installation(key: object, options: dict[str, Any]) -> None:
    _installations[key] = options
    dataset_records.start()
    when_imported("torch", _update)


def remove_installation(key: object) -> None:
    _installations.pop(key, None)
    if not _installations:
        dataset_records.stop()
    if "torch" in sys.modules:
        _update()


def serve_rebuilt_loaders() -> None:
    """Without install(), the hooks change only a loader that has been rebuilt from an isolate.DataLoader."""
    global _serves_rebuilt_loaders
    _serves_rebuilt_loaders = True
    _update()


def _update() -> None:
    data = importlib.import_module("torch.utils.data")
    if _installations:
        dataset_records.include_subclasses_of(data.Dataset)
    elif _PROTECTION in sys.modules:
        _protection().restore_datasets()
    if not (_installations or _serves_rebuilt_loaders):
        _loader_patches.undo()
    elif not _loader_patches:
        _patch(data.DataLoader)


def _protection() -> Any:
    return importlib.import_module(_PROTECTION)


def _patch(base: Any) -> None:
    def get_iterator(stock: Callable[[], Any], loader: Any) -> Any:
        return _protection().iterator_for(loader, stock)

    def reset(stock: Callable[[], Any], iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        _protection().name_if_unprotected(loader, iterator)
        return stock()

    def iterate(own: Callable[[], Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
        _protection().before_own_iterator(loader)
        return _protection().after_own_iterator(loader, own())

    def patch_subclass(kind: Any) -> None:
        for name in ("__iter__", "_get_iterator"):
            owner = next(one for one in kind.__mro__ if name in vars(one))
            is_own = owner is not base and not owner.__module__.startswith("isolate.")
            if is_own and not _loader_patches.has(owner, name):
                _loader_patches.wrap(kind, name, iterate)
        for subclass in kind.__subclasses__():
            patch_subclass(subclass)

    @functools.wraps(base.__init_subclass__)
    def init_subclass(kind: type, /, **kwargs: Any) -> None:
        (earlier.__get__(None, kind) if earlier else super(base, kind).__init_subclass__)(**kwargs)
        patch_subclass(kind)

    earlier = vars(base).get("__init_subclass__")
    is_stock = _torch_internals.is_torchs(base._get_iterator)
    _loader_patches.wrap(base, "_get_iterator", get_iterator if is_stock else iterate)
    _loader_patches.wrap(_torch_internals.iterator_classes()[0], "_reset", reset)
    _loader_patches.set(base, "__init_subclass__", classmethod(init_subclass))
    patch_subclass(base)
