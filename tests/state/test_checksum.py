"""A checksum follows an object's values, and not its addresses."""

import collections
import copy
import dataclasses
import datetime
import io
import pathlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isolate._native import checksums
from isolate._state.checksum import checksum

LIMIT = 1 << 22
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


@dataclasses.dataclass
class Record:
    label: object


@dataclasses.dataclass(slots=True)
class SlottedRecord:
    label: object


def digest(value):
    found = checksum(value, LIMIT).digest
    assert found is not None
    return found


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(values, values)
def test_it_is_equal_just_for_equal_values(one, other):
    assert digest(one) == digest(copy.deepcopy(one))
    assert (digest(one) == digest(other)) == (repr(one) == repr(other))


@pytest.mark.parametrize(
    "make",
    [
        lambda number: {"a", number},
        lambda number: collections.deque([number]),
        lambda number: collections.OrderedDict.fromkeys([number, 3 - number]),
        lambda number: pathlib.Path(f"{number}.jpg"),
        lambda number: datetime.date(2020, 1, number),
        lambda number: number << 80,
        lambda number: range(number),
        lambda number: np.float32(number),
        lambda number: np.random.default_rng(number),
        lambda number: np.full((3, 4), number),
        lambda number: np.zeros((number, 2 // number)),
        lambda number: np.arange(number, number + 24).reshape(2, 3, 4)[:, ::-1, ::2],
        lambda number: np.array([[number], "a"], dtype=object),
        lambda number: np.array([number], dtype="M8[D]"),
        lambda number: np.ma.masked_equal([1, 2], number),
        lambda number: bytearray([number]),
        lambda number: Record([number]),
        lambda number: SlottedRecord(Record(number)),
    ],
)
def test_it_sees_into_each_kind_of_record(make):
    assert digest([make(1)]) == digest([make(1)]) != digest([make(2)])


def test_a_set_counts_whatever_its_history():
    grown = set(range(10_000))
    grown -= set(range(5, 10_000))
    assert digest(grown) == digest({4, 3, 2, 1, 0})


def test_records_may_refer_to_each_other():
    first, second = Record(None), Record(None)
    first.label, second.label = [second, 1], [first, 2]
    before = digest([first, second])
    second.label[1] = 3
    assert digest([first, second]) != before
    assert digest([first, second, first]) != digest([first, second, second])


def test_it_stops_at_its_limit():
    endless = []
    endless += [endless, endless]
    for value in (endless, list(range(2000)), [np.zeros(100_000)], ["a" * 200_000]):
        assert checksum(value, 1000).digest is None


def test_a_native_object_is_compared_by_identity():
    reader = io.BytesIO()
    found = checksum([reader], LIMIT)
    assert found.is_opaque
    assert found == checksum([reader], LIMIT) != checksum([io.BytesIO()], LIMIT)


@pytest.mark.parametrize("kind", [list, tuple, set, dict.fromkeys])
def test_a_sample_of_entries_shows_the_size_and_calls_no_comparison(kind):
    class Entry:
        __hash__ = object.__hash__

        def __eq__(self, other):
            raise AssertionError

    entries = [Entry() for _ in range(50)]
    for count in (0, 1, 7, 49):
        container = kind(entries[:count])
        assert checksums.sample(container) == checksums.sample(container) != checksums.sample(kind(entries))


@pytest.mark.parametrize(
    "array", [np.zeros(()), np.zeros((0, 3)), np.zeros((5, 7)).T[::-2], bytearray(9)], ids=range(4)
)
def test_a_sample_of_items_has_the_last(array):
    before = checksums.of_buffer(array, 16)
    values = np.asarray(memoryview(array))
    if values.size:
        values[(-1,) * values.ndim] = 1
    assert (checksums.of_buffer(array, 16) != before) == bool(values.size)
