"""How torch tensors are pickled: as NumPy arrays. torch's own way goes through torch.save and takes the whole storage.

Imported only once a tensor is seen.
"""

from __future__ import annotations

import pickle
from typing import Any

import torch

from isolate.transport.arrays import Reduction

_NUMPY_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128),
}
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ROW_COMPRESSED = (torch.sparse_csr, torch.sparse_bsr)
_COLUMN_COMPRESSED = (torch.sparse_csc, torch.sparse_bsc)


def reduce_tensor(tensor: torch.Tensor) -> Reduction:
    kind = type(tensor)
    if kind is torch.Tensor and not tensor.requires_grad and not tensor.__dict__:
        try:
            return _from_numpy, (tensor.numpy(),)
        except (TypeError, RuntimeError):  # NumPy has no such type or layout.
            pass
    if tensor.grad_fn is not None:
        raise pickle.PicklingError(
            "it has a grad_fn, and an autograd graph cannot leave its process. Call .detach() on it"
        )
    if not tensor.is_cpu or tensor.is_quantized or tensor.is_nested or _pickles_itself(kind):
        return NotImplemented
    if kind is not torch.Tensor or tensor.requires_grad or tensor.__dict__:
        plain = torch.Tensor.as_subclass(tensor, torch.Tensor).detach()
        return _dressed, (plain, kind, tensor.requires_grad, tensor.__dict__)
    if tensor.layout is torch.sparse_coo:
        return _sparse, (tensor._indices(), tensor._values(), tuple(tensor.shape), tensor.is_coalesced())
    if tensor.layout in _ROW_COMPRESSED:
        return _compressed, (tensor.crow_indices(), tensor.col_indices(), *_rest(tensor))
    if tensor.layout in _COLUMN_COMPRESSED:
        return _compressed, (tensor.ccol_indices(), tensor.row_indices(), *_rest(tensor))
    if tensor.layout is not torch.strided:
        return NotImplemented
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.dtype in _NUMPY_DTYPES:
        return _from_numpy, (tensor.numpy(),)
    return _viewed_as, (tensor.view(_SAME_SIZE[tensor.element_size()]).numpy(), tensor.dtype)


def _pickles_itself(kind: type) -> bool:
    names = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__torch_dispatch__")
    return any(name in vars(base) for base in kind.__mro__[: kind.__mro__.index(torch.Tensor)] for name in names)


def _rest(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.values(), tuple(tensor.shape), str(tensor.layout).removeprefix("torch.")


def _from_numpy(array: Any) -> torch.Tensor:
    # torch has no read-only tensors, and arguments arrive read-only.
    return torch.from_numpy(array if array.flags.writeable else array.copy("K"))


def _viewed_as(array: Any, dtype: torch.dtype) -> torch.Tensor:
    return _from_numpy(array).view(dtype)


def _dressed(plain: torch.Tensor, kind: type[torch.Tensor], requires_grad: bool, attributes: dict[str, Any]) -> Any:
    tensor = plain.as_subclass(kind)
    if requires_grad:
        tensor.requires_grad = True
    tensor.__dict__.update(attributes)
    return tensor


def _sparse(indices: torch.Tensor, values: torch.Tensor, shape: tuple[int, ...], coalesced: bool) -> torch.Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=False)


def _compressed(outer: Any, inner: Any, values: Any, shape: tuple[int, ...], layout: str) -> torch.Tensor:
    return torch.sparse_compressed_tensor(
        outer, inner, values, shape, dtype=values.dtype, layout=getattr(torch, layout), check_invariants=False
    )
