"""A pool for `pin_memory`, whose batches are done once a thread has pinned them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection
from typing import Any

from isolate import _torch_internals
from isolate._errors import SandboxError
from isolate._loading.pending import Parcel, PendingBatch
from isolate._loading.pinning_thread import PinningThread
from isolate._loading.pool import Pool, Slot
from isolate._loading.source import Source
from isolate._loading.worker_processes import WorkerProcesses
from isolate._process.outcomes import Returned
from isolate._process.watchdog import TICK


class PinningPool(Pool):
    """All that is decided stays with the trainer's thread: tasks, time limits, trials, recovery and forks.

    `device` is torch's `pin_memory_device`. Without a running thread, as in an exit handler, the trainer pins.
    """

    _workers: WorkerProcesses

    def __init__(
        self, source: Source, workers: WorkerProcesses, pin: Callable[[Any], Any], device: str | None = None
    ) -> None:
        self._thread = PinningThread(pin)
        self._device = device
        #: Those that their workers have answered.
        self._pinning: dict[PendingBatch, Parcel] = {}
        super().__init__(source, workers)

    def submit(self, pending: PendingBatch) -> None:
        with self._lock():
            super().submit(pending)
            self._thread.listen_to(self._workers.slots)
            if not self._thread.has_started:  # After the fork, as in torch: asking for the device starts CUDA.
                self._thread.start(_torch_internals.pinning_thread_setup(self._device))

    def owed_by(self, worker: int) -> Collection[PendingBatch]:
        return [*super().owed_by(worker), *(one for one in self._pinning if one.worker == worker)]

    def wait(self) -> None:
        thread, answers = self._thread, self.answers
        with self._lock():
            if thread.errors:
                raise thread.errors.popleft().take()
            ready = self._workers.wait(0 if thread.is_running or self._pinning else TICK)
            for slot in ready:
                self._advance(slot)
            thread.listen_to(self._workers.slots)
        self._unpack(is_alone=not thread.is_running)
        if thread.is_running and not ready and answers == self.answers:
            thread.await_news()

    def stop_worker(self, slot: Slot) -> None:
        with self._lock():
            slot.stop()

    def close(self) -> None:
        if self._owner == os.getpid():
            self._thread.stop(then=self._close)

    def _close(self) -> None:
        for pending in self._pinning:  # They fail with the others.
            self._workers.slots[pending.worker].queue.pending.append(pending)
        self._pinning.clear()
        super().close()

    def _lock(self) -> threading.RLock:
        if self._owner != os.getpid():  # A fork has lost the thread, which may have held the lock.
            raise SandboxError("this pass over the loader belongs to another process. Call iter(loader) here.")
        return self._thread.lock

    def _on_returned(self, slot: Slot, returned: Returned) -> None:
        pending = slot.queue.pending[0]
        super()._on_returned(slot, self._thread.take(returned))
        if type(pending.batch) is Parcel:
            self._pinning[pending] = pending.batch

    def _unpack(self, is_alone: bool) -> None:
        """Each step can be done again after a Ctrl-C."""
        for pending, parcel in list(self._pinning.items()):
            if is_alone and not parcel.is_done:
                parcel.pin()
            if parcel.is_done:
                pending.batch = parcel.batch
                if parcel.raised:
                    pending.raised, pending.samples = parcel.raised, None
                pending.is_done = True
                self._pinning.pop(pending, None)
                self.answers += 1
