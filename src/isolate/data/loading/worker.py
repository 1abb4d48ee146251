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
from isolate.data.loading.job import COLLATE, INIT, SAMPLE, SETUP, SUPERVISING, Desk, Job, Task
from isolate.data.loading.parts import decorators_of, parts_of
from isolate.data.loading.samples import Samples
from isolate.data.options import Options, takes_dataset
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
    #: Its predecessor's last checkpoint, and the place that its iterable had reached.
    state: tuple[Any, Any] | None
    #: For a fresh worker: the trainer's id and settings, the pickled job, and the names of the dataset's parts.
    luggage: tuple[int, dict[Any, Any], bytes, list[str]] | None


class Worker:
    def __init__(self, job: Job | None = None) -> None:
        assert serve.current
        self._server = serve.current
        self._job = job
        self._desk: Desk | None = None
        self._checkpoint: Checkpoint | None = None
        self._is_retired = False

    def answer(self, request: Any) -> Any:
        if isinstance(request, Start):
            return self._start(request)
        job, desk, server = self._job, self._desk, self._server
        self._is_retired = self._is_retired or server.is_worn_out()
        if job is None or desk is None or self._is_retired:  # The trainer gives the task to its successor.
            return None
        task = Task(*request)
        server.calls += len(task.indices) if isinstance(task.indices, list) else 1
        desk.progress[POSITION] = -1
        desk.progress[STAGE] = SUPERVISING if task.careful else SAMPLE
        try:
            return job.load(task, desk)
        except StopIteration as error:  # It would end the trainer's loop in silence.
            raise RuntimeError("the dataset or its collate_fn raised StopIteration") from error
        finally:
            if task.careful:
                desk.samples.close()
            desk.progress[STAGE] = COLLATE

    def changes(self) -> Any:
        if self._job is None or self._checkpoint is None or not self._job.has_state:
            return None
        state, position = self._checkpoint.update(), self._job.position()
        return None if state is None and position is None else (state, position)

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
        covered = [decorator.options for decorator in decorators_of(job.dataset)[:1]]
        function.keep_sandboxes_except_for([Options(), *covered])
        if setup := job.options.setup:
            progress[STAGE] = SETUP
            for arguments in [(part,) for part in parts_of(job.dataset)] if takes_dataset(setup) else [()]:
                setup(*arguments)
        progress[STAGE] = INIT
        job.start(start.worker, start.workers, start.seed)
        self._checkpoint = Checkpoint(job)
        if start.state:
            self._checkpoint.restore(start.state[0] or {})
            job.resume(start.state[1])
        # This process has the environment already, and if it needed a fresh start, so do its own sandboxes.
        options = dataclasses.replace(
            job.options, env=(), python=None, start="fresh" if start.luggage else job.options.start
        )
        samples = Samples(job.dataset, options, job.sample_function(), job.population)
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
