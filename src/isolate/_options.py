"""The options that `sandboxed`, `Batcher` and `DataLoader` share, checked once."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
import math
import numbers
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypedDict

from isolate._diagnosis.failure import Failure
from isolate._errors import SandboxError
from isolate._process.protocol import Launch
from isolate._supervise.avoid_list import AvoidList

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}

_SWITCH, _OFF = os.environ.encodekey("ISOLATE"), os.environ.encodevalue("off")


class SharedOptions(TypedDict, total=False):
    """What a type checker lets users pass. `timeout` stands beside it, since the loaders differ in that."""

    on_crash: Literal["raise", "replace", "drop"] | Callable[[Failure], Any]
    catch: type[Exception] | tuple[type[Exception], ...]
    retries: int
    max_failures: float | None
    describe: Callable[[Any, Any], object] | None
    start: Literal["auto", "fork", "fresh"]
    setup: Callable[..., object] | None
    env: Mapping[str, str | None] | None
    python: str | os.PathLike[str] | None
    max_memory: int | str | None
    max_calls: int | None
    report_dir: str | os.PathLike[str] | None
    avoid: str | os.PathLike[str] | Iterable[Any] | None
    remember: str | os.PathLike[str] | None


class ExceptionName(str):
    """An entry of `catch` under `run`. Its module is not imported until an exception has been raised."""


def is_off() -> bool:
    """Whether ISOLATE=off is set. This is asked on every call, and os.environ.get() takes a microsecond."""
    return os.environ._data.get(_SWITCH) == _OFF  # type: ignore[attr-defined, no-any-return]


def require_sandboxes(what: str) -> None:
    """On a system without sandboxes, code that asks for one runs only if ISOLATE=off says so."""
    if sys.platform != "linux" and not is_off():
        raise SandboxError(
            f"{what} needs Linux, and this is {sys.platform}. Set ISOLATE=off to run the same code without a sandbox."
        )


def takes_dataset(setup: Callable[..., object]) -> bool:
    return not _accepts(setup, 0)


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def _accepts(function: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # A built-in may not tell.
        pass
    return True


def _function(name: str, value: Any, form: str, *counts: int) -> Any:
    if not callable(value) or not any(_accepts(value, count) for count in counts):
        raise TypeError(f"{name} must be a function of the form {form}, not {value!r}")
    if inspect.iscoroutinefunction(value) or inspect.isgeneratorfunction(value):
        raise TypeError(f"{name} must be a plain function: a call of a coroutine or a generator would not run it")
    return value


def _choice(name: str, value: Any, *choices: str) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def _policy(name: str, value: Any) -> Any:
    if callable(value):
        return _function(name, value, "(failure) -> sample", 1)
    return _choice(f"{name}, unless it is a function,", value, "raise", "replace", "drop")


def _exception_types(name: str, value: Any) -> tuple[type[Exception] | ExceptionName, ...]:
    kinds = () if value is None else tuple(value) if isinstance(value, tuple | list) else (value,)
    for kind in kinds:
        if not (isinstance(kind, ExceptionName) or (isinstance(kind, type) and issubclass(kind, Exception))):
            raise TypeError(f"{name} must be a subclass of Exception, such as OSError, or a tuple of them: {kind!r}")
    return kinds


def _count_or_share(name: str, value: Any) -> float:
    if isinstance(value, bool | numbers.Integral) or not isinstance(value, numbers.Real):
        return whole_number(name, value, 0)
    if not 0 <= float(value) < 1:
        raise TypeError(f"{name} must be a whole number, or a share of the dataset below 1, not {value!r}")
    return float(value) or 0


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds or None, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be more than 0 seconds, or None for no limit, not {value}")
    return float(value)


def _size(name: str, value: Any) -> int:
    if isinstance(value, str):
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmg]i?|)b?", value.strip().lower())
        if not match:
            raise ValueError(f'{name} must be a number of bytes, or text such as "500MB" or "2 GiB", not {value!r}')
        value = float(match[1]) * _UNITS[match[2]]
    size = whole_number(name, int(value) if isinstance(value, float) and math.isfinite(value) else value, 1)
    if size < 10**6:
        raise ValueError(
            f'{name} is in bytes, and {size} is less than any sample needs. Write "{size}MB" for megabytes.'
        )
    if size > 2**60:
        raise ValueError(f"{name} is more than any machine has. None means no limit.")
    return size


def _variables(name: str, value: Any) -> tuple[tuple[str, str | None], ...]:
    if value is None:
        return ()
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict of variables, not {value!r}")
    for key, text in value.items():
        if not isinstance(key, str) or not isinstance(text, str | None):
            raise TypeError(f"{name} must map names to strings, or to None to unset one, but has {key!r}: {text!r}")
        if not key or "=" in key or "\0" in key + (text or ""):
            raise ValueError(f"{name} has {key!r}, which cannot be set as a variable")
    return tuple(sorted(value.items()))


def _path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {value!r}")
    path = os.fsdecode(value)
    if "\0" in path:
        raise ValueError(f"{name} has a null character, which no path can have")
    return os.path.abspath(os.path.expanduser(path))


def _interpreter(name: str, value: Any) -> str:
    path = _path(name, value)
    found = shutil.which(os.path.join(path, "bin", "python")) or shutil.which(path) or shutil.which(os.fspath(value))
    if not found:
        raise ValueError(f"{name} must be an interpreter, or the folder of an environment, and {value} is neither")
    return os.path.abspath(found)  # Following its link would leave a virtual environment.


def _option(default: Any, read: Callable[..., Any], *arguments: Any, may_be_none: bool = True) -> Any:
    """A row of the table below. `read(name, value, *arguments)` checks what the user gave, and converts it."""

    def checked(name: str, value: Any) -> Any:
        return None if value is None and may_be_none else read(name, value, *arguments)

    return dataclasses.field(default=default, metadata={"read": checked})


@dataclasses.dataclass(frozen=True)
class Options:
    """The table of options. Users' pickles hold instances, so a new option needs a default."""

    on_crash: str | Callable[[Failure], Any] = _option("raise", _policy, may_be_none=False)
    timeout: float | None = _option(None, _seconds)
    retries: int = _option(1, whole_number, 0, may_be_none=False)
    max_failures: float | None = _option(20, _count_or_share)
    describe: Callable[[Any, Any], object] | None = _option(None, _function, "(dataset, index) -> text", 2)
    start: str = _option("auto", _choice, "auto", "fork", "fresh", may_be_none=False)
    setup: Callable[..., object] | None = _option(None, _function, "() or (dataset)", 0, 1)
    env: tuple[tuple[str, str | None], ...] = _option((), _variables, may_be_none=False)
    python: str | None = _option(None, _interpreter)
    max_memory: int | None = _option(None, _size)
    max_calls: int | None = _option(None, whole_number, 1)
    report_dir: str | None = _option(None, _path)
    avoid: AvoidList | None = _option(None, lambda name, value: AvoidList.from_option(value))
    catch: tuple[type[Exception] | ExceptionName, ...] = _option((), _exception_types, may_be_none=False)
    remember: str | None = _option(None, _path)

    @property
    def launch(self) -> Launch:
        return Launch(self.env, self.python, self.max_memory, self.max_calls)

    @property
    def kind(self) -> tuple[Any, ...]:
        """Equal for targets that can share a sandbox."""
        return self.start, id(self.setup), self.launch

    @property
    def policy(self) -> str:
        return self.on_crash if isinstance(self.on_crash, str) else "call"

    @property
    def start_is_automatic(self) -> bool:
        """Whether the choice between a fork and a fresh interpreter is left to isolate."""
        return self.start == "auto" and not self.starts_fresh

    @property
    def starts_fresh(self) -> bool:
        # Libraries read their environment variables when they are loaded, which in a fork has already happened.
        return self.start == "fresh" or (self.start == "auto" and bool(self.python or self.env))


_READERS = {field.name: field.metadata["read"] for field in dataclasses.fields(Options)}
#: By the name that DataLoader has for it, each option. DataLoader's own timeout= is torch's.
LOADER_OPTIONS = {"sample_timeout" if name == "timeout" else name: name for name in _READERS}


def read_options(
    given: Mapping[str, Any],
    base: Options | None = None,
    *,
    may_drop: bool = False,
    names: Mapping[str, str] | None = None,
) -> Options:
    """Raises TypeError or ValueError, with the reason. `names` says which option each of the given names stands for."""
    names, values = names or {name: name for name in _READERS}, {}
    for name, value in given.items():
        if name not in names:
            guess = "".join(f" Did you mean {near}=?" for near in difflib.get_close_matches(name, names, 1))
            raise TypeError(f"isolate has no option {name}=.{guess} Its options are {', '.join(names)}.")
        values[names[name]] = _READERS[names[name]](name, value)
    options = dataclasses.replace(base or Options(), **values)
    if options.on_crash == "drop" and not may_drop:
        raise ValueError(
            'on_crash="drop" needs isolate.DataLoader or isolate.Batcher: a call has to return something. '
            'Use on_crash="replace", or a callable.'
        )
    if options.python and options.start == "fork":
        raise ValueError('python= needs a new interpreter, so it cannot go with start="fork"')
    return options


def check_for_stream(options: Options, name: str) -> None:
    if options.on_crash != "raise" or options.avoid or options.catch:
        raise ValueError(
            f'{name} has no index by which to pass a sample over, so on_crash must be "raise", without catch= or '
            "avoid=. To pass over one item, sandbox the function that decodes it, as in "
            "isolate.sandboxed(decode, catch=OSError, on_crash=lambda failure: None), and filter out the None. "
            'See "Pass over an item of a stream" in docs/failures.md.'
        )


def for_stream(options: Options) -> Options:
    """Without what `check_for_stream` refuses, for options that were not meant for this stream alone."""
    return dataclasses.replace(options, on_crash="raise", avoid=None, catch=(), remember=None)
