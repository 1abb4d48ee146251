"""Tells a dataset from a sample, by what each object is."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from isolate._state.origins import method_of
from isolate._supervise.subsets import inner_datasets, is_subset, unwrap

DATASET_METHODS = ("__getitem__", "__getitems__", "__iter__")
#: What marks an array or a table, whose slices and copies are values.
_OF_VALUES = ("__array__", "__array_interface__", "__array_function__", "__dlpack__", "__dataframe__")
#: A longer container is taken for a list of records, unless it begins with a dataset.
_MAX_SEARCHED = 64


def methods_to_sandbox(kind: type) -> list[str]:
    """The ways in which a class gives out samples."""
    data = sys.modules.get("torch.utils.data")
    abstract = vars(data.Dataset).get("__getitem__") if data else None
    has = [name for name in (*DATASET_METHODS, "__call__") if method_of(kind, name) not in (None, abstract)]
    if data and issubclass(kind, data.IterableDataset):
        return ["__iter__"]
    if "__getitem__" in has or "__getitems__" in has:
        return [name for name in has if name in DATASET_METHODS]
    return has


def selects_many(index: Any) -> bool:
    """What a single index gives is a sample, even if that is a dataset, as a task for meta-learning is."""
    return isinstance(index, slice | range | list | tuple) or bool(getattr(index, "ndim", 0))


def is_dataset(thing: Any, parent: Any) -> bool:
    """Whether something that the dataset `parent` has given is a dataset too: one of torch's, or one like `parent`."""
    kind = type(thing)
    if issubclass(kind, getattr(sys.modules.get("torch.utils.data"), "Dataset", ())):
        return any(name in DATASET_METHODS for name in methods_to_sandbox(kind))
    return is_like(thing, parent) and not (issubclass(kind, Mapping) or any(hasattr(kind, one) for one in _OF_VALUES))


def is_in_memory(dataset: Any) -> bool:
    """Whether it is a built-in container or an array, which runs no code to give a sample."""
    kind = type(dataset)
    return kind in (list, tuple, dict, range) or (kind.__module__ in ("numpy", "torch") and hasattr(kind, "__dlpack__"))


def is_like(thing: Any, parent: Any) -> bool:
    """Whether the two share a class that gives out samples, other than a standard one such as list."""
    return any(
        base in type(parent).__mro__
        and any(name in vars(base) for name in DATASET_METHODS)
        and str(base.__module__).partition(".")[0] not in sys.stdlib_module_names
        and not (base.__module__ == "torch.utils.data.dataset" and base.__name__ == "Dataset")
        for base in type(thing).__mro__
    )


def is_sandboxed(dataset: Any) -> bool:
    if unwrap(dataset) is not dataset:
        return True
    if inner := inner_datasets(dataset):
        return all(map(is_sandboxed, inner))
    methods = (inspect.getattr_static(type(dataset), name, None) for name in DATASET_METHODS)
    return any(hasattr(method, "is_of_proxy") for method in methods)


def map_datasets(change: Callable[[Any], Any], thing: Any, parent: Any, depth: int = 3) -> Any:
    """`thing`, with `change` applied to each dataset in it that has no sandbox. A container is copied for that.

    A Subset or a ConcatDataset stays outside the sandbox, so that indices, reports and replacements work as in any.
    """
    if inner := inner_datasets(thing):
        if (changed := _map_all(change, inner, parent, depth)) is None:
            return thing
        thing = copy.copy(thing)
        vars(thing).update({"dataset": changed[0]} if is_subset(thing) else {"datasets": changed})
        return thing
    if thing is parent or is_dataset(thing, parent):
        return thing if is_sandboxed(thing) else change(thing)
    kind = type(thing)
    if not (depth and issubclass(kind, dict | list | tuple)):
        return thing
    items = dict.values(thing) if issubclass(kind, dict) else thing
    if len(items) > _MAX_SEARCHED and not is_dataset(next(iter(items)), parent):
        return thing
    if (changed := _map_all(change, list(items), parent, depth - 1)) is None:
        return thing
    if issubclass(kind, tuple):
        return tuple.__new__(kind, changed) if kind is tuple or hasattr(kind, "_fields") else thing
    copied = copy.copy(thing)
    for key, item in zip(dict.keys(thing) if issubclass(kind, dict) else range(len(changed)), changed, strict=True):
        copied[key] = item
    return copied


def _map_all(change: Callable[[Any], Any], things: list[Any], parent: Any, depth: int) -> list[Any] | None:
    """None if nothing has changed."""
    changed = [map_datasets(change, one, parent, depth) for one in things]
    return None if all(new is old for new, old in zip(changed, things, strict=True)) else changed
