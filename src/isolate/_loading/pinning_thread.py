"""The thread that takes in a pool's replies and pins their batches, while the trainer is in its step."""

from __future__ import annotations

import atexit
import collections
import functools
import multiprocessing.util
import os
import select
import signal
import threading
import weakref
from collections.abc import Callable
from typing import Any

from isolate import _atfork
from isolate._loading.pending import Parcel
from isolate._loading.source import BATCH
from isolate._loading.worker_slot import WorkerSlot
from isolate._process.child import EXIT_SECONDS
from isolate._process.descriptors import close_private, open_private
from isolate._process.forking import JOB_SIGNALS
from isolate._process.outcomes import Raised, Returned
from isolate._process.watchdog import TICK


class PinningThread:
    """It holds the slots weakly: a slot holds the dataset, which may hold the iterator that must be freed."""

    def __init__(self, pin: Callable[[Any], Any]) -> None:
        #: Whoever uses a slot holds it, but never during a copy. A signal's handler may take it a second time.
        self.lock = threading.RLock()
        #: What went wrong in taking in a reply, for the trainer to raise.
        self.errors: collections.deque[Raised] = collections.deque()
        self._pin = pin
        self._parcels: collections.deque[Parcel] = collections.deque()
        self._slots: dict[int, weakref.ref[WorkerSlot]] = {}
        #: Released when there is news. A Ctrl-C can leave a Condition or an Event locked, but not this.
        self._news = threading.Lock()
        #: An eventfd that ends the thread's wait, and the lock under which it is written and closed.
        self._bell, self._ringing = -1, threading.RLock()
        self._thread: threading.Thread | None = None
        self._is_stopping = False
        self._last_job: Callable[[], object] = bool

    @property
    def has_started(self) -> bool:
        return self._thread is not None

    @property
    def is_running(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def start(self, prepare: Callable[[], object]) -> None:
        """`prepare` runs first in the thread. If there can be no thread, as at `ulimit -u`, it is not running."""
        _register_hooks(os.getpid())
        self._thread = threading.Thread(target=self._run, args=(prepare,), name="isolate-pin-memory", daemon=True)
        _threads[self] = os.getpid()
        try:
            (self._bell,) = open_private(lambda: [os.eventfd(0)])
            self._thread.start()
        except (OSError, RuntimeError):
            self._close_bell()

    def listen_to(self, slots: list[WorkerSlot]) -> None:
        """Under the lock. `listen()` marks a sandbox as used by its thread, which must be the trainer's."""
        found = {one.sandbox.listen(): weakref.ref(one) for one in slots if one.sandbox and one.sandbox.is_open}
        if found != self._slots:
            self._slots = found
            self._ring()

    def take(self, returned: Returned) -> Returned:
        """Gives the reply with a Parcel in the place of its batch, and has that pinned."""
        if not (returned.value and returned.value[0] == BATCH):
            return returned
        batch, samples = returned.value[1]
        if type(batch) is Parcel:
            return returned
        parcel = Parcel(batch, self._pin)
        if self.is_running:
            self._parcels.append(parcel)
            if threading.current_thread() is not self._thread:
                self._ring()
        return returned._replace(value=(BATCH, (parcel, samples)))

    def await_news(self) -> None:
        self._news.acquire(timeout=TICK)

    def stop(self, then: Callable[[], object] | None = None) -> None:
        """Calls `then` under the lock. A collection can bring any thread here: this one, or one that this one waits
        for, as in a log handler. `then` is left to the thread in those cases.
        """
        self._is_stopping = True
        self._parcels.clear()
        self._ring()
        is_other = threading.current_thread() is not self._thread
        try:
            if is_other and self._thread and self.is_running:
                self._thread.join(EXIT_SECONDS)
        finally:
            if then and is_other and self.lock.acquire(timeout=EXIT_SECONDS):
                try:
                    then()
                finally:
                    self.lock.release()
            elif then:
                self._last_job = then

    def _run(self, prepare: Callable[[], object]) -> None:
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)  # The trainer blocks them to put their handlers off.
            prepare()
            while not self._is_stopping:
                if (self._pin_one() or self._receive()) and self._news.locked():
                    self._news.release()
        finally:
            self._close_bell()
            job, self._last_job = self._last_job, bool
            job()

    def _pin_one(self) -> bool:
        try:
            parcel = self._parcels.popleft()
        except IndexError:
            return False
        parcel.pin()
        return True

    def _receive(self) -> bool:
        """Each wait is short, since a socket that the trainer closes stays open for as long as it is polled."""
        poller, slots = select.poll(), self._slots
        for descriptor in (self._bell, *slots):
            poller.register(descriptor, select.POLLIN)
        ready = dict(poller.poll(TICK * 1000))
        if ready.pop(self._bell, None):
            os.eventfd_read(self._bell)
        if not (ready and self.lock.acquire(timeout=TICK)):
            return False
        try:
            with _receiving:
                for descriptor, events in poller.poll(0):  # The trainer may have read meanwhile.
                    if descriptor in slots and slots is self._slots and not self._is_stopping:
                        self._receive_from(descriptor, events)
        finally:
            self.lock.release()
        return True

    def _receive_from(self, descriptor: int, events: int) -> None:
        slot = self._slots[descriptor]()
        try:
            if slot and events == select.POLLIN and slot.receive_ahead(self.take):
                return
        except BaseException as error:  # such as from a log handler
            self.errors.append(Raised(error.with_traceback(None)))  # The frames would hold the slot.
        # A death is left to the trainer.
        self._slots = {other: one for other, one in self._slots.items() if other != descriptor}

    def _ring(self) -> None:
        with self._ringing:
            if self._bell >= 0:
                os.eventfd_write(self._bell, 1)

    def _close_bell(self) -> None:
        with self._ringing:
            bell, self._bell = self._bell, -1
            close_private(bell)


#: With the id of the process that has started each.
_threads: weakref.WeakKeyDictionary[PinningThread, int] = weakref.WeakKeyDictionary()
#: Held across a fork. Taking in a reply shows the worker's prints, and a child would find the streams' locks taken.
_receiving = threading.RLock()


@functools.cache
def _register_hooks(process: int) -> None:
    """The threads end before the workers do, and before Python would end them inside torch, which aborts."""
    atexit.register(_stop_all)
    multiprocessing.util.Finalize(None, _stop_all, exitpriority=1)  # The workers of multiprocessing skip atexit.
    _atfork.register(
        "pinning",
        before=functools.partial(_receiving.acquire, timeout=EXIT_SECONDS),
        after_in_parent=_receiving.release,
        after_in_child=_receiving._at_fork_reinit,  # type: ignore[attr-defined]
    )


def _stop_all() -> None:
    for reference in _threads.keyrefs():
        if (thread := reference()) and _threads[thread] == os.getpid() and thread.is_running:
            thread.stop()
