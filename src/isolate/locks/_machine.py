"""A library's lock across all of one user's processes: the process's lock, and flock on a file.

flock belongs to an open file, so the kernel frees it when its holder dies, and a forked child would share it: the
child closes its copies. The kernel finds no deadlocks among flocks. So a thread that waits for one lock while holding
another writes the wanted name to the held lock's ".wish" file, and keeps that file locked for as long as it waits.

A holder that forks writes a random mark into the lock's file, and erases it on release. The holder may be waiting for
its child, so the child waits only for a limited time for a lock that has this mark.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from isolate import _atfork
from isolate.locks import _process
from isolate.locks._process import deadlock_error, process_lock, waiting_chain

with contextlib.suppress(ImportError):  # Not on first use, which may come when Python can import nothing any more.
    import fcntl

# Not $TMPDIR, because schedulers give each job its own. The 1 is the version of the layout.
_DEFAULT_FOLDER = "/tmp/isolate-locks-1-{user}"
_WAY_OUT = "Set ISOLATE_LOCK_DIR to a folder of your own, the same in every process."

_locks: dict[str, MachineLock] = {}
_open_files: set[_LockFile] = set()


class _LockFile:
    def __init__(self, name: str, suffix: str) -> None:
        self.user = (name, threading.get_ident())
        try:
            self._path = os.path.join(_folder(), _file_name(name) + suffix)
            self.descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise OSError(error.errno, f"cannot open the machine-wide lock {name!r}: {error}. {_WAY_OUT}") from None
        _open_files.add(self)

    def lock(self, *, wait: bool, shared: bool = False) -> bool:
        try:
            fcntl.flock(self.descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        return True

    def read(self) -> bytes:
        return os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)

    def write(self, content: bytes) -> None:
        os.ftruncate(self.descriptor, 0)
        os.pwrite(self.descriptor, content, 0)

    def is_current(self) -> bool:
        """False if the file was removed since it was opened, in which case other processes lock a new file."""
        try:
            return os.path.samestat(os.fstat(self.descriptor), os.stat(self._path))
        except FileNotFoundError:
            return False

    def close(self) -> None:
        if self in _open_files:
            # Closing is not enough if C code has forked, which runs no Python hook.
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
            _open_files.remove(self)
            os.close(self.descriptor)


class MachineLock:
    def __init__(self, name: str) -> None:
        self.name = name
        self._local = process_lock(name)
        # One item for each time that the holder has entered: the locked file for the first entry, and None after it.
        self._entries: list[_LockFile | None] = []
        self._own_mark = self._parent_mark = b""

    def __reduce__(self) -> tuple[Any, ...]:
        return machine_lock, (self.name,)

    def held(self) -> bool:
        return self._local.held() and bool(self._entries)

    def acquire(self) -> None:
        if self.held():
            self._local.acquire()
            self._entries.append(None)
        elif not self._take(wait=False):
            self._wait_for_parent()
            with self._announcing_wait():
                while not self._take(wait=True):
                    pass

    def release(self) -> None:
        if not self.held():
            if self._parent_mark:  # This child leaves a block that its parent entered.
                return
            raise RuntimeError(f"the lock {self.name!r} must be left by the thread that entered it")
        try:
            if file := self._entries.pop():
                with contextlib.closing(file):
                    if self._own_mark:
                        self._own_mark = b""
                        file.write(b"")
        finally:
            self._local.release()

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # Stored pickles hold this closure's code, so the attributes that it uses must keep their names.
        def locked_call(*args: Any, **kwargs: Any) -> Any:
            is_outermost = not self._local.held()
            try:
                self.acquire()
                try:
                    return function(*args, **kwargs)
                finally:
                    self.release()
            except BaseException:
                if is_outermost:
                    self._abandon()
                raise

        return locked_call

    def _abandon(self) -> None:
        """Frees whatever this thread has of the lock, since Ctrl-C can stop `acquire` or `release` at any point."""
        for file in _open_files.copy():
            if file.user == (self.name, threading.get_ident()):
                file.close()
        while self._local.held():
            self._entries, self._own_mark = [], b""
            self._local.release()

    def before_fork(self) -> None:
        if self.held() and not self._own_mark and (file := self._entries[0]):
            self._own_mark = os.urandom(16)
            file.write(self._own_mark)

    def after_fork_in_child(self) -> None:
        self._entries = []
        self._own_mark, self._parent_mark = b"", self._own_mark or self._parent_mark

    def _wait_for_parent(self) -> None:
        """Waits, for a bounded time, for the parent to leave the block in which it forked this process."""
        if not self._parent_mark:
            return
        deadline = time.monotonic() + _process.FORK_WAIT_SECONDS
        with contextlib.closing(_LockFile(self.name, ".lock")) as file:
            while file.read() == self._parent_mark and not file.lock(wait=False):  # a dead parent leaves its mark
                if time.monotonic() > deadline:
                    raise RuntimeError(
                        f'this process was forked inside locked({self.name!r}, scope="machine"), and its parent is '
                        "still in that block, perhaps waiting for it. Take the lock on one side only: around the call "
                        "to a sandbox or worker, or inside it."
                    )
                time.sleep(0.01)

    def _take(self, *, wait: bool) -> bool:
        """Tries once to take the process's lock and the file's lock.

        It never waits for one of them while holding the other, which would stall forks.
        """
        if wait:
            self._local.acquire()
        elif not self._local.try_acquire():
            return False
        if sys.is_finalizing():  # Python has stopped the other threads for good, with the files that they hold.
            for left in [one for one in _open_files if one.user[0] == self.name]:
                left.close()
        has_local, file = True, None
        try:
            file = _LockFile(self.name, ".lock")
            has_file = file.lock(wait=False)
            if wait and not has_file:
                has_local = False
                self._local.release()
                if _process.library_waits() is not None:  # Only the process's lock finds a cycle through a library.
                    time.sleep(_process.POLL_SECONDS)
                    return False
                has_file = file.lock(wait=True)
                has_local = self._local.try_acquire()
            if has_local and has_file and file.is_current():
                self._entries.append(file)
                has_local, file = False, None  # The caller releases both from now on.
                return True
            return False
        finally:
            if file:
                file.close()
            if has_local:
                self._local.release()

    @contextlib.contextmanager
    def _announcing_wait(self) -> Iterator[None]:
        """Tells other processes what this thread waits for, and raises if that closes a cycle."""
        held = [lock.name for lock in _locks.copy().values() if lock.held()]
        with contextlib.ExitStack() as files:
            for name in held:
                file = files.enter_context(contextlib.closing(_LockFile(name, ".wish")))
                file.write(_encoded(self.name))
                file.lock(wait=True)
            if held and (chain := waiting_chain(self.name, held, _holder_awaits)):
                raise deadlock_error(chain, "process or thread")
            yield


def machine_lock(name: str) -> MachineLock:
    """The one lock of that name."""
    if "fcntl" not in globals():
        raise NotImplementedError('scope="machine" needs flock, which this system lacks: use scope="process"')
    if not _locks:
        _atfork.register("machine_locks", before=_before_fork, after_in_child=_after_fork_in_child)
    return _locks.get(name) or _locks.setdefault(name, MachineLock(name))


def _holder_awaits(name: str) -> str | None:
    with contextlib.closing(_LockFile(name, ".wish")) as file:
        if file.lock(wait=False, shared=True):
            return None
        return file.read().decode(errors="surrogatepass") or None


def _before_fork() -> None:
    for lock in _locks.copy().values():
        lock.before_fork()


def _after_fork_in_child() -> None:
    for lock in _locks.values():
        lock.after_fork_in_child()
    while _open_files:
        with contextlib.suppress(OSError):
            os.close(_open_files.pop().descriptor)


def _folder() -> str:
    chosen = os.environ.get("ISOLATE_LOCK_DIR")
    folder = chosen or _DEFAULT_FOLDER.format(user=os.geteuid())
    if not os.path.lexists(folder):
        os.makedirs(folder, mode=0o700, exist_ok=True)
    if not chosen:
        # Anyone can make this path first, and could then hold or swap the files.
        status = os.lstat(folder)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError(errno.EPERM, "not a folder that only this user can write to", folder)
    return folder


def _file_name(name: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9]", "_", name)[:40]
    return f"{readable}-{hashlib.sha256(_encoded(name)).hexdigest()[:16]}"


def _encoded(name: str) -> bytes:
    return name.encode(errors="surrogatepass")
