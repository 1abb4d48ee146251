"""Carries a Python exception from a sandbox to its caller."""

from __future__ import annotations

import builtins
import contextlib
import pickle
import traceback
from typing import Any

from isolate._diagnosis.facts import Incident
from isolate._diagnosis.origin import SandboxTraceback, add_to_traceback, take_origin
from isolate._diagnosis.text import text_of
from isolate._process.outcomes import Raised
from isolate._transport.codec import Encoder, Side

#: Several ways to rebuild the exception, the most faithful first; its traceback; the sentence that names its sample;
#: and its incident, if `catch=` has applied.
Packed = tuple[list[bytes], str, str | None, Incident | None]


def pack(error: BaseException, side: Side, note: dict[str, Any] | None = None) -> Packed:
    """`note` is what the code has last passed to `isolate.note()`."""
    origin = take_origin(error)
    first = error.__traceback__
    while first and first.tb_next and first.tb_frame.f_globals.get("__name__", "").startswith("isolate."):
        first = first.tb_next
    text = "".join(traceback.format_exception(type(error), error, first))
    kind = type(error)
    builtin = next(base for base in kind.__mro__ if vars(builtins).get(base.__name__) is base)
    message = text_of(error)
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
    return ways, text, origin.sentence(note or {}), origin.incident


def pickles(value: Any, encoder: Encoder) -> bool:
    try:
        return bool(encoder.encode(value))
    except Exception:
        return False


def is_packed(thing: Any) -> bool:
    kinds = list, str, str | None, Incident | None
    return type(thing) is tuple and len(thing) == len(kinds) and all(map(isinstance, thing, kinds))


def unpack(packed: Packed, changes: Any = None) -> Raised:
    ways, text, sentence, incident = packed
    error: BaseException = RuntimeError(text.strip().rpartition("\n")[2])
    for way in ways:
        with contextlib.suppress(Exception):
            str(rebuilt := _rebuild(*pickle.loads(way)))  # Its text may need an attribute that did not pickle.
            error = rebuilt
            break
    set_field(error, "__cause__", SandboxTraceback(f"\n{text.rstrip()}"))
    add_to_traceback(error, sentence)
    return Raised(error, changes, incident)


def set_field(error: BaseException, name: str, value: Any) -> None:
    """A frozen dataclass refuses plain assignment, even to the fields of BaseException."""
    vars(BaseException)[name].__set__(error, value)


def _rebuild(source: Any, arguments: tuple[Any, ...], attributes: dict[str, Any] | None = None) -> BaseException:
    error: BaseException = source if attributes is None else source.__new__(source)
    set_field(error, "args", arguments)  # A constructor that builds the message has now done so twice.
    vars(error).update(attributes or {})
    return error
