"""Decides which trials to run in one environment, runs them one at a time, and comes to a verdict."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from .. import CannotRun
from ..doctor import child
from ..doctor.child import Ending, Event
from ..doctor.environment import Environment
from ..progress import Progress
from .orders import (
    AGAIN,
    DECORATED_LOADER,
    DECORATOR,
    FORK,
    LOADER,
    LOCK,
    REHEARSAL,
    SANDBOX,
    SERIAL,
    THREADS,
    USED_FORK,
    Orders,
)
from .outcome import FAULTS, RIGHT, SKIPPED, UNSTABLE, Row, judge

# A silence counts as a hang once it is this many times as long as the slowest sample of the serial run.
_SLOWER = 20
_START_UP = 10
# A race gets more time than the rest, and its cure must outlast it by a wide margin.
_RACE_TIME = 3
_OUTLAST = 10
# Workers that share a file clash only now and then, and less often when they take turns on a busy core.
_FORKED_LOADS = 500
_CONDITIONS = {
    "process": "in a new process, so something in it is unseeded, uninitialised or tied to the clock",
    "order": "when it is loaded again, so it keeps state, such as a random generator of its own",
    "threads": "when torch has one thread, as it has in a worker",
}


@dataclass
class Result:
    verdict: Literal["sound", "fault", "unrepeatable", "not run"] = "sound"
    classes: list[str] = field(default_factory=list)
    #: The dataset's length, or None for an iterable; and how many distinct samples were compared.
    length: int | None = None
    samples: int = 0
    rows: list[Row] = field(default_factory=list)
    #: The first cure that made everything right.
    cure: str | None = None
    #: What limits the evidence.
    remarks: list[str] = field(default_factory=list)

    def failed_ways(self) -> list[str]:
        return [row.way for row in self.rows if row.cure is None and row.outcome in FAULTS]


class Inquiry:
    def __init__(self, environment: Environment, orders: Orders, timeout: float, progress: Progress) -> None:
        self._environment = environment
        self._orders = orders
        self._timeout = timeout
        self._slowest = self._start_up = 0.0
        self._random = 0
        self._progress = progress
        self._result = Result()

    def run(self, ways: list[str], cures: bool) -> Result:
        result = self._result
        if self._serial() and self._serial_again():
            for way in ways:
                if way == THREADS and self._orders.stream:
                    result.rows.append(Row(way, None, SKIPPED, "threads do not share an iterable dataset"))
                else:
                    self._try(way)
            if cures:
                self._cures([row.way for row in result.rows if row.way in ways and row.outcome != SKIPPED])
        if result.failed_ways():
            result.verdict = "fault"
        elif self._orders.ignored:
            result.verdict = "unrepeatable"
        return result

    def _serial(self) -> bool:
        started = time.monotonic()
        ending = self._child(self._orders)
        self._start_up = time.monotonic() - started
        row, done = self._judge_alone(SERIAL, ending), ending.last("done") or {}
        self._result.rows.append(row)
        if row.outcome != RIGHT:
            return False
        self._slowest = done["slowest"]
        self._result.classes = [name for _, name in done["classes"]]
        self._result.length, self._result.samples = done["length"], done["loads"]
        self._random = done["random"]
        self._learn(rate=done["rate"], stream=done["length"] is None, classes=done["classes"])
        return True

    def _serial_again(self) -> bool:
        result = self._result
        ending = self._child(dataclasses.replace(self._orders, way=AGAIN))
        compared = ending.last("compared")  # What follows it is only a question to the factory.
        if not compared:
            result.rows.append(self._judge_alone(AGAIN, ending))
            return False
        unstable = ending.all("unstable")
        ignored = sorted({name for event in unstable for name in event["fields"]})
        cause = f"{unstable[0]['how']} {_CONDITIONS[unstable[0]['condition']]}" if unstable else None
        result.rows.append(Row(AGAIN, None, UNSTABLE if unstable else RIGHT, cause, compared["loads"]))
        self._learn(ignored=ignored, rebuilds=(ending.last("done") or {}).get("rebuilds", False))
        if "" in ignored:
            result.remarks.append(
                'No values were compared, so "right" means only that nothing crashed, hung or raised.'
            )
        elif ignored:
            result.remarks.append(f"The comparison left out {', '.join(f'sample{name}' for name in ignored)}.")
        if self._random and "" not in ignored and not self._orders.stream:
            done = self._child(dataclasses.replace(self._orders, way=REHEARSAL)).last("done") or {}
            self._learn(thread_seeds=done.get("thread_seeds", False))
            if not self._orders.thread_seeds:
                result.remarks.append(
                    f"{self._random} of the {result.samples} samples use a global random generator in a way that "
                    "cannot be kept apart for each thread, so the threads' values were not compared for those."
                )
        return True

    def _cures(self, possible: list[str]) -> None:
        """From the smallest change up. Each is tried where the dataset failed, and the winner everywhere."""
        failed = self._result.failed_ways()
        if THREADS in possible and self._try(THREADS, LOCK) and failed == [THREADS]:
            self._result.cure = LOCK  # It does nothing between processes, so it is no cure for the other ways.
        if self._environment.no_sandbox:
            self._result.rows += [Row(USED_FORK, cure, SKIPPED, "see below") for cure in (SANDBOX, LOADER)]
            self._result.remarks.append(f"The sandbox was not tried: {self._environment.no_sandbox}")
            return
        # A class that is made inside a function does not exist until the factory runs.
        decoratable = not self._orders.stream and not any("<" in name for name in self._result.classes)
        first = failed or ([USED_FORK] if USED_FORK in possible else possible)
        if not self._holds(SANDBOX, first, possible) and decoratable:
            self._holds(DECORATOR, first, possible)
        forks = [way for way in failed if way in (FORK, USED_FORK)] or [USED_FORK]
        if not self._holds(LOADER, forks, [FORK, USED_FORK]) and decoratable:
            self._holds(DECORATED_LOADER, forks, [FORK, USED_FORK])

    def _holds(self, cure: str, first: list[str], everywhere: list[str]) -> bool:
        wanted = self._result.cure is None and bool(self._result.failed_ways())
        ways = dict.fromkeys([*first, *everywhere]) if wanted else first[-1:]
        held = all(self._try(way, cure) for way in ways)
        if held and wanted:
            self._result.cure = cure
        return held

    def _try(self, way: str, cure: str | None = None) -> bool:
        orders = dataclasses.replace(self._orders, way=way, cure=cure)
        bare = next((row for row in self._result.rows if row.way == way and row.outcome in FAULTS), None)
        if bare:
            orders = dataclasses.replace(orders, fewest_loads=_OUTLAST * bare.loads)
        elif way == THREADS and not cure:
            passes = _OUTLAST * self._result.samples
            orders = dataclasses.replace(orders, seconds=_RACE_TIME * orders.seconds, fewest_loads=passes)
        elif way in (FORK, USED_FORK) and not cure:
            orders = dataclasses.replace(orders, fewest_loads=_FORKED_LOADS)
        row = judge(orders, self._child(orders))
        self._result.rows.append(row)
        return row.outcome == RIGHT

    def _judge_alone(self, way: str, ending: Ending) -> Row:
        """A crash or deadlock in a serial run is a fault. Anything else leaves nothing to compare with."""
        row = judge(dataclasses.replace(self._orders, way=way), ending)
        done = ending.last("done") or {}
        if "refusal" in done or "raised" in done:
            raise CannotRun(row.cause)
        if not ending.events:
            raise CannotRun(f"{self._environment.python} could not start a trial: {row.cause}")
        if ending.how == "silence":
            raise CannotRun(f"the serial run hangs or is very slow: {row.cause}. If it is slow, raise --timeout.")
        return row

    def _learn(self, **facts: Any) -> None:
        self._orders = dataclasses.replace(self._orders, **facts)

    def _child(self, orders: Orders) -> Ending:
        name = ", ".join(filter(None, [orders.way, orders.cure]))
        protected = orders.cure not in (None, LOCK)

        def patience(event: Event | None) -> float:
            # A new worker, or a new round of threads, may import and build everything again.
            steady = max(self._timeout, _SLOWER * self._slowest, 3 * self._start_up)
            unknown = orders.way == SERIAL or not event or event["event"] == "building"
            return max(steady, _START_UP * self._timeout) if unknown else steady

        def tick(event: Event | None) -> None:
            self._progress.update(f"{self._environment.label}: {name}")

        self._progress.total = max(self._progress.total or 0, self._progress.done + 1)
        ending = child.run(
            self._environment.python,
            {"PYTHONHASHSEED": "0", **self._environment.variables, "ISOLATE": ""},
            f"{__package__}.trial",
            dataclasses.asdict(orders),
            patience=patience,
            tick=tick,
            see_deadlocks=not protected,  # The sandbox gets over those by itself.
        )
        self._progress.advance()
        return ending
