"""Whether an index still means the record of a stored entry. `remember=` and `avoid=` both ask here."""

from __future__ import annotations

import collections
import functools
from typing import Any

from isolate._diagnosis.failure import Failure
from isolate._state.state_digest import code_marks, state_digest
from isolate._supervise import records
from isolate._supervise.bad_entry import Entry
from isolate._supervise.fingerprint import Describe, description_of, index_key, length_of, record_mark, sources_of
from isolate._supervise.subsets import locate

GIVE_DESCRIBE = "describe= would show which record an index means"


class View:
    """One dataset as it is at this moment, while entries are compared with it."""

    def __init__(self, dataset: Any, describe: Describe) -> None:
        self.dataset, self.describe = dataset, describe
        self.name, self.length = type(dataset).__name__, length_of(dataset)
        self._classes = {base.__name__ for base in type(dataset).__mro__}
        self._marks: dict[str, set[str]] = {}

    @functools.cached_property
    def settings(self) -> dict[str, str]:
        return records.settings_of(self.dataset)

    @functools.cached_property
    def state(self) -> str | None:
        return state_of(self.dataset)

    @functools.cached_property
    def code(self) -> set[str]:
        return set(code_marks(self.dataset))

    @functools.cached_property
    def numbers(self) -> dict[str, str]:
        return records.numbers_of(self.dataset)

    @functools.cached_property
    def columns(self) -> dict[str, Any]:
        described = {records.DESCRIPTION: records.Descriptions(self.describe, self.dataset)} if self.describe else {}
        return records.columns_of(self.dataset) | described

    @functools.cached_property
    def _descriptions(self) -> collections.Counter[int]:
        texts = (description_of(self.describe, self.dataset, at) for at in range(self.length or 0))
        return collections.Counter(map(hash, texts))

    def has_described(self, entry: Entry) -> bool:
        """Whether it holds the entry's record, and one sample alone has that description, as a label would not."""
        if not (self.describe and entry.failure.description and entry.failure.target == entry.dataset):
            return False
        return self._descriptions[hash(entry.failure.description)] == 1 and self.holds(entry)

    def has_state_of(self, entry: Entry) -> bool:
        return entry.state is not None and entry.state == self.state

    def holds(self, entry: Entry) -> bool:
        """Whether the entry's record is at its index or at any other."""
        if type(entry.index) is not int:
            return True
        marks = entry.record if entry.named else entry.marks
        columns = {name: self.columns[name] for name in marks if name in self.columns}
        here = records.values_at(columns, entry.index)
        for name, column in columns.items():
            if name not in here or records.mark_of(here[name]) != marks[name]:
                if name not in self._marks:
                    self._marks[name] = records.marks_in(column)
                if marks[name] not in self._marks[name]:
                    return False
        return True

    def other_dataset(self, failure: Failure, entry: Entry | None) -> str | None:
        """What shows that the failure is of another dataset."""
        name, length = (entry.dataset, entry.length) if entry else (failure.target, failure.recipe.get("length"))
        if name not in self._classes or length not in (None, self.length):
            return f"{failure.label} is of a {name}{f' of {length}' * bool(length)}, not a {self.name} of {self.length}"
        if entry is None:
            paths = failure.recipe.get("paths")
            return f"{failure.label} had other paths" if paths and paths != sources_of(self.dataset) else None
        if setting := records.first_change(entry.settings, self.settings):
            return f"the dataset of {failure.label} had another {setting}"
        return None

    def other_record(self, failure: Failure, entry: Entry | None) -> str | None:
        """Why the failure's index may not mean its sample here. Without an entry, it is from a scan or is old."""
        key, recipe = entry.index if entry else index_key(failure.index), failure.recipe
        if entry:
            is_moved = entry.record != records.record_at(self.dataset, key)
        else:
            is_moved = "record" in recipe and recipe["record"] != record_mark(self.dataset, key)
            if "lists" in recipe:
                part, inner = locate(self.dataset, key)
                is_moved |= bool(records.first_change(recipe["lists"], records.record_at(part, index_key(inner))))
        if is_moved:
            return f"the index of {failure.label} holds another record now"
        if self.describe and failure.description and failure.target in self._classes:
            now = description_of(self.describe, self.dataset, failure.index)
            return None if now == failure.description else f"{failure.label} was {failure.description!r}, not {now!r}"
        if entry is None:
            then = recipe.get("numbers_read")
            number = then and records.first_change(then, records.numbers_of(locate(self.dataset, key)[0]))
        else:
            number = records.first_change(entry.numbers, self.numbers)
            if not (entry.named or self.has_state_of(entry)):
                why = "has changed" if self.state and entry.state else "cannot be compared"
                return f"the dataset of {failure.label} {why}, and has no names to tell its samples by. {GIVE_DESCRIBE}"
        if number:
            return f"{number} has changed since {failure.label} failed, and may decide the order. {GIVE_DESCRIBE}"
        return None


def state_of(dataset: Any) -> str | None:
    digest = state_digest(dataset)
    return None if digest is None else f"{digest % (1 << 64):016x}"
