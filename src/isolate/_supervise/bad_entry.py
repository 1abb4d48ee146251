"""One failure of one sample, with all that tells the sample from others. The run's log and `remember=` hold these."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from isolate._diagnosis import reportfile
from isolate._diagnosis.failure import Failure
from isolate._supervise.records import DESCRIPTION, mark_of

_DEFAULTS = reportfile.to_json(Failure(cause="exit", target=""))
_REQUIRED = ("format", "version", "cause", "target")
_TYPES: dict[str, Any] = {
    "dataset": str,
    "index": int | str | None,
    "record": dict,
    "named": bool,
    "length": int | None,
    "settings": dict,
    "state": str | None,
    "files": dict,
    "sample": str,
    "time": str,
    "retry": bool,
    "numbers": dict,
    "code": list,
    "classes": list,
    "outage": bool,
    "limit": int | float | None,
}


@dataclasses.dataclass(frozen=True)
class Entry:
    #: The class of the dataset that holds the sample, inside any Subset or ConcatDataset, and the index_key there.
    dataset: str
    index: Any
    #: record_at() that index.
    record: dict[str, str]
    #: Whether the record or the index has a string, such as a file's name, and not only numbers, such as a label.
    named: bool
    #: The dataset's length, settings_of() and state_digest().
    length: int | None
    settings: dict[str, str]
    state: str | None
    #: files_named() by the sample.
    files: dict[str, Any]
    #: Equal in all entries of one sample, wherever a shuffle has put it.
    sample: str
    time: str
    #: Whether `isolate.refresh` has asked for another try.
    retry: bool
    failure: Failure
    #: The dataset's numbers_of() and code_marks().
    numbers: dict[str, str] = dataclasses.field(default_factory=dict)
    code: list[str] = dataclasses.field(default_factory=list)
    #: Of a caught exception: the names of its classes, and whether it tells of the system and blames no file.
    classes: list[str] = dataclasses.field(default_factory=list)
    outage: bool = False
    #: The timeout or the limit on memory that the sample ran past.
    limit: float | None = None

    @property
    def place(self) -> tuple[Any, ...]:
        return place_of(self.index, self.record, self.failure.description)

    @property
    def marks(self) -> dict[str, str]:
        """The record, and the description as one more column."""
        description = self.failure.description
        return self.record if description is None else {**self.record, DESCRIPTION: mark_of(description)}

    @property
    def is_identified(self) -> bool:
        """Whether the user's code has said which record failed: by `describe=`, or by a note of the record's file."""
        if self.failure.description is not None:
            return True
        noted = [name for name in self.failure.note.values() if isinstance(name, str) and self.files.get(name)]
        return any(os.path.basename(name) in mark for name in noted for mark in self.record.values())

    def marked(self, failure: Failure) -> Failure:
        """The failure, with what `avoid=` needs to find its sample."""
        return dataclasses.replace(failure, recipe={**failure.recipe, "entry": self._facts()})

    @classmethod
    def in_failure(cls, failure: Failure) -> Entry | None:
        """Undoes `marked`. Raises ValueError."""
        return cls._from_facts(failure.recipe["entry"], failure) if "entry" in failure.recipe else None

    def to_json(self) -> dict[str, Any]:
        report = reportfile.to_json(dataclasses.replace(self.failure, recipe={}, recent=self.failure.recent[-16:]))
        brief = {name: value for name, value in report.items() if name in _REQUIRED or value != _DEFAULTS[name]}
        return {**self._facts(), "failure": brief}

    @classmethod
    def from_json(cls, data: Any) -> Entry:
        """Raises ValueError."""
        if not isinstance(data, dict) or "failure" not in data:
            raise ValueError("it is not an entry")
        return cls._from_facts(data, reportfile.from_json(data["failure"]))

    def _facts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _TYPES}

    @classmethod
    def _from_facts(cls, data: Any, failure: Failure) -> Entry:
        for name, kind in _TYPES.items():
            if not (isinstance(data, dict) and name in data and isinstance(data[name], kind)):
                raise ValueError(f"its {name!r} is missing or not valid")
        marks = *data["record"].values(), *data["settings"].values(), *data["code"], *data["classes"]
        is_text = all(type(mark) is str for mark in marks)
        if not (is_text and all(isinstance(stamp, list | None) for stamp in data["files"].values())):
            raise ValueError("its 'record', 'settings', 'code', 'classes' or 'files' is not valid")
        return cls(**{name: data[name] for name in _TYPES}, failure=failure)


def place_of(key: Any, record: dict[str, str], description: str | None) -> tuple[Any, ...]:
    """Equal while an index holds the same record, as far as the dataset's lists and `describe=` show."""
    return key, description, *sorted(record.items())
