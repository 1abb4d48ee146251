"""A pass over a DataLoader. These are torch's iterators, since frameworks test for those and call their methods.

torch's base class draws the seeds, counts and profiles the batches, and gives its warnings. Its workers are left out.
"""

from __future__ import annotations

import copy
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import data

from isolate import _torch_internals
from isolate._errors import SandboxError
from isolate._loading.delivery import Delivery
from isolate._loading.indexed_source import IndexedSource
from isolate._loading.iterable_source import IterableSource
from isolate._loading.loader_state import name_of, say_once, say_unprotected, state_of
from isolate._loading.pending import WorkerQueue, WorkerState
from isolate._loading.pinning_pool import PinningPool
from isolate._loading.pool import Pool
from isolate._loading.resume.for_dataloader import checkpoints_of
from isolate._loading.resume.progress import Position, Progress
from isolate._loading.resume.sampler_history import Reading
from isolate._loading.source import as_error
from isolate._loading.tasks import Drawn, Task, Tasks, drawn_from
from isolate._loading.tracked_slot import OPENING, TrackedSandbox, TrackedSlot
from isolate._loading.worker_handle import WorkerHandle
from isolate._loading.worker_processes import WorkerProcesses
from isolate._options import Options
from isolate._process.exiting import StoppedWhenFreed
from isolate._state.rng_adapters import save_states
from isolate._state.snapshot import rngs_of
from isolate._supervise.run_log import failures, run_log

_Base, _SingleProcess, _MultiProcessing = _torch_internals.iterator_classes()
_TORCHS_NEXT = _torch_internals.is_torchs(_Base.__next__) and _Base.__next__


class _WithoutDraws:
    """The loader as torch's constructor sees it in a resumed pass, which has drawn its seeds and begun its sampler."""

    _index_sampler = ()

    def __init__(self, loader: Any) -> None:
        self._loader, self.generator = loader, torch.Generator()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _Next:
    """torch's `__next__` takes a fifth of a small batch's time, so it is used only where it would do more than ours.

    It is chosen here and not called by ours, since its warning names the frame that calls it.
    """

    def __get__(self, iterator: Any, kind: Any) -> Any:
        torchs = super(LoaderIterator, kind if iterator is None else iterator).__next__  # type: ignore[misc]
        if getattr(torchs, "__func__", None) is not _TORCHS_NEXT or _torch_internals.is_profiling():
            return torchs
        if iterator._IterableDataset_len_called is not None:
            return torchs
        return iterator._next_unprofiled


class LoaderIterator(_Base):  # type: ignore[misc, valid-type]
    _delivery: Delivery
    _source: IndexedSource | IterableSource
    _sampler_iter: Iterator[Any]
    _shared_seed: int | None

    def __init__(self, loader: data.DataLoader[Any], options: Options, is_stock: bool) -> None:
        self._process, self._options, self._is_stock = os.getpid(), options, is_stock
        self._is_iterable = _torch_internals.is_iterable(loader)
        self._is_batched = _torch_internals.is_batched(loader)
        sampler = None if self._is_iterable else _torch_internals.index_sampler(loader)
        self._population = _torch_internals.population_of(sampler, self._is_batched)
        self._name = name_of(loader)
        self._as_error = functools.partial(_stopping, self._name) if is_stock and not self._is_iterable else as_error
        #: None unless the loader is isolate's own.
        self._checkpoints = checkpoints_of(loader)

    def _init_torchs(self, loader: data.DataLoader[Any]) -> None:
        if resume := self._checkpoints and self._checkpoints.resume:
            _Base.__init__(self, _WithoutDraws(loader))
            self._index_sampler = _torch_internals.index_sampler(loader)
            self._base_seed, self._shared_seed = resume.state["seed"], resume.state["shared_seed"]
        else:
            _Base.__init__(self, loader)
        stock = _MultiProcessing if self._num_workers else _SingleProcess
        self._profile_name = f"enumerate(DataLoader)#{stock.__name__}.__next__"  # Trace viewers look for it.

    __next__ = _Next()

    def _next_unprofiled(self) -> Any:
        batch = self._next_data()
        self._num_yielded += 1
        return batch

    def _next_data(self) -> Any:
        if self._process != os.getpid():
            raise SandboxError("this pass over the loader belongs to another process. Call iter(loader) here.")
        return self._checkpoints.next_batch(self._next_batch) if self._checkpoints else self._next_batch()

    def _next_batch(self) -> Any:
        return next(self._delivery)

    def _new_source(self, loader: data.DataLoader[Any], options: Options) -> IndexedSource | IterableSource:
        if self._is_iterable:
            return IterableSource(loader, options)
        return IndexedSource(loader, options, self._population)

    def _begin_pass(
        self, epoch: int, begin_torchs: Callable[[], object], queues: list[WorkerQueue]
    ) -> tuple[Iterator[Task], Progress | None]:
        """`begin_torchs` has torch's code start the sampler, and draw any seeds."""
        checkpoints, sees_form = self._checkpoints, self._source.sees_form
        resumes = bool(checkpoints and checkpoints.resumes_pass)

        def begin() -> Iterator[Drawn]:
            if resumes:
                self._sampler_iter = iter(self._index_sampler)
            else:
                begin_torchs()
            return drawn_from(self._sampler_iter, sees_form, self._is_batched)

        if checkpoints:
            workers = [queue.between_passes() for queue in queues]
            progress, first, batches = checkpoints.begin_pass(begin, workers, Reading(sees_form, self._is_batched))
            checkpoints.seeds, self._num_yielded = (self._base_seed, self._shared_seed), progress.latest.batches
        else:
            progress, first, batches = None, 0, begin()
        if self._is_iterable:  # Programs change the batch size as they go, in the batch sampler.
            seed = self._shared_seed
            return (Task(epoch, number, seed, size=len(batch)) for number, (batch, _) in enumerate(batches)), progress
        options = self._options

        def expects_bad() -> object:
            return options.avoid or options.catch or options.remember or run_log().bad_indices()

        is_done = (progress.latest if progress else Position()).has_done
        return Tasks(batches, epoch, options, self._population, expects_bad, first, is_done), progress

    def _restore_workers(self, queues: list[WorkerQueue], batch_size: int | None) -> bool:
        """Returns whether a state was waiting."""
        if not (self._checkpoints and (resume := self._checkpoints.resume)):
            return False
        for queue, state in zip(queues, resume.workers, strict=False):
            queue.restore(state, batch_size or 1, resume.may_start_over)
        return True


class WithWorkers(LoaderIterator, StoppedWhenFreed, _MultiProcessing):  # type: ignore[misc, valid-type]
    _pool: Pool | None = None

    def __init__(self, loader: data.DataLoader[Any], options: Options, is_stock: bool) -> None:
        loader.check_worker_number_rationality()  # type: ignore[no-untyped-call, unused-ignore]
        if not loader.prefetch_factor:
            raise ValueError("prefetch_factor must be at least 1")
        super().__init__(loader, options, is_stock)
        if self._checkpoints and not self._checkpoints.resume:
            self._checkpoints.begin_unused_pass(functools.partial(self._init_torchs, loader))
        else:
            self._init_torchs(loader)
        self._prefetch_factor, self._in_order = loader.prefetch_factor, getattr(loader, "in_order", True)
        self._worker_init_fn = loader.worker_init_fn
        self._source = self._new_source(loader, options)
        workers = WorkerProcesses(self._source, self._num_workers, self._base_seed)
        if self._pin_memory:
            pin = functools.partial(_torch_internals.pinned, device=self._pin_memory_device)
            self._pool = PinningPool(self._source, workers, pin, self._pin_memory_device)
        else:
            self._pool = Pool(self._source, workers)
        self._shutdown, self._epochs = False, itertools.count()
        self._queues = [slot.queue for slot in workers.slots]
        is_restored = self._restore_workers(self._queues, loader.batch_size)
        if not (is_restored and self._is_iterable):  # Where an iterable resumes is known once it has a task.
            workers.start()
        self._workers = [WorkerHandle(slot, self._pool.stop_worker) for slot in workers.slots]
        self._reset(loader, first_iter=True)

    def _reset(self, loader: data.DataLoader[Any], first_iter: bool = False) -> None:
        if self._process != os.getpid():  # A fork of the trainer gets persistent workers of its own.
            return WithWorkers.__init__(self, loader, self._options, self._is_stock)
        if not first_iter:
            self._delivery.abandon()
        has_new_workers = first_iter and not (self._checkpoints and self._checkpoints.resume)

        def begin_torchs() -> None:
            first_seed = self._shared_seed  # torch draws another, but its new workers have this one.
            _Base._reset(self, loader, first_iter)
            self._shared_seed = first_seed if has_new_workers else self._shared_seed

        assert self._pool
        tasks, progress = self._begin_pass(next(self._epochs), begin_torchs, self._queues)
        limits = self._prefetch_factor, not self._persistent_workers, self._in_order, self._timeout
        self._delivery, self._shutdown = Delivery(self._pool, tasks, *limits, self._as_error, progress), False

    def workers_after_prefetch(self) -> list[WorkerState]:
        """What persistent workers would begin the next pass with."""
        self._delivery.await_prefetched()
        return [queue.between_passes() for queue in self._queues]

    def _next_data(self) -> Any:
        if self._shutdown:
            raise StopIteration
        try:
            return super()._next_data()
        except StopIteration:
            self._shutdown = self._delivery.has_closed_pool
            raise

    def _shutdown_workers(self) -> None:
        self._shutdown = True
        if self._pool:
            self._pool.close()

    close = _shutdown_workers


class WithoutWorkers(LoaderIterator, _SingleProcess):  # type: ignore[misc, valid-type]
    def __init__(self, loader: data.DataLoader[Any], options: Options, is_stock: bool) -> None:
        if loader.timeout:
            raise ValueError("timeout= needs workers, as in torch. sample_timeout= works without them.")
        super().__init__(loader, options, is_stock)
        self._state = state = state_of(loader)
        free = (one for one in state.sandboxes if not one.is_taken and one.serves(loader, options))
        sandbox = next(free, None) or TrackedSandbox(self._new_source(loader, options))
        state.sandboxes = [sandbox, *(one for one in state.sandboxes if one.is_taken)]
        self._source = sandbox.source
        self._source.population = self._population
        self._slot = TrackedSlot(sandbox)
        self._pool = Pool(self._source, self._slot)
        if self._restore_workers([self._slot.queue], loader.batch_size):
            self._init_torchs(loader)
        self._begin(functools.partial(self._init_torchs, loader))
        if self._is_iterable:
            opening = Task(0, OPENING, self._shared_seed, size=loader.batch_size or 1)
            next(Delivery(self._pool, iter([opening]), prefetch=0, closes_pool=False), None)
        else:
            self._source.shard(0, 1)

    def _reset(self, loader: data.DataLoader[Any], first_iter: bool = False) -> None:
        self._begin(functools.partial(_Base._reset, self, loader, first_iter))

    def _begin(self, begin_torchs: Callable[[], object]) -> None:
        #: The sampler from its start, until it is known whether a sandbox can serve this loader.
        self._all_batches: Iterator[Any] | None = None

        def begin() -> None:
            begin_torchs()
            if self._is_stock and self._options.retries and not (self._is_iterable or self._state.has_delivered):
                self._sampler_iter, self._all_batches = itertools.tee(self._sampler_iter)

        tasks, progress = self._begin_pass(0, begin, [self._slot.queue])
        self._delivery = Delivery(self._pool, tasks, 0, True, as_error=self._as_error, progress=progress)

    def _next_data(self) -> Any:
        if self._all_batches:
            return self._first_batch(self._all_batches)
        return _SingleProcess._next_data(self) if hasattr(self, "_dataset_fetcher") else super()._next_data()

    def _first_batch(self, all_batches: Iterator[Any]) -> Any:
        """Under torch a batch need not pickle, and its code may use a GPU. Such a loader stays in this process."""
        self._all_batches = None
        next(copy.copy(all_batches))  # The sampler's own random draws are not to be undone.
        rewind, failures_before = save_states(rngs_of(self._source)), len(failures())
        try:
            batch = super()._next_data()
            self._state.has_delivered = True
            return batch
        except Exception as error:
            has_died = len(failures()) != failures_before or getattr(error, "failure", None)
            if has_died or self._slot.may_have_bad_sample or isinstance(error, StopIteration):
                raise
            reason = f"{type(error).__name__}: {error}"
        rewind()
        fetcher = _torch_internals.fetcher_for(self)
        batch = fetcher.fetch(next(all_batches))  # If this raises too, the sandbox was not the cause.
        self._dataset_fetcher, self._sampler_iter = fetcher, all_batches
        self._state.needs_trainer, self._state.sandboxes = True, []
        del self._slot, self._pool, self._delivery
        say_unprotected(self._name, f"its first batch has been loaded again in this process. In a sandbox: {reason}")
        return self._pinned(batch)

    def _next_batch(self) -> Any:
        return self._pinned(next(self._delivery))

    def _pinned(self, batch: Any) -> Any:
        return _torch_internals.pinned(batch, self._pin_memory_device) if self._pin_memory else batch


def _stopping(name: str, raised: BaseException) -> BaseException:
    if isinstance(raised, StopIteration):
        say_once("stopped", name, "has ended a pass early, as under torch: a sample or collate_fn raised StopIteration")
    return raised
