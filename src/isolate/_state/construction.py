"""The record of how a dataset was built, and of what it held when its constructor returned."""

from __future__ import annotations

import contextlib
import os
import types
from collections.abc import Iterator
from typing import Any

from isolate._process.existing_files import identity
from isolate._state import environment, parts
from isolate._state.nodes import is_scalar
from isolate._state.parts import Path
from isolate._state.resources import Resources, descriptor_of
from isolate._state.rng_adapters import global_states

#: Longer strings are known by their address, since a hash reads all of them.
_MAX_HASHED = 4096


class Construction:
    """Lets a fresh interpreter get a dataset's handles by building it again. It keeps none of the dataset's parts."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs, self.random_states = args, kwargs, global_states()
        #: Before the constructor, and after it.
        self.environments = (environment.present(),) * 2
        self.resources = Resources()
        #: The id() of each attribute when the constructor returned. Empty until then.
        self.attributes: dict[str, int] = {}
        #: For each part at that time, what it was and how far it had been used.
        self._marks: dict[Path, tuple[Any, Any]] = {}
        #: The Targets of the datasets that the constructor has built.
        self.inner: list[Any] = []

    def finish(self, dataset: Any) -> None:
        self.resources.finish()
        self.environments = self.environments[0], environment.present()
        self.attributes = {name: id(value) for name, value in parts.attributes_of(dataset).items()}
        self._marks = {path: (_mark(part), _progress(part)) for path, part in self.walk(dataset)}

    def walk(self, dataset: Any) -> Iterator[tuple[Path, Any]]:
        return parts.walk(dataset, width=64 + 2 * len(self.resources.opened))  # There may be a part for each file.

    def had(self, path: Path) -> bool:
        return path in self._marks

    def is_same(self, path: Path, part: Any) -> bool:
        return path in self._marks and bool(self._marks[path][0] == _mark(part))

    def has_changed(self, path: Path, part: Any) -> bool:
        """False for a part that the constructor did not leave, or that lay beyond the walk."""
        return path in self._marks and self._marks[path] != (_mark(part), _progress(part))

    def has_grown(self, path: Path) -> bool:
        """Whether a part is missing from the record although its holder's other parts are all there."""
        if path[:-1] not in self._marks or len(path) > parts.MAX_DEPTH:
            return False
        return self._marks[path[:-1]][1] == 0 or any(other[:-1] == path[:-1] for other in self._marks)

    def removed(self, path: Path, part: Any) -> tuple[str, ...]:
        """The attributes that the part at `path` has lost."""
        had = [other[-1] for other in self._marks if other[:-1] == path and type(other[-1]) is parts.Attribute]
        return tuple(set(map(str, had)) - parts.attributes_of(part).keys())

    def origin(self, path: Path, part: Any) -> Path | None:
        """Where the constructor left a part that is now at `path`."""
        if self.is_same(path, part):
            return path
        mark = _mark(part)
        return next((origin for origin, (then, _) in self._marks.items() if then == mark), None)


def _mark(part: Any) -> Any:
    if is_scalar(part) and not (type(part) in (str, bytes) and len(part) > _MAX_HASHED):
        return type(part), part if type(part) is int else hash(part)
    if (descriptor := descriptor_of(part)) is not None:
        with contextlib.suppress(OSError):  # Another file may be opened at the address of a closed one.
            return type(part), id(part), identity(os.fstat(descriptor))
    return type(part), id(part)


def _progress(part: Any) -> Any:
    if base := parts.container_type(part):
        return base.__len__(part)
    if type(part) is types.GeneratorType:
        return part.gi_frame and part.gi_frame.f_lasti
    if (descriptor := descriptor_of(part)) is not None:
        with contextlib.suppress(OSError):
            return os.lseek(descriptor, 0, os.SEEK_CUR)
    return None
