"""How torch tensors are pickled: as NumPy arrays. torch's own way goes through torch.save and takes the whole storage.

The codec imports this only once it sees a tensor.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING:  # Batcher imports this module where there is no C helper.
    from isolate._transport.arrays import Reduction

NUMPY_TYPES = {
    getattr(torch, name): np.dtype(name)
    for name in (
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "float32",
        "float64",
        "complex64",
        "complex128",
    )
}
_ROW_COMPRESSED = (torch.sparse_csr, torch.sparse_bsr)
_COLUMN_COMPRESSED = (torch.sparse_csc, torch.sparse_bsc)


class _Memory:
    """Shows NumPy a tensor's memory, and keeps the tensor alive for as long as the array exists."""

    __slots__ = ("__array_interface__", "tensor")


def array_view(tensor: torch.Tensor) -> Any:
    """An array over a strided CPU tensor's memory. It holds integers if NumPy lacks the tensor's dtype.

    Tensor.numpy() would make the user's tensor refuse resize_() from then on.
    """
    size, strides = tensor.element_size(), None
    kind = NUMPY_TYPES[tensor.dtype] if tensor.dtype in NUMPY_TYPES else np.dtype(f"i{size}")
    if not (address := tensor.data_ptr()):  # It is empty, or one of torch's zeros that have no memory.
        return np.zeros(tensor.shape, kind)
    if not tensor.is_contiguous():
        strides = tuple(stride * size for stride in tensor.stride())
    memory: Any = _Memory()
    memory.tensor = tensor
    memory.__array_interface__ = {
        "data": (address, False),
        "shape": tensor.shape,
        "strides": strides,
        "typestr": kind.str,
        "version": 3,
    }
    return np.asarray(memory)


def dense_memory(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """The NumPy dtype, shape, address and size of a tensor that these four describe completely."""
    dtype = NUMPY_TYPES.get(tensor.dtype)
    if dtype is not None and not _special_reducer(tensor) and tensor.is_contiguous() and (address := tensor.data_ptr()):
        return dtype, tensor.shape, address, tensor.nbytes
    return None


def reduce_tensor(tensor: torch.Tensor) -> Reduction:
    if tensor.grad_fn is not None:
        raise pickle.PicklingError(
            "it has a grad_fn, and an autograd graph cannot leave its process. Call .detach() on it"
        )
    if reducer := _special_reducer(tensor):
        return reducer(tensor)
    if tensor.dtype in NUMPY_TYPES:
        return _from_numpy, (array_view(tensor),)
    return _viewed_as, (array_view(tensor), tensor.dtype)


def _special_reducer(tensor: torch.Tensor) -> Callable[[torch.Tensor], Reduction] | None:
    """How to pickle a tensor that is more than strided memory on the CPU. None for an ordinary tensor."""
    if not tensor.is_cpu or tensor.is_quantized or tensor.is_nested:
        return lambda _: NotImplemented  # pickle then uses torch's own way
    if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.__dict__:
        return _reduce_with_attributes
    if tensor.layout is not torch.strided:
        return _reduce_sparse
    if tensor.is_conj() or tensor.is_neg():
        return lambda lazy: reduce_tensor(lazy.resolve_conj().resolve_neg())
    return None


def _reduce_with_attributes(tensor: torch.Tensor) -> Reduction:
    kind = type(tensor)
    if _pickles_itself(kind):
        return NotImplemented
    plain = (tensor if kind is torch.Tensor else torch.Tensor.as_subclass(tensor, torch.Tensor)).detach()
    return _with_attributes, (plain, kind, tensor.requires_grad, tensor.__dict__)


def _reduce_sparse(tensor: torch.Tensor) -> Reduction:
    if tensor.layout is torch.sparse_coo:
        return _sparse, (tensor._indices(), tensor._values(), tuple(tensor.shape), tensor.is_coalesced())
    if tensor.layout in _ROW_COMPRESSED:
        return _compressed, (tensor.crow_indices(), tensor.col_indices(), *_values_shape_layout(tensor))
    if tensor.layout in _COLUMN_COMPRESSED:
        return _compressed, (tensor.ccol_indices(), tensor.row_indices(), *_values_shape_layout(tensor))
    return NotImplemented


def _pickles_itself(kind: type) -> bool:
    names = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__torch_dispatch__")
    return any(name in vars(base) for base in kind.__mro__[: kind.__mro__.index(torch.Tensor)] for name in names)


def _values_shape_layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.values(), tuple(tensor.shape), str(tensor.layout).removeprefix("torch.")


def _from_numpy(array: Any) -> torch.Tensor:
    # torch has no read-only tensors, and arguments arrive read-only.
    return torch.from_numpy(array if array.flags.writeable else array.copy("K"))


def _viewed_as(array: Any, dtype: torch.dtype) -> torch.Tensor:
    return _from_numpy(array).view(dtype)


def _with_attributes(
    plain: torch.Tensor, kind: type[torch.Tensor], requires_grad: bool, attributes: dict[str, Any]
) -> Any:
    tensor = plain if kind is torch.Tensor else plain.as_subclass(kind)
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
