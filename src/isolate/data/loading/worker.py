"""What runs in a loader's worker."""

from __future__ import annotations

import dataclasses
import importlib
from typing import Any, NamedTuple

import torch

from isolate._native import lib
from isolate.broker import serve
from isolate.broker.protocol import POSITION, STAGE
from isolate.data import adoption, function, ledger, torch_internals
from isolate.data.loading import collation
from isolate.data.loading.checkpoint import Checkpoint
from isolate.data.loading.job import COLLATE, INIT, RETIRED, SAMPLE, SETUP, SUPERVISING, Desk, Job, Place, obstacle
from isolate.data.loading.parts import decorator_options, parts_of, set_up
from isolate.data.loading.samples import Samples
from isolate.data.loading.tasks import Task
from isolate.data.options import Options
from isolate.data.residents import resident_for
from isolate.data.shipping import Unshipper
from isolate.data.state.graph import Graph
from isolate.data.state.mirror import Mirror


class Start(NamedTuple):
    """A worker's first request. Every later one is a Task's fields."""

    worker: int
    workers: int
    seed: int
    modes: Any
    #: Its predecessor's last checkpoint, and how far that had come in its iterable.
    state: dict[str, Any] | None = None
    place: Place | None = None
    #: For a fresh worker: the trainer's id and settings, the pickled job, and the names of the dataset's parts.
    luggage: tuple[int, dict[Any, Any], bytes, list[str]] | None = None


class Worker:
    def __init__(self, job: Job | None = None) -> None:
        assert serve.current
        self._server = serve.current
        self._job = job
        self._desk: Desk | None = None
        self._checkpoint: Checkpoint | None = None
        self._place: Place | None = None
        self._is_retired = False

    def answer(self, request: Any) -> Any:
        if isinstance(request, Start):
            return self._start(request)
        job, desk, server = self._job, self._desk, self._server
        task = Task(*request)
        if server.calls and server.is_worn_out() and not obstacle(self._place, task.epoch):
            self._is_retired = True
        if job is None or desk is None or self._is_retired:
            return RETIRED, None
        server.calls += job.size_of(task)
        desk.progress[POSITION] = -1
        desk.progress[STAGE] = SUPERVISING if task.careful else SAMPLE
        try:
            loaded = job.load(task, desk)
            if task.mishap:
                desk.samples.tell_if_unexplained(task)
            return loaded
        except StopIteration as error:  # It would end the trainer's loop in silence.
            raise RuntimeError("the dataset, its collate_fn or its processor raised StopIteration") from error
        finally:
            if task.careful:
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
        job = self._job = self._unpack(*start.luggage) if start.luggage else self._job
        assert job
        if job.options.max_memory is None:  # It would look like a leak.
            lib.isolate_keep_freed_memory()
        torch.set_num_threads(1)
        torch_internals.set_modes(start.modes)
        torch_internals.set_worker_info(start.worker, start.workers, start.seed + start.worker, job.dataset)
        collation.stack_into(server.channel.allocate)
        # A decorator that the loader could not see, and that has options of its own, keeps its sandbox.
        function.keep_sandboxes_except_for([Options(), decorator_options(job.dataset) or Options()])
        if setup := job.options.setup:
            progress[STAGE] = SETUP
            set_up(setup, job.dataset)
        progress[STAGE] = INIT
        job.start(start.worker, start.workers, start.seed)
        self._checkpoint = Checkpoint(job)
        self._checkpoint.restore(start.state or {})
        job.resume(start.place)
        # This process has the environment already, and if it needed a fresh start, so do its own sandboxes.
        options = dataclasses.replace(
            job.options, env=(), python=None, start="fresh" if start.luggage else job.options.start
        )
        samples = Samples(job, options, server.box)
        self._desk = Desk(
            samples, progress, server.channel.allocate, server.box.clear_note, self._checkpoint.generators
        )
        server.start_counting_memory()

    def _unpack(self, trainer: int, settings: dict[Any, Any], blob: bytes, names: list[str]) -> Job:
        importlib.import_module("torch.utils.data")
        ledger.join(trainer)
        Mirror(Graph(), {}, bytes).apply(settings)
        job: Job = adoption.unpack(Unshipper(blob, {}.__getitem__))
        for part, name in zip(parts_of(job.dataset), names, strict=False):
            resident_for(part).lineage = name
        return job
