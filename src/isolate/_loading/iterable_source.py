"""DataLoader's job for an IterableDataset."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import graph_settings

from isolate._loading.indexed_source import LoaderJob
from isolate._loading.source import BATCH, COLLATE, ENDED, IteratorState, WorkerContext
from isolate._loading.tasks import Task
from isolate._options import Options
from isolate._process.protocol import POSITION, STAGE


class IterableJob(LoaderJob):
    is_iterable = True

    def __init__(self, loader: Any, options: Options) -> None:
        super().__init__(loader, options, None)
        self.size: int = loader.batch_size or 1
        self._drops_last = loader.drop_last
        self._epoch = -1
        self._batches = 0
        #: None once they have ended.
        self._items: Iterator[Any] | None = None
        self._resumes_from: IteratorState | None = None

    def size_of(self, task: Task) -> int:
        return self.size

    def load(self, task: Task, desk: WorkerContext) -> tuple[int, Any]:
        return self.next_batch(task, desk.progress, desk.clear_note)

    def next_batch(self, task: Task, progress: Any, clear_note: Any) -> tuple[int, Any]:
        if task.epoch != self._epoch:
            self.open(task)
        if (items := self._items) is None:
            return ENDED, None
        samples: list[Any] = []
        for position in range(self.size):
            progress[POSITION] = position
            clear_note()
            samples += itertools.islice(items, 1)
            if len(samples) <= position:
                self._items = None
                break
        if not samples or (self._drops_last and len(samples) < self.size):
            return ENDED, None
        self._batches += 1
        progress[STAGE] = COLLATE
        return BATCH, self.collate(samples)

    def place(self) -> IteratorState | None:
        if self._epoch < 0:
            return None
        has_ended = self._items is None
        return IteratorState(self._epoch, self._batches, has_ended, "" if has_ended else self._state())

    def resume(self, place: IteratorState | None) -> None:
        self._epoch, self._resumes_from = -1, place

    def open(self, task: Task) -> None:
        place = self._resumes_from if self._resumes_from and self._resumes_from.epoch == task.epoch else None
        self._epoch, self._batches = task.epoch, place.batches if place else 0
        self._items = self._resumes_from = None
        if place and place.has_ended:
            return
        if task.indices is not None:
            graph_settings.apply_random_seed(self.dataset, torch.Generator().manual_seed(task.indices))
        if place:
            assert isinstance(place.state, bytes)
            self.dataset.load_state_dict(pickle.loads(place.state))
        self._items = iter(self.dataset)

    def _state(self) -> bytes | str:
        if not (hasattr(self.dataset, "state_dict") and hasattr(self.dataset, "load_state_dict")):
            return "it has no state_dict() and load_state_dict()"
        try:
            return pickle.dumps(self.dataset.state_dict())
        except Exception as error:  # torch never calls it, so it must not fail a pass that goes well.
            return f"its state_dict() gave {type(error).__name__}: {error}"
