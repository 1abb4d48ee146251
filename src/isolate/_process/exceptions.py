"""Carries a Python exception from a sandbox to its caller."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from typing import Any

from isolate._transport.codec import Encoder, Side

Packed = tuple[list[bytes], str]


class SandboxTraceback(Exception):
    """The cause of an exception from a sandbox. Its text is the traceback there."""


def pack(error: BaseException, side: Side) -> Packed:
    """Several ways to rebuild the exception, the most faithful first, and its traceback."""
    first = error.__traceback__
    while first and first.tb_next and first.tb_frame.f_globals.get("__name__", "").startswith("isolate."):
        first = first.tb_next
    text = "".join(traceback.format_exception(type(error), error, first))
    kind = type(error)
    builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    message = _text_of(error)
    encoder = Encoder(side)
    attributes = {name: value for name, value in vars(error).items() if pickles(value, encoder)}
    ways = []
    way: tuple[Any, ...]
    for way in (
        (error, error.args),
        (kind, error.args, attributes),  # for a constructor whose arguments are not `args`
        (kind, (message,), attributes),
        (builtin if builtin is not Exception else RuntimeError, (f"{kind.__qualname__}: {message}",), {}),
    ):
        with contextlib.suppress(Exception):
            ways.append(encoder.encode(way))
    return ways, text


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<its __str__ failed>"


def pickles(value: Any, encoder: Encoder) -> bool:
    try:
        return bool(encoder.encode(value))
    except Exception:
        return False


def is_packed(thing: Any) -> bool:
    return type(thing) is tuple and [type(part) for part in thing] == [list, str]


def unpack(packed: Packed) -> BaseException:
    ways, text = packed
    error: BaseException = RuntimeError(text.strip().rpartition("\n")[2])
    for way in ways:
        with contextlib.suppress(Exception):
            str(rebuilt := _rebuild(*pickle.loads(way)))  # Its text may need an attribute that did not pickle.
            error = rebuilt
            break
    error.__cause__ = SandboxTraceback(f"\n{text.rstrip()}")
    return error


def _rebuild(source: Any, arguments: tuple[Any, ...], attributes: dict[str, Any] | None = None) -> BaseException:
    error: BaseException = source if attributes is None else source.__new__(source)
    error.args = arguments  # A constructor that builds the message has now done so twice.
    vars(error).update(attributes or {})
    return error
