"""From a thread's addresses to named frames, and to the library that is responsible."""

from __future__ import annotations

import bisect
import itertools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from isolate._diagnosis.distributions import distribution_of
from isolate._diagnosis.symbols import function_names
from isolate._maps import Mapping

# Code that fails on behalf of its caller: a crash in memcpy is the fault of whoever passed the pointer.
_LIBC = re.compile(r"(libc|libpthread|libm|libdl|librt)[.-]|ld-(linux|musl|2)|\[vdso\]")
_RUNTIME = re.compile(
    r"(libstdc\+\+|libc\+\+(abi)?|libgcc_s|libgfortran|libgomp|libi?omp5?|lib(je|tc|mi)malloc\w*)[.-]"
)
_INTERPRETER = re.compile(r"(lib)?python[\d.]*[dt]?($|\.so)")
_FOREIGN_CALLS = re.compile(r"libffi[.-]|(_ctypes|_cffi_backend)\.")
_OURS = re.compile(r".*/isolate/(_helper|_speedups)\.")
_ALLOCATOR = re.compile(
    r"(_int_|__libc_)?(malloc|calloc|realloc|free|memalign)|posix_memalign|malloc_\w+|unlink_chunk.*"
)
_MAX_INTERMEDIARY_FRAMES = 4


class Frame(NamedTuple):
    path: str  # empty for code that was generated at run time
    offset: int
    function: str | None

    @property
    def file(self) -> str:
        return os.path.basename(self.path)

    @property
    def is_intermediary(self) -> bool:
        """Whether the frame is in libc, the interpreter, ctypes or cffi, which calls only pass through."""
        return any(pattern.match(self.file) for pattern in (_LIBC, _INTERPRETER, _FOREIGN_CALLS))

    def __str__(self) -> str:
        if not self.path:
            return "JIT-compiled code"
        return f"{self.function} ({self.file})" if self.function else f"{self.file}+{self.offset:#x}"


class AddressSpace:
    """The code that was mapped into one process."""

    def __init__(self, mappings: Sequence[Mapping]) -> None:
        self._code = sorted(mapping for mapping in mappings if "x" in mapping.permissions)
        self._starts = [mapping.start for mapping in self._code]

    def stack(self, addresses: Sequence[int]) -> list[Frame]:
        """The frames of the innermost call from Python into native code."""
        places = [place for place in map(self._locate, addresses) if place and not _OURS.match(place[0])]
        names = {
            path: function_names(path, {offset for other, offset in places if other == path})
            for path in {path for path, _ in places if path.startswith("/")}
        }
        frames = [Frame(path, offset, names.get(path, {}).get(offset)) for path, offset in places]
        for position, frame in enumerate(frames):
            if frame.function and frame.function.startswith("_PyEval_EvalFrame"):
                return frames[: position + 1]
        return frames

    def library_of(self, frame: Frame) -> tuple[str, str | None]:
        """A distribution and its version, or a file's name."""
        if not frame.path:
            numba = next((mapping.path for mapping in self._code if "/numba/" in mapping.path), None)
            compiler = distribution_of(numba) if numba else None
            return (f"code compiled by {compiler[0]}", compiler[1]) if compiler else ("JIT-compiled code", None)
        return distribution_of(frame.path) or (frame.file, None)

    def _locate(self, address: int) -> tuple[str, int] | None:
        position = bisect.bisect_right(self._starts, address) - 1
        if position < 0 or address >= (mapping := self._code[position]).end:
            return None
        if not mapping.path or mapping.path.startswith(("[anon", "/memfd:")):
            return "", 0
        # The path of a deleted file keeps its " (deleted)", so that the symbols of its replacement are not read.
        return mapping.path, address - mapping.start + mapping.offset


def responsible_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame of an ordinary library, or else of a language's runtime, or else of an intermediary."""
    if outside := [frame for frame in frames if not frame.is_intermediary]:
        return next((frame for frame in outside if not _RUNTIME.match(frame.file)), outside[0])
    caller = next((frame for frame in frames if not _LIBC.match(frame.file)), None)
    # libc itself is responsible only when it was called through ctypes or cffi.
    return caller if caller and _INTERPRETER.match(caller.file) else next(iter(frames), None)


def _is_system(frame: Frame) -> bool:
    return bool(_LIBC.match(frame.file) or _RUNTIME.match(frame.file))


def in_allocator(frames: Sequence[Frame]) -> bool:
    innermost = itertools.takewhile(lambda frame: _LIBC.match(frame.file), frames)
    return any(_ALLOCATOR.fullmatch(frame.function or "") for frame in innermost)


def readable(frames: Sequence[Frame]) -> tuple[str, ...]:
    """The frames worth reading: not libc's inner workings, nor the interpreter's on the way in, nor repeats."""
    if own := [position for position, frame in enumerate(frames) if not frame.is_intermediary]:
        # Of the innermost frames in system libraries, only each library's entry is kept: abort, free, __cxa_throw.
        system = list(itertools.takewhile(_is_system, frames[: own[-1] + 1]))
        entries = [list(run)[-1] for _, run in itertools.groupby(system, key=lambda frame: frame.path)]
        shown = [*entries, *frames[len(system) : own[-1] + 1]]
    else:
        shown = list([frame for frame in frames if frame.function] or frames)[:_MAX_INTERMEDIARY_FRAMES]
    runs = ((text, len(list(run))) for text, run in itertools.groupby(map(str, shown)))
    return tuple(text if count == 1 else f"{text}, {count} times" for text, count in runs)
