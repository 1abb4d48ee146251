"""All of a loader's workers: they start and stop together, and the trainer waits for any of them."""

from __future__ import annotations

import functools
import select
import time
from typing import Any

from isolate import _torch_internals
from isolate._loading.source import Source
from isolate._loading.worker import Start, Worker
from isolate._loading.worker_handle import ProcessName
from isolate._loading.worker_slot import WorkerSlot
from isolate._process.child import EXIT_SECONDS
from isolate._process.exiting import stop_together
from isolate._process.template import Template
from isolate._process.watchdog import TICK
from isolate._state.graph import Graph
from isolate._supervise import hazards
from isolate._supervise.start_method import StartMethod
from isolate._supervise.subsets import unwrap


class WorkerProcesses:
    """The forked ones all come from one template, which is forked from the trainer along with the first of them."""

    def __init__(self, source: Source, count: int, seed: int) -> None:
        self.start_method = start_method = StartMethod.for_loader(source.options, source.dataset)
        files: list[Any] = []
        if not start_method.is_fresh:
            graph = Graph(contents=False)
            graph.walk(0, unwrap(source.dataset))
            files = hazards.writable_files(graph)
            graph.release()
        self._template = Template(source.options.launch, functools.partial(Worker, source, files))
        modes = _torch_internals.mode_reader()()
        self.slots = [
            WorkerSlot(
                source, start_method, self._template, files, Start(number, count, seed, modes, ProcessName.next())
            )
            for number in range(count)
        ]
        self._checked = time.monotonic()

    def start(self) -> None:
        """Otherwise each worker starts with its first task."""
        for slot in self.slots:
            slot.start()

    def wait(self, seconds: float = TICK) -> list[WorkerSlot]:
        """Waits that long at most, and returns the slots that may have something to be polled."""
        poller, listening, ready = select.poll(), {}, []
        for slot in self.slots:  # Idle workers too, since they may die.
            if (descriptor := slot.listen()) is not None:
                listening[descriptor] = slot
                poller.register(descriptor, select.POLLIN)
            elif slot.queue.pending:
                ready.append(slot)
        for descriptor, _ in poller.poll(0 if ready else seconds * 1000):
            listening[descriptor].receive()
            ready.append(listening[descriptor])
        if (now := time.monotonic()) - self._checked < TICK:
            return ready
        self._checked = now
        for slot in self.slots:
            slot.check()
        return self.slots

    def close(self) -> None:
        try:
            sandboxes = [one for slot in self.slots for one in (slot.sandbox, slot.predecessor) if one]
            stop_together(sandboxes, grace_for_each=EXIT_SECONDS)  # as torch lets each finish its batch
        finally:
            for slot in self.slots:
                slot.stop()
                slot.dismiss_predecessor()
            self._template.stop()
