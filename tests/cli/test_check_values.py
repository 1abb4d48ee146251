"""How `check` compares samples: rounding is forgiven, and nothing else."""

import dataclasses
import pickle
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from isolate._cli.check.values import differences, snapshot

leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(max_size=3),
    st.binary(max_size=3),
    st.frozensets(st.integers(), max_size=3),
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
)
samples = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=20) | st.dictionaries(st.text(max_size=2), inner), max_leaves=20
)


@dataclasses.dataclass
class Box:
    corner: object


def differ(expected, got, ignored=()):
    return differences(snapshot(expected), snapshot(got), ignored)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(samples)
def test_a_sample_equals_itself_after_the_trip_from_a_worker(sample):
    assert not differ(sample, pickle.loads(pickle.dumps(sample)))


@pytest.mark.parametrize(
    ("expected", "got", "words"),
    [
        (3, 4, "is 4, not 3"),
        (np.zeros(5, "u1"), np.eye(5, dtype="u1")[0], "differs in 1 of 5 values"),
        (np.zeros(2), np.zeros(2, "f4"), "is float32[2], not float64[2]"),
        (np.array([1e-21, 0]), np.array([2e-21, 0]), "differs in 1 of 2"),
        (np.array([np.inf, 1]), np.array([np.inf, 2]), "differs in 1 of 2"),
        (1.0, float("nan"), "is nan, not 1.0"),
        ({"a": [1, Box("x")]}, {"a": [1, Box("y")]}, "['a'][1].corner is 'y', not 'x'"),
        (types.SimpleNamespace(a=1), types.SimpleNamespace(a=2), ".a is 2, not 1"),
        (np.array(["a", None]), np.array(["b", None]), "[0] is 'b', not 'a'"),
        (list(range(99)), [1, *range(1, 99)], "differs in 1 of 99"),
        ((1, 2), (1,), "has the parts [0], not [0][1]"),
        (range(3), range(4), "is b"),
    ],
)
def test_a_difference_is_found_and_placed(expected, got, words):
    (how,) = differ(expected, got).values()
    assert words in how


def test_another_order_of_summing_is_no_difference():
    values = np.random.default_rng(0).normal(size=(1000, 8)).astype("f4")
    forwards, backwards = values.sum(0), values[::-1].sum(0)
    assert (forwards != backwards).any()
    assert not differ(forwards, backwards)


def test_an_ignored_field_does_not_hide_the_others():
    assert not differ((1, 2), (9, 2), {"[0]"})
    assert list(differ((1, 2), (9, 9), {"[0]"})) == ["[1]"]


def test_a_reused_buffer_is_copied():
    buffer = np.zeros(3)
    first = snapshot(buffer)
    buffer += 1
    assert differences(first, snapshot(buffer))


def test_a_sample_that_holds_itself_ends():
    loop = [1]
    loop.append(loop)
    assert not differ(loop, loop)


def test_tensors_and_images_are_compared_by_value():
    torch, image = pytest.importorskip("torch"), pytest.importorskip("PIL.Image")
    for make in (
        lambda value: torch.full((2,), value, dtype=torch.bfloat16),
        lambda value: torch.full((2,), float(value), requires_grad=True),
        lambda value: (torch.eye(2) * value).to_sparse(),
        lambda value: image.new("L", (2, 2), value),
    ):
        assert not differ(make(1), make(1))
        assert differ(make(1), make(2))
