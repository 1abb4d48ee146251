"""One worker's place: its process, the tasks that it has been sent, and what its successor would need."""

from __future__ import annotations

import collections
import functools
import os
from typing import Any

from isolate._calls.function import unwrap
from isolate._loading.parts import name_parts, parts_of
from isolate._loading.pending import PendingBatch
from isolate._loading.source import BATCH_OF_SAMPLES, COLLATE, SUPERVISING, IteratorState, Job
from isolate._loading.worker import Start, Worker
from isolate._process.protocol import POSITION, STAGE
from isolate._process.sandbox import Reply, Sandbox
from isolate._process.watchdog import Watchdog
from isolate._state import transfer
from isolate._state.graph import Graph
from isolate._state.pickling import TransferPickler


class WorkerSlot:
    def __init__(self, job: Job, start: Start) -> None:
        self.number = start.worker
        self.sandbox: Sandbox | None = None
        self.tickets: collections.deque[PendingBatch] = collections.deque()
        self.is_started = False
        #: The indices of the latest batches that this process has loaded.
        self.served: collections.deque[Any] = collections.deque(maxlen=32)
        self.state: dict[str, Any] | None = None
        self.place: IteratorState | None = None
        #: How its last process was lost, for when it turns out that no other can go on from there.
        self.loss: BaseException | None = None
        #: Replies that have been read, and that the pool has yet to take in.
        self.replies: collections.deque[Reply] = collections.deque()
        self._job = job
        self._start = start
        self._vigil: tuple[Any, Watchdog] | None = None

    def start(self, is_fresh: bool) -> None:
        """Starts a process, and sends it every task that is not done."""
        self.stop()
        job = self._job
        self.sandbox = Sandbox(job.options.launch, Worker if is_fresh else functools.partial(Worker, job), is_fresh)
        pickled_job = self._pack() if is_fresh else None
        self.send(self._start._replace(state=self.state, place=self.place, pickled_job=pickled_job))
        for ticket in list(self.tickets):
            self.send(tuple(ticket.task))

    def stop(self, grace: float = 0.0) -> None:
        sandbox, self.sandbox = self.sandbox, None
        self.is_started = False
        self._vigil = None
        self.served.clear()
        self.replies.clear()
        if sandbox:
            sandbox.stop(grace)

    def send(self, request: Any) -> None:
        assert self.sandbox
        self.sandbox.channel.stage(request)
        self.sandbox.post(self._while_sending)

    def read(self) -> None:
        """Raises Died or Unreadable."""
        if self.sandbox and (reply := self.sandbox.read()):
            self.replies.append(reply)

    def check(self) -> None:
        """Raises Died."""
        sandbox = self.sandbox
        if sandbox and sandbox.sent != sandbox.answered:
            progress = sandbox.box.progress
            place = sandbox.answered, progress[STAGE], progress[POSITION]
            if self._vigil is None or self._vigil[0] != place:
                self._vigil = place, Watchdog(progress, self._timeout(place[1]), self._name(place[2]), waited=0.0)
            sandbox.check(self._vigil[1])

    def _while_sending(self) -> None:
        """The worker may itself be waiting to send."""
        assert self.sandbox
        while self.sandbox.channel.is_readable():
            self.read()
        self.check()

    def _timeout(self, stage: int) -> float | None:
        timeout = self._job.options.timeout
        if timeout is None or not self.is_started or not self.tickets:
            return None
        task = self.tickets[0].task
        if stage == SUPERVISING and task.per_sample:  # The worker times its own sandbox.
            return None
        return timeout * max(1, self._job.size_of(task)) if stage in (BATCH_OF_SAMPLES, COLLATE) else timeout

    def _name(self, position: int) -> Any:
        name = type(unwrap(self._job.dataset)).__name__
        indices = self.tickets[0].task.indices if self.tickets else None
        known = isinstance(indices, list) and 0 <= position < len(indices)
        text = f"{name}[{indices[position]}]" if known and indices else f"worker {self.number} of {name}"
        return lambda: text

    def _pack(self) -> Any:
        assert self.sandbox
        job, graph = self._job, Graph()
        graph.walk(0, job)
        settings = {node.number: node.delta() for node in (*graph.constant.values(), *graph.occasional.values())}
        patched = parts_of(job.dataset)[0] if job.options.setup else None
        try:
            blob = transfer.pack(TransferPickler(self.sandbox.channel.side, {}, patched), job, "loader", graph.reach[0])
        finally:
            graph.release()
        return os.getpid(), settings, blob, name_parts(job.dataset)
