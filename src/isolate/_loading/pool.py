"""The trainer's side: hands tasks to workers, takes in their batches, and replaces those that are lost."""

from __future__ import annotations

import os
import select
import time
from collections.abc import Callable
from typing import Any

from isolate import _torch_internals
from isolate._errors import SandboxError
from isolate._loading.footing import Footing
from isolate._loading.inquest import Inquest
from isolate._loading.pending import PendingBatch
from isolate._loading.source import RETIRED, Job, why_not_resumable
from isolate._loading.worker import Start
from isolate._loading.worker_slot import WorkerSlot
from isolate._process import exceptions
from isolate._process.child import reap_the_dying
from isolate._process.protocol import RETURNED, UNREADABLE
from isolate._process.sandbox import Died, Reply
from isolate._process.watchdog import TICK
from isolate._supervise.retry import is_fork_error
from isolate._transport.channel import Unreadable

#: How long workers get to finish the batch that they are in, when nobody wants it any more.
_GRACE_SECONDS = 1.0
#: How long a worker that is in no batch gets to flush its files.
_LEAVING_SECONDS = 5.0


class _Unwanted(Exception):
    """The worker lives, but another must take its place. `error` ends the pass instead."""

    def __init__(self, error: BaseException | None = None, grace: float = 0.0) -> None:
        self.error = error
        self.grace = grace


class Pool:
    def __init__(self, job: Job, count: int, seed: int) -> None:
        self._owner = os.getpid()
        self._job = job
        modes = _torch_internals.mode_reader()()
        self.posts = [WorkerSlot(job, Start(number, count, seed, modes)) for number in range(count)]
        #: Counts the tasks that workers have answered.
        self.answers = 0
        self._footing = Footing(job)
        self._inquest = Inquest(job, self._footing)
        self._poller: Any = None
        self._by_descriptor: dict[int, WorkerSlot] = {}
        self._checked = time.monotonic()

    def __del__(self) -> None:
        self.close()

    def start(self) -> None:
        """Otherwise each worker starts with its first task."""
        for post in self.posts:
            self._guard(post, self._start, post)

    def submit(self, ticket: PendingBatch) -> None:
        post = self.posts[ticket.worker]
        post.tickets.append(ticket)
        if post.sandbox:
            self._guard(post, post.send, tuple(ticket.task))
        else:
            self._guard(post, self._start, post)

    def wait(self) -> None:
        """Takes in what the workers have sent, waiting a moment at most."""
        if self._poller is None:
            self._by_descriptor = {post.sandbox.channel.descriptor: post for post in self.posts if post.sandbox}
            self._poller = select.poll()
            for descriptor in self._by_descriptor:
                self._poller.register(descriptor, select.POLLIN)
        for post in [self._by_descriptor[descriptor] for descriptor, _ in self._poller.poll(TICK * 1000)]:
            self._guard(post, post.read)
        if (now := time.monotonic()) - self._checked >= TICK:
            self._checked = now
            for post in self.posts:
                self._guard(post, post.check)

    def close(self) -> None:
        if self._owner != os.getpid():
            return
        deadline = time.monotonic() + _GRACE_SECONDS
        for post in self.posts:
            if post.sandbox:
                post.sandbox.hang_up()
        for post in self.posts:
            self._dismiss(post, SandboxError("the loader's workers have been stopped"), deadline - time.monotonic())
        reap_the_dying()

    def _guard(self, post: WorkerSlot, action: Callable[..., None], *args: Any) -> None:
        """Does something with a worker, takes in its replies, and replaces it for as long as that is needed."""
        try:
            while self._is_lost(post, action, args) and post.tickets:
                action, args = self._start, (post,)
        except BaseException as error:  # such as Ctrl-C, which may have come between two steps
            self._dismiss(post, SandboxError(f"the loader was interrupted by {type(error).__name__}"))
            raise

    def _is_lost(self, post: WorkerSlot, action: Callable[..., None], args: tuple[Any, ...]) -> bool:
        grace = 0.0
        try:
            try:
                action(*args)
            finally:  # What it had sent before it was lost still counts.
                while post.replies:
                    self._on_reply(post, post.replies.popleft())
            return False
        except Died as death:
            error = self._inquest.after_death(post, death)
        except Unreadable as cause:
            error = SandboxError(f"a batch cannot be unpickled in the trainer: {cause}")
            if not self._job.is_iterable:  # An iterable's place is lost with the batch.
                post.tickets.popleft().fail(error)
                error = None
        except _Unwanted as unwanted:
            error, grace = unwanted.error, unwanted.grace
        self._dismiss(post, error, grace)
        return True

    def _start(self, post: WorkerSlot) -> None:
        self._poller = None
        loss, post.loss = post.loss, None
        if post.tickets and (reason := why_not_resumable(post.place, post.tickets[0].task.epoch)):
            raise _Unwanted(loss or SandboxError(f"worker {post.number} must be replaced, but {reason}"))
        is_fresh = self._footing.is_fresh()
        try:
            post.start(is_fresh)
        except SandboxError as refusal:
            raise _Unwanted(None if is_fresh and self._footing.fall_back(refusal) else refusal) from None

    def _on_reply(self, post: WorkerSlot, reply: Reply) -> None:
        sandbox, footing = post.sandbox, self._footing
        assert sandbox
        status, value, changes = reply
        error = None if status == RETURNED else _error_in(status, value)
        if error and not sandbox.is_fresh and footing.may_change and is_fork_error(error):
            footing.try_fresh(f"it raised {type(error).__name__}: {error}")
            if post.tickets:
                post.tickets[0].tries_fresh = True
            raise _Unwanted
        if not post.is_started:
            post.is_started = True
            if error:
                raise _Unwanted(None if sandbox.is_fresh and footing.fall_back(error) else error)
            return
        if not error and value[0] == RETIRED:
            raise _Unwanted(grace=_LEAVING_SECONDS)
        ticket = post.tickets.popleft()
        self.answers += 1
        if changes:
            post.state = post.state if changes[0] is None else changes[0]
            post.place = changes[1]
        if error:
            ticket.fail(error)
        else:
            ticket.is_done = True
            ticket.outcome, ticket.batch = value
        post.served.append(ticket.task.indices)
        if ticket.climb or ticket.tries_fresh:
            self._inquest.after_success(post, ticket)
        if ticket.task.per_sample and not sandbox.is_fresh and footing.has_needed_fresh():
            raise _Unwanted

    def _dismiss(self, post: WorkerSlot, error: BaseException | None, grace: float = 0.0) -> None:
        """Stops the post's process. With an error, its tasks are given up too."""
        self._poller = None
        try:
            post.stop(grace)
        finally:
            while error and post.tickets:
                post.tickets.popleft().fail(error, is_fatal=True)


def _error_in(status: int, value: Any) -> BaseException:
    if status == UNREADABLE:
        return SandboxError(f"a worker cannot unpickle its indices: {value}")
    error = exceptions.unpack(value)
    if isinstance(error, SandboxError) and error.failure:  # The report says it all.
        error.__cause__ = None
    return error
