"""Carries a sandbox's log records, warnings and other events to the caller, through a file in memory.

A socket holds only a few hundred packets, so a worker that logs would wait for the trainer's step to end. The file also
keeps its events through a crash, and takes those that come after the caller has hung up.

The file is open for appending, and Linux then appends for pwrite() too, without moving the offset. So the offset, which
both processes share, is the caller's position.
"""

from __future__ import annotations

import fcntl
import os
import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from isolate._files import nameless_file
from isolate._native import lib
from isolate._process.descriptors import close_private, open_private
from isolate._process.spool import free_pages
from isolate._transport.blocks import Garbled
from isolate._transport.codec import Encoder, Side

#: The pickle's length and checksum, and the sizes that stdout and stderr had at the time.
_HEADER = struct.Struct("IIqq")
_MAX_EVENT = 96 << 10
#: A writer waits while the caller has this much to read, or a thread that never stops logging would fill the memory.
_MAX_UNREAD = 64 << 20


class EventWriter:
    """The sandbox's side. Any thread may use it, at any time. `printed` are the files of stdout and stderr."""

    def __init__(self, file: int, printed: Sequence[int], side: Side) -> None:
        self.side = side
        self._file, self._printed = file, printed
        self._process = os.getpid()
        self._is_full = False

    def send(self, event: tuple[Any, ...]) -> bool:
        """False if the event is too large or does not pickle, or if this is a child of the sandbox."""
        if self._is_full or self._process != os.getpid():
            return False
        try:
            if len(pickled := Encoder(self.side).encode(event)) > _MAX_EVENT:
                return False
            while os.fstat(self._file).st_size - os.lseek(self._file, 0, os.SEEK_CUR) > _MAX_UNREAD:
                time.sleep(0.01)
            lib.isolate_relay_now()
            sizes = [os.fstat(file).st_size for file in self._printed]
            record = _HEADER.pack(len(pickled), zlib.crc32(pickled), *sizes) + pickled
            if os.pwrite(self._file, record, 0) < len(record):  # Nothing could be read behind half of an event.
                self._is_full = True
        except Exception:
            return False
        lib.isolate_count_event()
        return not self._is_full


class EventReader:
    """The caller's side."""

    def __init__(self) -> None:
        (self.file,) = open_private(lambda: [nameless_file("events")])
        fcntl.fcntl(self.file, fcntl.F_SETFL, os.O_APPEND)
        self._read = self._freed = 0

    def new_events(self) -> Iterator[tuple[bytes, list[int]]]:
        """The pickle of each event that is there now, and how much had been printed before it. Raises Garbled."""
        size = os.fstat(self.file).st_size if self.file >= 0 else 0
        while self.file >= 0 and self._read + _HEADER.size <= size:  # Showing an event may end the sandbox.
            length, checksum, *printed = _HEADER.unpack(os.pread(self.file, _HEADER.size, self._read))
            start = self._read + _HEADER.size
            if length <= _MAX_EVENT and start + length > size:  # It is still being written.
                return
            if not 0 < length <= _MAX_EVENT or zlib.crc32(pickled := os.pread(self.file, length, start)) != checksum:
                self._read = size
                raise Garbled("it wrote something that is no event")
            self._read = os.lseek(self.file, start + length, os.SEEK_SET)
            self._freed = free_pages(self.file, self._freed, self._read)
            yield pickled, printed

    def close(self) -> None:
        file, self.file = self.file, -1
        close_private(file)
