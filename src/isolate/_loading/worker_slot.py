"""One of a loader's workers, as the trainer sees it. It is sent its tasks ahead, and answers them in order."""

from __future__ import annotations

import collections
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

from isolate import _torch_internals
from isolate._errors import SandboxError
from isolate._loading.pending import WorkerQueue
from isolate._loading.source import BATCH, BATCH_OF_SAMPLES, COLLATE, INIT, PER_SAMPLE, SETUP, Source
from isolate._loading.worker import STAY, PickledSource, Start, Worker
from isolate._process.child import EXIT_SECONDS, Child
from isolate._process.exiting import GRACE_SECONDS
from isolate._process.outcomes import Died, Outcome, Raised, RequestUnreadable, Returned, Stalled
from isolate._process.protocol import POSITION, STAGE
from isolate._process.sandbox import Sandbox
from isolate._process.template import Template
from isolate._process.watchdog import Watchdog
from isolate._state.graph import Graph
from isolate._state.snapshot import hand_over_root
from isolate._state.targets import target_for
from isolate._supervise import hazards, restarts
from isolate._supervise.recorder import REPLAY, NotResumed
from isolate._supervise.retry import Attempt
from isolate._supervise.slot import SandboxSlot, Suspicion
from isolate._supervise.start_method import StartMethod
from isolate._supervise.subsets import parts_of, unwrap
from isolate._supervise.trials import Trials


class WorkerSlot(SandboxSlot):
    def __init__(
        self, source: Source, start_method: StartMethod, template: Template, files: list[Any], start: Start
    ) -> None:
        super().__init__(source.options)
        self.queue = WorkerQueue(f"worker {start.worker}", source)
        #: A worker that has retired in the middle of an iterable. It stays until a successor has resumed that.
        self.predecessor: Sandbox | None = None
        self.process_name = start.process_name
        self._last_child: Child | None = None
        self._source = source
        self._start_method = start_method
        self._template = template
        self._files = files
        self._may_use_template = True
        self._first_request = start
        #: What has come from the process and is yet to be polled. A death is last.
        self._outcomes: collections.deque[Outcome] = collections.deque()
        #: Whether the reply to the first request has been polled, and how many of the queued batches have been sent.
        self._has_started = False
        self._sent = 0
        #: Counts all that the process has answered.
        self._answers = 0
        self._watchdog: tuple[Any, Watchdog] | None = None
        self._trials = Trials(source.options, start_method)
        #: How long the process's first sample has taken.
        self._first_seconds = 0.0
        self._has_gone_fresh = False

    @property
    def is_running(self) -> bool:
        """A process that has died counts until that has been polled."""
        return bool(self._outcomes) or (self.sandbox is not None and self.sandbox.is_open)

    @property
    def child(self) -> Child | None:
        """Its present process, or else its last."""
        return self.sandbox.child if self.sandbox else self._last_child

    def listen(self) -> int | None:
        """The descriptor for this thread to wait on. None if there is no process, or something to poll already."""
        sandbox = self.sandbox
        return sandbox.listen() if sandbox and sandbox.is_open and not self._outcomes else None

    def start(self) -> None:
        if not self.suspicion:
            self.is_fresh = self._start_method.is_fresh
            self.rebuilds = self.is_fresh and self._start_method.rebuilds
        self._first_seconds = 0.0
        try:
            hazards.flush(self._files)
            template, self._may_use_template = self._template if self._may_use_template else None, True
            make_handler = Worker if self.is_fresh else functools.partial(Worker, self._source, self._files)
            self._start(make_handler, self._start_method, template)
            pickled = self._pickle_source() if self.is_fresh else None
        except SandboxError as refusal:
            self.stop()
            self._outcomes.append(self._refused(refusal))
        else:
            snapshot, state = self.queue.for_successor()
            self._send(self._first_request._replace(snapshot=snapshot, state=state, pickled_source=pickled))

    def retire(self) -> None:
        restarts.this_thread.restarts += 1
        journal = self.queue.journal
        if journal and journal.steps:
            self.predecessor, self.sandbox = self.sandbox, None
        self.stop(EXIT_SECONDS)
        if self.predecessor and journal and not journal.has_checkpoint:
            self.abandon_replay()

    def dismiss_predecessor(self) -> None:
        predecessor, self.predecessor = self.predecessor, None
        if predecessor:
            predecessor.stop(EXIT_SECONDS)

    def abandon_replay(self) -> None:
        """The process could not resume its iterable. A predecessor that is still there goes on with it."""
        self.stop()
        predecessor, self.predecessor = self.predecessor, None
        if predecessor and predecessor.is_open:
            self.sandbox, self.is_fresh = predecessor, predecessor.is_fresh
            self._send(STAY)

    def has_just_gone_fresh(self) -> bool:
        """Whether a trial has passed since this was last asked."""
        has_gone, self._has_gone_fresh = self._has_gone_fresh, False
        return has_gone

    def follow_to_fresh(self) -> None:
        """A fork that has given nothing is replaced now, or each would wait for a trial of its own."""
        has_batch = any(isinstance(one, Returned) and one.value for one in self._outcomes)
        if self.is_running and not (self.is_fresh or self._served or has_batch) and self._may_try():
            self.stop()
            self.start()

    def stop(self, grace: float = 0.0) -> None:
        self._last_child = self.child
        self._outcomes.clear()
        self._has_started, self._sent, self._watchdog = False, 0, None
        super().stop(grace)

    def poll(self) -> Returned | Attempt | None:
        if not (self._outcomes or (self.sandbox and self.sandbox.is_open)):
            self.start()
        queued, sandbox = self.queue.pending, self.sandbox
        while self._sent < (1 if self.suspicion else len(queued)) and sandbox and sandbox.is_open:
            pending = queued[self._sent]
            self._sent += 1
            self._send(tuple(pending.task_with_candidates() if pending.task.per_sample else pending.task))
        # A predecessor that is called back first answers the tasks that it was sent before, with RETIRED.
        while not self._has_started and self._outcomes and isinstance(first := self._outcomes[0], Returned):
            self._outcomes.popleft()
            self._has_started = first.value is None
        if not self._outcomes:
            return None
        outcome = self._outcomes.popleft()
        if type(outcome) is not Returned and self._trials.suspects(self, outcome, self._may_try()):
            assert isinstance(outcome, Stalled | Raised)
            outcome = self._try_fresh(outcome) or outcome
        if isinstance(outcome, Stalled):
            assert self.sandbox
            self._was_tried = True
            self.sandbox.resume()
            return None
        self._sent -= 1
        is_error_of_batch = isinstance(outcome, Raised) and not isinstance(outcome.error, NotResumed)
        if is_error_of_batch or isinstance(outcome, Returned):
            self.dismiss_predecessor()
        if isinstance(outcome, Returned):
            self._served += 1
            if not (self._has_passed or self.suspicion or queued[0].task.per_sample) and outcome.value[0] == BATCH:
                self._trials.note_first_pass(self._first_seconds)
                self._has_passed = self._trials.has_passed = True
            return outcome
        if isinstance(outcome, RequestUnreadable):
            outcome = Raised(SandboxError(f"a worker cannot unpickle its indices: {outcome.reason}"))
        elif isinstance(outcome, Raised) and isinstance(outcome.error, SandboxError) and outcome.error.failure:
            outcome.error.__cause__ = None  # The report says it all.
        stage = -1
        if isinstance(outcome, Died):
            stage, cause = outcome.progress[STAGE], outcome.incident.cause
            # A lock that was held when the template was forked stays held there, and would make good samples look bad.
            self._may_use_template = not (cause == "deadlock" or (cause == "timeout" and not self._served))
        start_up = None if self._has_started else {SETUP: "setup", INIT: "worker_init_fn"}.get(stage, "start")
        return self._failed(outcome, start_up, "a batch")

    def ends_pass(self, attempt: Attempt) -> bool:
        """Whether an error is more than the oldest batch's. The batches behind it were sent to the same worker."""
        return attempt.is_in_start_up or (self._source.is_iterable and not self.is_running)

    def receive(self) -> None:
        assert self.sandbox
        try:
            if outcome := self.sandbox.receive():
                self._keep(outcome)
        except BaseException:  # A reply may be lost, and the next would pass for it.
            self.stop()
            raise

    def receive_ahead(self, take: Callable[[Returned], Returned]) -> bool:
        """For a thread beside the trainer's. `take` may change a result. False if the slot is left to the trainer, as
        it is after a failure: whether that gets a trial depends on what has been taken in behind it.
        """
        outcomes, count = self._outcomes, len(self._outcomes)
        if not (self.sandbox and self.sandbox.is_open) or (outcomes and type(outcomes[-1]) is not Returned):
            return False
        self.receive()
        if len(outcomes) > count and isinstance(last := outcomes[-1], Returned):
            outcomes[-1] = take(last)
        return True

    def check(self) -> None:
        """Each sample has its own time limit, so the watchdog is made anew whenever the worker has moved on."""
        sandbox = self.sandbox
        is_suspended = bool(self._outcomes) and isinstance(self._outcomes[-1], Stalled)
        if sandbox and sandbox.is_open and not (sandbox.is_idle or is_suspended):
            stage, position = sandbox.progress[STAGE], sandbox.progress[POSITION]
            if self._watchdog is None or self._watchdog[0] != (self._answers, stage, position):
                self._was_tried = False
                self._watchdog = (self._answers, stage, position), self._watchdog_for(stage, position)
            watchdog = self._watchdog[1]
            if death := sandbox.check(watchdog):
                self._outcomes.append(death)
            if self._phase(stage, position) == "first sample":
                self._first_seconds = max(self._first_seconds, watchdog.clock.seconds / self._samples_in(stage))
        elif sandbox and sandbox.is_open and (death := sandbox.show_output()):  # Its threads may log.
            self._outcomes.append(death)

    def _keep(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)
        self._answers += 1

    def _watchdog_for(self, stage: int, position: int) -> Watchdog:
        assert self.sandbox
        name, task, timeout = self._name(position), self._current_task(), self._options.timeout
        is_nested = task is not None and task.per_sample and stage == PER_SAMPLE  # The worker then keeps watch itself.
        timeout = None if timeout is None or task is None or is_nested else timeout * self._samples_in(stage)
        may_try = not is_nested and self._may_try()
        limits = self._trials.limits(self, self._phase(stage, position), lambda: name, timeout, may_try)
        return Watchdog(self.sandbox.progress, limits)

    def _phase(self, stage: int, position: int) -> str:
        """As for Trials.limits."""
        if self._current_task() is None:
            return "setup" if stage in (SETUP, INIT) else "start"
        # A batch that was loaded per sample has not warmed this process up, whether or not it has been polled yet.
        answered = itertools.islice(self.queue.pending, len(self._outcomes) - (not self._has_started))
        has_batch = self._has_passed or any(not one.task.per_sample for one in answered)
        return "sample" if has_batch or (position > 0 and stage != COLLATE) else "first sample"

    def _may_try(self) -> bool:
        """Whether another process could load the oldest batch. Items that are made again might come from a queue."""
        if not self._source.is_iterable:
            return bool(self.queue.pending)
        return bool(
            (journal := self.queue.journal) and not journal.steps and len(self._outcomes) <= (not self._has_started)
        )

    def _try_fresh(self, outcome: Stalled | Raised) -> Returned | None:
        """The trainer waits for the trial. The other workers go on with the batches that they have."""

        def new_slot() -> WorkerSlot:
            slot = WorkerSlot(self._source, self._start_method, self._template, self._files, self._first_request)
            slot.queue, slot.is_fresh = self.queue, True
            return slot

        def attempt(slot: WorkerSlot) -> Returned | Attempt | None:
            while (result := slot.poll()) is None:
                slot.receive()
                slot.check()
            return result if isinstance(result, Attempt) or result.value[0] == BATCH else None

        assert self.sandbox
        name = self._name(self.sandbox.progress[POSITION] if isinstance(outcome, Stalled) else -1, is_oldest=True)
        suspicion = Suspicion(outcome, "sample" if self._has_started else "setup", self._source.is_iterable)
        if not (passed := self._trials.run(self, suspicion, name, new_slot, attempt)):
            return None
        self.stop(0.0 if isinstance(outcome, Stalled) else GRACE_SECONDS)
        slot, result = passed
        self.sandbox, slot.sandbox, self.losses, self._served = slot.sandbox, None, slot.losses, 0
        self.is_fresh, self._has_started, self._has_gone_fresh, self._sent = True, True, True, 1
        return result

    def _send(self, request: Any) -> None:
        assert self.sandbox
        self.sandbox.stage(request)
        self.sandbox.send(self._while_blocked)

    def _while_blocked(self) -> None:
        """The worker may itself be waiting to send."""
        sandbox = self.sandbox
        while sandbox and sandbox.is_open and sandbox.is_readable():
            self.receive()
        self.check()
        if not (sandbox and sandbox.is_open):
            raise EOFError
        if self._outcomes and isinstance(self._outcomes[-1], Stalled):  # No trial can begin in the middle of a send.
            self._outcomes.pop()
            sandbox.resume()

    def _current_task(self) -> Any:
        """The task that the worker is in. Those before it have been answered, and wait to be polled."""
        answered = len(self._outcomes) - (not self._has_started)
        return (
            None
            if answered < 0
            else next((one.task for one in itertools.islice(self.queue.pending, answered, None)), None)
        )

    def _samples_in(self, stage: int) -> int:
        task = self._current_task()
        return max(1, self._source.size_of(task)) if task and stage in (BATCH_OF_SAMPLES, COLLATE, REPLAY) else 1

    def _name(self, position: int, is_oldest: bool = False) -> str:
        name = type(unwrap(self._source.dataset)).__name__
        task = self.queue.pending[0].task if is_oldest else self._current_task()
        is_in_sample = self.sandbox and self.sandbox.progress[STAGE] != COLLATE
        if is_in_sample and task and isinstance(task.indices, list) and 0 <= position < len(task.indices):
            return f"{name}[{task.indices[position]}]"
        return f"{self.queue.name} of {name}"

    def _pickle_source(self) -> PickledSource:
        hand_over_root(self._source)
        parts, graph = parts_of(self._source.dataset), Graph(contents=False)
        graph.walk(0, self._source)
        try:
            pickled = self._pack(self._source, "loader", graph.nodes_by_root[0], {}, parts[0])
            names = [target_for(one).give_name() for one in parts]
            return PickledSource(os.getpid(), graph.settings(), pickled, names, _torch_internals.world())
        finally:
            graph.release()
