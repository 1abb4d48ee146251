"""Sees that what a Python file has buffered is written once, although a fork copies buffers and a sandbox skips exit.

The caller flushes the dataset's files before a fork, where that cannot make it wait. The fork drops whatever they still
hold, and flushes them, and the files that it has opened itself, when it leaves.
"""

from __future__ import annotations

import contextlib
import gc
import io
from collections.abc import Iterable, Iterator
from typing import Any

from isolate._native import lib

_ANY_FILE, _RAW = io.IOBase.__base__, io.RawIOBase.__base__  # The abstract classes would run code in issubclass().
_BUFFERS = (io.BufferedWriter, io.BufferedRandom)
_PLAIN = (io.TextIOWrapper, *_BUFFERS, io.FileIO)
#: How far a file may lie inside other objects, as in a codec's writer around a temporary file.
_MAX_WRAPPERS = 3


def writable_files_in(things: Iterable[Any], depth: int = _MAX_WRAPPERS) -> Iterator[Any]:
    """The writable files among these objects, and inside those that wrap a file, as tempfile's do."""
    is_file_like: dict[int, bool] = {}
    for thing in things:
        if id(kind := type(thing)) not in is_file_like:
            is_file_like[id(kind)] = any("write" in vars(base) or "close" in vars(base) for base in kind.__mro__)
        if not is_file_like[id(kind)]:
            continue
        if (raw := _raw_of(thing)) is not None:
            with contextlib.suppress(OSError, ValueError):
                if raw.writable() and raw.fileno() > 2:
                    yield thing
        elif depth:
            yield from writable_files_in(_held_by(thing), depth - 1)


def flush_before_fork(files: Iterable[Any]) -> None:
    """A full pipe is left alone. A thread that waits for that pipe holds the file's lock, too."""
    for file in files:
        with contextlib.suppress(Exception):
            if _has_room(file):
                file.flush()


def drop_buffers(files: Iterable[Any]) -> list[Any]:
    """In the fork. Setting a buffer up again empties it, and replaces a lock that a lost thread may have held."""
    files = list(files)
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            if buffer := _buffer_of(file):
                raw, size = buffer.raw, _size_of(buffer)
                base: Any = next(kind for kind in _BUFFERS if isinstance(buffer, kind))
                base.__init__(buffer, io.BytesIO())
                try:
                    if file is not buffer:
                        io.TextIOWrapper.flush(file)
                finally:
                    base.__init__(buffer, raw, size)
    return files


def flush_before_leaving(inherited: Iterable[Any]) -> None:
    """The caller kills a sandbox that takes long to leave, so whatever may have to wait for a reader comes last."""
    opened_here = [thing for thing in gc.get_objects() if _is_file(thing)]  # What a fork inherits is frozen.
    files = [*sorted(opened_here, key=_layers, reverse=True), *inherited]
    for may_wait in (False, True):
        for file in files:
            with contextlib.suppress(Exception):
                if file.writable() and (may_wait or _has_room(file)):
                    # A layer such as gzip's writes its last bytes only when it is closed, as it would be at exit.
                    (file.flush if issubclass(type(file), _PLAIN) else file.close)()
        lib.isolate_flush_stdio(may_wait)


def _is_file(thing: Any) -> bool:
    return issubclass(type(thing), _ANY_FILE)  # type: ignore[arg-type]


def _held_by(thing: Any) -> list[Any]:
    """Its attributes, found without running any of its code."""
    parts = gc.get_referents(thing)
    return [held for part in parts for held in (list(part.values()) if type(part) is dict else [part])]


def _layers(file: Any, limit: int = 6) -> int:
    inner = filter(_is_file, _held_by(file)) if limit else ()
    return 1 + max((_layers(one, limit - 1) for one in inner), default=0)


def _below_text(file: Any) -> Any:
    return file.buffer if issubclass(type(file), io.TextIOWrapper) else file


def _buffer_of(file: Any) -> Any:
    return inner if issubclass(type(inner := _below_text(file)), _BUFFERS) else None


def _raw_of(file: Any) -> Any:
    """None unless only Python's own text and buffer layers lie above it."""
    with contextlib.suppress(ValueError):  # detached
        raw = buffer.raw if (buffer := _buffer_of(file)) else _below_text(file)
        if issubclass(type(raw), _RAW if buffer else io.FileIO):  # type: ignore[arg-type]
            return raw
    return None


def _size_of(buffer: Any) -> int:
    return max(buffer.__sizeof__() - object.__sizeof__(buffer), 1)


def _has_room(file: Any) -> bool:
    """For as much as the file could be holding, since Python does not say how much that is."""
    if (raw := _raw_of(file)) is None or not (buffer := _buffer_of(file)):
        return True
    with contextlib.suppress(io.UnsupportedOperation):  # It has no descriptor.
        return bool(lib.isolate_has_room(raw.fileno(), _size_of(buffer) + getattr(file, "_CHUNK_SIZE", 0)))
    return True
