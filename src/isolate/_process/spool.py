"""Carries one of a sandbox's standard streams to the caller, through a pipe and then a file in memory.

The file lets a library write any amount while the caller is busy, and keeps what it wrote just before a crash. The pipe
is for programs that open /dev/stderr, which would empty a file and write over its start. native/relay.c joins the two.
"""

from __future__ import annotations

import codecs
import contextlib
import mmap
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from isolate._files import nameless_file
from isolate._process.descriptors import close_private, open_private

_CHUNK = 1 << 20
#: How much is kept for a report. It must outlast a crash printer's stack trace.
TAIL = 1 << 16


class SpoolEnds(NamedTuple):
    file: int
    reader: int
    writer: int


class Spool:
    """The caller's side. It closes `ends.writer` once the sandbox has that."""

    def __init__(self, stream: Callable[[], Any]) -> None:
        (file,) = open_private(lambda: [nameless_file("output")])
        try:
            self.ends = SpoolEnds(file, *open_private(os.pipe))
        except BaseException:
            close_private(file)
            raise
        os.set_blocking(self.ends.reader, False)
        self._stream = stream
        #: How many bytes have been forwarded.
        self.size = 0
        self._read = 0
        self._freed = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def written(self) -> int:
        return os.fstat(self.ends.file).st_size

    def forward(self, until: int | None) -> bytes:
        """Writes what is new to the caller's stream, and returns its tail. `until` is None once the sandbox is gone."""
        # The pipe is read first, since a sandbox that is still dying may yet move its bytes to the file.
        rest = self._rest_in_pipe() if until is None else b""
        file, tail = self.ends.file, b""
        size = self.written() if until is None else until
        while self._read < size and (chunk := os.pread(file, min(_CHUNK, size - self._read), self._read)):
            self._read += len(chunk)
            tail = (tail + chunk)[-TAIL:]
            self._write(chunk)
        if rest:
            self._write(rest)
        self._freed = free_pages(file, self._freed, self._read)
        return (tail + rest)[-TAIL:]

    def close(self) -> None:
        close_private(self.ends.file, self.ends.reader)

    def _rest_in_pipe(self) -> bytes:
        try:
            return os.read(self.ends.reader, _CHUNK)
        except BlockingIOError:
            return b""

    def _write(self, chunk: bytes) -> None:
        self.size += len(chunk)
        stream, text = self._stream(), self._decoder.decode(chunk)
        # The stream may be closed, full or None, or in the middle of the write in which a collection began.
        with contextlib.suppress(Exception):
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()


def free_pages(file: int, start: int, end: int) -> int:
    """Frees the memory of the whole chunks in a range that has been read. Returns where the rest begins."""
    if size := (end - start) // _CHUNK * _CHUNK:
        with contextlib.suppress(OSError, ValueError), mmap.mmap(file, size, offset=start) as pages:
            pages.madvise(mmap.MADV_REMOVE)
    return start + size
