"""A Failure as a JSON file."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
import re
import stat
import tempfile
import time
from collections.abc import Callable
from typing import Any, get_args

from isolate._diagnosis.facts import Cause, Thread
from isolate._diagnosis.failure import Failure
from isolate._diagnosis.text import plain
from isolate._diagnosis.values import decode_index, encode_index, jsonable

FORMAT = "isolate-report"
VERSION = 1
#: How many reports the default folder keeps. A folder that the user chose is never pruned.
KEPT_BY_DEFAULT = 500

_PRUNE_EVERY = 50
_MAX_BYTES = 64 << 20
_OUR_NAME = re.compile(r"\d{8}-\d{6}-.*-[0-9a-f]{8}\.json")
_saved_by_default = 0
_has_warned = False


class ReportError(ValueError):
    """The file is not a report that this version can read."""


def to_json(failure: Failure) -> dict[str, Any]:
    data = {field.name: getattr(failure, field.name) for field in dataclasses.fields(Failure)}
    indices = {"index": encode_index(data.pop("index")), "recent": [encode_index(each) for each in data.pop("recent")]}
    data["other_threads"] = [Thread(*thread)._asdict() for thread in failure.other_threads]
    return {"format": FORMAT, "version": VERSION, **indices, **jsonable(data)}


def from_json(data: dict[str, Any]) -> Failure:
    """Checks every field. Unknown ones are ignored, so adding a field needs no new version."""
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ReportError("it is not an isolate report")
    version = data.get("version")
    if type(version) is not int or version < 1:
        raise ReportError("it is damaged: it has no valid version")
    if version > VERSION:
        raise ReportError(
            f"its format is version {version}, and this isolate reads version {VERSION}: upgrade isolate-native"
        )
    if data.get("cause") not in get_args(Cause) or "target" not in data:
        raise ReportError("it is damaged: it lacks a valid cause or target")
    fields = {}
    for field in dataclasses.fields(Failure):
        if field.name in data:
            try:
                fields[field.name] = _READERS[str(field.type)](data[field.name])
            except ValueError:
                raise ReportError(f"it is damaged: its {field.name!r} is not valid") from None
    return Failure(**fields)


def save(
    failure: Failure, folder: str | os.PathLike[str] | None, is_news: Callable[[], bool] = lambda: True
) -> Failure:
    """Returns the failure with `report` set, or unchanged if no file can be written.

    A file that cannot be written is logged once, and only if `is_news()` says that no other process has logged it.
    """
    global _has_warned
    try:
        directory = _default_folder() if folder is None else os.path.abspath(folder)
        os.makedirs(directory, mode=0o700, exist_ok=True)
        sample = re.sub(r"[^A-Za-z0-9_]+", "-", failure.label)[:48].strip("-")
        path = os.path.join(directory, f"{time.strftime('%Y%m%d-%H%M%S')}-{sample}-{os.urandom(4).hex()}.json")
        saved = dataclasses.replace(failure, report=path)
        # One field to a line: `indent=` would fall back on the slow encoder and spread an RNG's state over pages.
        lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in to_json(saved).items())
        write_atomically(path, "{\n" + ",\n".join(lines) + "\n}\n", durable=False)
    except OSError as error:
        if not _has_warned and is_news():
            _has_warned = True
            logging.getLogger("isolate").warning(
                "Cannot write a report file (%s). Loading goes on, and failures are still logged. "
                "To keep their files, set report_dir= to a writable folder with free space.",
                plain(str(error)),
            )
        return failure
    if folder is None:
        _prune(directory)
    return saved


def load(path: str | os.PathLike[str]) -> Failure:
    """Raises OSError if the file cannot be opened, and ReportError if it is damaged, foreign or too new."""
    try:
        # O_NONBLOCK keeps the open from hanging if the path is a pipe.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_BYTES:
                raise ReportError("it is not an isolate report")
            content = file.read()
        try:
            data = json.loads(content)
        except (ValueError, RecursionError):
            raise ReportError("it is damaged or is not an isolate report: it is not valid JSON") from None
        return dataclasses.replace(from_json(data), report=os.path.abspath(path))
    except ReportError as error:
        raise ReportError(f"cannot read {plain(os.fspath(path), 4096)}: {error}") from None


def write_atomically(path: str | os.PathLike[str], text: str, *, durable: bool = True) -> None:
    """Readers see the old file or the whole new one, which only its owner can read.

    With `durable`, that also holds after a power cut, at the cost of waiting for the disk.
    """
    descriptor, temporary = tempfile.mkstemp(
        dir=os.path.dirname(os.path.abspath(path)), prefix=".isolate-", suffix=".tmp"
    )
    try:
        with open(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            if durable:
                file.flush()
                os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def _default_folder() -> str:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(cache):
        cache = os.path.expanduser("~/.cache")
    if os.path.isabs(cache):
        with contextlib.suppress(OSError):
            return _private_folder(os.path.join(cache, "isolate", "reports"))
    return _private_folder(os.path.join(tempfile.gettempdir(), f"isolate-reports-{os.geteuid()}"))


def _private_folder(folder: str) -> str:
    os.makedirs(folder, mode=0o700, exist_ok=True)
    status = os.lstat(folder)
    # In a shared temporary folder, someone else may have taken the name first.
    ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022
    if not ours or not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} is not a writable folder of this user's own")
    return folder


def _prune(folder: str) -> None:
    global _saved_by_default
    _saved_by_default += 1
    if _saved_by_default % _PRUNE_EVERY == 1:
        with contextlib.suppress(OSError):
            names = list(filter(_OUR_NAME.fullmatch, os.listdir(folder)))
            if len(names) > KEPT_BY_DEFAULT:
                paths = sorted((os.path.join(folder, name) for name in names), key=os.path.getmtime)
                for path in paths[:-KEPT_BY_DEFAULT]:
                    os.unlink(path)


def _one_of(*kinds: type) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if type(value) not in kinds:
            raise ValueError
        return value

    return read


def _tuple_of(read: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    return lambda values: tuple(map(read, _one_of(list)(values)))


def _thread(value: Any) -> Thread:
    get = _one_of(dict)(value).get
    return Thread(_one_of(str)(get("name")), _strings(get("native_stack")), _strings(get("python_stack")))


_strings = _tuple_of(_one_of(str))
#: The function that checks and converts each field of a Failure, by the field's annotation.
_READERS: dict[str, Callable[[Any], Any]] = {
    "Any": decode_index,
    "Cause": _one_of(str),
    "bool": _one_of(bool),
    "dict[str, Any]": _one_of(dict),
    "int": _one_of(int),
    "int | None": _one_of(int, type(None)),
    "str": _one_of(str),
    "str | None": _one_of(str, type(None)),
    "tuple[Any, ...]": _tuple_of(decode_index),
    "tuple[Thread, ...]": _tuple_of(_thread),
    "tuple[str, ...]": _strings,
}
