"""The replies to a series of calls, in one shared block. The caller is not woken for them, and they outlast a crash.

The sandbox writes through a descriptor and has no writable mapping, so a sample cannot scribble on those before it.
A record is a header, the places of its large buffers, and its body. The buffers follow it.
"""

from __future__ import annotations

import os
import pickle
import struct
import time
from collections.abc import Callable
from typing import Any

from isolate._native import MAX_INLINE_BYTES, checksums, memory_at, simple
from isolate._transport.blocks import Block, Bytes, Garbled, Outbox
from isolate._transport.codec import Encoder, Side, Unreadable
from isolate._transport.simple import TYPES, decode

#: The request's number, when it was answered, where the next record begins, the number of buffers, and the size and
#: checksum of the rest. A block is used again without being cleared, so only the number tells that a record is new.
_HEADER = struct.Struct("qdqqqQ")
_SPAN = struct.Struct("qq")
_ALIGNMENT = 64
#: Unless one reply needs more. A result that is kept holds on to its whole block.
_MAX_BLOCK = 64 << 20

#: What this process has written to its logs, and not to any file of the user's.
bytes_written = 0


class LogWriter:
    """`announce(block)` tells the caller that the records go on in this block."""

    def __init__(self, side: Side, outbox: Outbox, announce: Callable[[Block], None]) -> None:
        self._outbox, self._announce = outbox, announce
        self._packing = bytearray(MAX_INLINE_BYTES)
        self._buffers: list[Any] = []
        buffers = self._buffers

        def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= MAX_INLINE_BYTES:
                buffers.append(raw)
            return raw.nbytes < MAX_INLINE_BYTES

        self._encoder = Encoder(side, on_buffer=stays_in_band)
        self._descriptor = -1
        self._block: Block | None = None
        #: Where the next record begins, and where the one behind it will.
        self._at = self._next = 0
        self._content, self._span_count = b"", 0

    def stage(self, reply: Any, remaining: int) -> bool:
        """Copies its buffers, and leaves room for that many more like it. False if it must go as a packet instead."""
        buffers = self._buffers
        try:
            if body := simple.pack(reply, TYPES, True, self._packing, buffers):
                sources = buffers and [memory_at(address, size) for _, address, size in buffers]
            else:
                body, sources = self._encoder.encode(reply), buffers
                if self._encoder.leaves:
                    self._encoder.leaves.clear()
                    return False
            end = size = _aligned(_HEADER.size + len(body) + _SPAN.size * len(sources))
            for source in sources:
                size += _aligned(len(source))
            if self._block is None or self._at + size > self._block.size:
                self._open(max(size, min(size * remaining, _MAX_BLOCK)))
            self._content = self._write_buffers(sources, self._at + end, size) + body if sources else body
            self._span_count, self._next = len(sources), self._at + size
        except Exception:  # The packet meets the same error, and explains it.
            return False
        finally:
            buffers.clear()
        return True

    def commit(self, number: int) -> None:
        content = self._content
        facts = self._next, self._span_count, len(content), checksums.of_buffer(content, 0)
        self._write(_HEADER.pack(number, time.monotonic(), *facts) + content, self._at)
        self._at = self._next

    def end_series(self) -> None:
        self._block, self._content = None, b""

    def _open(self, size: int) -> None:
        self._block, self._descriptor = self._outbox.take_file(size)
        self._at = 0
        self._announce(self._block)

    def _write_buffers(self, sources: list[Any], at: int, size: int) -> bytes:
        assert self._block
        self._block.prepare(self._at + size)
        spans = b""
        for source in sources:
            self._write(source, at)
            spans += _SPAN.pack(at, len(source))
            at += _aligned(len(source))
        return spans

    def _write(self, data: Any, at: int) -> None:
        global bytes_written
        bytes_written += len(data)
        while (written := os.pwrite(self._descriptor, data, at)) < len(data):
            data, at = memoryview(data)[written:], at + written


class LogReader:
    """`view` is the block. Unless it `may_be_held`, results get copies of its parts."""

    def __init__(self, view: Bytes, may_be_held: bool) -> None:
        self._view, self._memory, self._may_be_held = view, view.data, may_be_held
        self._at = 0
        self._unreadable: list[Exception] = []
        #: When the latest of the replies was written, as the sandbox says.
        self.time = 0.0

    def take(self, number: int) -> list[Any]:
        """The replies that are whole, from that request's on. Raises Unreadable if that is true of the first."""
        memory, replies = self._memory, []
        while not self._unreadable and (start := self._at + _HEADER.size) <= len(memory):
            found, when, following, spans, size, checksum = _HEADER.unpack_from(memory, self._at)
            if found != number or checksums.of_buffer(content := bytes(memory[start : start + size]), 0) != checksum:
                break
            if not start <= following <= len(memory):
                raise Garbled("it named bytes outside a block")
            self._at, self.time, number = following, when, number + 1
            try:
                replies.append(self._with_buffers(content, spans) if spans else decode(content))
            except Exception as error:
                self._unreadable.append(error)
        if self._unreadable and not replies:
            raise Unreadable.because_of(self._unreadable.pop())
        return replies

    def _with_buffers(self, content: bytes, count: int) -> Any:
        spans, body = content[: count * _SPAN.size], content[count * _SPAN.size :]
        buffers = [self._view[at : at + size] for at, size in _SPAN.iter_unpack(spans)]
        return decode(body, buffers if self._may_be_held else [buffer.copy() for buffer in buffers])


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
