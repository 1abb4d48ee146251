"""Runs the doctor's children in one environment, and gathers the facts."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

from .. import CannotRun
from ..progress import Progress
from . import child
from .child import Ending, Event
from .environment import Environment
from .libraries import package_of, runtime_of
from .limits import Limits, read_limits
from .mechanisms import MECHANISMS


@dataclass
class Import:
    module: str
    #: "ok", "missing", "raised", "crashed", "hung", or "slow" if the timeout ran out.
    outcome: str
    cause: str | None = None
    seconds: float | None = None
    native_threads: list[str] = field(default_factory=list)
    python_threads: list[str] = field(default_factory=list)
    started_numba: bool = False
    #: If this module fails to import here but imports alone, the modules that were imported before it.
    conflicts_with: list[str] = field(default_factory=list)


@dataclass
class Library:
    kind: str
    name: str
    path: str
    #: The package that ships it; None for the system's or conda's.
    package: str | None
    #: The import that loaded it.
    module: str
    version: str | None = None
    #: The size that its pool has or would have.
    threads: int | None = None
    threading_layer: str | None = None
    #: For GNU OpenMP: whether its pool can be stopped before a fork, and how many threads the imports left in it.
    can_pause: bool | None = None
    running: int | None = None


@dataclass
class Facts:
    limits: Limits
    imports: list[Import] = field(default_factory=list)
    libraries: list[Library] = field(default_factory=list)
    start_method: str | None = None
    numba: dict[str, Any] | None = None
    #: For each of isolate's mechanisms, why it does not work, or None.
    mechanisms: dict[str, str | None] = field(default_factory=dict)
    #: For each subject that could not be inspected, the reason.
    unknown: dict[str, str] = field(default_factory=dict)


class Examination:
    def __init__(self, environment: Environment, timeout: float, progress: Progress) -> None:
        self._environment = environment
        self._timeout = timeout
        self._progress = progress
        self._facts = Facts(read_limits())

    def run(self, modules: list[str]) -> Facts:
        self._try_mechanisms()
        self._inspect(self._import_all(modules))
        return self._facts

    def _import_all(self, modules: list[str]) -> Ending:
        """Starts again without each module that crashes or hangs the child, so that the others are still examined."""
        fatal: dict[str, Import] = {}
        while True:
            ending = self._run_child("imports", modules=[name for name in modules if name not in fatal], inspect=True)
            if ending.events[-1]["event"] != "importing":
                break
            module = ending.events[-1]["module"]
            fatal[module] = Import(module, *_outcome_and_cause(ending))
        found = {event["module"]: _import(event) for event in ending.all("imported")} | fatal
        self._facts.imports = [found[name] for name in modules if name in found]
        earlier: list[str] = []
        for entry in self._facts.imports:
            if entry.outcome == "ok":
                earlier.append(entry.module)
            elif earlier and entry.outcome != "missing":
                alone = self._run_child("imports", modules=[entry.module], inspect=False).last("imported")
                if alone and not alone["error"]:
                    entry.conflicts_with = list(earlier)
        return ending

    def _inspect(self, ending: Ending) -> None:
        facts = self._facts
        learned = {event["subject"]: event.get("facts") for event in ending.all("inspected")}
        facts.unknown = {event["subject"]: event["error"] for event in ending.all("inspected") if "error" in event}
        if ending.how != "done":
            facts.unknown[ending.events[-1].get("subject", "the process")] = ", ".join(_outcome_and_cause(ending))
        facts.start_method, facts.numba = learned.get("start method"), learned.get("numba")
        if learned.get("FFTW") or "FFTW" in facts.unknown:
            facts.mechanisms["FFTW planner lock"] = facts.unknown.pop("FFTW", None)
        pools = {os.path.realpath(pool["filepath"]): pool for pool in learned.get("threadpoolctl") or []}
        gnu_pools = learned.get("GNU OpenMP") or {}
        for event in ending.all("imported"):
            for path in event["libraries"]:
                runtime, pool = runtime_of(path), pools.get(path, {})
                if runtime is None:
                    continue
                library = Library(runtime.kind, runtime.name, path, package_of(path), event["module"])
                library.version, library.threads = pool.get("version"), pool.get("num_threads")
                library.threading_layer = pool.get("threading_layer")
                if path in gnu_pools:
                    library.running, library.can_pause = gnu_pools[path], gnu_pools[path] is not None
                facts.libraries.append(library)

    def _try_mechanisms(self) -> None:
        tried = self._facts.mechanisms
        while rest := [name for name in MECHANISMS if name not in tried]:
            ending = self._run_child("mechanisms", mechanisms=rest)
            tried |= {event["name"]: event["error"] for event in ending.all("tried")}
            if ending.events[-1]["event"] == "trying":
                tried[ending.events[-1]["name"]] = ", ".join(_outcome_and_cause(ending))
        if self._environment.no_sandbox and tried["C helper"]:
            tried["C helper"] = self._environment.no_sandbox

    def _run_child(self, module: str, **arguments: Any) -> Ending:
        def tick(event: Event | None) -> None:
            doing = event and (event.get("module") or event.get("name") or event.get("subject"))
            self._progress.update(f"{self._environment.label}: {doing or 'starting'}")

        def allowed_silence(event: Event | None) -> float:
            return self._timeout if event and event["event"] == "importing" else max(self._timeout, 60)

        python, variables = self._environment.python, self._environment.variables
        ending = child.run(
            python, variables, f"{__package__}.{module}", arguments, allowed_silence=allowed_silence, tick=tick
        )
        if not ending.events:
            raise CannotRun(f"{python} could not start isolate's examination: {_outcome_and_cause(ending)[1]}")
        return ending


def _import(event: Event) -> Import:
    outcome = "missing" if event["missing"] else "raised" if event["error"] else "ok"
    threads = event["native_threads"], event["python_threads"]
    return Import(event["module"], outcome, event["error"], event["seconds"], *threads, event["started_numba"])


def _outcome_and_cause(ending: Ending) -> tuple[str, str]:
    outcome = {"deadlock": "hung", "silence": "slow"}.get(ending.how, "crashed")
    cause = f"{ending.detail or 'deadlock'}{ending.location}"
    if ending.output:
        cause += f"; last output: {ending.output[-1]}"
    return outcome, cause
