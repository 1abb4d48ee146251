"""What runs in a loader's worker."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from isolate import _torch_internals
from isolate._calls.function import keep_sandboxes_except_for
from isolate._diagnosis.origin import origin_of
from isolate._loading import collation
from isolate._loading.catching_loader import CatchingLoader
from isolate._loading.decorated import decorator_options, set_up_parts
from isolate._loading.source import (
    COLLATE,
    INIT,
    PER_SAMPLE,
    RETIRED,
    SAMPLE,
    SETUP,
    IteratorState,
    Source,
    WorkerContext,
)
from isolate._loading.tasks import Task
from isolate._loading.worker_handle import ProcessName
from isolate._native import lib
from isolate._options import Options
from isolate._process import flushing, server, spinning
from isolate._process.protocol import POSITION, STAGE
from isolate._state import transfer
from isolate._state.applier import StateApplier
from isolate._state.graph import Graph
from isolate._state.snapshot import Snapshot
from isolate._state.targets import target_for
from isolate._state.walk import declare_wrapper
from isolate._supervise import run_log
from isolate._supervise.rewind import hiding_resume
from isolate._supervise.start_method import StartMethod
from isolate._supervise.subsets import parts_of
from isolate._supervise.trials import Trials


class PickledSource(NamedTuple):
    """What a fresh worker needs of the trainer."""

    trainer: int
    settings: dict[Any, Any]
    pickled: bytes
    #: The shared name of each of the dataset's parts.
    names: list[str]
    #: The number of ranks, and the trainer's own.
    world: tuple[int, int]

    def load(self) -> Source:
        importlib.import_module("torch.utils.data")
        _torch_internals.take_place_in_world(*self.world)
        run_log.join(self.trainer)
        StateApplier(Graph(), {}, bytes).apply(self.settings)
        source: Source = transfer.unpack(self.pickled, {}.__getitem__)
        for part, name in zip(parts_of(source.dataset), self.names, strict=False):
            target_for(part).give_name(name)
        return source


class Start(NamedTuple):
    """A worker's first request. Every later one is a Task's fields."""

    worker: int
    workers: int
    seed: int
    modes: Any
    process_name: ProcessName
    #: What its predecessor had after its last batch.
    snapshot: dict[str, Any] | None = None
    state: IteratorState | None = None
    pickled_source: PickledSource | None = None


#: A request that calls a worker back from retirement for the rest of the pass, since no successor could resume it.
STAY = "stay"


class Worker:
    """A fork inherits its source, and the trainer's files that samples may write to."""

    def __init__(self, source: Source | None = None, inherited_files: Sequence[Any] = ()) -> None:
        assert server.current
        self._server = server.current
        self._server.inherited_files += flushing.drop_buffers(inherited_files)
        self._source = source
        self._context: WorkerContext | None = None
        self._snapshot: Snapshot | None = None
        self._is_retired = False
        #: The epoch of the latest task, and the one in which it may not retire.
        self._epoch, self._stays_for = -1, -1

    def answer(self, request: Any) -> Any:
        if isinstance(request, Start):
            return self._start(request)
        if request == STAY:
            self._is_retired, self._stays_for = False, self._epoch
            return None
        source, context, task = self._source, self._context, Task(*request)
        if source and self._server.calls and task.epoch != self._stays_for:
            self._is_retired = self._is_retired or source.retires_before(task, self._server.needs_renewal())
        if source is None or context is None or self._is_retired:
            return RETIRED, None
        self._epoch = task.epoch
        self._server.calls += source.size_of(task)
        context.progress[POSITION] = -1
        context.progress[STAGE] = PER_SAMPLE if task.per_sample else SAMPLE
        try:
            return source.next(task, context)
        except Exception as error:
            if origin_of(error).incident:  # The trainer makes a trial, and then has a successor load this batch.
                self._is_retired = True
            raise
        finally:
            if task.per_sample and context.samples:
                context.samples.close()
            context.progress[STAGE] = COLLATE

    def changes(self) -> Any:
        source = self._source
        if source is None or self._snapshot is None or not source.has_state:
            return None
        snapshot, state = hiding_resume(self._snapshot.update), source.get_state()
        return None if snapshot is None and state is None else (snapshot, state)

    def _start(self, start: Start) -> None:
        box, allocate = self._server.box, self._server.channel.allocate
        start.process_name.assume()
        source = self._source = start.pickled_source.load() if start.pickled_source else self._source
        assert source
        if source.options.max_memory is None:  # It would look like a leak.
            lib.isolate_keep_freed_memory()
        _torch_internals.name_as_worker()
        torch.set_num_threads(1)
        _torch_internals.set_modes(start.modes)
        _torch_internals.set_worker_info(start.worker, start.workers, start.seed + start.worker, source.dataset)
        spinning.stop_among_workers()
        collation.stack_into(allocate)
        # A decorator that the loader could not see, and that has options of its own, keeps its sandbox.
        keep_sandboxes_except_for([Options(), decorator_options(source.dataset) or Options()])
        if setup := source.options.setup:
            box.progress[STAGE] = SETUP
            set_up_parts(setup, source.dataset)
        box.progress[STAGE] = INIT
        source.start(start.worker, start.workers, start.seed)
        self._snapshot = Snapshot(source)
        self._snapshot.restore(start.snapshot or {})
        source.set_state(start.state)
        # This process has the environment already, and if it needed a fresh start, so do its own sandboxes.
        start_method = "fresh" if start.pickled_source else source.options.start
        options = dataclasses.replace(source.options, env=(), python=None, start=start_method)
        samples = CatchingLoader(source.dataset, source.sample_function(), options, source.avoid_layers, box)
        if options.catch and not source.is_iterable:
            is_fresh = bool(start.pickled_source)
            trials = Trials(source.options, StartMethod.for_loader(source.options, source.dataset))
            samples.start_catching(source, is_fresh, lambda: trials.is_due_for_exception(is_fresh))
        self._context = WorkerContext(box.progress, box.clear_note, allocate, self._snapshot.rngs, samples)
        self._server.start_counting_memory()


declare_wrapper(Source, "dataset", "functions")
