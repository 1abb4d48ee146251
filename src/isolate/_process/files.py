"""The regular files that a fork has inherited, whose offsets it shares with its caller and its siblings.

A fork that only reads a file needs an offset of its own. One that only appends needs the shared offset, or it would
write over the others. One that writes and also moves about in the file cannot share the file at all.

The kernel tells these apart only after the write. So a file starts with its own offset, and Python's writes and seeks
are seen beforehand, through wrappers. Native code is found out after the call, from the offset and the file's time.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import gc
import io
import os
from collections.abc import Callable, Container, Iterable
from typing import Any

from isolate._diagnosis import procfs
from isolate._native import lib
from isolate._process.connections import room_for
from isolate._transport.reply_log import bytes_logged

_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | os.O_DIRECT | os.O_NOATIME | os.O_PATH


class WritableFile:
    """A file that is open for reading and writing. `shared` is a copy of its descriptor as it was inherited."""

    def __init__(self, descriptor: int, shared: int, offset: int) -> None:
        self.descriptor, self.shared, self._offset = descriptor, shared, offset
        self.before_call()
        self.inode = self._status.st_ino
        self._has_moved = self._has_written = self.is_the_datasets = False

    @property
    def is_open(self) -> bool:
        try:
            return os.fstat(self.descriptor).st_ino == self.inode
        except OSError:
            return False

    def before_write(self) -> None:
        if self._has_written or not self.is_open:
            return
        offset = os.lseek(self.descriptor, 0, os.SEEK_CUR)
        if self._has_moved or offset not in (self._offset, os.fstat(self.shared).st_size):
            lib.isolate_end_as_shared(self.descriptor, self.inode)
        self._has_written = True
        os.dup2(self.shared, self.descriptor, os.get_inheritable(self.descriptor))
        if offset != self._offset:
            os.lseek(self.descriptor, 0, os.SEEK_END)

    def before_seek(self) -> None:
        if self._has_written and self.is_open:
            lib.isolate_end_as_shared(self.descriptor, self.inode)
        self._has_moved = True

    def before_call(self) -> None:
        self._status, self._shared_offset = os.fstat(self.shared), os.lseek(self.shared, 0, os.SEEK_CUR)

    def after_call(self) -> None:
        """A file object that the dataset holds may also be a scratch file that is written by its name."""
        before, self._offset = self._offset, os.lseek(self.descriptor, 0, os.SEEK_CUR)
        self._has_moved |= before != self._offset and not self._has_written
        if self._has_written or not (before != self._offset or self.is_the_datasets):
            return
        then, now = self._status, os.fstat(self.descriptor)
        is_changed = now.st_ino == self.inode and (then.st_mtime_ns, then.st_size) != (now.st_mtime_ns, now.st_size)
        # The caller, and a sibling that appends, would have moved the shared offset.
        is_ours = is_changed and os.lseek(self.shared, 0, os.SEEK_CUR) == self._shared_offset
        if is_ours and _has_written():
            lib.isolate_end_as_shared(self.descriptor, self.inode)


#: By descriptor. A sandbox's own sandboxes take the shared descriptors from here.
writable: dict[int, WritableFile] = {}
#: Those that are looked at after each call.
_watched: list[WritableFile] = []
_bytes_written = 0


def give_own_offsets(offsets: dict[int, int], lent: Container[int]) -> bool:
    """`offsets` are the caller's at the fork, and `lent` the inodes that this process may use as they are.

    Returns whether any file needs `before_call()` and `after_call()`.
    """
    parents = {descriptor: file.shared for descriptor, file in writable.items() if file.is_open}
    copies = {file.shared for file in writable.values()}
    writable.clear()
    for descriptor in offsets.keys() - copies:
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if flags & os.O_ACCMODE == os.O_RDONLY:
                reopen(descriptor, offsets[descriptor])
            elif os.fstat(descriptor).st_ino in lent:
                os.dup2(parents.get(descriptor, descriptor), descriptor, os.get_inheritable(descriptor))
            elif flags & os.O_ACCMODE == os.O_RDWR:
                with room_for(len(offsets)) as lowest:
                    shared = parents.get(descriptor) or fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, lowest)
                reopen(descriptor, offsets[descriptor])
                writable[descriptor] = WritableFile(descriptor, shared, offsets[descriptor])
    # A trainer may hold hundreds of files that are only mapped, and its last batch is one. The maps are slow to read.
    few = len(writable) <= 8
    likely = [one for one in writable if not few or procfs.descriptor_name("self", one).startswith("/dev/shm/")]
    mapped = procfs.read("/proc/self/maps") if likely else ""
    _watched[:] = [file for one, file in writable.items() if one not in likely or f" {file.inode} " not in mapped]
    if writable:
        _wrap_writes_and_seeks()
    return bool(_watched)


def begin_watch(held: Iterable[Any]) -> None:
    """When the sandbox is set up. `held` are the file objects in its datasets."""
    _has_written()
    for thing in held:
        with contextlib.suppress(OSError, ValueError, KeyError):
            writable[thing.fileno()].is_the_datasets = True


def before_call() -> None:
    for file in _watched:
        with contextlib.suppress(OSError):
            file.before_call()


def after_call() -> None:
    for file in list(_watched):
        try:
            file.after_call()
        except OSError:  # It has been closed.
            _watched.remove(file)


def between_calls() -> None:
    after_call()
    before_call()


def _has_written() -> bool:
    """Whether this process and its children have written anything since this was last asked, or may have."""
    global _bytes_written
    count = procfs.fields("/proc/self/io").get("wchar")
    before, _bytes_written = _bytes_written, int(count or 0) - bytes_logged()
    return not count or _bytes_written > before


def reopen(descriptor: int, offset: int) -> None:
    own = os.open(f"/proc/self/fd/{descriptor}", fcntl.fcntl(descriptor, fcntl.F_GETFL) & _KEPT_FLAGS)
    try:
        os.lseek(own, offset, os.SEEK_SET)
        os.dup2(own, descriptor, os.get_inheritable(descriptor))
    finally:
        os.close(own)


@functools.cache
def _wrap_writes_and_seeks() -> None:
    """FileIO lies under every file that open() gives. Its type is immutable, so its dictionary is changed directly."""
    (methods,) = gc.get_referents(vars(io.FileIO))
    methods["write"] = _with_notice(methods["write"], io.FileIO.fileno, _before_write)
    methods["seek"] = _with_notice(methods["seek"], io.FileIO.fileno, _before_seek)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(io.FileIO))
    os.write = _with_notice(os.write, lambda descriptor: descriptor, _before_write)
    os.pread = _with_notice(os.pread, lambda descriptor: descriptor, lambda file, *_: file.before_seek())
    os.lseek = _with_notice(os.lseek, lambda descriptor: descriptor, _before_seek)


def _with_notice(original: Any, descriptor_of: Callable[[Any], int], notice: Callable[..., None]) -> Any:
    @functools.wraps(original)
    def wrapper(target: Any, /, *args: Any) -> Any:
        if file := writable.get(descriptor_of(target)):
            notice(file, *args)
        return original(target, *args)

    return wrapper


def _before_write(file: WritableFile, data: Any) -> None:
    file.before_write()


def _before_seek(file: WritableFile, offset: int, whence: int = os.SEEK_SET) -> None:
    if offset or whence == os.SEEK_SET:  # A writer may ask where it is, or go to the end.
        file.before_seek()
