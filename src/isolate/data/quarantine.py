"""The list of bad samples that `scan` writes and `avoid=` takes."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterable
from typing import Any

from isolate.data.fingerprint import index_key, length_of, record_mark
from isolate.diagnosis import reportfile
from isolate.diagnosis.failure import Failure

FORMAT = "isolate-avoid"
VERSION = 1


@dataclasses.dataclass(eq=False)
class Quarantine:
    #: The dataset's class and length. None for a plain list of indices, which is taken on trust.
    target: str | None = None
    length: int | None = None
    #: By index: what was found there, if that is known, and the dataset's record_mark() at the time.
    samples: dict[Any, tuple[Failure | None, str | None]] = dataclasses.field(default_factory=dict)
    source: str = "avoid="

    @classmethod
    def from_option(cls, value: Any) -> Quarantine:
        if isinstance(value, str | os.PathLike):
            return cls.load(value)
        if not isinstance(value, Iterable):
            raise TypeError(f"avoid must be the file that scan wrote, or a list of indices, not {value!r}")
        return cls(samples={index_key(one.index if isinstance(one, Failure) else one): (None, None) for one in value})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Quarantine:
        """Raises ValueError, with the reason, for a file that cannot be used."""
        again = "Write it again with `python -m isolate scan`."
        try:
            with open(path, "rb") as file:
                data = json.load(file)
        except OSError as error:
            raise ValueError(f"the list {path} cannot be read: {error.strerror}. {again}") from error
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the list {path} is damaged: it is not JSON. {again}") from error
        if not isinstance(data, dict) or data.get("format") != FORMAT or type(data.get("version")) is not int:
            raise ValueError(f"{path} is not a list of bad samples. {again}")
        if data["version"] > VERSION:
            newer = f"has version {data['version']}, and this isolate reads up to {VERSION}"
            raise ValueError(f"the list {path} {newer}. Upgrade isolate.")
        try:
            found = [(reportfile.from_json(entry["failure"]), str(entry["record"])) for entry in data["samples"]]
            samples: Any = {index_key(failure.index): (failure, mark) for failure, mark in found}
            return cls(str(data["target"]), int(data["length"]), samples, os.fspath(path))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"the list {path} is damaged ({type(error).__name__}: {error}). {again}") from error

    def add(self, dataset: Any, failure: Failure) -> None:
        self.samples[index_key(failure.index)] = failure, record_mark(dataset, failure.index)

    def save(self, path: str | os.PathLike[str]) -> None:
        samples = [
            {"record": mark, "failure": reportfile.to_json(failure)}
            for failure, mark in self.samples.values()
            if failure
        ]
        data = {"format": FORMAT, "version": VERSION, "target": self.target, "length": self.length, "samples": samples}
        reportfile.write_atomically(path, json.dumps(data, indent=1))

    def check_belongs_to(self, dataset: Any) -> None:
        if self.target is None:
            return
        name, length = type(dataset).__name__, length_of(dataset)
        if self.target not in [base.__name__ for base in type(dataset).__mro__] or length != self.length:
            difference = f"it is for a {self.target} of {self.length} samples, and this is a {name} of {length}"
        else:
            moved = [key for key, (_, mark) in self.samples.items() if mark != record_mark(dataset, key)]
            if not moved:
                return
            difference = f"index {moved[0]} holds another record than it did in the scan"
        raise ValueError(f"the list {self.source} belongs to another dataset: {difference}. Scan this dataset.")
