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
from collections.abc import Mapping
from typing import Any, NamedTuple

from isolate import _atfork
from isolate._diagnosis import procfs, reportfile
from isolate._diagnosis.failure import Failure
from isolate._diagnosis.text import plain
from isolate._files import nameless_file
from isolate._state import notices

_LABEL = "run-log"


class BadSample(NamedTuple):
    failure: Failure
    #: The dataset's state_digest() at the time, as a list's only item. None after refresh().
    marks: list[int | None] | None


class RunLog:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        #: By dataset (its family, a space, and what tells it from others of that family), then by
        #: (index_key, description or record_mark).
        self._bad: dict[str, dict[tuple[Any, str], BadSample]] = {}
        self._bad_indices: set[Any] = set()
        self.failures: list[Failure] = []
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

    def bad_in(self, dataset: str) -> Mapping[tuple[Any, str], BadSample]:
        return self._bad.get(dataset, {})

    def add_bad(self, dataset: str, sample: tuple[Any, str], failure: Failure, marks: list[int | None]) -> None:
        brief = reportfile.to_json(dataclasses.replace(failure, recipe={}, recent=failure.recent[-16:]))
        self._append({"dataset": dataset, "sample": sample, "failure": brief, "marks": marks})

    def add_delivered(self) -> None:
        self._append({"delivered": 1})

    def forget_verdicts(self, family: str) -> None:
        """Has every worker try the bad samples of that class again. A spawned one cannot tell its instances apart."""
        self.refresh()
        if any(dataset.startswith(f"{family} ") for dataset in self._bad):
            self._append({"forgiven": family})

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
        elif "forgiven" in entry:
            for dataset, samples in self._bad.items():
                if dataset.startswith(f"{entry['forgiven']} "):
                    samples.update({sample: BadSample(known.failure, None) for sample, known in samples.items()})
        else:
            key, what = entry["sample"]
            samples = self._bad.setdefault(entry["dataset"], {})
            known = samples.get((key, what))
            failure = known.failure if known else reportfile.from_json(entry["failure"])
            samples[key, what] = BadSample(failure, entry["marks"])
            self._bad_indices.add(key)
            if not known:
                self.failures.append(failure)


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


def failures() -> list[Failure]:
    """The bad samples that this process and its workers have met so far, in order."""
    if _run_log is None:
        return []
    _run_log.refresh()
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
