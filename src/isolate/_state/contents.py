"""Nodes for what is too large to compare entry by entry: long lists, sets, arrays and tables.

Such a node compares a checksum of all its values, which is dear, and between those checks a few of its entries, which
shows a shuffle at once. After a change all of it is sent.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from isolate import _torch_internals
from isolate._errors import SandboxError
from isolate._native import checksums
from isolate._state import arrays
from isolate._state.checksum import Checksum, checksum, cost_of
from isolate._state.clear_detector import clear_detector_for
from isolate._state.nodes import POLL, UNBOUND, WHOLE, Node, is_scalar

#: What the checksum of one container may cost: about 4 million entries, or 512 MiB.
MAX_COST = 1 << 22
#: How many of the entries that a sandbox adds to one cache are followed.
MAX_FOLLOWED = 64
#: After a change to a larger array, a new sandbox is cheaper than a copy.
_MAX_SENT_BYTES = 64 << 20
_SAMPLED_ITEMS = 16


class CannotTransfer(SandboxError):
    """Something that a sandbox needs does not pickle, or is too large to send."""


class Contents(Node):
    holds_objects = True

    def __init__(self, subject: Any, cost: int) -> None:
        super().__init__(subject)
        #: Until it is measured, this is the least that it can cost.
        self.cost = cost
        #: The id() of each object that other nodes watch.
        self.watched_elsewhere: Container[int] = ()
        self.is_watched = False
        #: Whether the user should hear of it if it is not watched.
        self.may_change_unseen = True
        self._expected: Any = None
        self._sample: Any = None
        self._spread: list[Any] = []

    def measure(self, limit: int) -> None:
        """Starts to watch it: all of it if that costs no more than the limit, and otherwise a few entries."""
        self._sample = (sample := self._sampler())()
        self.hints = [[POLL, sample, None, self._sample, self]]
        self._spread = self._spread_entries()
        if self.cost <= (limit := min(limit, MAX_COST)):
            self._set_expected(self._checksummer(limit)())

    def watch_late(self) -> None:
        """Has the first check take the checksum. That still shows an object that is written to again and again."""
        self.probes = [[POLL, self._checksummer(), None, None, self]]

    def remember(self) -> None:
        for hint in self.hints:
            hint[3] = self._sample = hint[1]()
            self._spread = self._spread_entries()
        if self.probes:
            self._set_expected(self.probes[0][1]())

    def delta(self) -> Any:
        self.remember()
        return (self.copy(),)

    def apply(self, delta: Any) -> None:
        self.put(WHOLE, *delta)
        self.remember()

    def changes(self) -> dict[Any, tuple[Any, Any]]:
        before, sample = self._expected, self._sample
        if not self.is_watched and sample != self.hints[0][1]():
            before, self.probes = None, []
        self.remember()
        if sample == self._sample if before is None else before == self._expected:
            return {}
        return self._added_entries(before) or {WHOLE: (self.subject, self.subject)}

    def was_overwritten(self, key: Any, expected: Any) -> bool:
        if self._sample is None:
            return False
        return bool(self._sample != self._sampler()() or (self.is_watched and self._expected != self._checksummer()()))

    def was_shuffled(self) -> bool:
        return 2 * sum(map(operator.ne, self._spread, self._spread_entries())) > len(self._spread)

    def _spread_entries(self) -> list[Any]:
        """Something that stands for each of a few entries from all over it."""
        return []

    def summary(self) -> Any:
        return self._expected.digest if isinstance(self._expected, Checksum) else self._expected

    def _set_expected(self, found: Any) -> None:
        is_too_large = isinstance(found, Checksum) and found.digest is None
        if isinstance(found, Checksum):
            self.cost, self.is_opaque = found.cost + 50, found.is_opaque
        self.is_watched = not is_too_large and (self.is_watched or not self.probes)
        self._expected = None if is_too_large else found
        if self.probes:
            self.probes[0][3] = found
        elif not is_too_large:
            self.probes = [[POLL, self._checksummer(), None, found, self]]

    def _checksummer(self, limit: int = MAX_COST) -> Callable[[], Any]:
        return functools.partial(checksum, self.subject, limit, self.watched_elsewhere)

    def _sampler(self) -> Callable[[], Any]:
        raise NotImplementedError

    def _added_entries(self, before: Any) -> dict[Any, tuple[Any, Any]] | None:
        return None


class Collection(Contents):
    """A set, a deque, or a long list, tuple or dict."""

    def __init__(self, subject: Any) -> None:
        super().__init__(subject, len(subject) * (2 if isinstance(subject, dict) else 1))
        self._length = len(subject)
        #: The checksum from before a sandbox added entries.
        self._first: Any = None
        entries = checksums.sample(subject)[1] if isinstance(subject, list | tuple) else [subject]
        self._has_free_slots = isinstance(subject, list) and any(entry is None for entry in entries)
        self.may_change_unseen = not (isinstance(subject, tuple) and all(map(is_scalar, entries)))

    def copy(self) -> Any:
        if isinstance(self.subject, tuple):
            raise CannotTransfer(f"{self.path} cannot be filled again")
        return dict(self.subject) if isinstance(self.subject, dict) else list(self.subject)

    def put(self, key: Any, value: Any) -> None:
        self.subject.clear()
        (self.subject.update if isinstance(self.subject, dict | set) else self.subject.extend)(value)
        self._length, self._first = len(value), None

    def _sampler(self) -> Callable[[], Any]:
        live = self.subject
        if isinstance(live, set):
            clear_count = clear_detector_for(live).clear_count
            return lambda: (clear_count(), checksums.sample(live))
        return functools.partial(len if isinstance(live, collections.deque) else checksums.sample, live)

    def _spread_entries(self) -> list[Any]:
        # `_sample` holds the earlier entries, so their addresses are not used again.
        return list(map(id, checksums.sample(self.subject)[1])) if isinstance(self.subject, list | dict) else []

    def _added_entries(self, before: Any) -> dict[Any, tuple[Any, Any]] | None:
        """The first entries, if it is being filled as a cache is: a list's free slots, or a dict with new keys."""
        live = self.subject
        if self._has_free_slots and len(live) == self._length:
            filled = ((place, (None, value)) for place, value in enumerate(live) if value is not None)
        elif isinstance(live, dict) and len(live) > self._length:
            if self.is_watched and type(live) is dict:
                old = checksum(dict(itertools.islice(live.items(), self._length)), MAX_COST, self.watched_elsewhere)
                if self._first is None:
                    self._first = before
                if old != self._first:
                    return None
            last = itertools.islice(reversed(live.items()), len(live) - self._length)
            filled = ((key, (UNBOUND, value)) for key, value in last)
        else:
            return None
        return dict(itertools.islice(filled, MAX_FOLLOWED + 1))


class Array(Contents):
    """The values of a NumPy array, a tensor or another buffer."""

    def __init__(self, subject: Any) -> None:
        if (values := arrays.values_of(subject)) is None:
            raise TypeError("it has no plain memory")
        super().__init__(subject, 10 + cost_of(values))
        self.holds_objects = values.dtype.hasobject
        self._layout = values.__array_interface__
        self._memory = arrays.memory_of(subject, values)
        self._is_tensor = arrays.is_tensor(type(subject))
        self.may_change_unseen = self._memory is arrays.Memory.PRIVATE or (
            self._memory is arrays.Memory.COPY_ON_WRITE_FILE and not self._is_tensor
        )

    def measure(self, limit: int) -> None:
        """Shared memory needs no watching, and writing an old copy over it would undo other processes' work."""
        if self._memory is arrays.Memory.PRIVATE:
            super().measure(limit)
        elif self._memory is arrays.Memory.COPY_ON_WRITE_FILE and self._is_tensor:
            super().measure(0)

    def watch_late(self) -> None:
        if self._memory is arrays.Memory.PRIVATE:
            super().watch_late()

    def copy(self) -> Any:
        values = arrays.values_of(self.subject)
        is_plain = values.flags.writeable and not isinstance(self.subject, np.ma.MaskedArray)
        if values.__array_interface__ != self._layout or values.nbytes > _MAX_SENT_BYTES or not is_plain:
            raise CannotTransfer(f"{self.path} is not copied to a running sandbox")
        return np.array(values)

    def put(self, key: Any, value: Any) -> None:
        values = arrays.values_of(self.subject)
        if values.shape != value.shape:
            raise ValueError("an array has changed its shape")
        values[...] = value

    def _checksummer(self, limit: int = MAX_COST) -> Callable[[], Any]:
        if type(self.subject) in (np.ndarray, bytearray) and not self.holds_objects:
            return functools.partial(checksums.of_buffer, self.subject, 0)
        return super()._checksummer(limit)

    def _spread_entries(self) -> list[Any]:
        values = arrays.values_of(self.subject) if self._memory is arrays.Memory.PRIVATE else None
        if values is None or values.size < _SAMPLED_ITEMS:
            return []
        items = values.flat[:: values.size // _SAMPLED_ITEMS]
        return [checksums.of_buffer(items[at : at + 1], 0) for at in range(len(items))]

    def _sampler(self) -> Callable[[], Any]:
        if self._is_tensor:
            return functools.partial(_torch_internals.version_of, self.subject)
        return functools.partial(checksums.of_buffer, self.subject, _SAMPLED_ITEMS)


class PandasTable(Contents):
    """A DataFrame or a Series."""

    def __init__(self, subject: Any) -> None:
        super().__init__(subject, 1000 + sum(cost_of(array) for array in _blocks(subject)))

    def copy(self) -> Any:
        return self.subject.copy(deep=False)

    def put(self, key: Any, value: Any) -> None:
        self.subject._update_inplace(value)
        self.subject.attrs = value.attrs

    def _sampler(self) -> Callable[[], Any]:
        table = self.subject

        def sample() -> Any:
            manager = table._mgr
            columns = [getattr(block.values, "_pa_array", block.values) for block in manager.blocks[:8]]
            values = [getattr(column, "_ndarray", column) for column in columns]
            digests = [checksums.of_buffer(one, _SAMPLED_ITEMS) for one in values if type(one) is np.ndarray]
            return digests, checksums.sample([*manager.axes, *(one for one in values if type(one) is not np.ndarray)])

        return sample


def _blocks(table: Any) -> list[Any]:
    return [part for block in table._mgr.blocks for part in arrays.storage_of(block.values) if type(part) is np.ndarray]
