"""Builds the dataset under test inside a trial's process, and describes its classes and its errors."""

from __future__ import annotations

import itertools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import isolate

from .. import CannotRun
from ..doctor.events import summarise
from ..doctor.location import place
from .seeding import seed_globals

_ISOLATE_FOLDER = os.path.dirname(isolate.__file__) + os.sep


def build(factory: Callable[[], Any]) -> Any:
    seed_globals(0)  # A random split must come out alike in every process.
    try:
        dataset = factory()
    except (Exception, SystemExit) as error:
        raise CannotRun(f"the factory raised {describe_error(error)}") from error
    kind = type(dataset)
    torch_data = sys.modules.get("torch.utils.data")
    is_stream = torch_data is not None and isinstance(dataset, torch_data.IterableDataset)
    if torch_data and isinstance(dataset, torch_data.DataLoader):
        raise CannotRun("the factory returned a DataLoader. Return its dataset.")
    if hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not is_stream:
        return dataset
    if hasattr(kind, "__iter__") and (is_stream or not hasattr(kind, "__next__")):
        return IndexedStream(dataset)
    raise CannotRun(
        f"the factory returned an object of type {kind.__name__}. A dataset has __len__ and __getitem__, "
        "or an __iter__ that starts from the beginning each time."
    )


def describe_error(error: BaseException) -> str:
    """The exception, and the innermost line of the user's code that it passed."""
    return summarise(error) + user_line_in("".join(traceback.format_tb(error.__traceback__)))


def user_line_in(trace: str) -> str:
    """Returns " at file:line" for the user's innermost frame in a formatted traceback, or "" if there is none."""
    frames = re.findall(r'File "(.*)", line (\d+), in ', trace)
    found = place([f"{file}:{line} in " for file, line in reversed(frames) if not file.startswith(_ISOLATE_FOLDER)])
    return f" at {found}" if found else ""


def loading_classes(dataset: Any) -> list[type]:
    """The classes that do the loading, looking through torch's Subset and ConcatDataset."""
    kind = type(dataset)
    if kind is IndexedStream or kind.__module__.startswith("torch.utils.data"):
        inner = [dataset.dataset] if hasattr(dataset, "dataset") else getattr(dataset, "datasets", [dataset])
        if not any(part is dataset for part in inner):
            parts = inner.values() if isinstance(inner, dict) else inner
            return list(dict.fromkeys(found for part in parts for found in loading_classes(part)))
    return [kind]


class EndOfStream(Exception):
    pass


# By process id: a stream, its iterator and its position. On the object, they would follow a fork or a pickle.
_positions: dict[int, tuple[Any, Iterator[Any], int]] = {}


class IndexedStream:
    """An iterable dataset, indexed by position. It is meant to be read in order, by one worker."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, index: int) -> Any:
        dataset, iterator, position = _positions.pop(os.getpid(), (None, iter(()), 0))
        if dataset is not self.dataset or position > index:
            iterator, position = iter(self.dataset), 0
        for sample in itertools.islice(iterator, index - position, None):
            _positions[os.getpid()] = self.dataset, iterator, index + 1
            return sample
        raise EndOfStream(f"the stream ended before sample {index}")
