"""What the code of a dataset's samples names, and the whole numbers among that."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import numbers
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from isolate._state import arrays
from isolate._state.hooks import unhooked
from isolate._state.origins import is_library_module, is_user_class

_MAX_NUMBERS = 4096


def names_read(dataset: Any) -> set[str]:
    """The names and strings in `__getitem__` and in the methods that it names, apart from attributes that they set."""
    return _reach(type(dataset))[0]


def numbers_read(dataset: Any) -> Iterator[tuple[str, Any]]:
    """The whole numbers, and short lists of them, that `names_read` leads to. A seed or an epoch is among them."""
    names, variables = _reach(type(dataset))
    yield from _numbers_in(variables | _members(dataset), names, depth=2)


def _numbers_in(members: dict[Any, Any], names: set[str], depth: int) -> Iterator[tuple[str, Any]]:
    for name in sorted(names.intersection(members)):
        value = members[name]
        with contextlib.suppress(Exception):
            if type(value).__module__ == "multiprocessing.sharedctypes":
                value = value.get_obj().value
            elif arrays.is_array(type(value)) and not isinstance(value, np.memmap):
                is_private = not arrays.is_tensor(type(value)) or value.device.type == "cpu"
                value = value.tolist() if is_private and np.prod(value.shape) <= _MAX_NUMBERS else None
            if _is_whole(value):
                yield name, int(value)
            elif isinstance(value, list | tuple | range):
                if 0 < len(value) <= _MAX_NUMBERS and all(map(_is_whole, value)):
                    yield name, list(map(int, value))
            elif depth and not callable(value):  # What can be called is a transform.
                is_dataset = hasattr(type(value), "__getitem__") and is_user_class(type(value))
                inner = _numbers_in(_members(value), names | names_read(value) if is_dataset else names, depth - 1)
                yield from ((f"{name}.{key}", number) for key, number in inner)


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _members(thing: Any) -> dict[Any, Any]:
    if isinstance(thing, dict):
        return thing if len(thing) <= _MAX_NUMBERS else {}
    of_classes = {name: value for base in type(thing).__mro__[::-1] for name, value in vars(base).items()}
    return {**of_classes, **getattr(thing, "__dict__", {})}


def _reach(kind: type) -> tuple[set[str], dict[str, Any]]:
    """The names, and the module and closure variables among them."""
    names, stored = {"__getitem__", "__getitems__"}, set()
    variables: dict[str, Any] = {}
    pending, seen = list(names), set()
    while pending:
        name = pending.pop()
        for member in (*(vars(base).get(name) for base in kind.__mro__), variables.get(name)):
            if not (function := _function_in(member)) or function in seen:
                continue
            seen.add(function)
            read, written = _names_in(function.__code__)
            if not is_library_module(function.__globals__):
                variables |= {one: function.__globals__[one] for one in read if one in function.__globals__}
                with contextlib.suppress(ValueError):  # A cell is empty.
                    cells = [cell.cell_contents for cell in function.__closure__ or ()]
                    variables |= zip(function.__code__.co_freevars, cells, strict=True)
            pending += read
            names |= read
            stored |= written
    return names - stored, variables


def _function_in(member: Any) -> types.FunctionType | None:
    member = unhooked(member)
    if isinstance(member, property | functools.cached_property):
        member = member.fget if isinstance(member, property) else member.func
    for _ in range(16):  # Decorators. No __getattr__ of the user's is run.
        is_method = isinstance(member, staticmethod | classmethod)
        inner = member.__func__ if is_method else callable(member) and inspect.getattr_static(member, "__wrapped__", 0)
        if not callable(inner):
            break
        member = unhooked(inner)
    return member if isinstance(member, types.FunctionType) else None


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[set[str], set[str]]:
    read = {*code.co_names, *code.co_freevars, *(one for one in code.co_consts if isinstance(one, str))}
    written = {step.argval for step in dis.get_instructions(code) if step.opname in ("STORE_ATTR", "STORE_GLOBAL")}
    for inner in (_names_in(one) for one in code.co_consts if isinstance(one, types.CodeType)):
        read, written = read | inner[0], written | inner[1]
    return read, written
