"""In the caller: divides a dataset into what its constructor must make again, and what is laid over that."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from isolate._process import existing_files
from isolate._state import parts, resources
from isolate._state.construction import Construction
from isolate._state.origins import is_user_class, package_of
from isolate._state.parts import Attribute, Path
from isolate._state.rebuilding import Overlay, Suspect

#: The packages of the standard library whose objects only hold what they are given.
_PLAIN_PACKAGES = {"builtins", "collections", "types", "argparse", "abc", "typing"}
_MAX_NAMES = 6
#: Indices, as opposed to seeds and timestamps.
_SMALL = range(1 << 16)


class Division:
    """`pickles` tells whether a part can be sent, and `is_pointer` whether it is a native address."""

    def __init__(
        self, dataset: Any, built: Construction, pickles: Callable[[Any], bool], is_pointer: Callable[[Any], bool]
    ) -> None:
        self._dataset, self._built, self._pickles = dataset, built, pickles
        self._found = dict(built.walk(dataset))
        #: The parts that stay as the new constructor makes them, and those that it will not make.
        self.handles: dict[Path, Any] = {}
        self.late: list[Path] = []
        self._seen = {id(dataset)}
        # These must stay too, although they or their holders pickle.
        hidden = [path for path, part in self._found.items() if is_pointer(part) or self._is_hidden_handle(path, part)]
        self._holders = {path[:end] for path in hidden for end in range(1, len(path) + 1)}
        self._divided: set[Path] = set()
        self.overlay = self._divide((), (), dataset)

    def suspects(self) -> list[Suspect]:
        found = []
        for path, part in self._found.items():
            if self._built.is_same(origin := self._origin_by_holder(path, part), part):
                is_left_alone = any(path[:end] in self.handles for end in range(1, len(path)))
                is_copied = resources.descriptor_of(part) is not None and path not in self.handles
                if not (is_left_alone or is_copied):
                    number = part if type(part) is int else None
                    must_match = number is not None or path[:-1] in self._divided
                    found.append(Suspect(path, origin, self._built.resources.meanings(part), number, must_match))
        holders = {one.path[:-1] for one in found if one.meanings and type(one.path[-1]) is not Attribute}
        return [
            one
            for one in found
            if one.meanings or (one.path[:-1] in holders and one.number is not None and one.number in _SMALL)
        ]

    def written_files(self) -> dict[tuple[int, int], str]:
        names = {resources.descriptor_of(part): path for path, part in reversed(self._found.items())}
        return {
            file: self._names([names[descriptor]]) if descriptor in names else "the caller"
            for descriptor, file in existing_files.written_files().items()
        }

    def has_emptied_file(self) -> bool:
        """Whether a file's mode shows that opening it again would empty it, or fail."""
        files = [part for part in self.handles.values() if resources.descriptor_of(part) is not None]
        named = [file for file in files if type(getattr(file, "name", 0)) is not int]
        return any({"w", "x"} & set(str(getattr(file, "mode", ""))) for file in named)

    def losses(self, suspects: list[Suspect]) -> set[str]:
        """isolate cannot know whether a changed attribute is an epoch, or the position of a handle."""
        built, found = self._built, set()
        handles = [path for path in self.handles if path not in self.late] or [s.path for s in suspects if s.meanings]
        changed = [
            path
            for path, part in self._found.items()
            if (built.has_changed(path, part) or (len(path) == 1 and not built.had(path))) and path not in self.late
        ]
        if handles and changed:
            found.add(
                f"the constructor makes {self._names(handles)} anew, which may not fit the later changes to "
                f"{self._names(changed)}"
            )
        for file in built.resources.written_since():
            found.add(f"what was written to {file} after {type(self._dataset).__name__} was built may be missing")
        if self.late:
            found.add(f"what was put in {self._names(self.late)} after the constructor had run does not pickle")
        return found

    def _divide(self, path: Path, origin: Path, thing: Any) -> Overlay:
        self._divided.add(path)
        laid = parts.parts_of(thing)
        if path and not _is_plain(type(thing)):
            # A library's private fields may describe its handles, which the sandbox has opened anew.
            private = [key for key in laid if type(key) is Attribute and key.startswith("_")]
            self.handles.update({(*path, key): laid.pop(key) for key in private})
        for key, part in laid.items():
            if (*path, key) in self._holders or not self._pickles(part):
                laid[key] = self._stand_in((*path, key), (*origin, key), part)
        return Overlay(origin, laid, self._built.removed(origin, thing))

    def _stand_in(self, path: Path, expected: Path, part: Any) -> Overlay:
        origin = self._built.origin(expected, part)
        is_whole = _is_standard_handle(type(part)) or not parts.parts_of(part)
        if origin is None and (len(path) == 1 or self._built.had(expected) or self._built.has_grown(expected)):
            self.late.append(path)
        if is_whole or id(part) in self._seen or len(path) > parts.MAX_DEPTH:
            self.handles[path] = part
            return Overlay(origin or expected)
        self._seen.add(id(part))
        return self._divide(path, origin or expected, part)

    def _origin_by_holder(self, path: Path, part: Any) -> Path:
        """A helper may have moved in its list since the constructor ran."""
        if path in self.handles:
            return self._built.origin(path, part) or path
        if path[:-1] and path[:-1] in self._divided:
            return (*(self._built.origin(path[:-1], self._found[path[:-1]]) or path[:-1]), path[-1])
        return path

    def _is_hidden_handle(self, path: Path, part: Any) -> bool:
        holders = [self._found[path[:end]] for end in range(1, len(path))]
        if not (self._built.is_same(path, part) and all(_is_plain(type(holder)) for holder in holders)):
            return False
        if resources.descriptor_of(part) not in (None, 1, 2) and part.writable():
            return True  # cloudpickle turns a text file into a copy in memory.
        if self._built.resources.has_threads and package_of(type(part)) in ("threading", "queue", "_thread"):
            return True  # The new constructor's thread would never see a copy.
        drops = holders and is_user_class(kind := type(holders[-1])) and _has_own_pickling(kind)
        return bool(drops) and not self._pickles(part)

    def _names(self, paths: list[Path]) -> str:
        names = [parts.name_of(type(self._dataset).__name__, path) for path in paths[:_MAX_NAMES]]
        return ", ".join(names) + f" and {len(paths) - _MAX_NAMES} more" * (len(paths) > _MAX_NAMES)


def _is_standard_handle(kind: type) -> bool:
    """Such as a Popen or a socket, all of whose fields describe the handle."""
    package = package_of(kind)
    return package in sys.stdlib_module_names and package not in _PLAIN_PACKAGES and not is_user_class(kind)


def _is_plain(kind: type) -> bool:
    """Whether all its fields are the user's."""
    is_users = is_user_class(kind) or package_of(kind) in _PLAIN_PACKAGES
    return is_users and not any(_is_standard_handle(base) and not inspect.isabstract(base) for base in kind.__mro__)


def _has_own_pickling(kind: type) -> bool:
    return any(name in vars(base) for base in kind.__mro__[:-1] for name in ("__getstate__", "__reduce__"))
