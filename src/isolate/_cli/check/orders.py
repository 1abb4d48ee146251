"""What a trial's process is told to do."""

from __future__ import annotations

from dataclasses import dataclass, field

SERIAL, AGAIN, REHEARSAL = "serial", "serial again", "rehearsal"
THREADS, FORK, USED_FORK, SPAWN = "threads", "fork, before use", "fork, after use", "spawn"
#: By their names on the command line.
WAYS = {"threads": (THREADS,), "fork": (FORK, USED_FORK), "spawn": (SPAWN,)}

LOCK, SANDBOX, DECORATOR = "lock", "sandbox", "decorator"
LOADER, DECORATED_LOADER = "isolate.DataLoader", "loader + decorator"


@dataclass(frozen=True)
class Orders:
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
    #: To be loaded even if that takes longer, up to a few times `seconds`.
    fewest_loads: int = 0

    # What the serial runs found out.
    rate: float = 1.0
    stream: bool = False
    #: Module and name of each class that loads samples.
    classes: list[list[str]] = field(default_factory=list)
    #: The fields in which the dataset differs from itself.
    ignored: list[str] = field(default_factory=list)
    rebuilds: bool = False
    thread_seeds: bool = False
