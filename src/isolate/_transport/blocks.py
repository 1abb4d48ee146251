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
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isolate import _atfork
from isolate._files import forbid_shrinking, nameless_file
from isolate._native import checked, lib
from isolate._transport.limits import limit_behind

Bytes = NDArray[np.uint8]

#: Beyond this many held blocks, results are copied out: each takes two of a process's 65,530 mappings.
MAX_LENT = 8192
_MAX_IDLE_BYTES = 1 << 30
#: Protecting and refilling a block in huge pages is three times as quick, but moving it there costs about 16 uses.
_USES_BEFORE_HUGE_PAGES = 16


class Garbled(Exception):
    """The other end sent something that makes no sense."""


class Block:
    """One mapping, which lasts as long as anything refers to it."""

    address = twin = 0

    def __init__(self, number: int, descriptor: int, size: int) -> None:
        self.number = number
        self.size = size
        self.address = _map(descriptor, size, shared=True)
        self.lease: Loan | None = None
        self.protected = False
        self.idle_since = 0
        self.uses = 0

    def __del__(self, unmap: Any = lib.isolate_unmap) -> None:
        for address in (self.address, self.twin):
            if address:
                unmap(address, self.size)

    def reopen(self) -> None:
        self.protect(False)
        self.uses += 1
        if self.uses == _USES_BEFORE_HUGE_PAGES:
            lib.isolate_use_huge_pages(self.address, self.size)

    def protect(self, protected: bool) -> None:
        if protected != self.protected:
            checked(lib.isolate_protect(self.address, self.size, not protected))
            self.protected = protected


class Lease:
    """The base of every view of a block. Its Loan goes on a queue when the last of them is gone."""

    __slots__ = ("__array_interface__", "__weakref__", "block")

    def __init__(self, block: Block, size: int, queue: deque[Loan]) -> None:
        self.block = block
        self.__array_interface__ = {"data": (block.address, False), "shape": (size,), "typestr": "|u1", "version": 3}
        # Not a __del__: Python code that runs when a result is freed would swallow a pending Ctrl-C.
        block.lease = loan = Loan(self, queue.append)
        loan.number = block.number


class Loan(weakref.ref[Lease]):
    """It has only the block's number, so that once the channel is closed each block goes with its last view."""

    __slots__ = ("number",)
    number: int


def _map(descriptor: int, size: int, shared: bool) -> int:
    address: int = lib.isolate_map(descriptor, size, shared)
    if address == -errno.ENOMEM:
        raise MemoryError(
            f"isolate cannot map {size:,} bytes of shared memory. "
            "The limit on address space (ulimit -v) or on mappings (vm.max_map_count) is reached."
        )
    return checked(address)


def _guard_against_sigbus(descriptor: int, size: int) -> None:
    """It strikes in a mapped file that has shrunk, or whose disk is full. Only a memfd takes seals, and has no disk."""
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
        #: What the other end has yet to hear of: new blocks with their descriptors, and dropped ones.
        self.opened: dict[int, int] = {}
        self.closed: list[int] = []
        #: Blocks that are being filled, by address.
        self.filling: dict[int, Block] = {}
        self._unviewed: deque[Loan] = deque()
        self._away: set[int] = set()
        self._idle: dict[int, list[Block]] = {}
        self._idle_bytes = 0
        self._count = 0
        self._clock = 0

    def allocate(self, size: int) -> Bytes:
        """Returns memory, with whatever it held before, that crosses without a copy if nothing here keeps it."""
        block = self._take(size)
        self.filling[block.address] = block
        return np.asarray(Lease(block, size, self._unviewed))

    def find(self, address: int) -> Block | None:
        """The block that is being filled at this address."""
        if block := self.filling.get(address):
            return block
        return next((one for one in self.filling.values() if one.address <= address < one.address + one.size), None)

    def hand_over(self, blocks: list[Block]) -> dict[Block, int]:
        """For each, the number of a block that has the same content, and that nothing here can change any more."""
        leases = {}
        for block in dict.fromkeys(blocks):
            leases[block] = lease = block.lease() if block.lease else None
            if not lease:
                del self.filling[block.address]
        numbers = {}
        for block, lease in leases.items():
            final = block
            if lease:
                source = np.asarray(lease)
                copy = self.allocate(len(source))
                copy[:] = source
                final = self.filling.pop(copy.ctypes.data)
                del copy
            final.protect(True)
            self._away.add(final.number)
            numbers[block] = final.number
        return numbers

    def collect(self) -> None:
        """Takes back the blocks that were filled and never sent, and drops those that have long been idle."""
        while self._unviewed:
            block = self.blocks.get(self._unviewed.popleft().number)
            if block and self.filling.pop(block.address, None):
                self._rest(block)
        self._clock += 1
        if self._clock % 16 == 0 or self._idle_bytes > _MAX_IDLE_BYTES:
            oldest = self._clock - 4 * len(self.blocks) - 16
            for stack in self._idle.values():
                while stack and (stack[0].idle_since < oldest or self._idle_bytes > _MAX_IDLE_BYTES):
                    self._idle_bytes -= stack[0].size
                    self._drop(stack.pop(0))

    def take_back(self, number: int, reusable: bool) -> None:
        if number not in self._away:
            raise Garbled("it returned a block that it did not have")
        self._away.remove(number)
        if reusable:
            self._rest(self.blocks[number])
        else:
            del self.blocks[number]

    def close(self) -> None:
        for descriptor in self.opened.values():
            os.close(descriptor)
        for books in (self.opened, self.blocks, self.filling, self._idle, self._unviewed):
            books.clear()

    def _take(self, size: int) -> Block:
        if self._unviewed:
            self.collect()
        wanted = fitting = _size_class(size)
        while fitting <= wanted + wanted // 2:
            if stack := self._idle.get(fitting):
                self._idle_bytes -= fitting
                stack[-1].reopen()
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

    def _rest(self, block: Block) -> None:
        block.idle_since = self._clock
        self._idle.setdefault(block.size, []).append(block)
        self._idle_bytes += block.size

    def _drop(self, block: Block) -> None:
        del self.blocks[block.number]
        if block.number in self.opened:
            os.close(self.opened.pop(block.number))
        else:
            self.closed.append(block.number)


class Inbox:
    """The other end's blocks, as this end maps them."""

    def __init__(self) -> None:
        self.blocks: dict[int, Block] = {}
        #: Blocks whose last view is gone. Any thread adds to it.
        self.unviewed: deque[Loan] = deque()

    def open(self, number: int, descriptor: int) -> None:
        size = os.fstat(descriptor).st_size
        if number in self.blocks or size <= 0:
            raise Garbled("it sent a block twice, or an empty one")
        block = Block(number, descriptor, size)
        block.twin = _map(descriptor, size, shared=False)
        self.blocks[number] = block

    def lend(self, number: int) -> Bytes:
        block = self.blocks.get(number)
        if block is None or block.lease is not None:
            raise Garbled("it named a block that is unknown or in use")
        view = np.asarray(Lease(block, block.size, self.unviewed))
        if len(_lent) >= MAX_LENT:
            return view.copy()
        _lent.add(block)
        return view

    def returns(self, limit: int) -> list[tuple[int, bool]]:
        """The blocks to give back, and whether each may be written again."""
        returned: list[tuple[int, bool]] = []
        while self.unviewed and len(returned) < limit:
            if not (block := self.blocks.get(self.unviewed.popleft().number)):
                continue
            with _lock:
                _lent.discard(block)
            block.lease = None
            returned.append((block.number, bool(block.twin)))
            if not block.twin:
                self.blocks.pop(block.number, None)
        return returned

    def close(self) -> None:
        self.blocks.clear()
        self.unviewed = deque()


_lent: weakref.WeakSet[Block] = weakref.WeakSet()
_lock = threading.RLock()


def _make_lent_blocks_private() -> None:
    """Gives held results the meaning of ordinary memory across a fork: neither side sees the other's writes.

    Each block has a second, private mapping that was never touched, so it shows the same bytes. That one is moved
    over the shared one, and the block is never written again.
    """
    with _lock:
        for reference in _lent.data.copy():  # type: ignore[attr-defined]  # Other threads may add to the set.
            block = reference()
            if block and block.twin and block.lease and block.lease():
                checked(lib.isolate_move_over(block.twin, block.address, block.size))
                block.twin = 0


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _make_lent_blocks_private()


# Again after the fork, for what another thread received in between.
_atfork.register(
    "blocks",
    before=_make_lent_blocks_private,
    after_in_parent=_make_lent_blocks_private,
    after_in_child=_after_fork_in_child,
)
