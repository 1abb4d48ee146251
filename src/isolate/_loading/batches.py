"""What a Batcher gives out: its rows, with their indices and labels."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch


class Batch(NamedTuple):
    #: A tensor, or a dict of them, with a row for each sample that was kept.
    input: Any
    #: Each row's index into the dataset.
    index: Any
    #: Each row's label, or None without `labels=`.
    label: Any
    #: What the processor passed along for each row.
    extra: list[Any]


def labelled(tensors: Any, indices: list[Any], extras: list[Any], labels: Any) -> Batch:
    """`labels` are from label_table()."""
    if type(indices[0]) is not int and not hasattr(indices[0], "__index__"):  # such as a dict's keys
        return Batch(tensors, indices, None if labels is None else [labels[key] for key in indices], extras)
    numbers = np.array(indices, np.int64)
    return Batch(tensors, torch.from_numpy(numbers), _look_up(labels, numbers), extras)


def label_table(labels: Any) -> Any:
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
