"""Loads the dataset from threads or in workers, round after round, and compares each sample with the reference."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import math
import os
import random
import re
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

from ..doctor.events import Reporter, summarise
from ..doctor.location import record_crashes
from . import cures, inherited
from .config import FORK_AFTER_USE, FORKS, MODULE_LOCK, SPAWN, TrialConfig
from .dataset import build, describe_error, user_line_in
from .seeding import Seeded
from .serial import Reference
from .suspects import lock_suspects
from .values import differences, snapshot

_SECONDS_BETWEEN_EVENTS = 0.1
_MAX_OVERRUN = 4
_SWITCH_SECONDS = 1e-5
_WORKER_DEATH = re.compile(r"DataLoader worker \(pid.*?\) (?:is killed by signal: ([^.]+)|(exited unexpectedly[^.]*))")


class SampleChecker:
    """Counts the samples and compares them with the reference as they arrive. Any thread may add samples."""

    def __init__(self, reference: Reference, config: TrialConfig, reporter: Reporter, skip: Collection[int]) -> None:
        self._reference, self._config, self.reporter, self._skipped = reference, config, reporter, skip
        self._lock = threading.Lock()
        self._loads = self._earlier_loads = self._wrong = self._timed_loads = 0
        self._timed_seconds = self._next_event = 0.0
        self._started = self._last_arrival = 0.0
        self._first_wrong: str | None = None
        self._is_timed = True

    def rounds(self, min_rounds: int) -> Iterator[int]:
        """Yields the number of each round, until a sample is wrong or the trial has loaded enough."""
        for number in itertools.count():
            if self._wrong or (number >= min_rounds and self._has_enough()):
                return
            self._earlier_loads = self._loads
            self.reporter.send("starting", loads=self._loads)
            self._last_arrival, self._next_event, self._is_timed = 0.0, 0.0, True
            yield number

    def round_may_end(self) -> bool:
        """A round is sized by the serial run's speed. A far slower way may cut it short, after one full pass."""
        return self._loads - self._earlier_loads >= len(self._reference.samples) and self._has_enough()

    def _has_enough(self) -> bool:
        spent = (time.monotonic() - self._started) / self._config.seconds if self._started else 0
        return spent >= (1 if self._loads >= self._config.min_loads else _MAX_OVERRUN)

    def stop_timing(self) -> None:
        """Leaves the rest of this round out of the measured rate."""
        self._is_timed = False

    def add(self, indices: list[int], samples: list[Any]) -> None:
        found = []
        for index, sample in zip(indices, samples, strict=True):
            if index in self._skipped:
                continue
            if fields := differences(self._reference.samples[index], snapshot(sample), self._config.ignored):
                found.append(f"sample {index} {next(iter(fields.values()))}")
        with self._lock:
            now = time.monotonic()
            self._loads += len(indices)
            self._wrong += len(found)
            self._first_wrong = self._first_wrong or next(iter(found), None)
            self._started = self._started or now
            if self._last_arrival and self._is_timed:  # The wait for a round's first samples is start-up.
                self._timed_loads += len(indices)
                self._timed_seconds += now - self._last_arrival
            self._last_arrival = now
            if now >= self._next_event:
                self._next_event = now + _SECONDS_BETWEEN_EVENTS
                self.reporter.send("loading", loads=self._loads)

    def result(self) -> dict[str, Any]:
        rate = self._timed_loads / self._timed_seconds if self._timed_seconds else None
        return {"loads": self._loads, "wrong": self._wrong, "first_wrong": self._first_wrong, "rate": rate}


def load_in_threads(factory: Callable[[], Any], config: TrialConfig, reporter: Reporter) -> dict[str, Any]:
    reference = Reference.read(config.reference)
    cures.decorate_if_asked(config)
    sandboxed = config.cure in cures.SANDBOXES
    load = None
    if config.cure == MODULE_LOCK:
        load = cures.load_function_for_threads(config, build(factory), bool(reference.random))
        load(next(iter(reference.samples)))  # A sample may be the first to import the library.
        modules = lock_suspects(config.blamed, [module for module, _ in config.classes])
        reporter.send("locked", modules=modules)
        if not modules:
            return {}
    checker = SampleChecker(reference, config, reporter, () if cures.can_seed_threads(config) else reference.random)
    usual_interval = sys.getswitchinterval()
    gc.freeze()  # The collection between rounds then looks only at the previous dataset, and stays quick.
    for number in checker.rounds(min_rounds=2):
        if load is None or (config.can_rebuild and not sandboxed):
            if load:
                load = None
                gc.collect()
            load = cures.load_function_for_threads(config, build(factory), bool(reference.random))
        # Every other round, Python switches threads as often as it can. That shows more races, and spoils the timing.
        sys.setswitchinterval(_SWITCH_SECONDS if number % 2 else usual_interval)
        if number % 2:
            checker.stop_timing()
        seconds = config.seconds / (2 if sandboxed else 30)
        _run_threads(_round_indices(reference, config, number, seconds), load, config.threads, checker)
    return checker.result()


def _run_threads(order: list[int], load: Callable[[int], Any], count: int, checker: SampleChecker) -> None:
    queue = iter(order)
    start = threading.Barrier(count)

    def work() -> None:
        start.wait()
        try:
            for index in queue:
                checker.add([index], [load(index)])
                if checker.round_may_end():
                    break
        except BaseException as error:
            report_and_exit(checker.reporter, error)

    threads = [threading.Thread(target=work) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def load_in_workers(factory: Callable[[], Any], config: TrialConfig, reporter: Reporter) -> dict[str, Any]:
    reference = Reference.read(config.reference)
    cures.decorate_if_asked(config)
    dataset = build(factory)
    if config.way == FORK_AFTER_USE:
        started = time.monotonic()
        with cures.unprotected():
            for index in itertools.islice(reference.samples, 64):
                Seeded(dataset)[index]
                reporter.send("using")
                if time.monotonic() - started > config.seconds / 4:
                    break
    # torch is imported as late as possible, since some hangs do not happen if torch's OpenMP is loaded first.
    reporter.send("building")  # That import is start-up, and must not pass for a hang.
    make_loader, dataset = cures.loader_for_workers(config, dataset)
    if config.watches_descriptors:
        with inherited.watching_descriptors(dataset, reporter) as watched:
            return _run_loaders(make_loader, watched, reference, config, reporter)
    return _run_loaders(make_loader, dataset, reference, config, reporter)


def _run_loaders(
    make_loader: Callable[..., Any], dataset: Seeded, reference: Reference, config: TrialConfig, reporter: Reporter
) -> dict[str, Any]:
    checker = SampleChecker(reference, config, reporter, skip=())
    min_rounds = 1 if config.way == SPAWN else 2
    for number in checker.rounds(min_rounds):
        order = _round_indices(reference, config, number, config.seconds if config.way == SPAWN else config.seconds / 4)
        size = max(1, min(16, len(order) // 16, int(config.rate / 20)))
        loader = make_loader(
            dataset,
            sampler=order,
            batch_size=size,
            collate_fn=list,
            num_workers=1 if config.is_stream else config.workers,
            multiprocessing_context="spawn" if config.way == SPAWN else "fork",
            worker_init_fn=functools.partial(_start_worker, reporter.folder),
        )
        if config.way in FORKS and not config.cure:
            inherited.report_threads(reporter)
        try:
            batches = iter(loader)
        except Exception as error:
            if config.way == SPAWN and not _WORKER_DEATH.search(str(error)):
                return {"unpicklable": summarise(error)}
            raise
        for start, batch in zip(range(0, len(order), size), batches, strict=True):
            checker.add(order[start : start + size], batch)
            if checker.round_may_end():
                break
        del batches  # This stops the workers.
    return checker.result()


def _start_worker(folder: str, worker: int) -> None:
    record_crashes(folder)


def _round_indices(reference: Reference, config: TrialConfig, number: int, seconds: float) -> list[int]:
    """Whole passes over the samples, enough to fill `seconds` at the serial rate, or at the 2000/s of a worker."""
    indices = list(reference.samples)
    wanted = max(min(config.rate, 2000) * seconds, 2 * config.threads)
    shuffler = random.Random(number)
    passes = math.ceil(int(wanted) / len(indices))
    if config.is_stream:
        return indices * passes
    return [index for _ in range(passes) for index in shuffler.sample(indices, len(indices))]


def report_and_exit(reporter: Reporter, error: BaseException) -> NoReturn:
    """Reports at once, since other threads may never finish."""
    text = str(error)
    if death := _WORKER_DEATH.search(f"{error.__cause__} {text}"):
        reporter.send("done", abruptly=True, died=death[1] or death[2])
    elif caught := re.match(r"Caught (\w+) in DataLoader worker", text.strip("'\"")):
        reporter.send("done", abruptly=True, raised=_from_traceback(caught[1], text))
    else:
        reporter.send("done", abruptly=True, raised=describe_error(error))
    # The parent kills this process and its workers together. Exiting first would make the workers print errors.
    with contextlib.suppress(BaseException):
        time.sleep(10)
    os._exit(1)


def _from_traceback(kind: str, text: str) -> str:
    """torch passes on a worker's exception as the text of its traceback."""
    messages = re.findall(rf"^(?:[\w.]+\.)?({kind}\b.*)", text, re.MULTILINE)
    return (messages[-1] if messages else kind) + user_line_in(text)
