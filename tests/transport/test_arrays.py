"""NumPy arrays cross in both directions with their dtype, shape, layout and type."""

import collections
import dataclasses
import pickle
import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from sandbox_support import LARGE, SMALL, block_of

import isolate

Pair = collections.namedtuple("Pair", "left right")
both_sizes = pytest.mark.parametrize("size", [SMALL, LARGE])
seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)


@dataclasses.dataclass
class Box:
    content: object


class Tagged(np.ndarray):
    pass


@isolate.sandboxed
def call(function, *args):
    return function(*args)


def same(value):
    return value


def order_of_axes(array):
    return sorted((axis for axis, size in enumerate(array.shape) if size > 1), key=lambda at: -abs(array.strides[at]))


def assert_alike(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, np.ndarray):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        for field in wanted.dtype.names or ():
            assert got[field].tobytes() == wanted[field].tobytes()
        assert wanted.dtype.names or got.tobytes() == wanted.tobytes()
        assert got.flags.writeable and got.flags.aligned
        assert not wanted.size or order_of_axes(got) == order_of_axes(wanted)
    elif isinstance(wanted, Box | dict):
        got, wanted = (vars(one) if isinstance(one, Box) else one for one in (got, wanted))
        assert_alike(list(got.items()), list(wanted.items()))
    elif isinstance(wanted, list | tuple):
        for mine, theirs in zip(got, wanted, strict=True):
            assert_alike(mine, theirs)
    else:
        assert got == wanted


@st.composite
def arrays(draw):
    dtype = draw(hnp.scalar_dtypes() | hnp.byte_string_dtypes() | hnp.unicode_string_dtypes() | hnp.array_dtypes())
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    shape += draw(st.sampled_from([(), (), (1500,)]))
    noise = np.random.default_rng(draw(st.integers(0, 99))).bytes(int(np.prod(shape)) * dtype.itemsize)
    array = np.ndarray(shape, dtype, bytearray(noise)).transpose(draw(st.permutations(range(len(shape)))))
    array = array[(*(slice(None, None, draw(st.sampled_from([1, 1, -1, 2]))) for _ in shape), ...)]
    array.flags.writeable = draw(st.booleans())
    return array


def containers(inner):
    kinds = st.lists(inner, max_size=3), st.dictionaries(st.text(max_size=3), inner, max_size=3), st.tuples(inner)
    return st.one_of(*kinds, st.builds(Pair, inner, inner), st.builds(Box, inner))


@pytest.mark.slow
def test_any_nest_of_arrays_comes_back_as_it_went():
    held = collections.deque(maxlen=5)

    @seeded
    @given(st.recursive(arrays() | st.integers() | st.none(), containers, max_leaves=5))
    def check(value):
        held.append((call(same, value), value))
        for got, wanted in held:
            assert_alike(got, wanted)

    check()


@both_sizes
def test_unusual_dtypes(size):
    padded = np.dtype([("flag", "u1"), ("value", ">f8", (2,))], align=True)
    for dtype in [padded, np.longdouble, "M8[ns]", ">i4", np.dtype("f4", metadata={"unit": "m"}), "q", "V8"]:
        array = np.arange(size).astype(dtype)
        got = call(same, array)
        assert_alike(got, array)
        # NumPy 1.26 gives empty metadata to every datetime type that it unpickles.
        assert (got.dtype.char, got.dtype.metadata or None) == (array.dtype.char, array.dtype.metadata)


def test_arrays_of_objects():
    ragged = np.array([np.ones(LARGE), "text", None], dtype=object)
    got = call(same, ragged)
    assert got.dtype == object and got.flags.writeable and got[0].sum() == LARGE and list(got[1:]) == ["text", None]


@both_sizes
def test_subclasses_keep_their_type(size, tmp_path):
    plain = np.arange(size, dtype=float)
    plain.tofile(tmp_path / "data")
    tagged = plain.view(Tagged)
    tagged.unit = "m"
    masked = np.ma.masked_less(plain, 5)
    mapped = np.memmap(tmp_path / "data", float, "r")
    for array in (tagged, mapped, np.rec.fromarrays([plain, plain], names="a,b"), masked):
        assert_alike(call(same, array), array)
    assert call(same, tagged).unit == "m"
    assert call(same, masked).mask.sum() == 5


def test_large_arrays_use_shared_memory_at_any_depth_and_in_both_directions():
    got = call(lambda: {"a": [Box(Pair(1, (np.ones(LARGE),)))], "b": np.ones(SMALL)})
    assert block_of(got["a"][0].content.right[0]) and not block_of(got["b"])
    assert call(lambda nest: block_of(nest["a"][0]), {"a": [np.ones(LARGE)]})


def test_a_view_costs_its_own_size():
    for cut in (np.s_[:10], np.s_[:, :10], np.s_[::100, ::2]):
        owner = view = call(lambda cut=cut: np.ones((2000, 2000))[cut])
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        assert view.nbytes <= owner.nbytes <= 2 * view.nbytes


@both_sizes
def test_a_broadcast_array_arrives_with_elements_of_its_own(size):
    got = call(lambda: np.broadcast_to(np.arange(size), (3, size)))
    got[0] = 0
    assert got.flags.c_contiguous and got[1, -1] == size - 1


@both_sizes
def test_one_array_in_two_places_stays_one_array(size):
    first, second = call(lambda: [np.ones(size)] * 2)
    assert first is second


@both_sizes
@pytest.mark.parametrize(
    "make",
    [np.zeros, lambda size: np.zeros(2 * size)[::2], lambda size: np.zeros(size, object), np.ma.zeros],
    ids=["dense", "strided", "objects", "masked"],
)
def test_a_write_to_an_argument_fails_instead_of_vanishing(size, make):
    out = make(size)
    with pytest.raises(ValueError, match="read-only"):
        call(lambda nest: nest["out"].fill(1), {"out": out})
    assert out.flags.writeable and not out.any()


def test_more_arrays_than_a_message_has_blocks():
    sent = [np.full(LARGE // 10, number, float)[:: 1 + number % 2] for number in range(200)]
    assert_alike(call(same, sent), sent)


@pytest.mark.parametrize("size", [0, 96 * 1024 - 40, 96 * 1024, 160 * 1024, 3_000_000])
def test_whatever_else_pickles_crosses_as_it_is(size):
    for value in (b"x" * size, bytearray(size), "é" * size, list(range(size // 8)), {1: {2.5, None, 3j}}):
        got = call(same, value)
        assert got == value and type(got) is type(value)


def test_what_does_not_pickle_is_named_by_its_place():
    with pytest.raises(pickle.PicklingError, match=r"result\['a'\]\[1\]\.content\.right \(of type lock\)"):
        call(lambda: {"a": [np.ones(LARGE), Box(Pair(1, threading.Lock()))]})
    with pytest.raises(pickle.PicklingError, match=r"args\[1\]\[1\] \(of type lock\)"):
        call(same, [np.ones(LARGE), threading.Lock()])
    assert_alike(call(same, np.arange(LARGE)), np.arange(LARGE))


def test_a_result_that_does_not_unpickle_is_an_error_and_the_next_call_works():
    class Spoiled:
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(isolate.SandboxError, match=r"cannot be unpickled.*not a number"):
        isolate.sandboxed(lambda: [np.ones(LARGE), Spoiled()])()
    with pytest.raises(isolate.SandboxError, match=r"cannot load the arguments.*not a number"):
        call(same, Spoiled())
    assert call(same, 1) == 1
