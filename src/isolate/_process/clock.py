"""Measures the time that a piece of work has had in a sandbox, without what is not the work's own."""

from __future__ import annotations

from isolate._diagnosis import procfs
from isolate._diagnosis.waits import Occupation, occupation_of

#: Loading code starts the clock again only for so long, or a loop that compiles for ever would never end.
_LONGEST_WARM_UP = 300.0
#: The threads are looked at this often. A pool of a hundred takes milliseconds.
_LOOK_SECONDS = 0.2


class OwnClock:
    """A wait for a core does not count. Nor does an import or a compilation, which the next sample would not repeat.

    Those show as new executable mappings. In a process's first work they also show as files coming into memory.
    """

    def __init__(self, is_first: bool) -> None:
        self.occupation: Occupation = "idle"
        #: All the time so far, and the parts of it since code was last loaded.
        self.total = 0.0
        self._wall = self._cpu = self._blocked = 0.0
        #: The own time since it last read or wrote anything, and that without its waits for a disk, server or process.
        self.quiet_seconds = self.unexplained_seconds = 0.0
        self._traffic: tuple[str | None, ...] = ()
        self._fields = ("VmLib", "RssFile") if is_first else ("VmLib",)
        self._loaded: list[int] | None = None
        self._cpu_seen: float | None = None
        self._next_look = 0.0

    @property
    def seconds(self) -> float:
        return min(self._wall, self._cpu + self._blocked)

    @property
    def blocked_seconds(self) -> float:
        return self._blocked

    @property
    def was_busy(self) -> bool:
        return self._cpu > self._blocked / 4

    def advance(self, pid: int, elapsed: float) -> None:
        if self.total >= self._next_look:
            self._next_look = self.total + _LOOK_SECONDS
            self.occupation = occupation_of(pid)
        before = self.seconds
        self.total += elapsed
        self._wall += elapsed
        if process := procfs.process(pid):
            self._cpu += elapsed if self._cpu_seen is None else process.cpu_seconds - self._cpu_seen
            self._cpu_seen = process.cpu_seconds
        if self.occupation != "computing":
            self._blocked += elapsed
        self.quiet_seconds += self.seconds - before
        if self.occupation != "outside":
            self.unexplained_seconds += self.seconds - before
        counts = procfs.fields(f"/proc/{pid}/io")
        if (traffic := (counts.get("rchar"), counts.get("wchar"))) != self._traffic:
            self._traffic, self.quiet_seconds, self.unexplained_seconds = traffic, 0.0, 0.0
        if self._has_loaded_code(pid) and self.total < _LONGEST_WARM_UP:
            self._wall = self._cpu = self._blocked = self.quiet_seconds = self.unexplained_seconds = 0.0

    def _has_loaded_code(self, pid: int) -> bool:
        status = procfs.status(f"/proc/{pid}")
        sizes = [int(status.get(field, "0").partition(" ")[0]) for field in self._fields]
        before = self._loaded or sizes
        self._loaded = list(map(max, before, sizes))
        return self._loaded != before
