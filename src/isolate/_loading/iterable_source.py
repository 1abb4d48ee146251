"""DataLoader's source for an IterableDataset."""

from __future__ import annotations

import itertools
import multiprocessing.util
from typing import Any

import torch
from torch.utils.data import graph_settings

from isolate._loading.indexed_source import LoaderSource
from isolate._loading.source import EMPTY, ENDED, IteratorState, WorkerContext
from isolate._loading.tasks import Task
from isolate._options import Options
from isolate._process.protocol import POSITION
from isolate._supervise.naming import name_item
from isolate._supervise.recorder import Recorder


class IterableSource(LoaderSource):
    is_iterable = True

    def __init__(self, loader: Any, options: Options) -> None:
        super().__init__(loader, options, None)
        self._size = 1
        self._drops_last = loader.drop_last
        self._is_in_worker = bool(loader.num_workers)
        self._epoch = -1
        self._has_ended = True
        self._has_retired = False
        self._recorder: Recorder | None = None
        self._resumes_from: IteratorState | None = None

    def size_of(self, task: Task) -> int:
        return task.size

    def open(self, task: Task, context: WorkerContext) -> None:
        state = self._resumes_from if self._resumes_from and self._resumes_from.epoch == task.epoch else None
        if self._epoch < 0:
            multiprocessing.util.Finalize(None, self._leave, exitpriority=1)
        self._epoch, self._has_ended, self._size = task.epoch, True, task.size
        self._recorder = self._resumes_from = None
        if state and state.has_ended:
            return
        if task.indices is not None:
            graph_settings.apply_random_seed(self.dataset, torch.Generator().manual_seed(task.indices))
        # A worker's generators are its own, and its Snapshot has them.
        recorder = self._recorder = Recorder(self.dataset, self._size, None if self._is_in_worker else self)
        unwatched = context._replace(progress=[0] * 8)  # The Recorder reports the progress of a replay.
        self._has_ended = False
        try:
            recorder.open(lambda: iter(self.dataset), lambda: self._batch(unwatched), state and state.replay)
        except BaseException:
            self._has_ended = True
            raise

    def next(self, task: Task, context: WorkerContext) -> tuple[int, Any]:
        """A task with a negative number only begins the pass."""
        if task.epoch != self._epoch:
            self.open(task, context)
        self._size, self._has_retired = task.size, False
        if task.number < 0:
            return EMPTY, None
        if self._has_ended or self._recorder is None:
            return ENDED, None
        return self._recorder.run(lambda: self._batch(context))  # type: ignore[no-any-return]

    def get_state(self) -> IteratorState | None:
        if self._epoch < 0:
            return None
        return IteratorState(self._epoch, self._has_ended, self._recorder.take_records() if self._recorder else ())

    def set_state(self, state: IteratorState | None) -> None:
        self._epoch, self._resumes_from = -1, state

    def retires_before(self, task: Task, is_due: bool) -> bool:
        if self._recorder is None:
            return is_due
        if task.epoch != self._epoch:
            return is_due or self._recorder.has_loaded
        self._has_retired = is_due and (self._has_ended or self._recorder.has_checkpoint)
        return self._has_retired

    def _leave(self) -> None:
        """Runs the `finally` of a generator whose pass was left early, but not of one whose pass a successor has."""
        if not self._has_retired:
            self._recorder = None

    def _batch(self, context: WorkerContext) -> tuple[int, Any]:
        assert self._recorder
        items, progress, clear_note = self._recorder.iterator, context.progress, context.clear_note
        samples: list[Any] = []
        for position in range(self._size):
            progress[POSITION] = position
            clear_note()
            try:
                samples += itertools.islice(items, 1)
            except Exception as error:
                name_item(error, self.dataset, self._recorder.steps, position)
                raise
            if len(samples) <= position:
                self._has_ended = True
                break
        if not samples or (self._drops_last and len(samples) < self._size):
            return ENDED, None
        return self.collate(samples, len(samples), context)
