"""Reads faulthandler's text. A frame is kept as "path:line in function: source"."""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import re
from collections.abc import Iterable, Sequence

from isolate._diagnosis.distributions import distribution_of

_HEADER = re.compile(r"(?:Current thread|Thread) 0x([0-9a-f]{1,16}) |Stack \(most recent")
_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(000[0-9a-f]{5}))")
_PLACE = re.compile(r"(.*?):(?:\d+|\?\?\?) in ", re.DOTALL)
# Installed code is recognised by the shape of its path, because the sandbox may run another environment's interpreter.
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/|.*/lib(?:64)?/python3\.\d+t?/|(?=<frozen )", re.DOTALL)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + "/"
_OURS = re.compile(rf"(?:{re.escape(_PACKAGE)}|.*/(?:site|dist)-packages/isolate/)(_process/)?")
_MAX_SOURCE_BYTES = 4 << 20
_MAX_FRAMES = 100


def parse(text: str) -> dict[int, tuple[str, ...]]:
    """The stack of each thread, by `threading.get_ident()`, or by 0 if only the current one was printed.

    isolate's own frames are left out. So are the frames outside the serve loop, which a fork inherits from its caller.
    """
    stacks: dict[int, list[str]] = {}
    stack: list[str] | None = None
    for line in text.split("\n"):
        if header := _HEADER.match(line):
            stack = stacks[int(header[1] or "0", 16)] = []
        elif stack is not None and (frame := _FRAME.fullmatch(line)):
            path = _unescape(frame[1])
            if not (ours := _OURS.match(path)):
                stack.append(_frame(path, frame[2], _unescape(frame[3])))
            elif ours[1]:
                stack = None
    return {thread: tuple(frames) for thread, frames in stacks.items()}


def from_places(places: Iterable[tuple[str, int | None, str]]) -> tuple[str, ...]:
    """The stack of these (path, line, function), without isolate's own frames."""
    frames = (_frame(path, str(line or "???"), name) for path, line, name in places if not _OURS.match(path))
    return tuple(itertools.islice(frames, _MAX_FRAMES))


def distribution_at(stack: Sequence[str]) -> tuple[str, str] | None:
    """The name and version of the innermost installed package that the user's code has called."""
    paths = map(_path, itertools.takewhile(lambda frame: not is_yours(frame), stack))
    return next(filter(None, (distribution_of(path) for path in paths if "-packages/" in path)), None)


def is_yours(frame: str) -> bool:
    return not _INSTALLED.match(_path(frame))


def your_code(stack: Sequence[str]) -> str | None:
    """The innermost frame outside installed packages and the standard library, or else the innermost."""
    return next(filter(is_yours, stack), stack[0] if stack else None)


def shorten(frame: str) -> str:
    """Cuts a frame's path down to the file's name, or to its place in its package."""
    path = _path(frame)
    installed = _INSTALLED.match(path)
    return frame[installed.end() if installed else path.rfind("/") + 1 :]


def place(frame: str) -> str:
    """A frame's "path:line"."""
    match = _PLACE.match(frame)
    return match[0].removesuffix(" in ") if match else frame


def _path(frame: str) -> str:
    match = _PLACE.match(frame)
    return match[1] if match else ""


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1] or match[2] or match[3], 16)), text)


def _frame(path: str, line: str, function: str) -> str:
    source = _source(path, int(line)) if line.isdigit() else ""
    return f"{path}:{line} in {function}" + (f": {source}" if source else "")


@functools.lru_cache(maxsize=1024)
def _source(path: str, line: int) -> str:
    try:
        # A notebook's cells are only in the cache. Anything else must be a file that reading cannot hang on.
        if path in linecache.cache or (os.path.isfile(path) and os.path.getsize(path) < _MAX_SOURCE_BYTES):
            return linecache.getline(path, line).strip()[:200]
    except (OSError, ValueError, SyntaxError):
        pass
    return ""
