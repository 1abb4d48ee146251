"""The one worker of a DataLoader with num_workers=0.

torch loads those batches in the trainer, so they share its random generators and see each change to the dataset. Here
each batch is a sandboxed call, as under the decorator, and is loaded only when the trainer asks for it.
"""

from __future__ import annotations

import dataclasses
import functools
import pickle
from collections.abc import Generator, Iterator
from typing import Any

from torch.utils.data import default_collate, default_convert

from isolate._calls.bound_call import BoundCall
from isolate._calls.function import Sandboxed
from isolate._diagnosis.origin import exempt
from isolate._loading.decorated import self_protected, set_up_parts
from isolate._loading.indexed_source import IndexedSource
from isolate._loading.iterable_source import IterableSource
from isolate._loading.pending import PendingBatch, WorkerQueue
from isolate._loading.sample_loader import SampleLoader
from isolate._loading.source import BATCH, COLLATE, EMPTY, SAMPLE, IteratorState, WorkerContext
from isolate._loading.tasks import Task
from isolate._options import Options
from isolate._process import exceptions, server
from isolate._process.outcomes import Raised, Returned
from isolate._process.protocol import POSITION, STAGE
from isolate._state.targets import target_for
from isolate._supervise.call_handler import CALL, ONCE, OPEN, SEND
from isolate._supervise.recorder import Replay
from isolate._supervise.request import FirstItem
from isolate._supervise.retry import Attempt
from isolate._supervise.start_method import StartMethod
from isolate._supervise.subsets import inner_datasets, parts_of, unwrap
from isolate._transport.codec import Encoder, Side

#: The number of a task that only calls `iter(dataset)`, which torch does as soon as a pass begins.
OPENING = -1


class TrackedSandbox:
    """A loader keeps it from pass to pass, and with it what the dataset has cached."""

    def __init__(self, source: IndexedSource | IterableSource) -> None:
        self.source = source
        #: Whether a pass over an iterable is under way in it. Passes over an indexed dataset can share it.
        self.is_taken = False
        catch = source.options.catch if source.has_getitems and not source.is_iterable else ()
        options = dataclasses.replace(source.options, on_crash="raise", avoid=None, describe=None, catch=catch)
        if options.setup and inner_datasets(unwrap(source.dataset)):
            options = dataclasses.replace(options, setup=functools.partial(set_up_parts, options.setup))
        work, name = (_open, "__iter__") if source.is_iterable else (_load, "collate_fn")
        self._function = Sandboxed(functools.partial(work, source), options, name)  # type: ignore[arg-type]
        self._function.is_of_proxy = True
        # A shared sandbox that took the function in would hold the source, and so keep the dataset and itself alive.
        (function := target_for(self._function)).kinds.clear()
        start_method = StartMethod.for_loader(options, source.dataset)
        self.call = BoundCall(options, [function, target_for(source.dataset)], True, start_method)
        self.call.renew_with([target_for(part) for part in parts_of(source.dataset)])
        self.samples = SampleLoader(source.dataset, source.sample_function(), source.options, source.avoid_layers, None)
        # A batch is one call, unless each sample must be timed or caught, may run only once, or has its own sandbox.
        is_watched = not source.has_getitems and (options.timeout or source.options.catch or not options.retries)
        self.loads_per_sample = bool(is_watched or self_protected(source.dataset))

    def serves(self, loader: Any, options: Options) -> bool:
        source = self.source
        return source.dataset is loader.dataset and source.collate_fn is loader.collate_fn and source.options == options


class TrackedSlot:
    """One pass's use of a TrackedSandbox. It is its pool's only slot, and all of its workers."""

    def __init__(self, sandbox: TrackedSandbox) -> None:
        self.queue = WorkerQueue("the loader's sandbox", sandbox.source, is_tracked=True)
        self._sandbox = sandbox
        self._source, self._call = sandbox.source, sandbox.call
        self.start_method = self._call.start_method
        self._holds_sandbox = sandbox.is_taken = self._source.is_iterable
        #: Of the latest batch.
        self.may_have_bad_sample = False
        self._is_open = False
        #: Whether the dataset in the sandbox has loaded a state, from which it might start its next pass too.
        self._has_loaded = False
        #: The batch whose samples have been loaded one at a time, and those samples, until they are collated.
        self._loaded: tuple[PendingBatch, Any] | None = None

    @property
    def slots(self) -> list[TrackedSlot]:
        return [self]

    @property
    def is_fresh(self) -> bool:
        return self.start_method.is_fresh

    @property
    def is_running(self) -> bool:
        return self._call.is_running and (self._is_open or not self._source.is_iterable)

    @property
    def losses(self) -> set[str]:
        return self._call.losses

    def poll(self) -> Returned | Attempt | None:
        pending = self.queue.pending[0]
        task = pending.task
        if isinstance(self._source, IterableSource):
            return self._next_of_iterable(task)
        self.may_have_bad_sample = self._sandbox.samples.is_needed_for(task)
        if self._sandbox.loads_per_sample or self.may_have_bad_sample:
            return self._load_per_sample(self._source, pending)
        # The tracker takes an index that it has seen before for a new pass, and then compares large containers.
        return self._try(CALL, task, None if task.number else 0, task.indices, task.form, None)

    def ends_pass(self, attempt: Attempt) -> bool:
        return self._source.is_iterable and not self.is_running

    def stop(self, grace: float = 0.0) -> None:
        """A sandbox that has died is gone already, and the call leaves a fork when the start method changes."""

    def abandon_replay(self) -> None:
        self._call.close()

    def follow_to_fresh(self) -> None:
        """It has no siblings to follow."""

    def wait(self) -> list[TrackedSlot]:
        return []

    def close(self) -> None:
        if self._holds_sandbox:
            self._holds_sandbox = self._sandbox.is_taken = False
            if self._call.is_due_for_renewal or self._has_loaded:
                self._call.close()

    def _try(self, action: int, task: Task, *args: Any, replay: Replay | None = None) -> Returned | Attempt:
        timeout, batches = self._source.options.timeout, 1 + len(replay.digests if replay else ())
        timeout = timeout and timeout * batches * self._source.size_of(task)
        if action == OPEN:
            result = self._call.try_open(args, {}, timeout, resumes=bool(replay))
        else:
            kwargs = {ONCE: True} if action == CALL and self._source.options.catch else {}
            result = self._call.try_once(action, args, kwargs, timeout, action == SEND and self._first_item(task))
        # The tracker has applied the changes, so the queue need not keep them.
        if isinstance(result, Returned):
            return Returned(result.value) if result.changes else result
        if isinstance(result.outcome, Raised):
            result.outcome.changes = None
        return result

    def _first_item(self, task: Task) -> FirstItem | bool:
        if (journal := self.queue.journal) is None or journal.steps or task.number == OPENING:
            return False
        return FirstItem((task, self.queue.for_successor()[1]), {}, _is_batch)

    def _load_per_sample(self, source: IndexedSource, pending: PendingBatch) -> Returned | Attempt | None:
        """The trainer does here what a worker would. It does not collate, unless that is torch's own harmless code."""
        pending.task = pending.task._replace(per_sample=True)
        try:
            if not (self._loaded and self._loaded[0] is pending):
                samples, count = source.load_with(self._sandbox.samples, pending.task, pending.task_with_candidates)
                if pending.task.indices and not count:
                    return Returned((EMPTY, None))
                if source.collate_fn in (default_collate, default_convert):
                    return Returned(source.collate(samples, count, WorkerContext.in_trainer()))
                self._loaded = pending, (samples, count)
            # As bytes, because a collate_fn may write to its samples, and arguments arrive read-only.
            pickled = Encoder(Side(is_caller=True, forked=not self.is_fresh)).encode(self._loaded[1])
        except Exception as error:  # Each sample has had its attempts already.
            self.queue.finish(Raised(error))
            return None
        result = self._try(CALL, pending.task, None, None, None, pickled)
        self._loaded = None if isinstance(result, Returned) else self._loaded
        return result

    def _next_of_iterable(self, task: Task) -> Returned | Attempt:
        if not self.is_running:
            self._is_open = False
            _, state = self.queue.for_successor()
            replay = state.replay if state else None
            if isinstance(opened := self._try(OPEN, task, task, state, replay=replay), Attempt):
                return opened
            self._is_open, self._has_loaded = True, bool(replay and replay.first)
        if isinstance(result := self._try(SEND, task, task.size), Attempt):
            return result
        _, (value, packed_error, state) = result.value
        if packed_error:
            return Attempt(exceptions.unpack(packed_error, (None, state)), self.is_fresh)
        return Returned(value, (None, state))


def _is_batch(result: Any) -> bool:
    _, (value, packed_error, _) = result
    return not packed_error and value[0] == BATCH


def _context() -> WorkerContext:
    assert server.current
    box = server.current.box
    box.progress[STAGE], box.progress[POSITION] = SAMPLE, -1
    return WorkerContext(box.progress, box.clear_note)


def _load(source: IndexedSource, dataset: Any, _: Any, indices: Any, form: Any, pickled: bytes) -> Any:
    """In the sandbox. The dataset is passed only so that its changes are tracked."""
    assert server.current
    context = _context()
    try:
        if indices is None:
            samples, count = pickle.loads(pickled)
            return source.collate(samples, count, context)
        server.current.calls += len(indices) - 1
        return source.next(Task(0, 0, indices, form=form), context)
    except Exception as error:
        if indices is None or context.progress[STAGE] == COLLATE:
            exempt(error)
        raise


def _open(source: IterableSource, dataset: Any, task: Task, state: IteratorState | None) -> Iterator[Any]:
    """In the sandbox. An exception comes back as a value, since the state after it must come back too."""
    context = _context()
    source.shard(0, 1)
    source.set_state(state)
    source.open(task, context)

    def step(task: Task) -> tuple[Any, exceptions.Packed | None, IteratorState | None]:
        assert server.current
        try:
            return source.next(task, _context()), None, source.get_state()
        except Exception as error:
            return (
                None,
                exceptions.pack(error, server.current.channel.side, server.current.box.note()),
                source.get_state(),
            )

    def steps(task: Task) -> Generator[Any, int, None]:
        size = yield None
        while True:
            size = yield step(task._replace(size=size))
            task = task._replace(number=0)

    next(started := steps(task))
    return started
