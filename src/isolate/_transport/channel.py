"""One end of the link between a caller and its sandbox: pickles on a socket, and large buffers in shared blocks."""

from __future__ import annotations

import contextlib
import errno
import os
import pickle
import select
import socket
import struct
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from isolate import _atfork
from isolate._native import MAX_BUFFERS, MAX_INLINE_BYTES, address_of, memory_at, packets, simple
from isolate._standard import resource
from isolate._transport.blocks import Block, Bytes, Garbled, Inbox, Outbox
from isolate._transport.codec import Encoder, Side, Unreadable
from isolate._transport.limits import limit_behind
from isolate._transport.reply_log import LogReader
from isolate._transport.simple import TYPES, decode

#: Buffers from this size on get a block of their own; smaller ones are quicker to copy through the socket.
BLOCK_THRESHOLD = MAX_INLINE_BYTES
#: One message uses this many blocks at most. Further buffers travel inside its pickle.
MAX_BLOCKS = MAX_BUFFERS
_MAX_BODY = 96 << 10
_MAX_PACKET = 160 << 10
#: A body up to this size takes hardly more of the socket's room than the envelope that would replace it.
_SMALL_BODY = 512
#: How many returned blocks, and how many dropped ones, one message reports.
_MAX_UPDATES = 2048
_IDLE_MICROSECONDS = 250_000

# The kinds of packet. A PLAIN one is only a message. An ENVELOPE also lists the blocks that the message uses, and those
# that were opened, dropped or returned. An EVENT may come at any time. LOG names a block in which replies
# will appear. NO_ROOM stands for a packet whose descriptors the receiver had no room for.
NO_ROOM, PLAIN, ENVELOPE, EVENT, LOG = -1, 1, 2, 3, 4

Packet = tuple[int, bytes, tuple[int, ...]]
_Part = tuple[Block, int, int]


def socket_pair(tick: float) -> tuple[int, int]:
    """The caller's end, whose every wait ends after `tick` seconds, and the sandbox's, which wakes less often."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    for end in (ours, theirs):
        end.setblocking(True)  # whatever socket.setdefaulttimeout() says
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * _MAX_PACKET)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(tick * 1e6)))
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, _IDLE_MICROSECONDS))
    return ours.detach(), theirs.detach()


def has_data(descriptor: int, milliseconds: int = 0) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(milliseconds))


class Channel:
    """To send a value, call `stage()`, drop every reference to the value so that it need not be copied, and `send()`.

    The channel does not own its descriptor, and never closes it.
    """

    def __init__(self, descriptor: int, side: Side) -> None:
        self.descriptor = descriptor
        self.side = side
        self.outbox = outbox = Outbox()
        #: The kernel calls a socket writable while less than a quarter of its room is taken.
        self._has_room = select.poll()
        self._has_room.register(descriptor, select.POLLOUT)
        self.scratch = bytearray(_MAX_PACKET)
        self.packing = bytearray(MAX_INLINE_BYTES)
        # Arrays among the arguments must arrive read-only, which the simple encoding cannot express.
        self._with_arrays = not side.is_caller
        self._large: list[tuple[Any, int, int]] | None = None if side.is_caller else []
        self._inbox = Inbox()
        #: A packet that has been put back.
        self.unread: Packet | None = None
        self._body: bytes | _Part = b""
        self._parts: list[_Part] = []
        #: Views of the staged blocks. Without a view, the outbox would recycle a block before it is sent.
        self._views: list[Any] = []
        parts, views = self._parts, self._views  # The encoder must not refer to the channel, or blocks would linger.

        def allocate(size: int) -> Bytes:
            shared = size >= BLOCK_THRESHOLD and len(outbox.filling) < MAX_BLOCKS
            return outbox.allocate(size) if shared else np.empty(size, np.uint8)

        def add_part(owner: Any, address: int, size: int) -> None:
            block = outbox.find(address)
            if block is None:
                owner = outbox.allocate(size)
                owner[:] = np.frombuffer(memory_at(address, size), np.uint8)  # NumPy copies without the GIL.
                block = outbox.filling[address := address_of(owner)]
            views.append(owner)
            parts.append((block, address - block.address, size))

        def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
            raw: Any = buffer.raw()
            if raw.nbytes < BLOCK_THRESHOLD or len(parts) >= MAX_BLOCKS:
                return True
            add_part(raw, address_of(raw), raw.nbytes)
            return False

        self._add_part = add_part
        self.allocate: Callable[[int], Bytes] = allocate
        self._encoder = Encoder(side, allocate, stays_in_band, read_only=side.is_caller)
        #: Weak references to the staged tensors that require a gradient, for a sandbox to check and empty.
        self.leaves = self._encoder.leaves
        _channels.add(self)

    def stage(self, value: Any) -> None:
        """Encodes the next message. If that raises, the channel is as it was."""
        large, encoder = self._large, self._encoder
        if (body := simple.pack(value, TYPES, self._with_arrays, self.packing, large)) and not large:
            self._body = body
            return
        chunks = encoder.chunks
        try:
            if large:
                self._body = body
                for buffer in large:
                    self._add_part(*buffer)
                return
            encoder.dump(value)
            if len(chunks) == 1 and len(chunks[0]) <= _MAX_BODY:
                self._body = chunks[0]
            else:
                self._body = self._gather([pickle.PickleBuffer(chunk).raw() for chunk in chunks])
        except BaseException:
            self.unstage()
            raise
        finally:
            large.clear() if large else encoder.reset()

    def unstage(self) -> None:
        self._parts.clear()
        self._views.clear()
        self.leaves.clear()

    def send(self, tick: Callable[[], None] | None = None) -> None:
        """Posts the staged message. If the reader is behind, the body goes in a block: a few would fill the socket."""
        if type(body := self._body) is bytes and len(body) > _SMALL_BODY and not self._has_room.poll(0):
            with contextlib.suppress(MemoryError, OSError):
                self._body = self._in_block([memoryview(body)])
        if self.outbox.blocks or self.outbox.closed or self._inbox.released:
            self.post(self._seal(), tick)
        elif not packets.send(self.descriptor, PLAIN, self._body, ()):  # A quick call skips the frame of post().
            self.post((PLAIN, self._body, ()), tick)  # type: ignore[arg-type]

    def block_news(self) -> tuple[Any, ...]:
        """While these containers are empty, a message needs no envelope."""
        return self.outbox.blocks, self.outbox.closed, self._inbox.released

    def announce_log(self, block: Block) -> None:
        descriptor = self.outbox.opened.pop(block.number, None)
        self.post((LOG, b"%d" % block.number, () if descriptor is None else (descriptor,)))

    def _seal(self) -> Packet:
        """Makes the staged message final. A block that this process still has a view of is copied first."""
        body, outbox = self._body, self.outbox
        spans: list[tuple[int, int, int]] = []
        opened: dict[int, int] = {}
        closed: list[int] = []
        if outbox.blocks or outbox.closed:
            self._views.clear()
            parts = self._parts if isinstance(body, bytes) else [*self._parts, body]
            numbers = outbox.freeze([part[0] for part in parts])
            for block, offset, size in parts:
                spans.append((number := numbers[block], offset, size))
                if number in outbox.opened:
                    opened[number] = outbox.opened.pop(number)
            self._parts.clear()
            outbox.collect()
            closed, outbox.closed = outbox.closed[:_MAX_UPDATES], outbox.closed[_MAX_UPDATES:]
        self._body = b""
        updates = (self._inbox.take_released(_MAX_UPDATES), list(opened), closed)
        envelope = (updates, spans, body if isinstance(body, bytes) else None)
        payload = simple.pack(envelope, TYPES, False, self.packing, None) or pickle.dumps(envelope, 5)
        return ENVELOPE, payload, tuple(opened.values())

    def post(self, packet: Packet, tick: Callable[[], None] | None = None) -> None:
        """Sends a packet, and calls `tick` whenever the socket's wait ends. EOFError if the peer is gone."""
        try:
            while not packets.send(self.descriptor, *packet):
                if tick:
                    tick()
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:
                raise
            with _raised_descriptor_limit():
                while not packets.send(self.descriptor, *packet):
                    if tick:
                        tick()
        finally:
            for descriptor in packet[2]:
                os.close(descriptor)

    def send_event(self, event: tuple[Any, ...]) -> None:
        """Sends a small message from any thread, at any time. One that is too large is dropped."""
        payload = Encoder(self.side).encode(event)
        if len(payload) <= _MAX_BODY:
            self.post((EVENT, payload, ()))

    def receive(self) -> Packet | None:
        """The next packet, or None when the socket's wait ends. EOFError if the peer is gone."""
        packet, self.unread = self.unread, None
        return packet or packets.receive(self.descriptor, self.scratch)

    def is_readable(self) -> bool:
        return bool(self.unread) or has_data(self.descriptor)

    def open(self, packet: Packet) -> Any:
        kind, body, descriptors = packet
        buffers = None
        if kind not in (PLAIN, EVENT) or descriptors:
            body, buffers = self._unwrap(packet)
        try:
            return body if kind == LOG else decode(body, buffers)
        except Exception as error:
            raise Unreadable.because_of(error) from error

    def close(self) -> None:
        """Unmaps every block that no result refers to, and forgets the descriptor."""
        self.outbox.close()
        self._inbox.close()
        self.unstage()
        self.descriptor = -1
        unread, self.unread = self.unread, None
        for descriptor in unread[2] if unread else ():
            os.close(descriptor)

    def _gather(self, chunks: list[memoryview]) -> bytes | _Part:
        return b"".join(chunks) if sum(map(len, chunks)) <= _MAX_BODY else self._in_block(chunks)

    def _in_block(self, chunks: list[memoryview]) -> _Part:
        size = sum(map(len, chunks))
        view = self.outbox.allocate(size)
        self._views.append(view)
        target, at = view.data, 0
        for chunk in chunks:
            target[at : at + len(chunk)] = chunk
            at += len(chunk)
        return self.outbox.filling[address_of(view)], 0, size

    def _unwrap(self, packet: Packet) -> tuple[Any, list[Bytes]]:
        kind, payload, descriptors = packet
        try:
            if kind == NO_ROOM:
                raise Unreadable("the limit on open files (ulimit -n) leaves no room to receive shared memory")
            if kind not in (ENVELOPE, LOG):
                raise Garbled("it wrote something that is no message")
            try:
                if kind == LOG:
                    for descriptor in descriptors:
                        self._inbox.open(int(payload), descriptor)
                    return LogReader(*self._inbox.borrow(int(payload))), []
                (returned, opened, closed), spans, body = decode(payload)
                for number, reusable in returned:
                    self.outbox.take_back(number, reusable)
                for number, descriptor in zip(opened, descriptors, strict=True):
                    self._inbox.open(number, descriptor)
                for number in closed:
                    del self._inbox.blocks[number]
                buffers = self._buffers_at(spans)
                return (buffers.pop() if body is None else body), buffers
            except Garbled:
                raise
            except MemoryError as error:
                raise Unreadable(str(error)) from error
            except Exception as error:
                raise Garbled(f"its message made no sense ({type(error).__name__})") from error
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _buffers_at(self, spans: list[tuple[int, int, int]]) -> list[Bytes]:
        views: dict[int, Bytes] = {}
        buffers = []
        for number, offset, size in spans:
            if number not in views:
                views[number] = self._inbox.view(number)
            if not 0 <= offset <= offset + size <= len(views[number]):
                raise Garbled("it named bytes outside a block")
            buffers.append(views[number][offset : offset + size])
        return buffers


@contextlib.contextmanager
def _raised_descriptor_limit() -> Iterator[None]:
    """Raises the limit on open files to its maximum for a while.

    All descriptors that any of a user's processes have sent, and nobody has read yet, count against the sender's limit.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        yield
    except OSError as error:
        if error.errno != errno.ETOOMANYREFS:
            raise
        raise OSError(error.errno, limit_behind(error)) from None
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def _close_in_child() -> None:
    """A child must not be able to write into the blocks that its parent uses for messages."""
    for channel in list(_channels):
        channel.close()


_atfork.register("channels", after_in_child=_close_in_child)
