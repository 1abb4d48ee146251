"""DataLoader's source for an IterableDataset."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import graph_settings

from isolate._loading.indexed_source import LoaderSource
from isolate._loading.source import ENDED, IteratorState, WorkerContext
from isolate._loading.tasks import Task
from isolate._options import Options
from isolate._process.protocol import POSITION


class IterableSource(LoaderSource):
    is_iterable = True

    def __init__(self, loader: Any, options: Options) -> None:
        super().__init__(loader, options, None)
        self._size: int = loader.batch_size or 1
        self._drops_last = loader.drop_last
        self._epoch = -1
        self._batches = 0
        #: None once they have ended.
        self._items: Iterator[Any] | None = None
        self._resumes_from: IteratorState | None = None

    def size_of(self, task: Task) -> int:
        return self._size

    def open(self, task: Task) -> None:
        state = self._resumes_from if self._resumes_from and self._resumes_from.epoch == task.epoch else None
        self._epoch, self._batches = task.epoch, state.batches if state else 0
        self._items = self._resumes_from = None
        if state and state.has_ended:
            return
        if task.indices is not None:
            graph_settings.apply_random_seed(self.dataset, torch.Generator().manual_seed(task.indices))
        if state:
            assert isinstance(state.state_dict, bytes)
            self.dataset.load_state_dict(pickle.loads(state.state_dict))
        self._items = iter(self.dataset)

    def next(self, task: Task, context: WorkerContext) -> tuple[int, Any]:
        if task.epoch != self._epoch:
            self.open(task)
        if (items := self._items) is None:
            return ENDED, None
        progress, clear_note = context.progress, context.clear_note
        samples: list[Any] = []
        for position in range(self._size):
            progress[POSITION] = position
            clear_note()
            samples += itertools.islice(items, 1)
            if len(samples) <= position:
                self._items = None
                break
        if not samples or (self._drops_last and len(samples) < self._size):
            return ENDED, None
        self._batches += 1
        return self.collate(samples, context)

    def get_state(self) -> IteratorState | None:
        if self._epoch < 0:
            return None
        has_ended = self._items is None
        return IteratorState(self._epoch, self._batches, has_ended, "" if has_ended else self._state_dict())

    def set_state(self, state: IteratorState | None) -> None:
        self._epoch, self._resumes_from = -1, state

    def _state_dict(self) -> bytes | str:
        if not (hasattr(self.dataset, "state_dict") and hasattr(self.dataset, "load_state_dict")):
            return "it has no state_dict() and load_state_dict()"
        try:
            return pickle.dumps(self.dataset.state_dict())
        except Exception as error:  # torch never calls it, so it must not fail a pass that goes well.
            return f"its state_dict() gave {type(error).__name__}: {error}"
