"""The settings of a trial: one child process that loads the dataset in one way, with or without a cure."""

from __future__ import annotations

from dataclasses import dataclass, field

from isolate._standard import shlex

SERIAL, SERIAL_AGAIN, THREAD_SEEDING = "serial", "serial again", "rehearsal"
THREADS, FORK_BEFORE_USE, FORK_AFTER_USE, SPAWN = "threads", "fork, before use", "fork, after use", "spawn"
FORKS = (FORK_BEFORE_USE, FORK_AFTER_USE)
#: The ways of loading that each value of --way selects.
WAYS = {"threads": (THREADS,), "fork": FORKS, "spawn": (SPAWN,)}

MODULE_LOCK, LOCK, SANDBOX, DECORATOR = "lock_module", "lock", "sandbox", "decorator"
LOADER, DECORATED_LOADER = "isolate.DataLoader", "loader + decorator"
LOCKS = (MODULE_LOCK, LOCK)


def scan_advice(factory: str) -> str:
    return f"List the bad samples with: python -m isolate scan {shlex.quote(factory)}"


@dataclass(frozen=True)
class TrialConfig:
    factory: str
    #: The file with the serial run's values.
    reference: str
    samples: int
    workers: int
    threads: int
    #: How long to go on loading, start-up aside.
    seconds: float
    way: str = SERIAL
    cure: str | None = None
    #: Until this many samples are loaded, the trial may overrun to a few times `seconds`.
    min_loads: int = 0
    #: Find out which inherited descriptors the worker uses.
    watches_descriptors: bool = False
    #: The library in which the threads crashed or hung.
    blamed: str | None = None

    # What the serial runs found out.
    #: Samples per second.
    rate: float = 1.0
    is_stream: bool = False
    #: Module and name of each class that loads samples.
    classes: list[list[str]] = field(default_factory=list)
    #: The fields of a sample that differ between serial runs, and so are not compared.
    ignored: list[str] = field(default_factory=list)
    #: A second call of the factory in one process gives the same samples.
    can_rebuild: bool = False
    #: Per-thread generators give the same samples as the global ones.
    can_seed_per_thread: bool = False
