"""The trainer's side: hands tasks to workers, and replaces a worker that dies or hangs.

A batch in which a sample killed its worker is loaded again with each sample in a further sandbox, where the ladder and
`on_crash` work as they do for the decorator. A death anywhere else climbs the ladder here, with whole workers.
"""

from __future__ import annotations

import logging
import os
import select
import time
from collections.abc import Callable
from typing import Any

from isolate.broker import exceptions
from isolate.broker.ladder import Climb, is_blameless, is_fork_error
from isolate.broker.protocol import POSITION, RETURNED, STAGE, UNREADABLE
from isolate.broker.sandbox import Died, Reply
from isolate.broker.vigil import TICK
from isolate.data import torch_internals
from isolate.data.judge import Case, Judge
from isolate.data.ledger import ledger
from isolate.data.loading.job import BATCH, BATCH_OF_SAMPLES, COLLATE, INIT, SAMPLE, SETUP, Job, Task
from isolate.data.loading.parts import parts_of
from isolate.data.loading.post import Post
from isolate.data.loading.samples import Mishap
from isolate.data.loading.ticket import Ticket
from isolate.data.loading.worker import Start
from isolate.data.options import Options
from isolate.data.residents import resident_for
from isolate.diagnosis.errors import SandboxError
from isolate.diagnosis.text import plain
from isolate.transport.channel import Unreadable

#: How long workers get to finish the batch that they are in, when nobody wants it any more.
_GRACE_SECONDS = 1.0


class Pool:
    def __init__(self, job: Job, count: int, seed: int) -> None:
        self._owner = os.getpid()
        self._job = job
        modes = torch_internals.mode_reader()()
        self.posts = [Post(job, Start(number, count, seed, modes, None, None)) for number in range(count)]
        options, parts = job.options, parts_of(job.dataset)
        judges = [Judge(Options(report_dir=options.report_dir), resident_for(part), is_dataset=True) for part in parts]
        self._judge, self._families = judges[0], {judge.family for judge in judges}
        self._may_fork = options.start == "auto" and not options.starts_fresh
        self._is_fresh = options.starts_fresh or self._has_needed_fresh()
        #: Why the workers have gone fresh, until that has proved to help.
        self._on_trial: str | None = None
        self._remarks: list[str] = []
        self._poller: Any = None
        self._by_descriptor: dict[int, Post] = {}
        self._checked = time.monotonic()

    def __del__(self) -> None:
        self.close()

    def submit(self, task: Task, worker: int) -> Ticket:
        post, ticket = self.posts[worker], Ticket(task, worker)
        post.tickets.append(ticket)
        if post.sandbox and not post.is_retiring:
            self._guard(post, post.send, tuple(task))
        elif not post.sandbox:
            self._guard(post, self._start, post)
        return ticket

    def wait(self) -> None:
        """Takes in what the workers have sent, waiting a moment at most."""
        if self._poller is None:
            self._by_descriptor = {post.sandbox.channel.descriptor: post for post in self.posts if post.sandbox}
            self._poller = select.poll()
            for descriptor in self._by_descriptor:
                self._poller.register(descriptor, select.POLLIN)
        for post in [self._by_descriptor[descriptor] for descriptor, _ in self._poller.poll(TICK * 1000)]:
            self._guard(post, self._read, post)
        if (now := time.monotonic()) - self._checked >= TICK:
            self._checked = now
            for post in self.posts:
                self._guard(post, post.check)

    def close(self) -> None:
        if self._owner != os.getpid():
            return
        deadline = time.monotonic() + _GRACE_SECONDS
        sandboxes = [post.sandbox for post in self.posts if post.sandbox]
        for sandbox in sandboxes:
            sandbox.hang_up()
        for post in self.posts:
            if post.sandbox:
                post.sandbox.stop(grace=deadline - time.monotonic())
            self._dismiss(post, SandboxError("the loader's workers have been stopped"))

    def _guard(self, post: Post, action: Callable[..., None], *args: Any) -> None:
        """Does something with a worker, and deals with whatever comes of it."""
        while True:
            try:
                action(*args)
                while post.backlog:
                    self._on_reply(post, post.backlog.popleft())
                return
            except Died as death:
                while post.backlog and post.tickets:
                    self._record(post, post.backlog.popleft())
                self._on_death(post, death)
            except Unreadable as error:
                post.tickets.popleft().fail(SandboxError(f"a batch cannot be unpickled in the trainer: {error}"))
            except BaseException as error:  # such as Ctrl-C, which may have come between two steps
                self._dismiss(post, SandboxError(f"the loader was interrupted by {type(error).__name__}"))
                raise
            action, args = self._start, (post,)

    def _start(self, post: Post) -> None:
        self._poller = None
        post.stop()
        if not post.tickets:
            return
        self._is_fresh = self._is_fresh or self._has_needed_fresh()
        try:
            post.start(self._is_fresh)
        except SandboxError as refusal:
            if not self._fall_back(post, refusal):
                self._dismiss(post, refusal)

    def _read(self, post: Post) -> None:
        if post.sandbox and (reply := post.sandbox.read()):
            self._on_reply(post, reply)

    def _on_reply(self, post: Post, reply: Reply) -> None:
        sandbox = post.sandbox
        assert sandbox
        status, value, _ = reply
        error = None if status == RETURNED else _error_in(status, value)
        if error and not sandbox.is_fresh and self._may_fork and is_fork_error(error):
            self._go_fresh(f"it raised {type(error).__name__}: {error}")
            self._start(post)
        elif not post.is_started:
            post.is_started = True
            if error and not (sandbox.is_fresh and self._fall_back(post, error)):
                self._dismiss(post, error)
        elif not post.is_retiring:
            ticket = self._record(post, reply)
            post.is_retiring = sandbox.worn_out
            if ticket.task.careful and not sandbox.is_fresh and self._has_needed_fresh():
                self._start(post)
        if post.is_retiring and sandbox.sent == sandbox.answered:
            self._start(post)

    def _record(self, post: Post, reply: Reply) -> Ticket:
        status, value, changes = reply
        ticket = post.tickets.popleft()
        if changes:
            post.state = post.state if changes[0] is None else changes[0]
            post.position = changes[1]
        if status == RETURNED:
            ticket.is_done = True
            ticket.outcome, ticket.batch = value
            post.given += ticket.outcome == BATCH
        else:
            ticket.fail(_error_in(status, value))
        post.served.append(ticket.task.indices)
        if self._on_trial and post.sandbox and post.sandbox.is_fresh and ticket.climb is not None:
            self._stay_fresh()
        elif ticket.climb and ticket.climb.incidents and status == RETURNED:
            self._judge.acquit(
                self._case(ticket.climb, "collate_fn" if not self._job.is_iterable else "iteration", post)
            )
        return ticket

    def _on_death(self, post: Post, death: Died) -> None:
        sandbox, job, incident = post.sandbox, self._job, death.incident
        assert sandbox
        while post.tickets and post.tickets[0].is_abandoned:
            post.tickets.popleft().is_done = True
            death.began = False
        if not post.tickets or post.is_retiring:
            return
        ticket, progress = post.tickets[0], sandbox.last_progress
        task = ticket.task
        if death.thread_error and incident.cause in ("deadlock", "timeout") and not is_fork_error(death.thread_error):
            return self._dismiss(post, death.thread_error)
        in_sample = post.is_started and death.began and progress[STAGE] in (SAMPLE, BATCH_OF_SAMPLES)
        if in_sample and not (job.is_iterable or task.careful or is_blameless(incident)):
            position = progress[POSITION] if 0 <= progress[POSITION] < len(task.indices) else -1
            recent = [index for batch in post.served for index in batch] + task.indices[: max(position, 0)]
            ticket.task = task._replace(careful=True, mishap=Mishap(position, incident, recent[-1024:]))
            return None
        stage = self._stage(post, progress[STAGE])
        if stage == "start" and sandbox.is_fresh and incident.cause == "exit":
            python = job.options.python or "a fresh interpreter"
            refusal = SandboxError(plain(f"{python} cannot serve as a worker: {'; '.join(incident.output[-1:])}", 2000))
            return None if self._fall_back(post, refusal, restart=False) else self._dismiss(post, refusal)
        climb = ticket.climb = ticket.climb or Climb(job.options.retries, True, lambda site: not self._may_fork)
        step = climb.after(death, sandbox.is_fresh, was_alone=not post.served)
        remarks = []
        if job.is_iterable and post.given and post.position is None:
            step = None
            remarks.append(
                f"it had given {post.given} batches, and has no state_dict() and load_state_dict() to resume by"
            )
        if step == "fresh":
            self._go_fresh(f"it ended by {incident.signal or incident.cause} during {stage}")
        elif step is None:
            if not climb.incidents or climb.incidents[-1][0] is not incident:
                climb.incidents.append((incident, sandbox.is_fresh))
            self._on_trial, self._is_fresh = None, self._is_fresh and not self._on_trial
            error = self._judge.convict(self._case(climb, stage, post, *remarks))
            if stage != "collate_fn":
                return self._dismiss(post, error)
            post.tickets.popleft().fail(error)
        if not (job.is_iterable or is_blameless(incident)) and post.is_started:  # A sample may have damaged the heap.
            ticket.task = task._replace(careful=True)
        return None

    def _stage(self, post: Post, stage: int) -> str:
        if not post.is_started:
            return {SETUP: "setup", INIT: "worker_init_fn"}.get(stage, "start")
        return "collate_fn" if stage == COLLATE else "iteration"

    def _case(self, climb: Climb, stage: str, post: Post, *remarks: str) -> Case:
        indices = post.tickets[0].task.indices if post.tickets and stage == "collate_fn" else None
        where = f"it was in worker {post.number}" + (
            f", with the batch {indices!r:.200}" if isinstance(indices, list) else ""
        )
        target = type(self._judge.dataset).__name__
        return Case(target, None, climb.incidents, stage, (), [where, *remarks, *self._remarks])

    def _has_needed_fresh(self) -> bool:
        return self._may_fork and any(ledger().knows("fresh", family) for family in self._families)

    def _go_fresh(self, reason: str) -> None:
        if not self._is_fresh:
            self._is_fresh, self._on_trial = True, reason

    def _stay_fresh(self) -> None:
        reason, self._on_trial = self._on_trial, None
        if ledger().learn("fresh", self._judge.family):
            logging.getLogger("isolate").warning(
                "isolate: a forked worker could not load %s: %s. It works in a fresh interpreter, which serves from "
                'now on. start="fresh" goes there at once.',
                type(self._judge.dataset).__name__,
                plain(str(reason)),
            )

    def _fall_back(self, post: Post, error: BaseException, restart: bool = True) -> bool:
        """A fresh worker cannot be had. If that was only the ladder's idea, forks go on, and fail in their own way."""
        if not (self._is_fresh and self._may_fork):
            return False
        self._remarks.append(f"a fresh interpreter could not be tried: {error}")
        self._is_fresh = self._may_fork = False
        self._on_trial = None
        if restart:
            self._start(post)
        return True

    def _dismiss(self, post: Post, error: BaseException) -> None:
        self._poller = None
        post.stop()
        while post.tickets:
            post.tickets.popleft().fail(error)


def _error_in(status: int, value: Any) -> BaseException:
    if status == UNREADABLE:
        return SandboxError(f"a worker cannot unpickle its indices: {value}")
    error = exceptions.unpack(value)
    if isinstance(error, SandboxError) and error.failure:  # The report says it all.
        error.__cause__ = None
    return error
