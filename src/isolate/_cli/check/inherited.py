"""Finds out, inside a trial's process, what forked workers lack of their parent and what they share with it."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import socket
import stat
import struct
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from isolate._diagnosis import procfs

from ..doctor.events import Reporter
from ..doctor.watch import process_tree
from .dataset import user_line_in
from .seeding import Seeded

#: struct tcp_info, as far as tcpi_bytes_received.
_BYTES_RECEIVED = struct.Struct("128xQ")


def report_threads(reporter: Reporter) -> None:
    """Call it just before the workers are forked. A Python thread is named, with its place in the user's code."""
    threads: dict[int | None, str | None] = {task.id: None for task in procfs.tasks(os.getpid())}
    frames = sys._current_frames()
    for thread in threading.enumerate():
        if thread is threading.current_thread() or thread.name == "QueueFeederThread":  # an earlier loader's
            threads.pop(thread.native_id, None)
        elif not thread.name.startswith("Dummy-") and (frame := frames.get(thread.ident or 0)):
            threads[thread.native_id] = f'"{thread.name}"{user_line_in("".join(traceback.format_stack(frame)))}'
    reporter.send("forking", threads=list(threads.items()))


@contextlib.contextmanager
def watching_descriptors(dataset: Seeded, reporter: Reporter) -> Iterator[Seeded]:
    """Gives a dataset for one forked worker, and sends the event "shared" for each inherited descriptor in use."""
    watched = _Watched(dataset.dataset, reporter)
    try:
        yield watched
    finally:
        watched.report_guarded()


class _Watched(Seeded):
    """A file's offset and a TCP connection's count of bytes show their use. The sandbox's guard watches the rest.

    The guard alone would miss a pool of connections, which takes the substitute for a broken one and opens its own.
    """

    def __init__(self, dataset: Any, reporter: Reporter) -> None:
        from isolate._process.connections import describe  # This needs the C helper, which other trials do not.

        super().__init__(dataset)
        self._reporter = reporter
        self._report = (ctypes.c_uint64 * 2).from_buffer(mmap.mmap(-1, mmap.PAGESIZE))
        self._is_guarded = False
        #: Words by a copy of the descriptor, since a worker may close its own and use the number again.
        self._counted: dict[int, str] = {}
        #: Access modes by descriptor, and words by inode.
        self._modes: dict[int, int] = {}
        self._connections: dict[int, str] = {}
        for descriptor, name in procfs.descriptor_names("self").items():
            with contextlib.suppress(OSError):
                status, mode = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
                if mode != os.O_WRONLY and _position(descriptor) is not None:
                    self._counted[os.dup(descriptor)] = describe(descriptor, status.st_ino)
                elif descriptor > 2 and stat.S_IFMT(status.st_mode) in (stat.S_IFSOCK, stat.S_IFIFO):
                    self._modes[descriptor] = mode
                    self._connections[status.st_ino] = describe(descriptor, status.st_ino) + _other_end(name)

    def __getitem__(self, index: int) -> Any:
        from isolate._native import lib
        from isolate._process.connections import guard

        if not self._is_guarded:
            self._is_guarded = True
            inherited = {one: mode for one, mode in self._modes.items() if self._is_still_open(one)}
            guard(inherited, (), ctypes.addressof(self._report))
        before = {descriptor: _position(descriptor) for descriptor in self._counted}
        try:
            return super().__getitem__(index)
        finally:
            for descriptor in (one for one in before if _position(one) != before[one]):
                is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
                self._reporter.send("shared", what=self._counted.pop(descriptor), is_file=is_file)
            lib.isolate_check_connections(True)

    def report_guarded(self) -> None:
        """In the parent. The guard ends a worker that reads a connection, and leaves the inode."""
        if what := self._connections.get(self._report[1]):
            self._reporter.send("shared", what=what, is_file=False)

    def _is_still_open(self, descriptor: int) -> bool:
        with contextlib.suppress(OSError):
            return os.fstat(descriptor).st_ino in self._connections
        return False


def _position(descriptor: int) -> int | None:
    """A number that all processes share, and that changes as one of them reads. None if the kernel keeps none."""
    from isolate._process.connections import as_socket

    with contextlib.suppress(OSError, struct.error):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            return os.lseek(descriptor, 0, os.SEEK_CUR)
        with as_socket(descriptor) as connection:
            facts = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
        return int(_BYTES_RECEIVED.unpack(facts)[0])
    return None


def _other_end(name: str) -> str:
    children = (member.pid for member in process_tree(os.getpid()) if member.pid != os.getpid())
    writer = next((pid for pid in children if name in procfs.descriptor_names(pid).values()), None)
    return f" from the child process {procfs.read(f'/proc/{writer}/comm').strip()}" if writer else ""
