"""The dataset under test, inside a trial's process: building it, and what the trials need to know of it."""

from __future__ import annotations

import inspect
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
from ..doctor.scene import place
from .seeds import seed_globals

_OURS = os.path.dirname(isolate.__file__) + os.sep


def build(factory: Callable[[], Any]) -> Any:
    seed_globals(0)  # A random split must come out alike in every process.
    try:
        dataset = factory()
    except (Exception, SystemExit) as error:
        try:
            inspect.signature(factory).bind()
        except TypeError:
            raise CannotRun("the factory needs arguments. Name a function that takes none and passes them.") from None
        except ValueError:
            pass
        raise CannotRun(f"the factory raised {explain(error)}") from error
    kind = type(dataset)
    torch_data = sys.modules.get("torch.utils.data")
    is_stream = torch_data is not None and isinstance(dataset, torch_data.IterableDataset)
    if torch_data and isinstance(dataset, torch_data.DataLoader):
        raise CannotRun("the factory returned a DataLoader. Return its dataset.")
    if hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not is_stream:
        return dataset
    if hasattr(kind, "__iter__") and (is_stream or not hasattr(kind, "__next__")):
        return Stream(dataset)
    raise CannotRun(
        f"the factory returned an object of type {kind.__name__}. A dataset has __len__ and __getitem__, "
        "or an __iter__ that starts from the beginning each time."
    )


def explain(error: BaseException) -> str:
    """The exception, and the innermost line of the user's code that it passed."""
    return summarise(error) + place_in("".join(traceback.format_tb(error.__traceback__)))


def place_in(trace: str) -> str:
    frames = re.findall(r'File "(.*)", line (\d+), in ', trace)
    found = place([f"{file}:{line} in " for file, line in reversed(frames) if not file.startswith(_OURS)])
    return f" at {found}" if found else ""


def classes(dataset: Any) -> list[type]:
    """The classes that do the loading, looking through torch's Subset and ConcatDataset."""
    kind = type(dataset)
    if kind is Stream or kind.__module__.startswith("torch.utils.data"):
        inner = [dataset.dataset] if hasattr(dataset, "dataset") else getattr(dataset, "datasets", [dataset])
        if not any(part is dataset for part in inner):
            parts = inner.values() if isinstance(inner, dict) else inner
            return list(dict.fromkeys(found for part in parts for found in classes(part)))
    return [kind]


class EndOfStream(Exception):
    pass


# Each process's place in each stream. It is not kept on the object, since it must not follow a fork or a pickle.
_places: dict[int, tuple[Any, Iterator[Any], int]] = {}


class Stream:
    """An iterable dataset, indexed by position. It is meant to be read in order, by one worker."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, index: int) -> Any:
        dataset, iterator, position = _places.pop(os.getpid(), (None, iter(()), 0))
        if dataset is not self.dataset or position > index:
            iterator, position = iter(self.dataset), 0
        for sample in itertools.islice(iterator, index - position, None):
            _places[os.getpid()] = self.dataset, iterator, index + 1
            return sample
        raise EndOfStream(f"the stream ended before sample {index}")
