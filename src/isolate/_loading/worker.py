"""What runs in a loader's worker."""

from __future__ import annotations

import dataclasses
import importlib
from typing import Any, NamedTuple

import torch

from isolate import _torch_internals
from isolate._calls import function
from isolate._loading import collation
from isolate._loading.parts import decorator_options, parts_of, set_up
from isolate._loading.sample_loader import Samples
from isolate._loading.source import (
    COLLATE,
    INIT,
    RETIRED,
    SAMPLE,
    SETUP,
    SUPERVISING,
    IteratorState,
    Job,
    WorkerContext,
    why_not_resumable,
)
from isolate._loading.tasks import Task
from isolate._native import lib
from isolate._options import Options
from isolate._process import server
from isolate._process.protocol import POSITION, STAGE
from isolate._state import transfer
from isolate._state.applier import StateApplier
from isolate._state.graph import Graph
from isolate._state.pickling import TransferUnpickler
from isolate._state.snapshot import Snapshot
from isolate._state.targets import target_for
from isolate._supervise import run_log


class Start(NamedTuple):
    """A worker's first request. Every later one is a Task's fields."""

    worker: int
    workers: int
    seed: int
    modes: Any
    #: Its predecessor's last checkpoint, and how far that had come in its iterable.
    state: dict[str, Any] | None = None
    place: IteratorState | None = None
    #: For a fresh worker: the trainer's id and settings, the pickled job, and the names of the dataset's parts.
    pickled_job: tuple[int, dict[Any, Any], bytes, list[str]] | None = None


class Worker:
    def __init__(self, job: Job | None = None) -> None:
        assert server.current
        self._server = server.current
        self._job = job
        self._desk: WorkerContext | None = None
        self._checkpoint: Snapshot | None = None
        self._place: IteratorState | None = None
        self._is_retired = False

    def answer(self, request: Any) -> Any:
        if isinstance(request, Start):
            return self._start(request)
        job, desk, server = self._job, self._desk, self._server
        task = Task(*request)
        if server.calls and server.needs_renewal() and not why_not_resumable(self._place, task.epoch):
            self._is_retired = True
        if job is None or desk is None or self._is_retired:
            return RETIRED, None
        server.calls += job.size_of(task)
        desk.progress[POSITION] = -1
        desk.progress[STAGE] = SUPERVISING if task.per_sample else SAMPLE
        try:
            loaded = job.load(task, desk)
            if task.mishap:
                desk.samples.tell_if_unexplained(task)
            return loaded
        except StopIteration as error:  # It would end the trainer's loop in silence.
            raise RuntimeError("the dataset, its collate_fn or its processor raised StopIteration") from error
        finally:
            if task.per_sample:
                desk.samples.close()
            desk.progress[STAGE] = COLLATE

    def changes(self) -> Any:
        job = self._job
        if job is None or self._checkpoint is None or not job.has_state:
            return None
        if job.is_iterable:
            progress = self._server.box.progress
            stage, progress[STAGE] = progress[STAGE], SAMPLE
            self._place = job.place()
            progress[STAGE] = stage
        state = self._checkpoint.update()
        return None if state is None and self._place is None else (state, self._place)

    def _start(self, start: Start) -> None:
        server = self._server
        progress = server.box.progress
        job = self._job = self._unpack(*start.pickled_job) if start.pickled_job else self._job
        assert job
        if job.options.max_memory is None:  # It would look like a leak.
            lib.isolate_keep_freed_memory()
        torch.set_num_threads(1)
        _torch_internals.set_modes(start.modes)
        _torch_internals.set_worker_info(start.worker, start.workers, start.seed + start.worker, job.dataset)
        collation.stack_into(server.channel.allocate)
        # A decorator that the loader could not see, and that has options of its own, keeps its sandbox.
        function.keep_sandboxes_except_for([Options(), decorator_options(job.dataset) or Options()])
        if setup := job.options.setup:
            progress[STAGE] = SETUP
            set_up(setup, job.dataset)
        progress[STAGE] = INIT
        job.start(start.worker, start.workers, start.seed)
        self._checkpoint = Snapshot(job)
        self._checkpoint.restore(start.state or {})
        job.resume(start.place)
        # This process has the environment already, and if it needed a fresh start, so do its own sandboxes.
        options = dataclasses.replace(
            job.options, env=(), python=None, start="fresh" if start.pickled_job else job.options.start
        )
        samples = Samples(job, options, server.box)
        self._desk = WorkerContext(
            samples, progress, server.channel.allocate, server.box.clear_note, self._checkpoint.generators
        )
        server.start_counting_memory()

    def _unpack(self, trainer: int, settings: dict[Any, Any], blob: bytes, names: list[str]) -> Job:
        importlib.import_module("torch.utils.data")
        run_log.join(trainer)
        StateApplier(Graph(), {}, bytes).apply(settings)
        job: Job = transfer.unpack(TransferUnpickler(blob, {}.__getitem__))
        for part, name in zip(parts_of(job.dataset), names, strict=False):
            target_for(part).lineage = name
        return job
