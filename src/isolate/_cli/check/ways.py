"""Loads the dataset from threads or in workers, round after round, and holds each sample against the serial run."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import os
import random
import re
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

from ..doctor.events import Reporter, summarise
from ..doctor.scene import keep_record
from . import cures
from .orders import SPAWN, USED_FORK, Orders
from .reference import Reference
from .seeds import Seeded
from .subject import build, explain, place_in
from .values import differences, snapshot

_SECONDS_BETWEEN_EVENTS = 0.1
_OVERTIME = 4
_SWITCH_SECONDS = 1e-5
_WORKER_DEATH = re.compile(r"DataLoader worker \(pid.*?\) (?:is killed by signal: ([^.]+)|(exited unexpectedly[^.]*))")


class Tally:
    """Counts and judges samples as they arrive, from any thread."""

    def __init__(self, reference: Reference, orders: Orders, reporter: Reporter, skipped: Collection[int] = ()) -> None:
        self._reference, self._orders, self._reporter, self._skipped = reference, orders, reporter, skipped
        self._lock = threading.Lock()
        self._loads = self._earlier_loads = self._wrong = self._timed_loads = 0
        self._timed_seconds = self._next_event = 0.0
        self._started = self._previous = 0.0
        self._first_wrong: str | None = None
        self._timed = True

    def rounds(self, fewest: int) -> Iterator[int]:
        """Goes on until a sample is wrong, or enough have been right for long enough."""
        for number in itertools.count():
            if self._wrong or (number >= fewest and self._has_enough()):
                return
            self._earlier_loads = self._loads
            self._reporter.tell("starting", loads=self._loads)
            self._previous, self._next_event, self._timed = 0.0, 0.0, True
            yield number

    def round_may_end(self) -> bool:
        """Rounds are sized by the serial run's speed, and this way may be far slower."""
        return self._loads - self._earlier_loads >= len(self._reference.samples) and self._has_enough()

    def _has_enough(self) -> bool:
        spent = (time.monotonic() - self._started) / self._orders.seconds if self._started else 0
        return spent >= (1 if self._loads >= self._orders.fewest_loads else _OVERTIME)

    def stop_timing(self) -> None:
        """For the rest of this round."""
        self._timed = False

    def add(self, indices: list[int], samples: list[Any]) -> None:
        found = [
            f"sample {index} {how}"
            for index, sample in zip(indices, samples, strict=True)
            if index not in self._skipped
            for how in [*differences(self._reference.samples[index], snapshot(sample), self._orders.ignored).values()][
                :1
            ]
        ]
        with self._lock:
            now = time.monotonic()
            self._loads += len(indices)
            self._wrong += len(found)
            self._first_wrong = self._first_wrong or next(iter(found), None)
            self._started = self._started or now
            if self._previous and self._timed:  # The wait for a round's first samples is start-up.
                self._timed_loads += len(indices)
                self._timed_seconds += now - self._previous
            self._previous = now
            if now >= self._next_event:
                self._next_event = now + _SECONDS_BETWEEN_EVENTS
                self._reporter.tell("loading", loads=self._loads)

    def result(self) -> dict[str, Any]:
        rate = self._timed_loads / self._timed_seconds if self._timed_seconds else None
        return {"loads": self._loads, "wrong": self._wrong, "first_wrong": self._first_wrong, "rate": rate}


def in_threads(factory: Callable[[], Any], orders: Orders, reporter: Reporter) -> dict[str, Any]:
    reference = Reference.read(orders.reference)
    cures.prepare(orders)
    sandboxed = orders.cure in cures.SANDBOXES
    tally = Tally(reference, orders, reporter, skipped=() if cures.can_seed_threads(orders) else reference.random)
    usual_interval = sys.getswitchinterval()
    gc.freeze()  # Only the old dataset is to be collected between rounds.
    load = None
    for number in tally.rounds(fewest=2):
        if load is None or (orders.rebuilds and not sandboxed):
            if load:
                load = None
                gc.collect()
            load = cures.for_threads(orders, build(factory), bool(reference.random))
        # Every other round, Python switches threads as often as it can. That shows more races, and spoils the timing.
        sys.setswitchinterval(_SWITCH_SECONDS if number % 2 else usual_interval)
        if number % 2:
            tally.stop_timing()
        seconds = orders.seconds / (2 if sandboxed else 30)
        _share_out(_order(reference, orders, number, seconds), load, orders.threads, tally, reporter)
    return tally.result()


def _share_out(order: list[int], load: Callable[[int], Any], count: int, tally: Tally, reporter: Reporter) -> None:
    queue = iter(order)
    start = threading.Barrier(count)

    def work() -> None:
        start.wait()
        try:
            for index in queue:
                tally.add([index], [load(index)])
                if tally.round_may_end():
                    break
        except BaseException as error:
            fail(reporter, error)

    threads = [threading.Thread(target=work) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def in_workers(factory: Callable[[], Any], orders: Orders, reporter: Reporter) -> dict[str, Any]:
    reference = Reference.read(orders.reference)
    cures.prepare(orders)
    dataset = build(factory)
    if orders.way == USED_FORK:
        started = time.monotonic()
        with cures.unprotected():
            for index in itertools.islice(reference.samples, 64):
                Seeded(dataset)[index]
                reporter.tell("using")
                if time.monotonic() - started > orders.seconds / 4:
                    break
    # Only now does torch get imported, unless the dataset did it: when its OpenMP comes first, it hides some hangs.
    make_loader, dataset = cures.for_workers(orders, dataset)
    tally = Tally(reference, orders, reporter)
    fewest = 1 if orders.way == SPAWN else 2
    for number in tally.rounds(fewest):
        order = _order(reference, orders, number, orders.seconds if orders.way == SPAWN else orders.seconds / 4)
        size = max(1, min(16, len(order) // 16, int(orders.rate / 20)))
        loader = make_loader(
            dataset,
            sampler=order,
            batch_size=size,
            collate_fn=list,
            num_workers=1 if orders.stream else orders.workers,
            multiprocessing_context="spawn" if orders.way == SPAWN else "fork",
            worker_init_fn=functools.partial(_start_worker, reporter.folder),
        )
        try:
            batches = iter(loader)
        except Exception as error:
            if orders.way == SPAWN and not _WORKER_DEATH.search(str(error)):
                return {"unpicklable": summarise(error)}
            raise
        for start, batch in zip(range(0, len(order), size), batches, strict=True):
            tally.add(order[start : start + size], batch)
            if tally.round_may_end():
                break
        del batches  # This stops the workers.
    return tally.result()


def _start_worker(folder: str, worker: int) -> None:
    keep_record(folder)


def _order(reference: Reference, orders: Orders, number: int, seconds: float) -> list[int]:
    """Every sample, and as many times as a serial run would load them in that time. Workers manage some thousands."""
    indices = list(reference.samples)
    wanted = max(min(orders.rate, 2000) * seconds, 2 * orders.threads)
    shuffler = random.Random(number)
    passes = range(-(-int(wanted) // len(indices)))
    return [index for _ in passes for index in (indices if orders.stream else shuffler.sample(indices, len(indices)))]


def fail(reporter: Reporter, error: BaseException) -> NoReturn:
    """Reports at once, since other threads may never finish."""
    text = str(error)
    if death := _WORKER_DEATH.search(f"{error.__cause__} {text}"):
        reporter.tell("done", abruptly=True, died=death[1] or death[2])
    elif caught := re.match(r"Caught (\w+) in DataLoader worker", text.strip("'\"")):
        reporter.tell("done", abruptly=True, raised=_from_traceback(caught[1], text))
    else:
        reporter.tell("done", abruptly=True, raised=explain(error))
    # The parent ends the whole family. Leaving first would make the workers print errors of their own.
    with contextlib.suppress(BaseException):
        time.sleep(10)
    os._exit(1)


def _from_traceback(kind: str, text: str) -> str:
    """torch passes on a worker's exception as the text of its traceback."""
    said = re.findall(rf"^(?:[\w.]+\.)?({kind}\b.*)", text, re.MULTILINE)
    return (said[-1] if said else kind) + place_in(text)
