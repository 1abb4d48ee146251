"""The trainer's books on the batches that it has asked for."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from isolate._calls.bound_call import HISTORY
from isolate._loading.source import BATCH_OF_SAMPLES, COLLATE, EMPTY, SAMPLE, IteratorState, Source
from isolate._loading.tasks import Task
from isolate._process.outcomes import Died, Raised, Returned
from isolate._process.protocol import POSITION, STAGE
from isolate._supervise.journal import Journal, StreamPosition
from isolate._supervise.recovery import Recovery
from isolate._supervise.retry import Attempt


class WorkerState(NamedTuple):
    """What a worker of a later job needs to go on after one of this worker's batches."""

    snapshot: Any = None
    #: Of an iterable: how far its pass has come, and whether that has ended.
    stream: StreamPosition | None = None
    has_ended: bool = False


class Parcel:
    """Stands for a batch until that is pinned. It then lets go of the original, whose block can be used again."""

    is_done = False
    raised: Raised | None = None

    def __init__(self, batch: Any, pin: Callable[[Any], Any]) -> None:
        self.batch, self._pin = batch, pin

    def pin(self) -> None:
        try:
            self.batch = self._pin(self.batch)
        except Exception as error:
            self.batch, self.raised = None, Raised(error)
        self.is_done = True


class PendingBatch:
    is_done = False
    #: Nobody waits for it any more.
    is_abandoned = False
    status = EMPTY
    batch: Any = None
    #: None unless it has a batch.
    samples: int | None = None
    raised: Raised | None = None
    #: The error is not that of this batch alone, so the pass cannot go on after it.
    is_fatal = False
    #: Set once an attempt at it has failed.
    recovery: Recovery | None = None
    #: Its worker's, after it.
    worker_state: WorkerState | None = None

    def __init__(self, task: Task, worker: int, with_candidates: Callable[[Task], Task]) -> None:
        self.task = task
        self.worker = worker
        self._with_candidates = with_candidates

    def fail(self, raised: Raised | None, is_fatal: bool = True) -> None:
        self.raised, self.is_fatal, self.is_done = raised, is_fatal, True
        if self.recovery:
            self.recovery.end_trial()

    def task_with_candidates(self) -> Task:
        return self._with_candidates(self.task)


class WorkerQueue:
    """The batches that one worker owes, oldest first, and what its successor would need to go on with them.

    `is_tracked`: whether the worker's changes to the dataset show in the trainer, as they do with num_workers=0.
    """

    def __init__(self, name: str, source: Source, is_tracked: bool = False) -> None:
        #: What messages call the worker.
        self.name = name
        self.pending: collections.deque[PendingBatch] = collections.deque()
        self._source = source
        self._dataset = lambda: source.dataset if is_tracked else None
        #: As of the last batch that is done: the worker's Snapshot, and its source's state.
        self._snapshot: Any = None
        self._state: IteratorState | None = None
        #: Of an iterable: the epoch of the latest pass, and its books.
        self._pass: tuple[int, Journal] | None = None
        self._served: collections.deque[Any] = collections.deque(maxlen=32)
        #: Whether the pass comes from a loader's state and has yet to give a batch, and whether it may start over.
        self._is_restored = self._may_start_over = False

    def finish(self, outcome: Returned | Raised) -> None:
        """For the oldest batch."""
        journal, pending = self.journal, self.pending.popleft()
        if isinstance(outcome, Returned):
            pending.status, loaded = outcome.value
            pending.batch, pending.samples = loaded or (None, None)
            pending.is_done = type(pending.batch) is not Parcel
        else:
            pending.fail(outcome, is_fatal=False)
        self._served.append(pending.task.indices)
        if outcome.changes:
            snapshot, self._state = outcome.changes
            self._snapshot = self._snapshot if snapshot is None else snapshot
            if journal and self._state:
                journal.add(self._state.records, self._snapshot)
        self._is_restored = False
        if self._state and self._state.has_ended:
            pending.worker_state = WorkerState(self._snapshot, has_ended=True)
        else:
            pending.worker_state = WorkerState(self._snapshot, journal.position() if journal else None)

    def between_passes(self) -> WorkerState:
        return WorkerState(self._snapshot)

    def restore(self, state: WorkerState, batch_size: int, may_start_over: bool) -> None:
        """For the first pass, before its first task."""
        self._snapshot = state.snapshot
        if state.has_ended:
            self._state = IteratorState(0, has_ended=True)
        elif state.stream:
            self._is_restored, self._may_start_over = True, may_start_over
            self._pass = 0, self._new_journal(batch_size)
            self._pass[1].go_to(state.stream)

    def fail_all(self, raised: Raised) -> None:
        """The first of them to be delivered raises the error, and ends the pass."""
        for pending in self.pending:
            pending.fail(raised)
        self.pending.clear()

    def drop_abandoned(self) -> None:
        while self.pending and self.pending[0].is_abandoned:
            self.pending.popleft().fail(None, is_fatal=False)

    @property
    def journal(self) -> Journal | None:
        """Of the pass over an iterable that the oldest batch belongs to, unless that has ended."""
        if not (self._source.is_iterable and self.pending):
            return None
        task = self.pending[0].task
        if self._pass is None or self._pass[0] != task.epoch:
            self._pass = task.epoch, self._new_journal(self._source.size_of(task))
        return None if self._state and self._state.epoch == task.epoch and self._state.has_ended else self._pass[1]

    def for_successor(self) -> tuple[Any, IteratorState | None]:
        """The Snapshot that a new process restores, and the state that its source is given."""
        if (journal := self.journal) and (replay := journal.replay()):
            return journal.snapshot, IteratorState(self.pending[0].task.epoch, False, replay=replay)
        return self._snapshot, self._state and self._state._replace(records=())

    def why_not_resumable(self) -> str | None:
        reason = journal.why_not_resumable() if (journal := self.journal) else None
        if reason and self._is_restored and self._may_start_over:
            message = f"isolate: the iterable starts again from its beginning in {self.name}, since {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            self._is_restored, self._pass, reason = False, None, None
        return reason

    @property
    def why_replaced(self) -> str:
        return f"{self.name} {'is to go on from the loaded state' if self._is_restored else 'must be replaced'}"

    def note_new_process(self) -> None:
        self._served.clear()

    def locate(self, attempt: Attempt) -> Attempt:
        """Adds to a death in the oldest batch where in the batch it was, as the process's progress counters say."""
        death, task = attempt.outcome, self.pending[0].task
        if attempt.stage or not isinstance(death, Died):
            return attempt
        stage, position = death.progress[STAGE] if death.began else None, death.progress[POSITION]
        attempt = attempt._replace(stage="collate_fn" if stage == COLLATE else "iteration")
        if stage not in (SAMPLE, BATCH_OF_SAMPLES) or task.per_sample or not isinstance(task.indices, list):
            return attempt
        position = position if 0 <= position < len(task.indices) else -1
        recent = [index for batch in self._served for index in batch] + task.indices[: max(position, 0)]
        was_cold = attempt.was_cold and position <= 0
        return attempt._replace(position=position, recent=recent[-HISTORY:], was_cold=was_cold)

    def _new_journal(self, size: int) -> Journal:
        return Journal(size, bool(self._source.options.retries), self._dataset, self._snapshot)
