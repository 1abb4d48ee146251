"""What a report keeps so that `replay` can load its sample again: JSON values only, and few of them."""

from __future__ import annotations

import base64
import contextlib
import functools
import inspect
import math
import os
import pathlib
import pickle
import re
import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from isolate._options import Options
from isolate._process.script import importable_script
from isolate._state.carrying import generator_in
from isolate._state.construction import Construction
from isolate._state.rng_adapters import adapter_for, global_states
from isolate._state.targets import Target
from isolate._supervise.fingerprint import length_of, record_mark

#: Set by `scan`, whose reports can then say how the dataset was made.
factory: str | None = None

_MAX_VALUES = 500
_MAX_BYTES = 64_000
_MAX_DEPTH = 5
_MAX_ATTRIBUTES = 200
_SECRET_NAME = re.compile(r"passw|pwd|secret|credential|(^|_)(token|auth|dsn)$|(api|access|private)_?key", re.I)
#: A tokenizer's special tokens.
_PLAIN_NAME = re.compile(r"(^|_)(pad|eos|bos|unk|sep|cls|mask)_token$", re.I)
_SECRET_TEXT = re.compile(r"://[^/\s]*@|://\S*\?\S*=")
#: Such a number means nothing in another process.
_HANDLE_NAME = re.compile(r"(^|_)(fd|pid|handle|descriptor|pointer|ptr)$")


class Moment(NamedTuple):
    """What the caller knew when a call first failed. The states are those of `global_states()`."""

    #: The call's args and kwargs.
    arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    random_states: dict[str, bytes] | None = None
    #: Before the first sample that the process had served.
    first_random_states: dict[str, bytes] | None = None
    #: Whether a fresh interpreter was serving.
    was_fresh: bool = False


class NotKept(ValueError):
    """The value has no place in a report. The text ends a sentence that begins with the value's name."""


def recipe_for(
    subject: Target,
    function: Any,
    index: Any,
    moment: Moment,
    options: Options,
    self_changing: Collection[str],
) -> dict[str, Any]:
    """`subject` is the dataset; or it is `function`, the Sandboxed that was called."""
    thing = subject.get()
    is_dataset = thing is not function
    recipe: dict[str, Any] = {
        **_home(type(thing) if is_dataset else thing),
        "method": getattr(function, "name", "__getitem__") if is_dataset else None,
        "factory": factory,
        "fresh": moment.was_fresh,
        "timeout": options.timeout,
        "max_memory": options.max_memory,
        "random": _encode_states(moment.random_states or global_states()),
    }
    with contextlib.suppress(OSError):
        recipe["cwd"] = os.getcwd()
    if moment.first_random_states:
        recipe["first_random"] = _encode_states(moment.first_random_states)
    if is_dataset:
        recipe |= {"length": length_of(thing), "record": record_mark(thing, index)}
        recipe |= _state_of(thing, subject.construction, self_changing)
        recipe["constructor"] = _constructor(type(thing), subject.construction)
        # Only a Batcher loads its samples through a function that has the user's code bound to it.
        recipe["batcher"] = recipe["method"] == "__getitem__" and isinstance(
            getattr(function, "function", None), functools.partial
        )
    if recipe["method"] != "__getitem__" and moment.arguments:
        recipe["call"] = _arguments(getattr(function, "function", function), *moment.arguments, skip=is_dataset)
    return recipe


def encode(value: Any) -> Any:
    """Raises NotKept for what `decode` could not bring back as it is, and for what is large or looks secret."""
    values, size = _MAX_VALUES, _MAX_BYTES

    def walk(value: Any, depth: int) -> Any:
        nonlocal values, size
        kind = type(value)
        values -= 1
        size -= len(value) if kind in (str, bytes) else value.nbytes if kind is np.ndarray else 0
        width = len(value) if kind in (list, tuple, set, dict) else 0
        if values < width or size < 0 or depth > _MAX_DEPTH or (kind is int and value.bit_length() > 4096):
            raise NotKept("is too large to keep")
        if kind is str and "://" in value and _SECRET_TEXT.search(value):
            raise NotKept("may hold a secret")
        if kind is float and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is list:
            return [walk(part, depth + 1) for part in value]
        if kind in (tuple, set):
            return {kind.__name__: [walk(part, depth + 1) for part in value]}
        if kind is range:
            return {"range": [value.start, value.stop, value.step]}
        if kind is dict:
            if any(isinstance(key, str) and _is_secret(key, part) for key, part in value.items()):
                raise NotKept("may hold a secret")
            return {"dict": [walk(part, depth + 1) for pair in value.items() for part in pair]}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if kind is pathlib.PosixPath:
            return {"path": str(value)}
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
            shape = list(value.shape) if kind is np.ndarray else None
            return {"array": [value.dtype.str, shape, base64.b64encode(value.tobytes()).decode()]}
        raise NotKept(f"holds a {kind.__name__}, which a report cannot keep")

    return walk(value, 0)


def decode(data: Any) -> Any:
    """Raises ValueError or TypeError for what `encode` cannot have written."""
    match data:
        case None | bool() | int() | float() | str():
            return data
        case list():
            return [decode(part) for part in data]
        case {"tuple": list(parts)}:
            return tuple(map(decode, parts))
        case {"set": list(parts)}:
            return set(map(decode, parts))
        case {"range": list(parts)}:
            return range(*parts)
        case {"dict": list(parts)}:
            return dict(zip(decode(parts[::2]), decode(parts[1::2]), strict=True))
        case {"float": str(text)}:
            return float(text)
        case {"bytes": str(text)}:
            return base64.b64decode(text)
        case {"path": str(text)}:
            return pathlib.Path(text)
        case {"array": [str(kind), shape, str(text)]}:
            array = np.frombuffer(base64.b64decode(text), kind).copy()
            return array.reshape(())[()] if shape is None else array.reshape(shape)
    raise ValueError("not a value")


def decode_states(data: dict[str, Any]) -> dict[str, bytes]:
    """For `set_global_states()`."""
    return {name: pickle.dumps(decode(state)) for name, state in data.items()}


def _encode_states(states: dict[str, bytes]) -> dict[str, Any]:
    return {name: _encode_state(pickle.loads(state)) for name, state in states.items()}


def _encode_state(state: Any) -> Any:
    try:
        return encode(state)
    except NotKept:
        if not isinstance(state, dict):
            raise
        return encode({key: part for key, part in state.items() if key != "seed_seq"})  # Entropy can have any size.


def _home(thing: Any) -> dict[str, Any]:
    """Where to import a class or function from."""
    module, name = str(getattr(thing, "__module__", "")), str(getattr(thing, "__qualname__", ""))
    if module in ("__main__", "__mp_main__"):
        script = _script()
        importable = name.partition(".")[0] in script.names
        return {"module": "__main__", "name": name, "file": script.path if importable else None}
    file = getattr(sys.modules.get(module), "__file__", None)
    return {"module": module, "name": name, "file": file if isinstance(file, str) else None}


_script = functools.cache(importable_script)


def _constructor(kind: type, construction: Construction | None) -> dict[str, Any]:
    if kind.__init__ is object.__init__ and getattr(kind.__new__, "__wrapped__", None) is object.__init__:  # type: ignore[misc]
        return {"args": [], "kwargs": {}}
    if not construction:
        return {"missing": "its constructor's arguments were not recorded"}
    kept = _arguments(kind, construction.args, construction.kwargs)
    return kept if "missing" in kept else {**kept, "random": _encode_states(construction.random_states)}


def _arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], skip: int = 0) -> dict[str, Any]:
    kept = []
    for name, value in _named(function, args, kwargs, skip):
        try:
            if _is_secret(str(name), value):
                raise NotKept("may hold a secret")
            kept.append(encode(value))
        except NotKept as reason:
            return {"missing": f"its argument {name!r} {reason}"}
    return {"args": kept[: len(args)], "kwargs": dict(zip(kwargs, kept[len(args) :], strict=True))}


def _named(function: Any, args: Sequence[Any], kwargs: dict[str, Any], skip: int = 0) -> list[tuple[Any, Any]]:
    try:
        names = list(inspect.signature(function).parameters)[skip:]
    except (TypeError, ValueError):
        names = []
    return [*zip([*names, *range(len(names) + 1, len(args) + 1)], args, strict=False), *kwargs.items()]


def may_hold_secret(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """For arguments that are literals, of any size."""

    def walk(name: Any, value: Any) -> bool:
        if _is_secret(str(name), value) or (isinstance(value, str | bytes) and _SECRET_TEXT.search(str(value))):
            return True
        if isinstance(value, dict):
            return any(walk("", key) or walk(key, part) for key, part in value.items())
        return isinstance(value, list | tuple | set) and any(walk("", part) for part in value)

    return any(walk(name, value) for name, value in _named(function, args, kwargs))


def looks_secret(name: str, text: str) -> bool:
    return _is_secret(name, text) or bool(_SECRET_TEXT.search(text))


def _is_secret(name: str, value: Any) -> bool:
    is_secret_name = bool(_SECRET_NAME.search(_PLAIN_NAME.sub("", name)))
    return is_secret_name and isinstance(value, str | bytes | tuple | list | dict) and bool(value)


def _state_of(dataset: Any, construction: Construction | None, self_changing: Collection[str]) -> dict[str, Any]:
    """The dataset's own generators, and the numbers that were set on it, as by set_epoch()."""
    built = construction.attributes if construction else {}
    numbers, generators = {}, {}
    for name, value in list(getattr(dataset, "__dict__", {}).items())[:_MAX_ATTRIBUTES]:
        with contextlib.suppress(NotKept):
            if type(value) in (bool, int, float):
                if built.get(name) != id(value) and name not in self_changing and not _is_handle(name, value):
                    numbers[name] = encode(value)
            elif (generator := generator_in(value)) is not None and (family := adapter_for(generator)):
                generators[name] = _encode_state(family.get(generator))
    return {"numbers": numbers, "generators": generators}


def _is_handle(name: Any, value: float) -> bool:
    return (type(value) is int and value >= 2**40) or bool(_HANDLE_NAME.search(str(name)))
