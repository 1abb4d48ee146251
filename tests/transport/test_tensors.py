"""torch tensors cross in both directions with their dtype, shape, layout and type."""

import copy
import pickle

import pytest
from sandbox_support import LARGE, SMALL, block_of

import isolate

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
both_sizes = pytest.mark.parametrize("size", [SMALL, LARGE])


class Tagged(torch.Tensor):
    pass


@isolate.sandboxed
def call(function, *args):
    return function(*args)


def echo(value):
    """An argument that requires a gradient may not come back itself."""
    return call(lambda got: copy.copy(got) if got.requires_grad else got, value)


@both_sizes
def test_every_dtype(size):
    dtypes = {one for one in vars(torch).values() if isinstance(one, torch.dtype) and ".q" not in str(one)}
    assert torch.bfloat16 in dtypes
    for dtype in dtypes:
        raw = torch.randint(2, (size, 16), dtype=torch.uint8)
        got = echo(raw.view(dtype))
        assert got.dtype == dtype and torch.equal(got.view(torch.uint8), raw)
        assert bool(block_of(got)) == (size == LARGE)


@pytest.mark.parametrize("side", [2, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_layouts_and_views(side, dtype):
    whole = torch.randn(2, 3, side, side).to(dtype)
    dense = [whole.contiguous(memory_format=torch.channels_last), whole.permute(3, 1, 0, 2), whole[1], whole.conj()]
    for tensor in dense:
        assert echo(tensor).stride() == tensor.stride()
    for tensor in [*dense, whole[..., ::2], whole[:0], whole[0, 0, 0, 0], whole[:1].expand(4, -1, -1, -1)]:
        got = echo(tensor)
        assert got.shape == tensor.shape and got.dtype == dtype and torch.equal(got, tensor)
        assert got.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
        assert not got.zero_().any()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_sparse_tensors(requires_grad):
    dense = torch.eye(6)
    kinds = dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc(), dense.to_sparse_bsr((2, 2))
    for tensor in kinds:
        got = call(lambda got: got.detach().requires_grad_(got.requires_grad), tensor.requires_grad_(requires_grad))
        assert (got.layout, got.requires_grad) == (tensor.layout, requires_grad)
        assert torch.equal(got.detach().to_dense(), dense)


@both_sizes
def test_types_and_attributes(size):
    tagged = torch.ones(size).as_subclass(Tagged)
    tagged.unit = "m"
    for tensor in (tagged, torch.nn.Parameter(torch.ones(size)), torch.ones(size, requires_grad=True)):
        got = echo(tensor)
        assert (type(got), got.requires_grad, vars(got)) == (type(tensor), tensor.requires_grad, vars(tensor))
        assert got.is_leaf and got.sum() == size


def test_tensors_that_only_torch_can_pickle():
    quantized = torch.quantize_per_tensor(torch.ones(4), 0.5, 0, torch.qint8)
    assert torch.equal(echo(quantized).dequantize(), torch.ones(4))
    assert echo(torch.empty(3, device="meta")).is_meta


def test_a_result_with_a_graph_is_refused():
    with pytest.raises(pickle.PicklingError, match=r"result\['loss'\].*detach"):
        call(lambda: {"loss": torch.ones(3, requires_grad=True) * 2})


@both_sizes
def test_a_write_to_an_argument_fails_instead_of_vanishing(size):
    out = torch.zeros(size)
    with pytest.raises(ValueError, match="changed in place"):
        call(lambda tensor: tensor.add_(1), out)
    assert not out.any()


def test_a_tensor_keeps_its_block_for_as_long_as_any_view_is_held():
    views = [call(lambda value=value: torch.full((LARGE,), value))[5:10] for value in range(20)]
    assert [view.tolist() for view in views] == [[value] * 5 for value in range(20)]
