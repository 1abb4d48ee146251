"""A DataLoader with num_workers=0. Its sandbox shares the trainer's generators and state, as a decorator's does."""

from __future__ import annotations

import collections
import dataclasses
import functools
import os
import pickle
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import default_collate, default_convert

from isolate._calls.bound_call import BoundCall
from isolate._calls.function import Sandboxed, unwrap
from isolate._calls.streams import drop_idle
from isolate._errors import SandboxError
from isolate._loading.footing import Footing
from isolate._loading.indexed_source import LoaderJob, MapJob
from isolate._loading.iterable_source import IterableJob
from isolate._loading.parts import parts_of, self_protected, set_up
from isolate._loading.sample_loader import Samples
from isolate._loading.source import BATCH, COLLATE, SAMPLE, IteratorState, why_not_resumable
from isolate._loading.tasks import Mishap, Task, Tasks, in_form
from isolate._options import Options
from isolate._process import exceptions, server
from isolate._process.protocol import POSITION, STAGE
from isolate._process.sandbox import Died
from isolate._state.targets import target_for
from isolate._supervise.bad_samples import Case
from isolate._supervise.call_handler import CALL
from isolate._supervise.recovery import Recovery
from isolate._supervise.retry import is_fork_error
from isolate._supervise.slot import Raised
from isolate._transport.codec import Encoder, Side


def _options_for_batches(job: LoaderJob) -> Options:
    setup = job.options.setup
    if setup and unwrap(job.dataset) is not parts_of(job.dataset)[0]:
        setup = functools.partial(set_up, setup)
    return dataclasses.replace(job.options, on_crash="raise", avoid=None, describe=None, setup=setup)


def _served_alone(function: Any, job: LoaderJob, options: Options, name: str) -> Sandboxed:
    """No shared sandbox takes it in: that would hold the job, and so keep the dataset and itself alive."""
    sandboxed = Sandboxed(functools.partial(function, job), options, name)
    target_for(sandboxed).kinds.clear()
    return sandboxed


class MapBatches:
    """It lasts as long as its loader, and so do the sandbox and the caches in it."""

    def __init__(self, job: MapJob) -> None:
        self.process = os.getpid()
        self.job = job
        self._samples = Samples(job, job.options, None)
        self._footing = Footing(job)
        self._function = _served_alone(_load_whole, job, _options_for_batches(job), "collate_fn")
        self._served: collections.deque[list[Any]] = collections.deque(maxlen=32)
        # A batch is one call, unless each sample must be timed, may run only once, or has a sandbox of its own.
        is_watched = not job.in_one_call and (job.options.timeout or not job.options.retries)
        self._goes_together = not (is_watched or self_protected(job.dataset))

    def open(self, tasks: Tasks) -> Iterator[Any]:
        self.job.shard(0, 1)
        return _Found(self, tasks)

    def load(self, task: Task, tasks: Tasks) -> Any:
        """The batch, or NotImplemented if all its samples were dropped."""
        if self._goes_together and not self._samples.has_known_bad(task.indices):
            batch, mishap = self._load_together(task)
            if batch is not NotImplemented:
                return batch
            task = task._replace(mishap=mishap)
        task = task._replace(per_sample=True)
        self._samples.with_spares = tasks.with_spares
        if (samples := self.job.settle(task, self._samples)) is NotImplemented:
            return samples
        was_fresh = self._route.seat.is_fresh
        batch = self._collate(samples)
        if self._route.seat.is_fresh == was_fresh:
            self._samples.tell_if_unexplained(task)
        return batch

    @functools.cached_property
    def _route(self) -> BoundCall:
        route = BoundCall(self._function.options, [target_for(self._function), target_for(self.job.dataset)], True)
        route.judge.family = self._footing.judge.family  # What the ladder learns must not hold for every Subset.
        route.seat = route.seat_for(self._footing.is_fresh())
        return route

    def _load_together(self, task: Task) -> tuple[Any, Mishap | None]:
        route, timeout = self._route, self.job.options.timeout
        if not route.seat.is_fresh and not route.seat.sandbox and self._footing.has_needed_fresh():
            route.seat = route.seat_for(True)
        if not route.seat.sandbox:
            for part in parts_of(self.job.dataset):  # so that refresh(part) reaches it
                target_for(part).hosts.add(route.seat)
        try:
            # The watch takes an index that it has seen before for a new pass, and then compares large containers.
            arguments = (None if task.number else 0, task.indices, task.form, None)
            batch = route.attempt(route.seat, CALL, arguments, {}, timeout and timeout * len(task.indices))
        except Died as death:
            recent = [index for earlier in self._served for index in earlier]
            self._served.clear()
            return NotImplemented, Mishap(-1, death.incident, route.seat.is_fresh, recent[-1024:])
        except (Raised, SandboxError) as mishap:
            error = mishap.error if isinstance(mishap, Raised) else mishap
        else:
            self._served.append(task.indices)
            return batch, None
        if is_fork_error(error) or (route.seat.is_fresh and route.seat.stage and self._footing.fall_back(error)):
            route.seat = route.seat_for(self._footing.is_fresh())
            return NotImplemented, None
        try:
            raise error
        finally:
            del error  # or it and its traceback would hold each other, and keep the sandbox until a collection

    def _collate(self, samples: Any) -> Any:
        if self.job.functions[0] in (default_collate, default_convert):
            return self.job.collate(samples)
        route, timeout = self._route, self.job.options.timeout
        timeout = timeout and timeout * (len(samples) if isinstance(samples, list) else 1)

        def attempt(seat: Any) -> Any:
            # As bytes, because a collate_fn may write to its samples, and arguments arrive read-only.
            pickled = Encoder(Side(is_caller=True, forked=not seat.is_fresh)).encode(samples)
            return route.attempt(seat, CALL, (None, None, None, pickled), {}, timeout)

        return _CollateRecovery(route, attempt, ()).run(None)


class _CollateRecovery(Recovery):
    def _case(self) -> Case:
        case = super()._case()
        target = type(parts_of(self._route.judge.dataset)[0]).__name__
        return Case(target, None, case.incidents, case.stage or "collate_fn", (), case.remarks)


class _Found:
    """Unlike a generator, it goes on after an exception."""

    def __init__(self, batches: MapBatches, tasks: Tasks) -> None:
        self._batches = batches
        self._tasks = tasks

    def __iter__(self) -> _Found:
        return self

    def __next__(self) -> Any:
        for task in self._tasks:
            try:
                if (batch := self._batches.load(task, self._tasks)) is not NotImplemented:
                    return batch
            except StopIteration as error:  # It would end the trainer's loop in silence.
                raise RuntimeError("the dataset or its collate_fn raised StopIteration") from error
        raise StopIteration


def _load_whole(job: MapJob, dataset: Any, _: Any, indices: list[Any] | None, form: str | None, pickled: bytes) -> Any:
    if indices is None:
        return job.collate(pickle.loads(pickled))
    if server.current:
        server.current.calls += len(indices) - 1
    if job.in_one_call:
        return job.collate(dataset.__getitems__(in_form(form, indices)))
    return job.collate([dataset[index] for index in indices])


class IterableBatches:
    def __init__(self, job: IterableJob) -> None:
        self.process = os.getpid()
        self.job = job
        options = _options_for_batches(job)
        options = dataclasses.replace(options, timeout=options.timeout and options.timeout * job.size)
        self._stream = _served_alone(_Stream, job, options, "__iter__")
        weakref.finalize(self, drop_idle, (target_for(self._stream).token, target_for(job.dataset).token))

    def open(self, shared_seed: int | None) -> Iterator[Any]:
        # Unlike a generator, map goes on after an exception in one batch, as torch's loader does.
        return map(_unless_raised, self._resuming(self._stream(self.job.dataset, shared_seed, None), shared_seed))

    def _resuming(self, stream: Iterator[Any], shared_seed: int | None) -> Iterator[Any]:
        while True:
            place = None
            try:
                for batch, raised, place in stream:  # noqa: B007
                    yield batch, raised
                return
            except SandboxError as error:
                # A stream takes its first item up the ladder itself, so a death there is final.
                failure = error.failure
                if not (place and failure and self.job.options.retries) or failure.cause == "timeout":
                    raise
                if why_not_resumable(place, place.epoch):
                    raise
            stream = self._stream(self.job.dataset, shared_seed, place)


def _unless_raised(step: tuple[Any, exceptions.Packed | None]) -> Any:
    batch, raised = step
    if raised is None:
        return batch
    try:
        raise exceptions.unpack(raised)
    except StopIteration as error:  # It would end the trainer's loop in silence.
        raise RuntimeError("collate_fn raised StopIteration") from error


class _Stream:
    """In the sandbox: each batch or its exception, with the place after it."""

    def __init__(self, job: IterableJob, dataset: Any, shared_seed: int | None, place: IteratorState | None) -> None:
        self._job, self._task = job, Task(0, 0, shared_seed)
        self._has_begun = False
        job.shard(0, 1)
        job.resume(place)
        job.open(self._task)

    def __iter__(self) -> _Stream:
        return self

    def __next__(self) -> tuple[Any, exceptions.Packed | None, IteratorState | None]:
        current, progress = server.current, [SAMPLE] * (POSITION + 1)
        is_first, self._has_begun = not self._has_begun, True
        try:
            outcome, batch = self._job.next_batch(self._task, progress, current.box.clear_note if current else bool)
        except Exception as error:
            if not current:
                raise
            raised = exceptions.pack(error, current.channel.side)
            if is_first and (progress[STAGE] != COLLATE or is_fork_error(exceptions.unpack(raised))):
                raise  # The ladder may have a cure.
            return None, raised, self._job.place()
        if outcome != BATCH:
            raise StopIteration
        return batch, None, self._job.place()
