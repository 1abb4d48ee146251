"""Small messages go without pickle. They must arrive as they would with it, or be left to it."""

import collections
import contextlib
import enum
import struct
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import isolate
from isolate._native import simple
from isolate._transport.channel import BLOCK_THRESHOLD
from isolate._transport.simple import TYPES

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
dtypes = st.sampled_from([np.dtype(code) for code in "?bBhHiIlLqQefdFD"])
arrays = hnp.arrays(dtypes, hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3))
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    st.text(max_size=9),
    st.binary(max_size=9),
    dtypes.flatmap(hnp.from_dtype),
    arrays,
)
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.integers(0, 9) | st.text(), inner),
    max_leaves=6,
)


class Colour(enum.IntEnum):
    RED = 1


def pack(value, with_arrays=True):
    return simple.pack(value, TYPES, with_arrays, bytearray(BLOCK_THRESHOLD), None)


def exactly(value):
    """Equal only for values of the same types, bit for bit."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype.char, value.shape, value.tobytes()
    if isinstance(value, dict | list | tuple):
        return type(value), [exactly(item) for item in (value.items() if isinstance(value, dict) else value)]
    return type(value), struct.pack("d", value) if type(value) is float else value


def nested(depth):
    return (nested(depth - 1),) if depth else ()


@seeded
@given(values)
def test_a_simple_value_comes_back_exactly(value):
    assert exactly(simple.unpack(pack(value), TYPES, None)) == exactly(value)


SHARED = np.zeros(3)
NOT_SIMPLE = {
    "a large integer": 2**63,
    "a lone surrogate": "\udc80",
    "a subclass of int": Colour.RED,
    "a subclass of dict": collections.OrderedDict(a=1),
    "one array twice": (SHARED, SHARED),
    "one list twice": [[]] * 2,
    "another byte order": np.zeros(3, ">f4"),
    "a dtype with metadata": np.zeros(3, np.dtype("f4", metadata={"unit": "m"})),
    "another order of axes": np.zeros((3, 2), order="F"),
    "a view with gaps": np.zeros(6)[::2],
    "nine axes": np.zeros((1,) * 9),
    "too many bytes": [np.zeros(BLOCK_THRESHOLD // 16), np.zeros(BLOCK_THRESHOLD // 16)],
    "too many values": tuple(range(256)),
    "too deep": nested(8),
}


@pytest.mark.parametrize("name", NOT_SIMPLE)
def test_what_it_would_alter_is_left_to_pickle(name):
    assert pack(NOT_SIMPLE[name]) is None
    assert exactly(isolate.sandboxed(lambda: NOT_SIMPLE[name])()) == exactly(NOT_SIMPLE[name])


def test_the_limits_of_writer_and_reader_agree():
    for value in (tuple(range(255)), nested(7), np.zeros((1,) * 8), np.zeros(BLOCK_THRESHOLD - 18, np.uint8)):
        assert exactly(simple.unpack(pack(value), TYPES, None)) == exactly(value)


def test_a_large_array_travels_beside_the_message():
    large, buffers = np.arange(BLOCK_THRESHOLD, dtype="i").reshape(2, -1), []
    assert pack(large) is None
    assert simple.pack((large, object()), TYPES, True, bytearray(BLOCK_THRESHOLD), buffers) is None and not buffers
    body = simple.pack({"x": large}, TYPES, True, bytearray(BLOCK_THRESHOLD), buffers)
    assert buffers == [(large, large.ctypes.data, large.nbytes)] and len(body) < 100
    assert exactly(simple.unpack(body, TYPES, [large.copy()])) == exactly({"x": large})
    for too_little in (None, [], [large[0]]):
        with pytest.raises((ValueError, TypeError)):
            simple.unpack(body, TYPES, too_little)


def test_one_object_in_two_places_arrives_as_one():
    first, second = isolate.sandboxed(lambda: (SHARED, SHARED))()
    assert first is second


def test_arrays_among_arguments_are_left_to_pickle_which_makes_them_read_only():
    assert pack((SHARED,), with_arrays=False) is None
    assert not isolate.sandboxed(lambda array: array.flags.writeable)(SHARED)


def test_only_plain_tensors_are_simple():
    torch = pytest.importorskip("torch")
    for tensor in (torch.arange(12.0).view(3, 4)[1:], torch.tensor(True), torch.tensor([1j])):
        got, label = simple.unpack(pack((tensor, 7)), TYPES, None)
        assert (type(got), got.dtype, label) == (torch.Tensor, tensor.dtype, 7)
        assert torch.equal(got, tensor)
    marked = torch.ones(2)
    marked.source = "a.png"
    others = [
        marked,
        torch.ones(2, requires_grad=True),
        torch.ones(2, 3).T,
        torch.ones(2, dtype=torch.bfloat16),
        torch.ones(2).to_sparse(),
        torch.ones(2, device="meta"),
        torch.tensor([1j]).conj(),
        torch.tensor([1j]).conj().imag,
        torch.nn.Parameter(torch.ones(2), requires_grad=False),
        torch.ones((1,) * 9),
    ]
    assert [pack(tensor) for tensor in others] == [None] * len(others)


@seeded
@given(values, st.data())
def test_a_damaged_message_is_refused_or_read_within_its_bounds(value, data):
    body = pack(value)
    at = data.draw(st.integers(0, len(body) - 1))
    for wrong_length in (body[:at], body + b"\0"):
        with pytest.raises(ValueError):
            simple.unpack(wrong_length, TYPES, None)
    noise = data.draw(st.binary(min_size=1, max_size=9))
    with contextlib.suppress(ValueError, TypeError):  # An overrun would show under the sanitizers.
        simple.unpack(body[:at] + noise + body[at + len(noise) :], TYPES, None)


def test_no_reference_is_kept_or_lost():
    parts = [np.zeros(2), np.dtype("d"), np.float32(1), "text" * 9, [2.5], {"key": 1}]
    value = (parts[0], *parts[2:])
    before = [sys.getrefcount(part) for part in parts], sys.getallocatedblocks()
    for _ in range(5000):
        body = pack(value)
        simple.unpack(body, TYPES, None)
        pack((value, object()))
        with contextlib.suppress(ValueError):
            simple.unpack(body[:-3], TYPES, None)
    assert [sys.getrefcount(part) for part in parts] == before[0]
    assert sys.getallocatedblocks() - before[1] < 1000
