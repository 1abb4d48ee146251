"""The processor hook for batch samplers."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import IterableDataset

from isolate import _torch_internals
from isolate._loading.batcher_source import BatcherSource
from isolate._loading.batches import Batch, label_table, labelled
from isolate._loading.decorated import decorator_options
from isolate._loading.resume import lightning
from isolate._loading.resume.checkpoints import for_pickle
from isolate._loading.resume.for_batcher import BatcherCheckpoints
from isolate._loading.resume.progress import Progress
from isolate._loading.samplers import NamedSampler, SeededDraws, samplers_for, seed_for
from isolate._loading.source import WorkerContext, as_error
from isolate._loading.tasks import Task, Tasks
from isolate._options import (
    LOADER_OPTIONS,
    Options,
    SharedOptions,
    is_off,
    read_options,
    require_sandboxes,
    whole_number,
)
from isolate._state.rng_adapters import save_states
from isolate.locks import locked
from isolate.locks._locked import is_held

if sys.platform == "linux":
    from isolate._loading import engine

if TYPE_CHECKING:
    from typing_extensions import Unpack

#: Gives what came of a task that runs in this process.
_Pending = Callable[[], tuple[int, Any]]

_THREAD_NAME = "isolate-batcher"


class Batcher:
    """Gives batches whose slots are filled in place by `processor(dataset[index], options, out)`.

    The processor returns None or True to keep the sample, False to leave it out, or (True, extra).

    shape, dtype: of one sample. A dict of shapes gives several outputs, and `shape(batch_number)` one for each batch.
    sampler: a torch sampler, "linear", "permutation", "uniform", or with `labels`, "label-uniform",
        "label-permutation" or "label-distribution" (with `weights`).
    lock: a library's name. The processor then runs in threads, under that lock, and is not sandboxed.
    seed: with the epoch, it settles the order and the random draws. By default it is drawn from torch's generator.

    The further options are those of `isolate.sandboxed`, and `on_crash` may also be "drop".
    """

    def __init__(
        self,
        dataset: Any,
        processor: Callable[[Any, Any, Any], Any],
        *,
        shape: Any,
        dtype: Any = torch.float32,
        batch_size: int | None = None,
        sampler: str | Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        drop_last: bool = False,
        labels: Any = None,
        weights: Any = None,
        options: Any = None,
        num_workers: int = 1,
        prefetch_factor: int = 2,
        pin_memory: bool = False,
        lock: str | None = None,
        seed: int | None = None,
        timeout: float | None = None,
        **shared: Unpack[SharedOptions],
    ) -> None:
        if "shuffle" in shared:
            raise TypeError('Batcher has no shuffle=. Use sampler="permutation".')
        given = {**shared, **({} if timeout is None else {"timeout": timeout})}
        if lock is None:
            require_sandboxes("isolate.Batcher")
        if sys.platform != "linux":  # The options may name files and interpreters that only the Linux machines have.
            given = {name: value for name, value in given.items() if name not in LOADER_OPTIONS.values()}
        if lock is not None and given:
            raise ValueError(f"lock= runs in threads of this process, so {next(iter(given))}= cannot work with it")
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError("Batcher needs a dataset that can be indexed. For an iterable, use isolate.DataLoader.")
        _check_processor(processor)
        if labels is not None and len(labels) != len(dataset):
            raise ValueError(f"labels= has {len(labels)} labels for {len(dataset)} samples")
        self.dataset = dataset
        self.epoch = 0
        self.seed = int(torch.empty((), dtype=torch.int64).random_()) if seed is None else whole_number("seed", seed, 0)
        self.sampler, self.batch_sampler = samplers_for(
            dataset, sampler, batch_sampler, batch_size, drop_last, labels, weights
        )
        self._labels = label_table(labels)
        self._pins = pin_memory and _torch_internals.can_pin()
        self._told = 0
        self._workers = max(1, whole_number("num_workers", num_workers, 0))
        self._prefetch = whole_number("prefetch_factor", prefetch_factor, 1)
        self._lock = None if lock is None else locked(lock)
        checked = read_options(given, decorator_options(dataset), may_drop=True)
        population = (
            self.sampler.population
            if isinstance(self.sampler, NamedSampler)
            else _torch_internals.population_of(self.batch_sampler)
        )
        self._source = BatcherSource(dataset, checked, population, processor, options, shape, dtype, self.seed)
        if lock is None and sys.platform == "linux":
            engine.declare(dataset)
        BatcherCheckpoints.of(self)  # It notes the dataset and the sampler as they are built.

    def __getstate__(self) -> dict[str, Any]:
        return for_pickle(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_job" in state:  # format 1
            state["_source"] = state.pop("_job")
        elif "_processor" in state:  # format 1, from a system other than Linux
            work = [state.pop(name) for name in ("_processor", "_options", "_shape", "_dtype")]
            state["_source"] = BatcherSource(state["dataset"], Options(), None, *work, state["seed"])  # type: ignore[call-arg]
            lock = None if isinstance(state["_lock"], contextlib.nullcontext) else state["_lock"]
            state.update(_lock=lock, _workers=1, _prefetch=2)
        vars(self).update(state)

    def __iter__(self) -> Iterator[Batch]:
        return BatcherCheckpoints.of(self).iterator_of(self, self._begin_pass)  # type: ignore[no-any-return]

    def __len__(self) -> int:
        lightning.fill_in_missing_states()
        return len(self.batch_sampler)

    def set_epoch(self, epoch: int) -> None:
        """Says which epoch the next pass is. Otherwise each pass is the one after the last."""
        self.epoch = whole_number("epoch", epoch, 0)
        self._tell_sampler(always=True)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was delivered, as plain values."""
        return BatcherCheckpoints.of(self).state_dict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Has the next pass go on from there. Raises ValueError for the state of a Batcher that was built otherwise."""
        BatcherCheckpoints.of(self).load_state_dict(self, state)

    def stats(self) -> dict[str, float]:
        """Counts since the Batcher was built: samples, batches, bad_samples, restarts and wait_seconds."""
        return BatcherCheckpoints.of(self).counts()

    def _begin_pass(self) -> Iterator[Batch]:
        checkpoints, source, lock = BatcherCheckpoints.of(self), self._source, self._lock
        epoch = checkpoints.epoch_to_resume(self)
        epoch = self._begin_epoch() if epoch is None else epoch
        # Under lock=, threads draw from the global generators too, but only while they hold the lock.
        draws = SeededDraws(self.batch_sampler, seed_for(self.seed, epoch), lock or contextlib.nullcontext())
        progress, first, batches = checkpoints.begin_epoch(epoch, draws)
        # With candidates from the start, a batch gets the same replacements whenever its sample is found to be bad.
        tasks = Tasks(batches, epoch, source.options, source.population, lambda: True, first, progress.latest.has_done)
        finish = functools.partial(_finish, self._labels, self._pins)
        # Unlike a generator, map goes on after an exception in one batch.
        if lock is None and sys.platform == "linux" and not is_off():
            pin = finish if self._pins else None
            filled: Iterator[Any] = engine.batcher_pass(
                source, tasks, progress, self._workers, self._prefetch, self.seed, pin
            )
            finished = filled if pin else map(finish, filled)
        else:
            filled = _InOrder(self._inline(tasks) if lock is None else self._in_threads(tasks), progress)
            finished = map(finish, filled)
        return map(checkpoints.stats.waiting_for, itertools.repeat(finished.__next__))

    def _begin_epoch(self) -> int:
        self._tell_sampler(always=False)
        self.epoch += 1
        return self.epoch - 1

    def _epoch_keeper(self) -> Any:
        samplers = (self.batch_sampler, getattr(self.batch_sampler, "sampler", None))
        return next((sampler for sampler in samplers if hasattr(sampler, "set_epoch")), None)

    def _tell_sampler(self, always: bool) -> None:
        """As for DistributedSampler, unless the user has called its set_epoch() since we did."""
        keeper = self._epoch_keeper()
        if keeper is not None and (always or getattr(keeper, "epoch", self._told) == self._told):
            keeper.set_epoch(self.epoch)
            self._told = self.epoch
        elif keeper is not None:
            self.epoch = self._told = keeper.epoch

    def _in_threads(self, tasks: Iterator[Task]) -> Iterator[_Pending]:
        threads = ThreadPoolExecutor(self._workers, _THREAD_NAME)
        process, is_finalizing = os.getpid(), sys.is_finalizing  # The globals are gone at shutdown.

        def submit(task: Task) -> _Pending:
            fill = functools.partial(self._source.fill, task, WorkerContext.in_trainer(), self._lock)
            try:
                return threads.submit(fill).result
            except RuntimeError:  # Python stops all pools when the main thread ends, though other threads go on.
                return fill

        futures = map(submit, tasks)
        try:
            pending = collections.deque(itertools.islice(futures, self._prefetch * self._workers))
            while pending:
                pending.extend(itertools.islice(futures, 1))
                yield pending.popleft()
        finally:
            if not is_finalizing() and process == os.getpid():
                # A collection can bring any thread here: one of the pool's own, or one that has the lock they wait for.
                is_awaited = threading.current_thread().name.startswith(_THREAD_NAME) or is_held(self._lock)
                threads.shutdown(wait=not is_awaited, cancel_futures=True)

    def _inline(self, tasks: Iterator[Task]) -> Iterator[_Pending]:
        rngs = engine.rngs_of(self._source) if sys.platform == "linux" else []  # Finding them takes the C helper.

        def fill(task: Task) -> tuple[int, Any]:
            rewind = save_states(rngs)
            try:
                return self._source.next(task, WorkerContext.in_trainer(rngs=rngs))
            finally:
                rewind()

        return (functools.partial(fill, task) for task in tasks)


def source_of(batcher: Batcher) -> BatcherSource:
    """For `scan` and `replay`, which run the processor one sample at a time."""
    return batcher._source


def _finish(labels: Any, pins: bool, parts: tuple[Any, list[Any], list[Any]]) -> Batch:
    batch = labelled(*parts, labels)
    return _torch_internals.pinned(batch) if pins else batch


def _check_processor(processor: Any) -> None:
    try:
        with contextlib.suppress(ValueError):  # A built-in may not tell its parameters.
            inspect.signature(processor).bind("record", "options", "out")
    except TypeError:
        raise TypeError(f"processor must be a function (record, options, out), not {processor!r}") from None


class _InOrder:
    """The batches of tasks that run in this process."""

    def __init__(self, pending: Iterator[_Pending], progress: Progress) -> None:
        self._pending = enumerate(pending, progress.latest.first_undone)
        self._progress = progress

    def __iter__(self) -> _InOrder:
        return self

    def __next__(self) -> Any:
        for number, result in self._pending:
            batch = samples = None
            try:
                batch, samples = result()[1] or (None, None)
            except StopIteration as error:
                raise as_error(error) from error
            finally:
                self._progress.note_done(number, samples)
            if batch:
                return batch
        self._progress.note_end()
        raise StopIteration
