"""Reads and writes the entries and attributes of any object, by key or by a path of keys."""

from __future__ import annotations

import collections
import contextlib
import types
from collections.abc import Iterator
from typing import Any

from isolate._state.nodes import UNBOUND, is_scalar
from isolate._state.tables import slot_names

Path = tuple[Any, ...]
MAX_DEPTH = 5
_CONTAINERS = (dict, list, tuple, collections.deque)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)


def attributes_of(thing: Any) -> dict[str, Any]:
    """Its __dict__ and its slots."""
    found = {}
    with contextlib.suppress(Exception):  # A proxy computes its __dict__.
        found.update(object.__getattribute__(thing, "__dict__"))
    for name in slot_names(type(thing)):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(thing, name)
    return found


def container_type(thing: Any) -> Any:
    """The built-in container that it is, or None. Going through that runs none of a dataset's own methods."""
    return next((base for base in _CONTAINERS if issubclass(type(thing), base)), None)


class Attribute(str):
    """The key of an attribute, which a subclass of dict or list has beside its entries."""

    def __eq__(self, other: object) -> bool:
        return type(other) is Attribute and str.__eq__(self, other)

    __hash__ = str.__hash__


def parts_of(thing: Any, width: int | None = None) -> dict[Any, Any]:
    """The entries of a container that is longer than `width` are left out."""
    if is_scalar(thing) or issubclass(type(thing), _CODE):
        return {}
    parts: dict[Any, Any] = {}
    if (base := container_type(thing)) and (width is None or base.__len__(thing) <= width):
        base = collections.OrderedDict if issubclass(type(thing), collections.OrderedDict) else base
        parts.update(list(base.items(thing)) if issubclass(base, dict) else enumerate(list(base.__iter__(thing))))
    parts.update({Attribute(name): value for name, value in attributes_of(thing).items()})
    return parts


def with_parts(thing: Any, parts: dict[Any, Any]) -> Any:
    """Gives it exactly these entries, and sets these attributes. Returns it, or for a tuple a new one."""
    entries = {key: part for key, part in parts.items() if type(key) is not Attribute}
    if (base := container_type(thing)) is tuple:
        thing = tuple.__new__(type(thing), entries.values())
    elif base:
        base = collections.OrderedDict if isinstance(thing, collections.OrderedDict) else base
        base.clear(thing)
        for key, part in entries.items():
            base.__setitem__(thing, key, part) if isinstance(thing, dict) else container_type(thing).append(thing, part)
    slots = slot_names(type(thing))
    for key, part in parts.items():
        if type(key) is Attribute and str(key) in slots:
            object.__setattr__(thing, str(key), part)
        elif type(key) is Attribute:
            vars(thing)[str(key)] = part
    return thing


def part_at(thing: Any, path: Path) -> Any:
    """UNBOUND if there is none."""
    for key in path:
        if type(key) is Attribute:
            thing = attributes_of(thing).get(str(key), UNBOUND)
        elif (base := container_type(thing)) is dict:
            thing = dict.get(thing, key, UNBOUND)
        elif base and type(key) is int and 0 <= key < base.__len__(thing):
            thing = base.__getitem__(thing, key)
        else:
            return UNBOUND
        if thing is UNBOUND:
            break
    return thing


def with_part_at(thing: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    if path[0] not in (parts := parts_of(thing)):
        return thing
    part = with_part_at(parts[path[0]], path[1:], value)
    return thing if part is parts[path[0]] else with_parts(thing, {**parts, path[0]: part})


def walk(root: Any, width: int) -> Iterator[tuple[Path, Any]]:
    """The root's parts and theirs, nearest first. The cost is bounded by `width`, whatever the root's size."""
    queue: collections.deque[tuple[Path, Any]] = collections.deque([((), root)])
    seen, left = {id(root)}, 16 * width
    while queue and left > 0:
        path, thing = queue.popleft()
        for key, part in parts_of(thing, width).items():
            if type(key) is Attribute or is_scalar(key):  # A path is kept, and must keep no object alive.
                left -= 1
                yield (*path, key), part
                if len(path) < MAX_DEPTH and not is_scalar(part) and id(part) not in seen:
                    seen.add(id(part))
                    queue.append(((*path, key), part))


def name_of(root: str, path: Path) -> str:
    return root + "".join(f".{key}" if type(key) is Attribute else f"[{key!r}]" for key in path)
