"""What a Batcher does in the trainer, wherever its batches are filled."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, IterableDataset

from isolate import _torch_internals
from isolate._loading.samplers import NamedSampler
from isolate._options import whole_number


class Batch(NamedTuple):
    #: A tensor, or a dict of them, with a row for each sample that was kept.
    input: Any
    #: Each row's index into the dataset.
    index: Any
    #: Each row's label, or None without `labels=`.
    label: Any
    #: What the processor passed along for each row.
    extra: list[Any]


class Batches:
    """The order of each epoch, and the indices and labels of each batch."""

    def __init__(
        self,
        dataset: Any,
        processor: Any,
        batch_size: int | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        drop_last: bool = False,
        labels: Any = None,
        weights: Any = None,
        pin_memory: bool = False,
        seed: int | None = None,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError("Batcher needs a dataset that can be indexed. For an iterable, use isolate.DataLoader.")
        _check_processor(processor)
        if labels is not None and len(labels) != len(dataset):
            raise ValueError(f"labels= has {len(labels)} labels for {len(dataset)} samples")
        self.dataset = dataset
        self.epoch = 0
        self.seed = int(torch.empty((), dtype=torch.int64).random_()) if seed is None else whole_number("seed", seed, 0)
        self.sampler, self.batch_sampler = _samplers(
            dataset, sampler, batch_sampler, batch_size, drop_last, labels, weights
        )
        self._labels = _as_table(labels)
        self._pins = pin_memory and _torch_internals.can_pin()
        self._told = 0

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def set_epoch(self, epoch: int) -> None:
        """Says which epoch the next pass is. Otherwise each pass is the one after the last."""
        self.epoch = whole_number("epoch", epoch, 0)
        self._tell_sampler(always=True)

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

    def _finish(self, parts: tuple[Any, list[Any], list[Any]]) -> Batch:
        tensors, indices, extras = parts
        index: Any
        if type(indices[0]) is not int and not hasattr(indices[0], "__index__"):  # such as a dict's keys
            index, label = indices, None if self._labels is None else [self._labels[key] for key in indices]
        else:
            numbers = np.array(indices, np.int64)
            index, label = torch.from_numpy(numbers), _look_up(self._labels, numbers)
        batch: Batch = Batch(tensors, index, label, extras)
        return _torch_internals.pinned(batch) if self._pins else batch


def _check_processor(processor: Any) -> None:
    try:
        with contextlib.suppress(ValueError):  # A built-in may not tell its parameters.
            inspect.signature(processor).bind("record", "options", "out")
    except TypeError:
        raise TypeError(f"processor must be a function (record, options, out), not {processor!r}") from None


def _samplers(
    dataset: Any, sampler: Any, batch_sampler: Any, batch_size: Any, drop_last: bool, labels: Any, weights: Any
) -> tuple[Any, Any]:
    if batch_sampler is not None:
        if sampler is not None or batch_size is not None or drop_last or weights is not None:
            raise ValueError(
                "batch_sampler= settles the batches, so sampler=, batch_size= and drop_last= cannot go with it"
            )
        return None, batch_sampler
    if sampler is not None and not isinstance(sampler, Iterable):
        raise TypeError(f"sampler must be a torch sampler, a list of indices or a name, not {sampler!r}")
    if sampler is None or isinstance(sampler, str):
        sampler = NamedSampler(sampler or "linear", len(dataset), labels, weights)
    elif weights is not None:
        raise ValueError('weights= and sampler="label-distribution" go together')
    size = 1 if batch_size is None else whole_number("batch_size", batch_size, 1)
    return sampler, BatchSampler(sampler, size, bool(drop_last))


def _as_table(labels: Any) -> Any:
    if labels is None or isinstance(labels, torch.Tensor | dict):
        return labels
    try:
        table = np.asarray(labels)
    except ValueError:  # They differ in length.
        return list(labels)
    return table if table.dtype.kind in "biuf" else list(labels)


def _look_up(labels: Any, numbers: Any) -> Any:
    if isinstance(labels, np.ndarray):
        return torch.from_numpy(labels[numbers])
    if isinstance(labels, torch.Tensor):
        return labels[torch.from_numpy(numbers)]
    return None if labels is None else [labels[number] for number in numbers.tolist()]
