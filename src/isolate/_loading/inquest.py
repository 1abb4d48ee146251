"""Decides what follows when a worker has died or hung.

A batch in which a sample killed its worker is loaded again with each sample in a further sandbox, where the ladder and
`on_crash` work as they do for the decorator. A death anywhere else climbs the ladder here, with whole workers.
"""

from __future__ import annotations

from isolate._diagnosis.failure import Incident
from isolate._diagnosis.text import plain
from isolate._errors import SandboxError
from isolate._loading.footing import Footing
from isolate._loading.pending import PendingBatch
from isolate._loading.source import BATCH_OF_SAMPLES, COLLATE, INIT, SAMPLE, SETUP, Job, why_not_resumable
from isolate._loading.tasks import Mishap
from isolate._loading.worker_slot import WorkerSlot
from isolate._process.protocol import POSITION, STAGE
from isolate._process.sandbox import Died
from isolate._supervise.bad_samples import Case
from isolate._supervise.retry import Climb, is_blameless, is_fork_error


class Inquest:
    def __init__(self, job: Job, footing: Footing) -> None:
        self._job = job
        self._footing = footing

    def after_death(self, post: WorkerSlot, death: Died) -> BaseException | None:
        """Readies the post's tickets for a successor, or returns the error that ends the pass."""
        sandbox, job, incident = post.sandbox, self._job, death.incident
        assert sandbox
        if post.tickets and post.tickets[0].is_abandoned:
            while post.tickets and post.tickets[0].is_abandoned:
                post.tickets.popleft().is_done = True
            return None
        if death.thread_error and incident.cause in ("deadlock", "timeout") and not is_fork_error(death.thread_error):
            return death.thread_error
        stage = self._stage(post, death)
        epoch = post.tickets[0].task.epoch if post.tickets else post.place.epoch if post.place else 0
        if reason := why_not_resumable(post.place, epoch):
            post.loss = self._footing.judge.record_bad(self._case([(incident, sandbox.is_fresh)], stage, post, reason))
        if reason or not post.tickets:
            return None
        if stage == "start" and sandbox.is_fresh and incident.cause == "exit":
            python = job.options.python or "a fresh interpreter"
            refusal = SandboxError(plain(f"{python} cannot serve as a worker: {'; '.join(incident.output[-1:])}", 2000))
            return None if self._footing.fall_back(refusal) else refusal
        ticket, progress = post.tickets[0], sandbox.last_progress
        in_sample = post.is_started and death.began and progress[STAGE] in (SAMPLE, BATCH_OF_SAMPLES)
        if not in_sample or job.is_iterable or ticket.task.per_sample or is_blameless(incident):
            return self._climb(post, ticket, death, stage)
        if sandbox.is_fresh or not self._footing.has_needed_fresh():  # Else the cause is known, and so is the cure.
            indices = ticket.task.indices
            position = progress[POSITION] if 0 <= progress[POSITION] < len(indices) else -1
            recent = [index for batch in post.served for index in batch] + indices[: max(position, 0)]
            ticket.take_care(mishap=Mishap(position, incident, sandbox.is_fresh, recent[-1024:]))
        return None

    def after_success(self, post: WorkerSlot, ticket: PendingBatch) -> None:
        """For a ticket that had cost a worker."""
        assert post.sandbox
        if ticket.tries_fresh and post.sandbox.is_fresh:
            self._footing.end_trial(has_helped=True)
        elif ticket.climb and not ticket.error:
            incidents = ticket.climb.incidents or [(ticket.climb.blameless[0], post.sandbox.is_fresh)]
            self._footing.judge.record_transient(self._case(incidents, ticket.stage, post, ticket=ticket))

    def _climb(self, post: WorkerSlot, ticket: PendingBatch, death: Died, stage: str) -> BaseException | None:
        assert post.sandbox
        job, footing, incident, was_fresh = self._job, self._footing, death.incident, post.sandbox.is_fresh
        ticket.climb = climb = ticket.climb or Climb(job.options.retries, True, lambda site: not footing.may_change)
        ticket.stage = ticket.stage or stage
        step = climb.after(death, was_fresh, was_alone=not post.served)
        if step == "fresh":
            ticket.tries_fresh = True
            footing.try_fresh(f"it ended by {incident.signal or incident.cause} during {stage}")
        if step is not None:
            if post.is_started and not (job.is_iterable or is_blameless(incident)):
                ticket.take_care()  # A sample may have damaged the heap.
            return None
        if not climb.incidents or climb.incidents[-1][0] is not incident:
            climb.incidents.append((incident, was_fresh))
        footing.end_trial(has_helped=False)
        error = footing.judge.record_bad(self._case(climb.incidents, stage, post, ticket=ticket))
        if job.is_iterable or not post.is_started:
            return error
        post.tickets.popleft().fail(error)
        return None

    def _stage(self, post: WorkerSlot, death: Died) -> str:
        assert post.sandbox
        stage = post.sandbox.last_progress[STAGE]
        if not post.is_started:
            return {SETUP: "setup", INIT: "worker_init_fn"}.get(stage, "start")
        return "collate_fn" if stage == COLLATE and death.began else "iteration"

    def _case(
        self,
        incidents: list[tuple[Incident, bool]],
        stage: str,
        post: WorkerSlot,
        *remarks: str,
        ticket: PendingBatch | None = None,
    ) -> Case:
        where = f"it was in worker {post.number}"
        if ticket and not self._job.is_iterable and stage in ("collate_fn", "iteration"):
            where += f", with the batch {ticket.task.indices!r:.200}"
        target = type(self._footing.judge.dataset).__name__
        return Case(target, None, incidents, stage, (), [where, *remarks, *self._footing.remarks])
