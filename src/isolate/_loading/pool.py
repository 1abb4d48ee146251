"""The trainer's side of a loader: it hands batches to workers, and acts on each attempt that comes back."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection

from isolate._errors import SandboxError
from isolate._loading.pending import PendingBatch, WorkerQueue
from isolate._loading.source import RETIRED, Source
from isolate._loading.tracked_slot import TrackedSlot
from isolate._loading.worker_processes import WorkerProcesses
from isolate._loading.worker_slot import WorkerSlot
from isolate._options import Options
from isolate._process.exiting import StoppedWhenFreed
from isolate._process.outcomes import Died, Raised, Returned
from isolate._state.targets import target_for
from isolate._supervise.bad_samples import BadSamples, Case
from isolate._supervise.journal import Journal
from isolate._supervise.recovery import Recovery, Split
from isolate._supervise.retry import Attempt, is_blameless
from isolate._supervise.subsets import parts_of
from isolate._supervise.trials import note_raises_anyway

#: Where one worker's batches are loaded. Its poll() sends what is queued, to a new process if need be, and returns
#: what has come of the oldest batch, if anything has. After its stop(), the queued batches go to a new process.
Slot = WorkerSlot | TrackedSlot


class Pool(StoppedWhenFreed):
    """A batch that dies among its samples is loaded again per sample, where `on_crash` applies as under the decorator.
    After a death anywhere else, the RetryPolicy applies to the whole worker.
    """

    def __init__(self, source: Source, workers: WorkerProcesses | TrackedSlot) -> None:
        self._owner = os.getpid()
        self._workers = workers
        self._source = source
        self._start_method = workers.start_method
        self.size = len(workers.slots)
        #: Counts the batches that are done.
        self.answers = 0
        self._has_left_exception: set[Slot] = set()

    def submit(self, pending: PendingBatch) -> None:
        slot = self._workers.slots[pending.worker]
        slot.queue.pending.append(pending)
        self._advance(slot)

    def owed_by(self, worker: int) -> Collection[PendingBatch]:
        return self._workers.slots[worker].queue.pending

    def wait(self) -> None:
        """Takes in what the workers have sent, waiting a moment at most."""
        for slot in self._workers.wait():
            self._advance(slot)

    def stop_worker(self, slot: Slot) -> None:
        """If the pass goes on, another process takes over."""
        slot.stop()

    def close(self) -> None:
        if self._owner == os.getpid():
            for slot in self._workers.slots:
                slot.queue.fail_all(Raised(SandboxError("the loader's workers have been stopped")))
            self._workers.close()

    def _advance(self, slot: Slot) -> None:
        queue = slot.queue
        try:
            while queue.pending:
                if not slot.is_running:
                    if reason := queue.why_not_resumable():
                        queue.fail_all(_not_resumed(queue, reason))
                        return
                    queue.note_new_process()
                    self._start_method.catch_up()
                if (result := slot.poll()) is None:
                    return
                if isinstance(result, Returned):
                    self._on_returned(slot, result)
                else:
                    self._on_failed(slot, queue.locate(result))
        except BaseException as error:  # such as Ctrl-C, which may have come between two steps
            queue.fail_all(Raised(SandboxError(f"the loader was interrupted by {type(error).__name__}")))
            slot.stop()
            raise

    def _on_returned(self, slot: Slot, returned: Returned) -> None:
        if returned.value[0] == RETIRED:
            assert isinstance(slot, WorkerSlot)
            slot.retire()
            return
        pending = slot.queue.pending[0]
        slot.queue.finish(returned)
        self.answers += 1
        if pending.recovery:
            pending.recovery.after_success(slot.is_fresh, slot.losses)
        # Loading per sample may have shown that the dataset needs a fresh interpreter.
        if pending.task.per_sample and not slot.is_fresh and self._start_method.catch_up():
            slot.stop()
        elif isinstance(slot, WorkerSlot) and slot.has_just_gone_fresh():
            for other in self._workers.slots:
                other.follow_to_fresh()

    def _on_failed(self, slot: Slot, attempt: Attempt) -> None:
        queue = slot.queue
        pending = queue.pending[0]
        if attempt.has_died and pending.is_abandoned:
            queue.drop_abandoned()
            return
        if attempt.is_caught:
            self._on_caught(slot, attempt)
            return
        if (journal := queue.journal) and journal.rules_out(attempt):
            slot.abandon_replay()
            return
        if pending.recovery and journal:  # Another process would have as much to make again, and no more memory.
            attempt = attempt._replace(was_alone=True)
        if pending.recovery is None:
            describe = functools.partial(_case_for, self._source, queue.name, pending.task.indices, journal, attempt)
            pending.recovery = Recovery(
                self._source.options,
                self._start_method,
                self._bad_samples,
                describe,
                True,
                isinstance(slot, TrackedSlot),
                self._source.is_iterable,
            )
        ending = pending.recovery.after_failure(attempt, queue.why_not_resumable())
        if isinstance(ending, Raised):
            if slot.ends_pass(attempt):
                queue.fail_all(ending)
            else:
                queue.finish(ending)
                self.answers += 1
            return
        slot.stop()
        if isinstance(ending, Split) and isinstance(death := attempt.outcome, Died):
            lost = attempt._replace(outcome=death._replace(thread_error=None))  # An exception may not pickle.
            pending.task, pending.recovery = pending.task._replace(per_sample=True, lost=lost), None
        elif not self._source.is_iterable and _may_be_heap_damage(attempt):
            pending.task = pending.task._replace(per_sample=True)

    def _on_caught(self, slot: Slot, attempt: Attempt) -> None:
        """A worker deals with what `catch=` names by itself, unless a trial comes first. That has now not helped.

        Without workers, it is from `__getitems__`, whose samples must be tried alone.
        """
        pending = slot.queue.pending[0]
        if isinstance(slot, TrackedSlot) or slot in self._has_left_exception:  # The worker may not see the run's log.
            pending.task = pending.task._replace(per_sample=True)
        if isinstance(slot, WorkerSlot):
            note_raises_anyway(self._start_method.family, attempt.is_fresh)
            self._has_left_exception.add(slot)
            slot.stop()

    @functools.cached_property
    def _bad_samples(self) -> BadSamples:
        """For the failures that belong to no sample."""
        options = Options(report_dir=self._source.options.report_dir)
        return BadSamples(options, target_for(parts_of(self._source.dataset)[0]), is_dataset=True)


def _not_resumed(queue: WorkerQueue, reason: str) -> Raised:
    recovery = queue.pending[0].recovery
    ending = recovery and recovery.give_up(reason)
    return ending if isinstance(ending, Raised) else Raised(SandboxError(f"{queue.why_replaced}, but {reason}"))


def _may_be_heap_damage(attempt: Attempt) -> bool:
    """A worker that dies after its samples, as in collate_fn, may die of what one of them has done."""
    is_after_samples = attempt.has_died and attempt.position is None and not attempt.is_in_start_up
    return is_after_samples and not (attempt.shared or is_blameless(attempt.incident))


def _case_for(source: Source, worker: str, indices: object, journal: Journal | None, attempt: Attempt) -> Case:
    where = f"it was in {worker}"
    if not (source.is_iterable or attempt.is_in_start_up):
        where += f", with the batch {indices!r:.200}"
    elif journal and journal.steps:
        where += f", which had given {journal.steps} batch{'es' * (journal.steps != 1)}"
    return Case(type(parts_of(source.dataset)[0]).__name__, stage=attempt.stage or "iteration", remarks=[where])
