"""Decides which trials to run in one environment, runs them one at a time, and comes to a verdict."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from isolate._process.watchdog import SUSPECT_SECONDS

from .. import CannotRun
from ..doctor import child
from ..doctor.child import Ending, Event
from ..doctor.environment import Environment
from ..progress import Progress
from . import why
from .config import (
    DECORATED_LOADER,
    DECORATOR,
    FORK_AFTER_USE,
    FORKS,
    LOADER,
    LOCK,
    LOCKS,
    MODULE_LOCK,
    SANDBOX,
    SERIAL,
    SERIAL_AGAIN,
    THREAD_SEEDING,
    THREADS,
    TrialConfig,
)
from .results import FAULTS, HUNG, RIGHT, SKIPPED, UNSTABLE, Result, Row, row_for

# A silence counts as a hang once it is this many times as long as the slowest sample of the serial run.
_HANG_FACTOR = 20
# While there is no such measure, as during imports, a silence may last this many times --timeout.
_START_UP_FACTOR = 10
# To cure a stall, a sandbox may start this many interpreters in turn: one with a pickled copy of the dataset, one that
# builds the dataset again, and then those of the other workers.
_STARTS_FOR_A_CURE = 3
# Races are rare, so the trial with threads gets this many times the usual time.
_RACE_TIME_FACTOR = 3
# Threads make this many passes, and a cure loads this many times the samples that it took for the fault to show.
_LOADS_FACTOR = 10
# Workers that share a file clash only now and then, and less often when they take turns on a busy core.
_MIN_LOADS_IN_FORKS = 500
# What it means if a sample changes under each of check_repeatability()'s conditions.
_CONDITIONS = {
    "process": "in a new process, so something in it is unseeded, uninitialised or tied to the clock",
    "order": "when it is loaded again, so it keeps state, such as a random generator of its own",
    "threads": "when torch has one thread, as it has in a worker",
}


class TrialRunner:
    def __init__(self, environment: Environment, config: TrialConfig, timeout: float, progress: Progress) -> None:
        self._environment = environment
        self._config = config
        self._timeout = timeout
        self._slowest = self._start_up = 0.0
        self._random_samples = 0
        self._progress = progress
        self._result = Result()

    def run(self, ways: list[str], cures: bool) -> Result:
        result = self._result
        if self._run_serial() and self._run_serial_again():
            for way in ways:
                if way == THREADS and self._config.is_stream:
                    result.rows.append(Row(way, None, SKIPPED, "threads do not share an iterable dataset"))
                else:
                    self._try(way)
            if cures:
                self._try_cures([row.way for row in result.rows if row.way in ways and row.outcome != SKIPPED])
        if result.failed_ways():
            result.verdict = "fault"
        elif self._config.ignored:
            result.verdict = "unrepeatable"
        return result

    def _run_serial(self) -> bool:
        started = time.monotonic()
        ending = self._run_child(self._config)
        self._start_up = time.monotonic() - started
        row, done = self._serial_row(SERIAL, ending), ending.last("done") or {}
        self._result.rows.append(row)
        if row.outcome != RIGHT:
            return False
        self._slowest = done["slowest"]
        self._result.classes = [name for _, name in done["classes"]]
        self._result.length, self._result.samples = done["length"], done["loads"]
        self._random_samples = done["random"]
        self._update_config(rate=done["rate"], is_stream=done["length"] is None, classes=done["classes"])
        return True

    def _run_serial_again(self) -> bool:
        result = self._result
        ending = self._run_child(dataclasses.replace(self._config, way=SERIAL_AGAIN))
        compared = ending.last("compared")  # After this event, the trial only tests whether the factory runs twice.
        if not compared:
            result.rows.append(self._serial_row(SERIAL_AGAIN, ending))
            return False
        unstable = ending.all("unstable")
        ignored = sorted({name for event in unstable for name in event["fields"]})
        cause = f"{unstable[0]['how']} {_CONDITIONS[unstable[0]['condition']]}" if unstable else None
        result.rows.append(Row(SERIAL_AGAIN, None, UNSTABLE if unstable else RIGHT, cause, compared["loads"]))
        self._update_config(ignored=ignored, can_rebuild=(ending.last("done") or {}).get("can_rebuild", False))
        if "" in ignored:
            result.remarks.append(
                'No values were compared, so "right" means only that nothing crashed, hung or raised.'
            )
        elif ignored:
            result.remarks.append(f"The comparison left out {', '.join(f'sample{name}' for name in ignored)}.")
        if self._random_samples and "" not in ignored and not self._config.is_stream:
            done = self._run_child(dataclasses.replace(self._config, way=THREAD_SEEDING)).last("done") or {}
            self._update_config(can_seed_per_thread=done.get("can_seed_per_thread", False))
            if not self._config.can_seed_per_thread:
                result.remarks.append(
                    f"{self._random_samples} of the {result.samples} samples use a global random generator in a way "
                    "that cannot be kept apart for each thread, so the threads' values were not compared for those."
                )
        return True

    def _try_cures(self, ways: list[str]) -> None:
        """Goes from the smallest change to the largest. The first cure that works in every way is recommended."""
        failed = self._result.failed_ways()
        locks = LOCKS if THREADS in failed and not self._environment.no_sandbox else (LOCK,) * (THREADS in ways)
        working = [cure for cure in locks if self._try(THREADS, cure)]
        if working and failed == [THREADS]:
            self._result.cure = working[0]  # A lock cannot cure a fault in workers, so only threads may have failed.
        if self._environment.no_sandbox:
            self._result.rows += [Row(FORK_AFTER_USE, cure, SKIPPED, "see below") for cure in (SANDBOX, LOADER)]
            self._result.remarks.append(f"The sandbox was not tried: {self._environment.no_sandbox}")
            return
        # A class that is made inside a function does not exist until the factory runs.
        decoratable = not self._config.is_stream and not any("<" in name for name in self._result.classes)
        first = failed or ([FORK_AFTER_USE] if FORK_AFTER_USE in ways else ways)
        if not self._cure_works(SANDBOX, first, ways) and decoratable:
            self._cure_works(DECORATOR, first, ways)
        forks = [way for way in failed if way in FORKS] or [FORK_AFTER_USE]
        if not self._cure_works(LOADER, forks, FORKS) and decoratable:
            self._cure_works(DECORATED_LOADER, forks, FORKS)

    def _cure_works(self, cure: str, first: list[str], everywhere: Sequence[str]) -> bool:
        """While a cure is needed, tries this one in all ways, `first` first. Otherwise one trial shows its speed."""
        is_needed = self._result.cure is None and bool(self._result.failed_ways())
        ways = dict.fromkeys([*first, *everywhere]) if is_needed else first[-1:]
        works = all(self._try(way, cure) for way in ways)
        if works and is_needed:
            self._result.cure = cure
        return works

    def _try(self, way: str, cure: str | None = None) -> bool:
        config = dataclasses.replace(self._config, way=way, cure=cure)
        fault = next((row for row in self._result.rows if row.way == way and row.outcome in FAULTS), None)
        if fault:
            config = dataclasses.replace(config, min_loads=_LOADS_FACTOR * fault.loads, blamed=fault.library)
        elif way == THREADS and not cure:
            loads = _LOADS_FACTOR * self._result.samples
            config = dataclasses.replace(config, seconds=_RACE_TIME_FACTOR * config.seconds, min_loads=loads)
        elif way in FORKS and not cure:
            config = dataclasses.replace(config, min_loads=_MIN_LOADS_IN_FORKS)
        if cure == MODULE_LOCK:  # It leaves the threads parallel, so a race that remains needs as long to show.
            config = dataclasses.replace(config, seconds=_RACE_TIME_FACTOR * config.seconds)
        ending = self._run_child(config)
        row = row_for(config, ending)
        if locked := ending.last("locked"):
            self._result.modules = locked["modules"]
            if not locked["modules"]:
                row = Row(way, cure, SKIPPED, "no module was found whose library it can lock")
            elif row.outcome == RIGHT and (said := [line for line in ending.output if line.startswith("isolate: ")]):
                row = Row(way, cure, SKIPPED, f"it could not be kept throughout: {said[0].removeprefix('isolate: ')}")
        if row.outcome in FAULTS and not cure:
            row = dataclasses.replace(row, why=self._explain(row, ending))
        self._result.rows.append(row)
        return row.outcome == RIGHT

    def _explain(self, fault: Row, ending: Ending) -> str | None:
        """Unless the stuck worker's threads tell why, the trial is repeated with a single thread or worker."""
        if not ending.last("starting"):
            return None  # It failed before there was any thread or worker.
        if fault.outcome == HUNG and (stall := why.explain_stall(ending)):
            return stall
        if fault.way in FORKS and self._environment.no_sandbox:
            return None  # Without the C helper, neither threads nor descriptors can be examined.
        config = dataclasses.replace(self._config, way=fault.way, workers=1, threads=1, min_loads=fault.loads)
        config = dataclasses.replace(config, watches_descriptors=fault.way in FORKS)
        alone = self._run_child(config)
        found = why.explain_by_trial_alone(fault, ending, row_for(config, alone), alone)
        return " ".join(filter(None, [found, why.known_mechanism(fault, ending)]))

    def _serial_row(self, way: str, ending: Ending) -> Row:
        """A crash or deadlock in a serial run is a fault. Anything else leaves nothing to compare with."""
        row = row_for(dataclasses.replace(self._config, way=way), ending)
        done = ending.last("done") or {}
        if "refusal" in done or "raised" in done:
            raise CannotRun(row.cause)
        if not ending.events:
            raise CannotRun(f"{self._environment.python} could not start a trial: {row.cause}")
        if ending.how == "silence":
            raise CannotRun(f"the serial run hangs or is very slow: {row.cause}. If it is slow, raise --timeout.")
        return dataclasses.replace(row, why=why.known_mechanism(row, ending))

    def _update_config(self, **facts: Any) -> None:
        self._config = dataclasses.replace(self._config, **facts)

    def _run_child(self, config: TrialConfig) -> Ending:
        name = ", ".join(filter(None, [config.way, config.cure]))
        protected = config.cure not in (None, *LOCKS)
        started, start_up, has_loaded = time.monotonic(), 0.0, False

        def tick(event: Event | None) -> None:
            nonlocal start_up, has_loaded
            if event and event["event"] in ("starting", "loading"):
                start_up = start_up or time.monotonic() - started  # Unlike the serial run's, it includes torch.
                has_loaded = has_loaded or event["loads"] > 0
            self._progress.update(f"{self._environment.label}: {name}")

        def allowed_silence(event: Event | None) -> float:
            # A new worker, or a new round of threads, may import and build everything again.
            steady = max(self._timeout, _HANG_FACTOR * self._slowest, 3 * self._start_up)
            if protected:  # A sandbox suspects a stall soon in its first samples, and may take longer after those.
                steady += SUSPECT_SECONDS[has_loaded] + _STARTS_FOR_A_CURE * max(start_up, self._start_up)
            unknown = config.way == SERIAL or not event or event["event"] == "building"
            return max(steady, _START_UP_FACTOR * self._timeout) if unknown else steady

        self._progress.total = max(self._progress.total or 0, self._progress.done + 1)
        ending = child.run(
            self._environment.python,
            {"PYTHONHASHSEED": "0", **self._environment.variables, "ISOLATE": ""},
            f"{__package__}.trial",
            dataclasses.asdict(config),
            allowed_silence=allowed_silence,
            tick=tick,
            see_deadlocks=not protected,  # The sandbox recovers from a deadlock by itself.
        )
        self._progress.advance()
        return ending
