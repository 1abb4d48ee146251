"""`python -m isolate scan`. Each of its threads feeds one sandbox."""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import logging
import logging.handlers
import os
import queue
import signal
import sys
import threading
import time
from typing import Any

from isolate._calls.function import Sandboxed
from isolate._diagnosis.failure import Failure
from isolate._diagnosis.text import plain
from isolate._errors import SandboxError
from isolate._options import Options, read_options
from isolate._supervise import recipe
from isolate._supervise.avoid_list import AvoidList
from isolate._supervise.fingerprint import description_of, length_of
from isolate._supervise.reproduce import WITHHELD_ARGUMENTS
from isolate._supervise.retry import is_blameless
from isolate._supervise.run_log import run_log
from isolate._supervise.same_record import state_of
from isolate._supervise.subsets import layers_of, unwrap

from . import CannotRun, lines_without, printable
from .doctor.options import at_least, seconds
from .factory import FACTORY_HELP, find_factory, load_factory, parse_factory, read_arguments
from .progress import Progress
from .samples import (
    build,
    declared_options,
    is_batcher,
    load_sample,
    prepare_process,
    processing_of,
    with_heap_checks,
)

_DEFAULT_TIMEOUT = 60.0
_SECONDS_BETWEEN_SAVES = 5.0
#: If this many samples fail before any has loaded, the dataset or the environment is broken, and the scan stops.
_GIVE_UP_AFTER = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, cores = parser.add_argument, min(len(os.sched_getaffinity(0)), 16)
    add("factory", help=FACTORY_HELP)
    add("-o", "--output", default="bad-samples.json", metavar="FILE", help="the list (default: bad-samples.json)")
    add("--workers", type=at_least(1), default=cores, metavar="N", help=f"sandboxes at once (default: {cores})")
    add("--timeout", type=seconds, metavar="SECONDS", help="for one sample (default: the dataset's own, or 60)")
    add("--max-memory", metavar="SIZE", help="as max_memory=, such as 2GB (default: the dataset's own)")
    add("--check-heap", action="store_true", help="have glibc catch a heap overflow in the sample that commits it")
    add("--restart", action="store_true", help="do not resume an interrupted scan")
    parser.epilog = "Exit status: 0 if every sample loads, 1 if some do not, 2 if it could not run or finish."


def run(arguments: argparse.Namespace) -> int:
    output, partial = os.path.abspath(arguments.output), os.path.abspath(f"{arguments.output}.partial")
    if os.path.isdir(output) or not os.access(os.path.dirname(output), os.W_OK):
        raise CannotRun(f"{output} cannot be written. Name another file with --output.")
    prepare_process()
    source, name, call = parse_factory(arguments.factory)
    if recipe.may_hold_secret(find_factory(arguments.factory), *read_arguments(call)):
        call = WITHHELD_ARGUMENTS
    recipe.factory = f"{os.path.abspath(source) if source.endswith('.py') else source}:{name}{call}"
    made = build(load_factory(arguments.factory), arguments.factory)
    dataset = _dataset_to_scan(made.dataset if is_batcher(made) else made, arguments.factory)
    load, own = processing_of(made) if is_batcher(made) else (load_sample, declared_options(dataset) or Options())
    options = _scan_options(own, arguments)
    is_resumed = os.path.exists(partial) and not arguments.restart
    try:
        scan = Scan(unwrap(dataset), load, options, AvoidList.load(partial) if is_resumed else None)
    except ValueError as error:
        raise CannotRun(f"{error}\nTo start again, pass --restart.") from None
    if is_resumed:
        print(f"Resuming after {scan.done} of {scan.length} samples.", file=sys.stderr)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # A scheduler sends it at the time limit.
    try:
        scan.run(arguments.workers, partial)
    except (KeyboardInterrupt, CannotRun):
        scan.save(partial)
        print(f"\nStopped after {scan.done} of {scan.length} samples. The same command resumes.", file=sys.stderr)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
    scan.save(output, is_finished=True)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(partial)
    print("\n".join(map(printable, _summary(scan, arguments.output))))
    return 1 if scan.found.samples or scan.unexplained else 0


class Scan:
    def __init__(self, dataset: Any, load: Any, options: Options, earlier: AvoidList | None) -> None:
        self.found = earlier or AvoidList.for_dataset(dataset)
        self.found.check_belongs_to(dataset, options.describe)
        self.found.state = state_of(dataset)
        self.length = len(dataset)
        #: Every index below `_next` is done, except the pending ones.
        self._next, self._pending, self._unexplained_before = _saved_position(earlier) if earlier else (0, set(), 0)
        #: The indices that were pending when an earlier scan was interrupted.
        self._left_over = sorted(self._pending, reverse=True)
        self._dataset = dataset
        self._describe = options.describe
        self._load = Sandboxed(_discarding_result(load), options, "__getitem__")
        self._any_loaded = earlier is not None
        self._reported_sites: set[str | None] = set()
        self._lock = threading.Lock()
        self._stopped = False
        #: Log records and lines to show, a CannotRun, or None from a thread that has finished.
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    @property
    def done(self) -> int:
        return self._next - len(self._pending)

    @property
    def unexplained(self) -> int:
        """The number of crashes whose sample then passed alone."""
        return self._unexplained_before + run_log().delivered

    def run(self, workers: int, partial: str) -> None:
        logger = logging.getLogger("isolate")
        logger.handlers, logger.propagate = [logging.handlers.QueueHandler(self._messages)], False
        logger.setLevel(logging.WARNING)  # The scan shows each bad sample itself.
        threads = [threading.Thread(target=self._work, daemon=True) for _ in range(workers)]
        for thread in threads:
            thread.start()
        saved = time.monotonic()
        try:
            with Progress("scan", self.length) as progress:
                while workers:
                    with contextlib.suppress(queue.Empty):
                        message = self._messages.get(timeout=0.1)
                        if isinstance(message, CannotRun):
                            raise message
                        workers -= message is None
                        for line in str(getattr(message, "msg", message)).split("\n") if message else ():
                            progress.say(line)
                    progress.advance(self.done - progress.done, f"{len(self.found.samples)} bad")
                    if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                        self.save(partial)
                        saved = time.monotonic()
            for thread in threads:  # A thread stops its sandbox as it ends.
                thread.join()
        finally:
            with self._lock:
                self._stopped = True

    def save(self, path: str, is_finished: bool = False) -> None:
        with self._lock:
            position = {"next": self._next, "pending": sorted(self._pending), "unexplained": self.unexplained}
            copy = dataclasses.replace(self.found, samples=dict(self.found.samples))
        copy.unfinished = None if is_finished else position
        try:
            copy.save(path)
        except OSError as error:
            raise CannotRun(f"{path} cannot be written: {error.strerror}") from None

    def _work(self) -> None:
        try:
            while (index := self._next_index()) is not None:
                self._record(index, self._load_sample(index))
        except BaseException as error:
            self._messages.put(error if isinstance(error, CannotRun) else CannotRun(f"{type(error).__name__}: {error}"))
        self._messages.put(None)

    def _next_index(self) -> int | None:
        with self._lock:
            if self._left_over and not self._stopped:
                return self._left_over.pop()
            if self._stopped or self._next == self.length:
                return None
            self._pending.add(self._next)
            self._next += 1
            return self._next - 1

    def _load_sample(self, index: int) -> Failure | None:
        for _ in range(2):  # An exception, like a crash, counts only if it happens twice.
            try:
                self._load(self._dataset, index)
            except SandboxError as error:
                if not error.failure or error.failure.stage or is_blameless(error.failure):
                    raise CannotRun(str(error)) from None
                return error.failure
            except Exception as error:
                kind, text = type(error).__name__, plain(str(error))
            else:
                return None
        return Failure(
            cause="listed",
            detail=f"it raises {kind}: {text}",
            site=kind,
            target=type(self._dataset).__name__,
            index=index,
            description=description_of(self._describe, self._dataset, index),
        )

    def _record(self, index: int, failure: Failure | None) -> None:
        with self._lock:
            if self._stopped:
                return
            self._pending.remove(index)
            if failure is None:
                self._any_loaded = True
                return
            self.found.add(self._dataset, failure)
            # The first failure at a site gets its whole report, and later ones only the headline.
            lines = lines_without(str(failure), "carry on")
            self._messages.put(lines[0] if failure.site in self._reported_sites else "\n".join(lines))
            self._reported_sites.add(failure.site)
            if not self._any_loaded and len(self.found.samples) == _GIVE_UP_AFTER < self.length:
                self._stopped = True
                raise CannotRun(f"the first {_GIVE_UP_AFTER} samples have all failed, so the fault is hardly theirs")


def _discarding_result(load: Any) -> Any:
    """A scan needs no values, so each sample is freed in the sandbox and never sent."""

    def load_and_discard(dataset: Any, index: int) -> None:
        load(dataset, index)

    return load_and_discard


def _saved_position(earlier: AvoidList) -> tuple[int, set[int], int]:
    """The next index, the pending indices and the number of unexplained crashes."""
    match earlier.unfinished:
        case {"next": int(next_index), "pending": list(pending), "unexplained": int(unexplained)}:
            is_in_range = 0 <= next_index <= (earlier.length or 0)
            if is_in_range and all(type(index) is int and 0 <= index < next_index for index in pending):
                return next_index, set(pending), unexplained
    raise ValueError(f"{earlier.source} is damaged: it does not say how far the scan had come.")


def _dataset_to_scan(made: Any, factory: str) -> Any:
    """The list must hold the indices of whichever dataset will get avoid=: the sandboxed one, if there is one."""
    declared = {id(part): part for part in layers_of(made, subclasses=True) if declared_options(part)}
    if id(made) not in declared and len(declared) > 1:
        raise CannotRun(f"{factory} joins {len(declared)} sandboxed datasets, and a list is for one. Scan each alone.")
    dataset = next(iter(declared.values()), made)
    kind = type(unwrap(dataset))
    if length_of(dataset) is None or not (hasattr(kind, "__getitem__") or hasattr(kind, "__getitems__")):
        raise CannotRun(f"{factory} returned a {kind.__name__}, and a scan needs a dataset with a length and indices")
    if dataset is not made:
        print(f"Scanning all of the sandboxed {kind.__name__} inside the {type(made).__name__}.", file=sys.stderr)
    return dataset


def _scan_options(own: Options, arguments: argparse.Namespace) -> Options:
    given = {"timeout": arguments.timeout or own.timeout or _DEFAULT_TIMEOUT, "retries": max(own.retries, 1)}
    try:
        options = read_options({**given, "max_memory": arguments.max_memory or own.max_memory}, own)
    except ValueError as error:
        raise CannotRun(str(error)) from None
    return with_heap_checks(options) if arguments.check_heap else options


def _summary(scan: Scan, output: str) -> list[str]:
    bad = [failure for _, (failure, _) in sorted(scan.found.samples.items()) if failure]
    lines = [f"{scan.found.target}: {len(bad)} of {scan.length} samples {'is' if len(bad) == 1 else 'are'} bad"]
    groups = collections.defaultdict(list)
    for failure in bad:
        what = failure.site if failure.cause == "listed" else failure.signal or failure.cause
        groups[" in ".join(filter(None, [what, failure.library]))].append(str(failure.index))
    for cause, indices in groups.items():
        lines.append(f"  {len(indices)} x {cause}: {', '.join(indices[:10])}{', ...' * (len(indices) > 10)}")
    if scan.unexplained:
        lines.append(
            f"{scan.unexplained} x a sandbox died, and its sample passed alone. An earlier sample, which is not in the "
            "list, may damage the heap: replay the report above, or scan with --check-heap."
        )
    return [*lines, f'The list is {output}. Train with avoid={output!r}, on_crash="replace".']
