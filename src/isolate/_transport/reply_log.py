"""The replies to a series of calls, in one shared block. The caller is not woken for them, and they outlast a crash.

The sandbox writes through a descriptor and has no writable mapping, so a sample cannot scribble on those before it.
A record is a header, the places of its large buffers, and its body. The buffers follow it. Results refer to those, so
both ends leave a block after a series that had any. Otherwise the next series starts again at the block's beginning.
"""

from __future__ import annotations

import os
import pickle
import struct
import weakref
from collections.abc import Callable
from typing import Any

from isolate._native import MAX_INLINE_BYTES, RECORD_HEADER_BYTES, memory_at, records, simple
from isolate._transport.blocks import Block, Bytes, Outbox
from isolate._transport.codec import Encoder, Side, Unreadable
from isolate._transport.simple import TYPES, decode

_SPAN = struct.Struct("qq")
_ALIGNMENT = 64
#: Unless one reply needs more.
_MAX_BLOCK = 64 << 20
#: A result that is kept holds on to its whole block. Once this much is held, in bytes or blocks, results are copied.
_MAX_HELD_BYTES, _MAX_HELD_BLOCKS = 96 << 20, 32

# The fields of `struct cursor`. A process has one writer, and its WRITTEN counts the bytes of all its logs.
DESCRIPTOR, AT, END, WRITTEN, NANOSECONDS = range(5)


def _new_cursor() -> memoryview:
    return memoryview(bytearray(40)).cast("q")


_writing = _new_cursor()
_held: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()


def bytes_logged() -> int:
    """What this process has written to its logs, and not to any file of the user's."""
    return _writing[WRITTEN]


class LogWriter:
    """`announce(block)` tells the caller that the records go on in this block."""

    def __init__(self, side: Side, outbox: Outbox, announce: Callable[[Block], None]) -> None:
        self._outbox, self._announce = outbox, announce
        self.packing = bytearray(MAX_INLINE_BYTES)
        self.cursor = _writing
        self.cursor[AT] = self.cursor[END] = self.cursor[WRITTEN] = 0
        self._buffers: list[Any] = []
        buffers = self._buffers

        def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= MAX_INLINE_BYTES:
                buffers.append(raw)
            return raw.nbytes < MAX_INLINE_BYTES

        self._encoder = Encoder(side, on_buffer=stays_in_band)
        self._block: Block | None = None
        self._has_buffers = False
        #: The staged record: its content, the number of its buffers, and the bytes that those take.
        self._staged = b"", 0, 0

    def stage(self, reply: Any, remaining: int) -> bool:
        """Copies its buffers, and leaves room for that many more like it. False if it must go as a packet instead."""
        buffers, leaves = self._buffers, self._encoder.leaves
        try:
            if body := simple.pack(reply, TYPES, True, self.packing, buffers):
                self._stage(body, [memory_at(address, size) for _, address, size in buffers], remaining)
            elif (body := self._encoder.encode(reply)) and not leaves:
                self._stage(body, buffers, remaining)
            return not leaves
        except Exception:  # The packet meets the same error, and explains it.
            return False
        finally:
            buffers.clear()
            leaves.clear()

    def commit(self, number: int) -> None:
        records.write(self.cursor.obj, number, *self._staged)

    def end_series(self) -> None:
        self.cursor[AT], self._staged = 0, (b"", 0, 0)
        if self._has_buffers:
            self._block, self._has_buffers, self.cursor[END] = None, False, 0

    def _stage(self, body: bytes, sources: list[Any], remaining: int) -> None:
        cursor, head = self.cursor, RECORD_HEADER_BYTES + _SPAN.size * len(sources) + len(body)
        size = head + sum(len(source) + _ALIGNMENT for source in sources)
        if self._block is None or cursor[AT] + size > cursor[END]:
            block, descriptor = self._outbox.take_file(max(size, min(size * remaining, _MAX_BLOCK)))
            self._announce(block)
            self._block, self._has_buffers = block, False
            cursor[DESCRIPTOR], cursor[AT], cursor[END] = descriptor, 0, block.size
        self._block.prepare(cursor[AT] + size)
        at, spans = cursor[AT] + head, b""
        for source in sources:
            at += -at % _ALIGNMENT
            self._write(source, at)
            spans += _SPAN.pack(at, len(source))
            at += len(source)
        self._has_buffers |= bool(sources)
        self._staged = spans + body, len(sources), size - head

    def _write(self, data: memoryview, at: int) -> None:
        while data:
            self.cursor[WRITTEN] += (written := os.pwrite(self.cursor[DESCRIPTOR], data, at))
            data, at = data[written:], at + written


class LogReader:
    """`view` is the block. Unless it `may_be_held`, results get copies of its parts."""

    def __init__(self, view: Bytes, may_be_held: bool) -> None:
        held = [len(one) for reference in _held.valuerefs() if (one := reference()) is not None]
        self._may_be_held = may_be_held and sum(held) < _MAX_HELD_BYTES and len(held) < _MAX_HELD_BLOCKS
        if self._may_be_held:
            _held[id(view)] = view
        self._view, self._memory = view, view.data
        self._cursor = _new_cursor()
        self._has_buffers = False
        self._values: list[Any] = []
        self._changes: dict[int, Any] = {}
        self._unreadable: list[Exception] = []

    @property
    def time(self) -> float:
        """When the latest reply was written, as the sandbox says."""
        return self._cursor[NANOSECONDS] * 1e-9

    def take(self, number: int) -> tuple[list[Any], dict[int, Any]] | None:
        """The values from that request's on, and by their places, the changes of those that have any.

        Raises Unreadable if that is true of the first.
        """
        try:
            records.read(self._cursor.obj, number, self._memory, TYPES, self._values, self._decode)
        except Exception as error:
            self._unreadable.append(error)
        if self._values:
            taken, self._values, self._changes = (self._values, self._changes), [], {}
            return taken
        if self._unreadable:
            raise Unreadable.because_of(self._unreadable.pop())
        return None

    def for_next_series(self) -> LogReader | None:
        self._cursor[AT] = 0
        return None if self._has_buffers else self

    def _decode(self, content: bytes, count: int) -> Any:
        self._has_buffers |= bool(count)
        spans, body = content[: count * _SPAN.size], content[count * _SPAN.size :]
        buffers = [self._view[at : at + size] for at, size in _SPAN.iter_unpack(spans)]
        value, changes = decode(body, buffers if self._may_be_held else [buffer.copy() for buffer in buffers])
        if changes:
            self._changes[len(self._values)] = changes
        return value
