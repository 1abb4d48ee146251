"""What a trainer and its workers have learned, in a nameless file that all of them append to.

A forked worker inherits the file, and a spawned one finds its parent's through /proc.
"""

from __future__ import annotations

import ast
import atexit
import collections
import contextlib
import dataclasses
import fcntl
import json
import logging
import multiprocessing
import os
import threading
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from isolate import _atfork
from isolate._diagnosis import procfs, reportfile
from isolate._diagnosis.failure import Failure
from isolate._diagnosis.text import plain
from isolate._files import nameless_file
from isolate._state import notices
from isolate._supervise import remember_file
from isolate._supervise.bad_entry import Entry

_LABEL = "run-log"


class BadInDataset:
    """A sample is named by `Entry.sample`, and a place is an `Entry.place`."""

    def __init__(self) -> None:
        #: By sample, in the order in which they were found: its first failure, its latest entry, and its number among
        #: the samples of all datasets.
        self.first: dict[str, Failure] = {}
        self.latest: dict[str, Entry] = {}
        self.order: dict[str, int] = {}
        self.sample_at: dict[tuple[Any, ...], str] = {}
        #: By place and then by the dataset's state, the entries that may spare a sample a try, and whether each is of
        #: this run.
        self.verdicts: dict[tuple[Any, ...], dict[str | None, tuple[Entry, bool]]] = {}
        #: By column and mark, the samples that have had it, and at which index.
        self.holders: dict[tuple[str, str], dict[str, Any]] = {}
        #: The files of `remember=` that hold its entries.
        self.files: set[str] = set()
        self.refreshes = 0
        self._taken: set[tuple[Any, ...]] = set()
        self._places: dict[str, set[tuple[Any, ...]]] = {}

    def has(self, entry: Entry) -> bool:
        return (entry.place, entry.time, entry.retry) in self._taken

    def take(self, entry: Entry, is_own: bool) -> Entry:
        """Returns the entry under its sample's name here. Two processes may have given one sample two names."""
        place = entry.place
        self._taken.add((place, entry.time, entry.retry))
        if (sample := self.sample_at.setdefault(place, entry.sample)) != entry.sample:
            entry = dataclasses.replace(entry, sample=sample)
        self.latest[sample] = entry
        for mark in entry.marks.items():
            self.holders.setdefault(mark, {})[sample] = entry.index
        if entry.retry:
            for old in self._places.pop(sample, ()):
                del self.verdicts[old]
        else:
            self._places.setdefault(sample, set()).add(place)
            self.verdicts.setdefault(place, {})[entry.state] = entry, is_own
        return entry


_NONE_BAD = BadInDataset()


class RunLog:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        #: By dataset: its family, a space, and what tells it from others of that family.
        self._bad: dict[str, BadInDataset] = {}
        self._bad_indices: set[Any] = set()
        self._samples: set[str] = set()
        self.failures: list[Failure] = []
        #: How many samples all datasets count together.
        self.counted = 0
        #: A new object whenever the bad samples change.
        self.version = object()
        #: The log records of the workers of torch's loader, and the names of those that this process has logged.
        self.records: list[Any] = []
        self._logged: dict[str, object] = {}
        #: How far this process has taken a file of `remember=` in, for each dataset.
        self.recalled: dict[tuple[str, int], tuple[Any, int, list[Entry]]] = {}
        self.delivered = 0
        self._facts: dict[str, str] = {}
        self._read = 0
        self._lock = threading.RLock()

    def refresh(self) -> None:
        if os.lseek(self.descriptor, 0, os.SEEK_END) == self._read:
            return
        with self._lock:
            size = os.lseek(self.descriptor, 0, os.SEEK_END)
            lines, newline, _ = os.pread(self.descriptor, size - self._read, self._read).rpartition(b"\n")
            self._read += len(lines + newline)
            for line in lines.split(b"\n"):
                with contextlib.suppress(ValueError, KeyError, TypeError):  # Its writer was killed half way.
                    self._take(json.loads(line))

    def reread_if_torn(self) -> None:
        """In a fork: another thread may have been half way through reading the log."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self.__init__(self.descriptor)  # type: ignore[misc]

    def knows(self, *fact: object) -> bool:
        self.refresh()
        return repr(fact) in self._facts

    def learn(self, *fact: object) -> bool:
        """Returns whether this call was the first, in any process, to tell it."""
        if self.knows(*fact):
            return False
        teller = f"{os.getpid()} {threading.get_ident()}"
        self._append({"fact": repr(fact), "teller": teller})
        return self._facts[repr(fact)] == teller

    def values_of(self, *topic: object) -> list[Any]:
        """The last items of the facts that begin like this, oldest first."""
        self.refresh()
        start = f"{repr(topic)[:-1]}, "
        return [ast.literal_eval(fact)[-1] for fact in list(self._facts) if fact.startswith(start)]

    def bad_indices(self) -> set[Any]:
        """The index_key of every bad sample, of any dataset, for a quick look."""
        self.refresh()
        return self._bad_indices

    def bad_in(self, dataset: str) -> BadInDataset:
        return self._bad.get(dataset, _NONE_BAD)

    def add_bad(self, entries: Sequence[tuple[str, Entry]], file: str | None, is_recalled: bool = False) -> None:
        """Each entry comes with its dataset. `file` is that of `remember=`, if the entries are in one."""
        if not entries:
            return
        listed = [(dataset, entry.to_json()) for dataset, entry in entries]
        is_first = {dataset for dataset, _ in entries if is_recalled and dataset not in self._bad}
        self._append({"bad": listed, "file": file, "recalled": is_recalled})
        # A refresh that came before the file was read is meant for its entries too.
        self._try_again([one for one in is_first if self.knows("refreshed", one.rpartition(" ")[2])])

    def add_record(self, record: list[Any]) -> None:
        self._append({"record": record})

    def log_records(self, more: Iterable[Any] = ()) -> None:
        """Logs each record once that a worker of torch's loader has meant for this process."""
        self.refresh()
        for name, trainer, level, text, failure in [*self.records, *more]:
            if trainer == os.getpid() and self._logged.setdefault(name, claim := object()) is claim:
                extra = {"failure": reportfile.from_json(failure)}
                logging.getLogger("isolate").log(level, "isolate: %s", text, extra=extra)

    def add_delivered(self) -> None:
        self._append({"delivered": 1})

    def forget_verdicts(self, family: str) -> None:
        """Has every worker try the bad samples of that class again. A spawned one cannot tell its instances apart."""
        self.refresh()
        self._try_again([dataset for dataset in list(self._bad) if dataset.startswith(f"{family} ")])

    def _try_again(self, datasets: Iterable[str]) -> None:
        for dataset in datasets:
            bad = self._bad[dataset]
            again = [dataclasses.replace(entry, retry=True) for entry in list(bad.latest.values()) if not entry.retry]
            if again:
                self._append({"refreshed": dataset})
                self.add_bad([(dataset, entry) for entry in again], None)
                for path in list(bad.files):
                    write_down(path, again)

    def _append(self, entry: dict[str, Any]) -> None:
        line = json.dumps(entry)
        try:
            os.write(self.descriptor, f"\n{line}\n".encode())
        except OSError:  # With no room, this process at least remembers.
            self._take(json.loads(line))
        self.refresh()

    def _take(self, entry: dict[str, Any]) -> None:
        if "fact" in entry:
            self._facts.setdefault(entry["fact"], entry["teller"])
        elif "delivered" in entry:
            self.delivered += 1
        elif "record" in entry:
            self.records.append(entry["record"])
        elif "refreshed" in entry:
            self._bad[entry["refreshed"]].refreshes += 1
        else:
            for dataset, data in entry["bad"]:
                self._take_bad(dataset, Entry.from_json(data), entry["file"], entry["recalled"])
            self.version = object()

    def _take_bad(self, dataset: str, entry: Entry, file: str | None, is_recalled: bool) -> None:
        bad = self._bad.get(dataset) or self._bad.setdefault(dataset, BadInDataset())
        bad.files.update([file] if file else [])
        if bad.has(entry):  # Two workers have read the file at once.
            return
        entry = bad.take(entry, is_own=not is_recalled)
        self._bad_indices.add(entry.index)
        if entry.sample not in bad.first:
            bad.first[entry.sample] = entry.marked(entry.failure)
            bad.order[entry.sample], self.counted = self.counted, self.counted + 1
            if not (is_recalled and entry.sample in self._samples):  # Each copy of a dataset recalls it.
                self.failures.append(bad.first[entry.sample])
            self._samples.add(entry.sample)


_run_log: RunLog | None = None
_inherited = False
_opening = threading.RLock()


def run_log() -> RunLog:
    """This process's log. Call it when a target is declared, so that it exists before any worker does."""
    global _run_log
    if _run_log:
        return _run_log
    with _opening:
        if _run_log is None:
            descriptor = nameless_file(_LABEL)
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
            _run_log = RunLog(descriptor)
            atexit.register(_log_summary)
        return _run_log


def join(pid: int | None) -> None:
    """Makes the log of that process ours too, unless we have it by inheritance."""
    global _run_log, _inherited
    if _inherited or pid is None:
        return
    _inherited = True
    for descriptor, name in procfs.descriptor_names(pid).items():
        if f"isolate-{_LABEL}" in name:
            with contextlib.suppress(OSError):
                theirs = RunLog(os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDWR | os.O_APPEND))
                if _run_log:
                    os.close(_run_log.descriptor)
                _run_log = theirs
                return


def join_trainer() -> None:
    parent = multiprocessing.parent_process()
    if parent and multiprocessing.current_process().daemon:
        join(parent.pid)


def warn_once(fact: tuple[object, ...], message: str) -> None:
    """Warns, unless the trainer or any of its workers has warned of this fact."""
    if run_log().learn(*fact):
        warnings.warn(f"isolate: {message}", RuntimeWarning, stacklevel=3)


notices.outlets.append(warn_once)


def write_down(path: str, entries: Iterable[Entry]) -> None:
    """Adds to the file of `remember=`. A fault of that file is no reason to stop the run."""
    try:
        remember_file.append(path, entries)
    except (OSError, ValueError) as error:
        if run_log().learn("cannot write", path):
            text = (
                f"remember= cannot write {path} ({error}). Loading goes on, but a restart will try bad samples again."
            )
            logging.getLogger("isolate").warning("isolate: %s", plain(text, 2000))


def failures() -> list[Failure]:
    """The bad samples that this process and its workers have met so far, in order."""
    if _run_log is None:
        return []
    _run_log.log_records()
    return list(_run_log.failures)


def _log_summary() -> None:
    passed_over = [failure for failure in failures() if failure.policy != "raise"]
    if _inherited or not _run_log or not (passed_over or _run_log.delivered):
        return
    lines = [f"isolate: this run met {len(passed_over)} bad sample{'s' * (len(passed_over) != 1)}"]
    groups = collections.defaultdict(list)
    for failure in passed_over:
        groups[" in ".join(filter(None, [failure.signal or failure.cause, failure.library]))].append(failure.label)
    for cause, labels in list(groups.items())[:8]:
        lines.append(plain(f"  {len(labels)} x {cause}: {', '.join(labels[:5])}{', ...' * (len(labels) > 5)}"))
    if _run_log.delivered:
        lines.append(f"  {_run_log.delivered} x a sandbox died, and its sample passed alone and was delivered")
    if folders := {os.path.dirname(failure.report) for failure in passed_over if failure.report}:
        lines.append(plain(f"  reports are in {', '.join(sorted(folders))}"))
    logging.getLogger("isolate").warning("%s", "\n".join(lines))


def _after_fork_in_child() -> None:
    global _inherited, _opening
    _opening = threading.RLock()
    if _run_log:
        _inherited = True
        _run_log.reread_if_torn()


_atfork.register("run_log", after_in_child=_after_fork_in_child)
