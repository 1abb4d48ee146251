"""Carries a Python exception from a sandbox to its caller."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from typing import Any

from isolate.transport.codec import Encoder, Side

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
    message = traceback.format_exception_only(kind, error)[-1].strip()
    encoder = Encoder(side)
    ways = []
    way: tuple[Any, ...]
    for way in (
        (error, error.args),
        (kind, error.args, vars(error)),  # for a constructor whose arguments are not `args`
        (kind, (message.partition(": ")[2],), {}),
        (builtin if builtin is not Exception else RuntimeError, (message,), {}),
    ):
        with contextlib.suppress(Exception):
            ways.append(encoder.encode(way))
    return ways, text


def unpack(packed: Packed) -> BaseException:
    ways, text = packed
    error: BaseException = RuntimeError(text.strip().rpartition("\n")[2])
    for way in ways:
        with contextlib.suppress(Exception):
            error = _rebuild(*pickle.loads(way))
            break
    error.__cause__ = SandboxTraceback(f"\n{text.rstrip()}")
    return error


def _rebuild(source: Any, arguments: tuple[Any, ...], attributes: dict[str, Any] | None = None) -> BaseException:
    error: BaseException = source if attributes is None else source.__new__(source)
    error.args = arguments  # A constructor that builds the message has now done so twice.
    vars(error).update(attributes or {})
    return error
