"""One re-entrant lock per library name in this process: waiting for it, deadlocks, and forks."""

from __future__ import annotations

import contextlib
import re
import sys
import threading
import time
from collections.abc import Callable, Container
from typing import Any, TypeVar

from isolate import _atfork

T = TypeVar("T")

FORK_WAIT_SECONDS = 5.0
_EXIT_WAIT_SECONDS = 1.0
POLL_SECONDS = 0.01
# A wait with no deadline lets a sandbox's watchdog see a deadlock, but on Windows Ctrl-C cannot end such a wait.
_WAIT_SLICE_SECONDS = 0.1 if sys.platform == "win32" else -1

_locks: dict[str, ProcessLock] = {}
# The threads that are about to fork, each with the locks that it has taken for that.
_forkers: dict[int, list[ProcessLock]] = {}
_awaited: dict[int, ProcessLock] = {}
#: Set by lock_module. Inside a locked library it maps each thread that waits for one to the holder and the library.
library_waits: Callable[[], dict[int, tuple[int, str]] | None] = type(None)


class LockLostInFork(RuntimeError):
    """This process was forked while another thread was inside the library."""

    __module__ = "isolate.locks"


class ProcessLock:
    __slots__ = ("forkers", "held_at_fork", "holder_awaits", "lost", "mutex", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self.mutex: Any = threading.RLock()
        self.holder_awaits: ProcessLock | None = None
        self.lost = False
        self.held_at_fork = False
        # Wrappers reach `_forkers` through the lock, because a wrapper that is pickled by value gets copies of globals.
        self.forkers = _forkers

    def __reduce__(self) -> tuple[Any, ...]:
        return process_lock, (self.name,)

    def held(self) -> bool:
        """Whether this thread holds the lock."""
        return bool(self.mutex._is_owned())

    def try_acquire(self) -> bool:
        return not self.lost and (not _forkers or self.held()) and bool(self.mutex.acquire(False))

    def acquire(self) -> None:
        if self.lost:
            raise LockLostInFork(
                f"the lock {self.name!r} was held by another thread during the fork that made this process, so the "
                "library's state may be half changed here. Let that thread leave the lock before forking, or start "
                'workers with multiprocessing_context="spawn".'
            )
        mutex = self.mutex
        if mutex._is_owned():
            mutex.acquire()
            return
        try:
            if _forkers or not mutex.acquire(False):
                self.wait()
        except BaseException:
            if mutex._is_owned():  # Ctrl-C came just after the lock was taken
                mutex.release()
            raise

    def release(self) -> None:
        # A child may leave a block that its parent entered. The child's mutex is new, so there is nothing to release.
        if self.held() or not self.held_at_fork:
            self.mutex.release()

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # This repeats `acquire`, for speed and so that no Ctrl-C can leave the lock held. The closure holds no mutex,
        # so it pickles by value. Stored pickles hold its code, so the attributes that it uses must keep their names.
        def locked_call(*args: Any, **kwargs: Any) -> Any:
            mutex = self.mutex
            if self.lost:
                self.acquire()  # raises
            if mutex._is_owned():
                with mutex:
                    return function(*args, **kwargs)
            try:
                if self.forkers or not mutex.acquire(False):
                    self.wait()
                return function(*args, **kwargs)
            finally:
                try:  # noqa: SIM105 (suppress would double the cost of the call)
                    mutex.release()
                except RuntimeError:  # the wait ended in an exception
                    pass

        return locked_call

    def wait(self) -> None:
        """Takes the lock the slow way. All the bookkeeping is here, so that a free lock costs nothing extra."""
        if held := _held_locks():
            self._wait_holding(held)
            return
        # Locks are not fair: unless other threads hold off, a busy thread keeps a fork waiting until its deadline.
        while True:
            while _another_thread_is_forking():
                time.sleep(0.001)
            self._block()
            if not _another_thread_is_forking():
                return
            self.mutex.release()

    def _wait_holding(self, held: list[ProcessLock]) -> None:
        # Each thread records what it waits for before it looks for a cycle, so the last to join a cycle sees all of it.
        earlier = [lock.holder_awaits for lock in held]  # set if this is a signal handler inside another wait
        try:
            for lock in held:
                lock.holder_awaits = self
            if chain := self.chain_to(held):
                raise deadlock_error([lock.name for lock in chain], "thread")
            self._block()
        finally:
            for lock, awaited in zip(held, earlier, strict=True):
                lock.holder_awaits = awaited

    def _block(self) -> None:
        # Python has stopped daemon threads for good, so a holder will never leave. It gets time to finish a call in C.
        if sys.is_finalizing() and hasattr(self.mutex, "_at_fork_reinit"):
            if self.mutex.acquire(timeout=_EXIT_WAIT_SECONDS):
                return
            self.mutex._at_fork_reinit()
        thread = threading.get_ident()
        _awaited[thread] = self
        try:
            if library_waits() is not None:
                self._poll_in_library()
                return
            while not self.mutex.acquire(timeout=_WAIT_SLICE_SECONDS):
                pass
        finally:
            _awaited.pop(thread, None)

    def _poll_in_library(self) -> None:
        """A thread that waits for a library cannot raise, so this one has to, even if the other closes the cycle."""
        earlier = None
        while not self.mutex.acquire(timeout=POLL_SECONDS):
            library = _library_in_cycle()
            if library and library == earlier:  # Threads may move on while a chain is read.
                raise RuntimeError(
                    f"lock-order deadlock: this thread is in a callback from {library}, which lock_module has locked, "
                    f"and wants {self.name!r}, whose holder waits to enter that library. Take "
                    f"isolate.locked({self.name!r}) around the call into the library, and not only in its callback."
                )
            earlier = library

    def chain_to(self, held: list[ProcessLock]) -> list[ProcessLock]:
        return waiting_chain(self, held, lambda lock: lock.holder_awaits)


def process_lock(name: str) -> ProcessLock:
    """The one lock of that name."""
    if not _locks:
        # The fork hooks of concurrent.futures, and of logging, which it imports, take locks that the thread we wait for
        # may need. Hooks that are registered later run first, so both modules are imported before we register.
        with contextlib.suppress(RuntimeError):  # raised once the main thread has ended
            import concurrent.futures.thread  # noqa: F401
        _atfork.register(
            "process_locks", before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
        )
    return _locks.get(name) or _locks.setdefault(name, ProcessLock(name))


def waiting_chain(wanted: T, held: Container[T], holder_awaits: Callable[[T], T | None]) -> list[T]:
    """The locks from `wanted` to one of `held`, each one's holder waiting for the next. Empty if there is none."""
    chain = [wanted]
    while chain[-1] not in held:
        awaited = holder_awaits(chain[-1])
        if awaited is None or awaited in chain:
            return []
        chain.append(awaited)
    # Other threads may have moved on while the chain was read. The last waiter cannot, because it waits for a lock
    # that we hold, and nor can a thread that waits for it. So the chain is confirmed from its end.
    confirmed = all(holder_awaits(chain[i - 1]) == chain[i] for i in range(len(chain) - 1, 0, -1))
    return chain if confirmed else []


def deadlock_error(names: list[str], other: str) -> RuntimeError:
    links = "".join(f", which is held by a {other} that waits for {name!r}" for name in names[1:])
    together = ", ".join(map(repr, sorted(names)))
    return RuntimeError(
        f"lock-order deadlock: this thread holds {names[-1]!r} and wants {names[0]!r}{links}. "
        f"Take them together, with isolate.locked({together}), or nest them in the same order everywhere."
    )


def _library_in_cycle() -> str | None:
    """The library of this thread's that is waited for at the end of the chain of waits that begins here."""
    waits: dict[int, tuple[int, str | None]] = dict(library_waits() or {})
    for thread, lock in _awaited.copy().items():
        if owner := re.search(r"owner=(\d+)", repr(lock.mutex)):  # An RLock tells it in no other way.
            waits[thread] = int(owner[1]), None
    own = thread = threading.get_ident()
    library = None
    while thread in waits:
        thread, awaited = waits.pop(thread)
        library = awaited or library
    return library if thread == own else None


def _held_locks() -> list[ProcessLock]:
    return [lock for lock in _locks.copy().values() if lock.held()]


def _another_thread_is_forking() -> bool:
    return bool(_forkers) and threading.get_ident() not in _forkers and not sys.is_finalizing()


def _before_fork() -> None:
    """Waits, for a bounded time, until no other thread is inside a library, and keeps it so for the fork."""
    own = _held_locks()
    taken = _forkers[threading.get_ident()] = []
    deadline = time.monotonic() + FORK_WAIT_SECONDS
    while busy := _take_free_locks(taken):
        # A holder that is waiting for this thread will not leave, however long it is given.
        worth_waiting_for = [lock for lock in busy if not lock.chain_to(own)]
        if not worth_waiting_for or time.monotonic() > deadline:
            return
        _release(taken)  # The holder may need one of these locks to finish.
        if worth_waiting_for[0].mutex.acquire(timeout=0.02):
            taken.append(worth_waiting_for[0])


def _take_free_locks(taken: list[ProcessLock]) -> list[ProcessLock]:
    """Takes each free lock and adds it to `taken`. Returns the locks that other threads hold."""
    busy: list[ProcessLock] = []
    for lock in _locks.copy().values():
        if not lock.held():
            (taken if lock.mutex.acquire(False) else busy).append(lock)
    return busy


def _release(taken: list[ProcessLock]) -> None:
    while taken:
        taken.pop().release()


def _after_fork() -> None:
    _release(_forkers.pop(threading.get_ident(), []))


def _after_fork_in_child() -> None:
    """Makes every lock free or lost.

    The forking thread's own locks are freed too. A sandbox or a worker never returns to the block that it was forked
    in, so its other threads would wait for ever.
    """
    taken = _forkers.get(threading.get_ident(), [])
    for lock in _locks.values():
        # The mutex decides, and not `taken`, since Ctrl-C may have ended the wait before the fork early.
        if lock.held():
            lock.held_at_fork |= lock not in taken
        elif not lock.mutex.acquire(False):
            lock.lost = True
        lock.mutex = threading.RLock()
        lock.holder_awaits = None
    _forkers.clear()
    _awaited.clear()
