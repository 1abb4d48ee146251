"""Recycled blocks of shared memory. Each end of a channel writes into its Outbox, which the other end's Inbox maps.

Copying into fresh pages is several times slower than into used ones, so a block goes back to its writer when the last
view of it is gone. No descriptor is kept: a held result costs mappings only.
"""

from __future__ import annotations

import errno
import mmap
import os
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isolate import _atfork
from isolate._files import forbid_shrinking, nameless_file
from isolate._native import checked, lib, memory_at
from isolate._transport.limits import limit_behind

Bytes = NDArray[np.uint8]

#: Once results hold this many blocks, further results are copied: each block takes two of a process's 65,530 mappings.
MAX_HELD = 8192
_MAX_IDLE_BYTES = 1 << 30
#: How many blocks keep a descriptor to be written through.
_MAX_FILES = 4
_MAPPING_LIMITS = {
    errno.ENOMEM: "address space (ulimit -v) or on mappings (vm.max_map_count)",
    errno.EAGAIN: "locked memory (ulimit -l), which covers all memory after mlockall,",
}


class Garbled(Exception):
    """The other end sent something that makes no sense."""


class Block:
    """One mapping of shared memory, which lasts as long as anything refers to this object."""

    address = 0
    #: At the reading end, a second, private mapping of the same file, until a fork moves it over the shared one.
    private_address = 0
    #: It was held at a fork. Either process may still read its file, which must therefore never be written again.
    was_forked = False

    def __init__(self, number: int, descriptor: int, size: int) -> None:
        self.number = number
        self.size = size
        self.address = _map(descriptor, size, shared=True)
        #: Refers to the base of the block's views, and is dead once the last view is gone.
        self.base: _BaseReference | None = None
        self.protected = False
        self.idle_since = 0
        self._prepared = 0

    def __del__(self, unmap: Any = lib.isolate_unmap) -> None:
        for address in (self.address, self.private_address):
            if address:
                unmap(address, self.size)

    def prepare(self, size: int) -> None:
        """Before its first `size` bytes are written. Huge pages are several times quicker to get, fill and protect."""
        if size > self._prepared:
            self._prepared = max(size, lib.isolate_use_huge_pages(self.address, self._prepared, size, self.size))

    def protect(self, protected: bool) -> None:
        if protected != self.protected:
            checked(lib.isolate_protect(self.address, self.size, not protected))
            self.protected = protected

    def make_private(self, replace: Callable[[int, int, int], int] = lib.isolate_move_over) -> bool:
        """Gives the shared mapping's place to the private one. False if the kernel refuses."""
        self.was_forked = True
        # The address is forgotten first, or a Ctrl-C could leave it here after it has been unmapped.
        address, self.private_address = self.private_address, 0
        if replace(address, self.address, self.size):
            self.private_address = address
        return not self.private_address


class _ViewBase:
    """The NumPy base of every view of a block. A weak reference to it goes on `queue` when the last view is gone."""

    __slots__ = ("__array_interface__", "__weakref__", "block")

    def __init__(self, block: Block, size: int, queue: deque[_BaseReference]) -> None:
        self.block = block
        self.__array_interface__ = {"data": (block.address, False), "shape": (size,), "typestr": "|u1", "version": 3}
        # Not a __del__: Python code that runs when a result is freed would swallow a pending Ctrl-C.
        block.base = reference = _BaseReference(self, queue.append)
        reference.number = block.number


class _BaseReference(weakref.ref[_ViewBase]):
    """Holds the block's number and not the block, so that a closed channel's blocks are freed with their last views."""

    __slots__ = ("number",)
    number: int


def _map(descriptor: int, size: int, shared: bool) -> int:
    address: int = lib.isolate_map(descriptor, size, shared)
    if limit := _MAPPING_LIMITS.get(-address):
        raise MemoryError(f"isolate cannot map {size:,} bytes of shared memory. The limit on {limit} is reached.")
    return checked(address)


def _guard_against_sigbus(descriptor: int, size: int) -> None:
    """Touching a mapped file raises SIGBUS if the file has shrunk, or if its disk is full.

    A memfd has no disk, and is sealed against shrinking. Any other file takes no seals, and gets its space now.
    """
    try:
        forbid_shrinking(descriptor)
    except OSError:
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                reason = f"memfd is refused here, and {tempfile.gettempdir()} has no room for {size:,} bytes"
                raise OSError(error.errno, f"{reason}. Set TMPDIR to a larger folder") from None


def _size_class(size: int) -> int:
    """Rounds up by a quarter at most. Pages that are never written cost nothing."""
    step = max(mmap.PAGESIZE, 1 << max(0, size.bit_length() - 3))
    return max(1, -(-size // step)) * step


class Outbox:
    """The blocks that this end writes."""

    def __init__(self) -> None:
        self.blocks: dict[int, Block] = {}
        #: The changes that the other end has not been told of: new blocks with their descriptors, and dropped blocks.
        self.opened: dict[int, int] = {}
        self.closed: list[int] = []
        #: Blocks that are being filled, by address.
        self.filling: dict[int, Block] = {}
        self._released: deque[_BaseReference] = deque()
        self._sent: set[int] = set()
        self._idle: dict[int, list[Block]] = {}
        self._idle_bytes = 0
        self._files: dict[Block, int] = {}
        self._count = 0
        self._clock = 0

    def allocate(self, size: int) -> Bytes:
        """Returns uninitialised memory, which is sent without a copy if this process keeps no view of it."""
        block = self._take(size)
        block.prepare(size)
        self.filling[block.address] = block
        return np.asarray(_ViewBase(block, size, self._released))

    def take_file(self, size: int) -> tuple[Block, int]:
        """A read-only block that counts as sent, and a descriptor to write it through until the next is taken."""
        block = next((one for one in self._files if one.size >= size and one in self._idle.get(one.size, ())), None)
        if block:
            self._idle[block.size].remove(block)
            self._idle_bytes -= block.size
        else:
            block = self._create(_size_class(size + size // 4))  # The next series may need a little more.
            if len(self._files) == _MAX_FILES:
                os.close(self._files.pop(next(iter(self._files))))
            self._make_idle(block)  # in case there is no descriptor left
            self._files[block] = os.dup(self.opened[block.number])
            os.lseek(self._files[block], 0, os.SEEK_END)  # A stray write then changes nothing.
            return self.take_file(size)
        block.protect(True)
        self._sent.add(block.number)
        return block, self._files[block]

    def find(self, address: int) -> Block | None:
        """The block that is being filled at this address."""
        if block := self.filling.get(address):
            return block
        return next((one for one in self.filling.values() if one.address <= address < one.address + one.size), None)

    def freeze(self, blocks: list[Block]) -> dict[Block, int]:
        """Makes blocks read-only for sending. Returns the number to send for each.

        A block of which this process still has a view could be changed later, so a copy is sent in its place.
        """
        bases = {}
        for block in dict.fromkeys(blocks):
            bases[block] = base = block.base() if block.base else None
            if not base:
                del self.filling[block.address]
        numbers = {}
        for block, base in bases.items():
            final = block
            if base:
                source = np.asarray(base)
                copy = self.allocate(len(source))
                copy[:] = source
                final = self.filling.pop(copy.ctypes.data)
                del copy
            final.protect(True)
            self._sent.add(final.number)
            numbers[block] = final.number
        return numbers

    def collect(self) -> None:
        """Takes back the blocks that were filled and never sent, and drops those that have long been idle."""
        while self._released:
            block = self.blocks.get(self._released.popleft().number)
            if block and self.filling.pop(block.address, None):
                self._make_idle(block)
        self._clock += 1
        if self._clock % 16 == 0 or self._idle_bytes > _MAX_IDLE_BYTES:
            oldest = self._clock - 4 * len(self.blocks) - 16
            for stack in self._idle.values():
                while stack and (stack[0].idle_since < oldest or self._idle_bytes > _MAX_IDLE_BYTES):
                    self._idle_bytes -= stack[0].size
                    self._drop(stack.pop(0))

    def take_back(self, number: int, reusable: bool) -> None:
        if number not in self._sent:
            raise Garbled("it returned a block that it did not have")
        self._sent.remove(number)
        if reusable:
            self._make_idle(self.blocks[number])
        else:
            self._forget(self.blocks[number])

    def close(self) -> None:
        for descriptor in (*self.opened.values(), *self._files.values()):
            os.close(descriptor)
        for container in (self.opened, self._files, self.blocks, self.filling, self._idle, self._released):
            container.clear()

    def _take(self, size: int) -> Block:
        if self._released:
            self.collect()
        wanted = fitting = _size_class(size)
        while fitting <= wanted + wanted // 2:
            if stack := self._idle.get(fitting):
                self._idle_bytes -= fitting
                stack[-1].protect(False)
                return stack.pop()
            fitting = _size_class(fitting + 1)
        try:
            return self._create(wanted)
        except OSError as error:
            raise OSError(error.errno, limit_behind(error) or error.strerror) from None

    def _create(self, size: int) -> Block:
        descriptor = nameless_file("block")
        try:
            os.ftruncate(descriptor, size)
            _guard_against_sigbus(descriptor, size)
            self._count += 1
            block = self.blocks[self._count] = Block(self._count, descriptor, size)
        except BaseException:
            os.close(descriptor)
            raise
        self.opened[block.number] = descriptor
        return block

    def _make_idle(self, block: Block) -> None:
        block.idle_since = self._clock
        self._idle.setdefault(block.size, []).append(block)
        self._idle_bytes += block.size

    def _forget(self, block: Block) -> None:
        del self.blocks[block.number]
        if block in self._files:
            os.close(self._files.pop(block))

    def _drop(self, block: Block) -> None:
        self._forget(block)
        if block.number in self.opened:
            os.close(self.opened.pop(block.number))
        else:
            self.closed.append(block.number)


class Inbox:
    """The other end's blocks, as this end maps them."""

    def __init__(self) -> None:
        self.blocks: dict[int, Block] = {}
        #: Blocks whose last view is gone. Any thread may add to this queue.
        self.released: deque[_BaseReference] = deque()

    def open(self, number: int, descriptor: int) -> None:
        size = os.fstat(descriptor).st_size
        if number in self.blocks or size <= 0:
            raise Garbled("it sent a block twice, or an empty one")
        block = Block(number, descriptor, size)
        block.private_address = _map(descriptor, size, shared=False)
        self.blocks[number] = block

    def view(self, number: int) -> Bytes:
        """The content of a block. Its writer may not reuse the block until the view is gone."""
        view, may_be_held = self.borrow(number)
        return view if may_be_held else view.copy()

    def borrow(self, number: int) -> tuple[Bytes, bool]:
        """The block itself, and whether results may refer to it."""
        block = self.blocks.get(number)
        if block is None or block.base is not None:
            raise Garbled("it named a block that is unknown or in use")
        view = np.asarray(_ViewBase(block, block.size, self.released))
        with _lock:
            if len(_held) < MAX_HELD and not _forking_threads:
                _held.add(block)
                return view, True
        return view, False

    def take_released(self, limit: int) -> list[tuple[int, bool]]:
        """The blocks to give back, and whether each may be written again."""
        returned: list[tuple[int, bool]] = []
        while self.released and len(returned) < limit:
            if not (block := self.blocks.get(self.released.popleft().number)):
                continue
            with _lock:
                _held.discard(block)
            block.base = None
            returned.append((block.number, not block.was_forked))
            if block.was_forked:
                self.blocks.pop(block.number, None)
        return returned

    def close(self) -> None:
        self.blocks.clear()
        self.released = deque()


_held: weakref.WeakSet[Block] = weakref.WeakSet()
#: While there are any, results are copied: a block that was lent now would stay shared with the child.
_forking_threads: set[int] = set()
_lock = threading.RLock()


def _shared_blocks() -> list[Block]:
    """The blocks that results refer to, and that are not private yet."""
    held = (reference() for reference in _held.data.copy())  # type: ignore[attr-defined]  # Any thread may free one.
    return [block for block in held if block and block.private_address and block.base and block.base()]


def _before_fork() -> None:
    """Gives held results the meaning of ordinary memory across a fork: neither side sees the other's writes.

    Each block has a second, private mapping that shows the same bytes, and it is moved over the shared one. If that is
    refused, as near vm.max_map_count, it takes a copy of the block for the child, which needs no new mapping. Only the
    child can put that copy in place, since it has no other thread that could read the block meanwhile.
    """
    with _lock:
        _forking_threads.add(threading.get_ident())
        for block in _shared_blocks():
            if not block.make_private():
                memory_at(block.private_address, block.size)[:] = memory_at(block.address, block.size)


def _after_fork_in_parent() -> None:
    """Tries again, which frees the copies for the child, and covers any block that a Ctrl-C made the first try miss."""
    try:
        with _lock:
            for block in _shared_blocks():
                block.make_private()
    finally:
        _forking_threads.discard(threading.get_ident())


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _forking_threads.clear()
    for block in _shared_blocks():
        if block.was_forked or not block.make_private():
            block.make_private(lib.isolate_copy_over)
    if left := _shared_blocks():
        raise MemoryError(
            f"isolate has no memory to copy {len(left)} held results for this forked process. They keep their values, "
            "but if this process or its parent writes into one, the other sees that too."
        )


_atfork.register(
    "blocks", before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
