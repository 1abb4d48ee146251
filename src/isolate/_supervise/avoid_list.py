"""What `avoid=` has been given, and the list of bad samples that `scan` writes."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from isolate._diagnosis import reportfile
from isolate._diagnosis.failure import Failure
from isolate._supervise import indices, remember_file
from isolate._supervise.bad_entry import Entry
from isolate._supervise.fingerprint import description_of, index_key, length_of, record_mark, sources_of
from isolate._supervise.records import numbers_of, record_at, settings_of
from isolate._supervise.subsets import inner_datasets, locate

FORMAT = "isolate-avoid"
VERSION = 1
#: `scan` and `replay` set this variable: the dataset's code may name a list that is stale, or is yet to be written.
IGNORE_LISTS = "ISOLATE_IGNORE_AVOID"

_AGAIN = "Write it again with `python -m isolate scan`."
_TAKES = (
    "avoid= takes indices, a mask, failures(), a text file with one index to a line, the list from `scan`, the file of "
    "remember=, and reports"
)
_OUR_FORMAT = re.compile(rb'"format":\s*"(isolate-\w+)"')


@dataclasses.dataclass(eq=False)
class AvoidList:
    """Users' pickles hold instances, so a new field needs a plain default."""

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
    #: The scanned dataset's settings_of() and state, which tell it from a like part of a ConcatDataset.
    settings: dict[str, str] | None = None
    state: str | None = None
    #: The fields of `given`.
    read: tuple[Any, ...] = ()
    #: Those from failures(), reports and `remember=`. Each says itself which dataset it is of.
    failures: tuple[Failure, ...] = ()
    #: Whether they were picked one by one, so that some must be of the dataset.
    is_picked: bool = False

    @property
    def given(self) -> indices.Indices | None:
        """How plain indices were given, for the checks that need the dataset."""
        return indices.Indices(*self.read) if self.read else None

    @property
    def is_plain(self) -> bool:
        return self.target is None and bool(self.samples or self.given)

    @classmethod
    def for_dataset(cls, dataset: Any) -> AvoidList:
        return cls(type(dataset).__name__, length_of(dataset), paths=sources_of(dataset), settings=settings_of(dataset))

    @classmethod
    def from_option(cls, value: Any) -> AvoidList:
        """Raises TypeError or ValueError, with the reason."""
        if os.environ.get(IGNORE_LISTS):
            return cls()
        if isinstance(value, str | os.PathLike):
            return cls._from_path(os.fsdecode(value))
        if hasattr(value, "readline"):
            data = value.read()
            return cls._from_bytes(data.encode() if isinstance(data, str) else data, getattr(value, "name", "avoid="))
        if isinstance(value, Failure):
            value = [value]
        if isinstance(value, bytes) or not (isinstance(value, Iterable) or getattr(value, "shape", None) is not None):
            raise TypeError(f"{_TAKES}, not {value!r}")
        items = indices.items_of(value)
        if items and all(isinstance(item, str | bytes) for item in items) and _has_line_breaks(items):
            data = b"".join(item.encode() if isinstance(item, str) else item for item in items)
            return cls._from_bytes(data, "avoid=")
        failures, plain, has_files = [], [], False
        for item in items:
            if isinstance(item, Failure):
                failures.append(item)
            elif _format_of(item):
                failures, has_files = failures + cls._from_path(os.fsdecode(item))._as_failures(), True
            else:
                plain.append(item)
        if items and not plain:
            return cls._of_failures(failures, "avoid=", is_picked=has_files)
        found = cls._of_indices(indices.from_items(plain), "avoid=")
        return dataclasses.replace(found, failures=cls._of_failures(failures, "avoid=").failures)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> AvoidList:
        """The list from a scan. Raises ValueError, with the reason, for a file that cannot be used."""
        return cls._from_scan(_parse_json(_read(path), os.fspath(path)), os.fspath(path))

    @classmethod
    def _from_path(cls, path: str) -> AvoidList:
        if not os.path.isdir(folder := os.path.expanduser(path)):
            return cls._from_bytes(_read(path), path)
        names = [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if not name.startswith(".")]
        reports = [name for name in names if _format_of(name) == reportfile.FORMAT]
        if names and not reports:
            raise ValueError(f"the folder {path} holds no reports. {_TAKES}.")
        return cls._of_failures([one for one in map(reportfile.load, reports) if _blames_sample(one)], path)

    @classmethod
    def _from_bytes(cls, data: bytes, name: str) -> AvoidList:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ValueError(f"{name} is not UTF-8 text, at line {line}. Save it as that. {_TAKES}.") from None
        if not text.lstrip().startswith(("{", "[")):
            return cls._of_indices(indices.from_lines(text.splitlines(), f"{name}, line"), name)
        if (match := _OUR_FORMAT.search(data[:200])) and match[1].decode() == remember_file.FORMAT:
            return cls._from_remembered(data, name)
        parsed = _parse_json(data, name)
        if isinstance(parsed, dict) and parsed.get("format") == reportfile.FORMAT:
            try:
                return cls._of_failures([reportfile.from_json(parsed)], name, is_picked=True)
            except reportfile.ReportError as error:
                raise ValueError(f"the report {name} cannot be used: {error}") from None
        if (found := cls._from_scan(parsed, name)).unfinished is not None:
            raise ValueError(f"the list {name} is from a scan that has not ended. Run that scan again to resume.")
        return found

    @classmethod
    def _from_remembered(cls, data: bytes, name: str) -> AvoidList:
        contents = remember_file.parse(data, name)
        if contents.damage or not contents.data:
            raise ValueError(f"{name} is damaged at {[*contents.damage, 'line 1'][0]}. Delete that line.")
        if data[len(contents.data) :].strip():  # as a killed writer leaves it
            text = f"isolate: {name} ends within line {contents.lines + 1}, so that line's sample is not avoided"
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        by_sample: dict[str, list[Entry]] = {}
        for entry in contents.entries:
            by_sample[entry.sample] = [] if entry.retry else [*by_sample.get(entry.sample, ()), entry]
        return cls._of_failures([one.marked(one.failure) for some in by_sample.values() for one in some], name)

    @classmethod
    def _from_scan(cls, data: Any, path: str) -> AvoidList:
        if not isinstance(data, dict) or data.get("format") != FORMAT or type(data.get("version")) is not int:
            raise ValueError(f"{path} is not a list of bad samples. {_TAKES}.")
        if data["version"] > VERSION:
            newer = f"has version {data['version']}, and this isolate reads up to {VERSION}"
            raise ValueError(f"the list {path} {newer}. Upgrade isolate-native.")
        samples: dict[Any, Any] = {}
        where = "its first line"
        try:
            found = cls(str(data["target"]), int(data["length"]), samples, path, dict(data.get("paths", {})))
            found.unfinished, found.settings, found.state = map(data.get, ("unfinished", "settings", "state"))
            for number, entry in enumerate(data["samples"], 1):
                where = f"sample {number}, which scan wrote in line {number + 1}"
                failure = reportfile.from_json(entry["failure"])
                samples[index_key(failure.index)] = failure, str(entry["record"])
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            reason = f"{type(error).__name__}: {error}"
            raise ValueError(f"the list {path} is damaged at {where} ({reason}). {_AGAIN}") from error
        return found

    @classmethod
    def _of_indices(cls, given: indices.Indices, source: str) -> AvoidList:
        return cls(samples=dict.fromkeys([*given.numbers, *given.keys], (None, None)), source=source, read=(*given,))

    @classmethod
    def _of_failures(cls, failures: list[Failure], source: str, is_picked: bool = False) -> AvoidList:
        for failure in failures:
            Entry.in_failure(failure)
        if failures and not any(map(_blames_sample, failures)) and (is_picked or failures[0].delivered):
            raise ValueError(f"{source} has the report on {failures[0].label}, which blames no sample of a dataset")
        kept = ("entry", "length", "record", "paths", "lists", "numbers_read")  # The rest of a recipe is large.
        brief = [
            dataclasses.replace(one, recipe={name: one.recipe[name] for name in kept if name in one.recipe})
            for one in failures
            if not one.delivered
        ]
        return cls(source=source, failures=tuple(brief), is_picked=is_picked)

    def _as_failures(self) -> list[Failure]:
        facts = {"length": self.length, "paths": self.paths}
        scanned = [(failure, {**facts, "record": mark}) for failure, mark in self.samples.values()]
        return [
            *self.failures,
            *(dataclasses.replace(one, recipe=one.recipe | recipe) for one, recipe in scanned if one),
        ]

    def add(self, dataset: Any, failure: Failure) -> None:
        recipe: dict[str, Any] = {"part": _part_at(dataset, failure.index)} if inner_datasets(dataset) else {}
        part, inner = locate(dataset, failure.index)
        recipe |= {"lists": record_at(part, index_key(inner)), "numbers_read": numbers_of(part)}
        brief = dataclasses.replace(failure, recipe=recipe, recent=(), other_threads=(), bad_so_far=0)
        self.samples[index_key(failure.index)] = brief, record_mark(dataset, failure.index)

    def save(self, path: str | os.PathLike[str]) -> None:
        head = {"format": FORMAT, "version": VERSION, "target": self.target, "length": self.length, "paths": self.paths}
        optional = {"settings": self.settings, "state": self.state, "unfinished": self.unfinished}
        head |= {name: value for name, value in optional.items() if value is not None}
        # One sample to a line, so that the list can be searched and edited.
        samples = ",\n".join(
            json.dumps({"record": mark, "failure": reportfile.to_json(failure)})
            for _, (failure, mark) in sorted(self.samples.items())
            if failure
        )
        reportfile.write_atomically(path, f'{json.dumps(head)[:-1]}, "samples": [\n{samples}\n]}}\n')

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
            part = failure and failure.recipe.get("part")
            if mark != record_mark(dataset, key) or (part and part != _part_at(dataset, key)):
                return f"index {key} holds another record than it did in the scan"
            then_described = failure and failure.description
            if describe and then_described and (now := description_of(describe, dataset, key)) != then_described:
                return f"index {key} was {then_described!r} in the scan, and is {now!r} here"
        return None


def _part_at(dataset: Any, index: Any) -> list[Any]:
    """A ConcatDataset has no lists of its own that would show that its parts have changed places."""
    part, inner = locate(dataset, index)
    return [type(part).__name__, index_key(inner), record_mark(part, inner), sources_of(part)]


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read()
    except OSError as error:
        raise ValueError(f"the list {path} cannot be read: {error.strerror}. {_TAKES}.") from error


def _parse_json(data: bytes, name: str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        where = f", at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise ValueError(f"the list {name} is damaged: it is not JSON{where}. Repair it, or write it again.") from error


def _format_of(item: Any) -> str | None:
    """For the path of a file that isolate has written. Any other path or string may be one of the dataset's keys."""
    if not (isinstance(item, str | os.PathLike) and os.path.isfile(os.path.expanduser(item))):
        return None
    try:
        with open(os.path.expanduser(item), "rb") as file:
            match = _OUR_FORMAT.search(file.read(200))
    except OSError:
        return None
    return match[1].decode() if match else None


def _has_line_breaks(items: list[Any]) -> bool:
    """Whether they are the lines of an open file."""
    return all(item[-1:] in ("\n", b"\n") for item in items[:-1] or items)


def _blames_sample(failure: Failure) -> bool:
    is_of_sample = not (failure.delivered or failure.stage or failure.index is None or failure.target.endswith(")"))
    return is_of_sample and (failure.cause != "killed" or "entry" in failure.recipe)
