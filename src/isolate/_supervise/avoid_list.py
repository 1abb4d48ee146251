"""The list of bad samples that `scan` writes and `avoid=` takes."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Iterable
from typing import Any

from isolate._diagnosis import reportfile
from isolate._diagnosis.failure import Failure
from isolate._supervise.fingerprint import description_of, index_key, length_of, record_mark, sources_of

FORMAT = "isolate-avoid"
VERSION = 1
#: `scan` and `replay` set this variable: the dataset's code may name a list that is stale, or is yet to be written.
IGNORE_LISTS = "ISOLATE_IGNORE_AVOID"

_AGAIN = "Write it again with `python -m isolate scan`."


@dataclasses.dataclass(eq=False)
class AvoidList:
    #: The dataset's class and length. None for a plain list of indices, which is taken on trust.
    target: str | None = None
    length: int | None = None
    #: By index: what was found there, if that is known, and the dataset's record_mark() at the time.
    samples: dict[Any, tuple[Failure | None, str | None]] = dataclasses.field(default_factory=dict)
    source: str = "avoid="
    #: The dataset's sources_of().
    paths: dict[str, str] = dataclasses.field(default_factory=dict)
    #: How far a scan has come. None once it has ended.
    unfinished: dict[str, Any] | None = None

    @classmethod
    def for_dataset(cls, dataset: Any) -> AvoidList:
        return cls(type(dataset).__name__, length_of(dataset), paths=sources_of(dataset))

    @classmethod
    def from_option(cls, value: Any) -> AvoidList:
        if os.environ.get(IGNORE_LISTS):
            return cls()
        if isinstance(value, str | os.PathLike):
            found = cls.load(value)
            if found.unfinished is not None:
                raise ValueError(f"the list {value} is from a scan that has not ended. Run that scan again to resume.")
            return found
        if isinstance(value, bytes) or not isinstance(value, Iterable):
            raise TypeError(f"avoid must be the file that scan wrote, or a list of indices, not {value!r}")
        return cls(samples={index_key(one.index if isinstance(one, Failure) else one): (None, None) for one in value})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> AvoidList:
        """Raises ValueError, with the reason, for a file that cannot be used."""
        try:
            with open(os.path.expanduser(path), "rb") as file:
                data = json.load(file)
        except OSError as error:
            raise ValueError(f"the list {path} cannot be read: {error.strerror}. {_AGAIN}") from error
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the list {path} is damaged: it is not JSON. {_AGAIN}") from error
        if not isinstance(data, dict) or data.get("format") != FORMAT or type(data.get("version")) is not int:
            raise ValueError(f"{path} is not a list of bad samples. {_AGAIN}")
        if data["version"] > VERSION:
            newer = f"has version {data['version']}, and this isolate reads up to {VERSION}"
            raise ValueError(f"the list {path} {newer}. Upgrade isolate-native.")
        try:
            found = [(reportfile.from_json(entry["failure"]), str(entry["record"])) for entry in data["samples"]]
            samples: Any = {index_key(failure.index): (failure, mark) for failure, mark in found}
            paths, unfinished = dict(data.get("paths", {})), data.get("unfinished")
            return cls(str(data["target"]), int(data["length"]), samples, os.fspath(path), paths, unfinished)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"the list {path} is damaged ({type(error).__name__}: {error}). {_AGAIN}") from error

    def add(self, dataset: Any, failure: Failure) -> None:
        brief = dataclasses.replace(failure, recipe={}, recent=(), other_threads=(), bad_so_far=0)
        self.samples[index_key(failure.index)] = brief, record_mark(dataset, failure.index)

    def save(self, path: str | os.PathLike[str]) -> None:
        head = {"format": FORMAT, "version": VERSION, "target": self.target, "length": self.length, "paths": self.paths}
        if self.unfinished is not None:
            head["unfinished"] = self.unfinished
        # One sample to a line, so that the list can be searched and edited.
        samples = ",\n".join(
            json.dumps({"record": mark, "failure": reportfile.to_json(failure)})
            for _, (failure, mark) in sorted(self.samples.items())
            if failure
        )
        reportfile.write_atomically(path, f'{json.dumps(head)[:-1]}, "samples": [\n{samples}\n]}}\n')

    def failure_at(self, dataset: Any, index: Any) -> Failure | None:
        """For an index that is listed. None if the dataset has put another record there since, as by a shuffle."""
        failure, mark = self.samples[index_key(index)]
        if failure is None:
            return Failure(cause="listed", target=type(dataset).__name__, index=index)
        return failure if mark == record_mark(dataset, index) else None

    def check_belongs_to(self, dataset: Any, describe: Callable[[Any, Any], object] | None = None) -> None:
        if self.target is not None and (difference := self._difference(dataset, describe)):
            raise ValueError(f"the list {self.source} belongs to another dataset: {difference}. Scan this dataset.")

    def _difference(self, dataset: Any, describe: Callable[[Any, Any], object] | None) -> str | None:
        name, length = type(dataset).__name__, length_of(dataset)
        if self.target not in [base.__name__ for base in type(dataset).__mro__] or length != self.length:
            return f"it is for a {self.target} of {self.length} samples, and this is a {name} of {length}"
        paths = sources_of(dataset)
        for attribute, then in self.paths.items():
            if paths.get(attribute, then) != then:
                return f"its {attribute} was {then!r} in the scan, and is {paths[attribute]!r} here"
        for key, (failure, mark) in self.samples.items():
            if mark != record_mark(dataset, key):
                return f"index {key} holds another record than it did in the scan"
            then_described = failure and failure.description
            if describe and then_described and (now := description_of(describe, dataset, key)) != then_described:
                return f"index {key} was {then_described!r} in the scan, and is {now!r} here"
        return None
