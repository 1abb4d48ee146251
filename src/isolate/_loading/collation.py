"""Has torch's default collate stack into recycled blocks. Its own way takes new pages in /dev/shm for each batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from isolate import _torch_internals
from isolate._loading.batch_buffer import empty
from isolate._loading.stacking import PLAIN_TYPES, stacked
from isolate._native import rows
from isolate._transport.blocks import Bytes


def stack_into(allocate: Callable[[int], Bytes]) -> None:
    """For the rest of this worker's life."""
    table = _torch_internals.collate_table()
    stock_tensors, stock_arrays = table[torch.Tensor], table[np.ndarray]

    def tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
        if (whole := stacked(batch)) is not None:
            return whole
        first = batch[0]
        if first.is_nested or first.layout is not torch.strided:
            return stock_tensors(batch, collate_fn_map=collate_fn_map)  # which refuses them
        if type(first) is not torch.Tensor or not first.is_cpu or first.is_quantized:
            return torch.stack(batch)
        return torch.stack(batch, out=empty((len(batch), *first.shape), first.dtype, allocate))

    def arrays(batch: Any, *, collate_fn_map: Any = None) -> Any:
        if (whole := stacked(batch)) is not None:
            return torch.from_numpy(whole)
        shape, dtype = batch[0].shape, batch[0].dtype
        if not (shape and dtype.isbuiltin == 1 and dtype.char in PLAIN_TYPES and batch[0].size):
            return stock_arrays(batch, collate_fn_map=collate_fn_map)
        whole = np.ndarray((len(batch), *shape), dtype, allocate(len(batch) * batch[0].nbytes))
        if not rows.stack(tuple(batch), whole):
            if not all(type(one) is np.ndarray and one.shape == shape and one.dtype == dtype for one in batch):
                return stock_arrays(batch, collate_fn_map=collate_fn_map)
            np.concatenate(batch, out=whole.reshape(-1, *shape[1:]))
        return torch.from_numpy(whole)

    # What the user has put in the table stays.
    if getattr(stock_tensors, "__module__", "").startswith("torch."):
        table[torch.Tensor] = tensors
        if getattr(stock_arrays, "__module__", "").startswith("torch."):
            table[np.ndarray] = arrays
