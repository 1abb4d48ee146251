"""What /proc says about a process, without disturbing it. Whatever is hidden or gone is None or empty."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from typing import NamedTuple

#: The broker's own thread in a sandbox, which no report should show.
_GUARD_THREAD = "isolate-guard"
_OOM_KILLS = re.compile(r"^oom_kill (\d+)$", re.MULTILINE)


class Task(NamedTuple):
    id: int
    name: str
    state: str  # R running, S sleeping, D in the kernel, T or t stopped, Z dead
    blocked_signals: int
    caught_signals: int

    def answers(self, signal: int) -> bool:
        bit = 1 << (signal - 1)
        return bool(self.caught_signals & bit) and not self.blocked_signals & bit and self.state not in "TtZX"


class Wait(NamedTuple):
    """Where a thread that is not running entered the kernel."""

    call: int
    first_argument: int
    address: int


def read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def status(path: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in read(f"{path}/status").split("\n"))
    return {name: value.strip() for name, _, value in pairs}


def tasks(pid: int) -> list[Task]:
    """The threads of a process, the first one first."""
    found = []
    with contextlib.suppress(OSError):
        for thread in sorted(map(int, os.listdir(f"/proc/{pid}/task")), key=lambda thread: (thread != pid, thread)):
            facts = status(f"/proc/{pid}/task/{thread}")
            if facts.get("State") and facts.get("Name") != _GUARD_THREAD:
                # Some container runtimes leave the signal masks out. Asking is then the only way to know.
                masks = int(facts.get("SigBlk", "0"), 16), int(facts.get("SigCgt", "-1"), 16)
                found.append(Task(thread, facts.get("Name", ""), facts["State"][0], *masks))
    return found


def wait_of(pid: int, thread: int) -> Wait | None:
    words = read(f"/proc/{pid}/task/{thread}/syscall").split()
    return Wait(int(words[0]), int(words[1], 16), int(words[-1], 16)) if len(words) >= 3 else None


def oom_kills() -> int | None:
    """How many processes the OOM killer has ended in this control group, or failing that on this machine."""
    path = _oom_counter()
    match = _OOM_KILLS.search(read(path)) if path else None
    return int(match[1]) if match else None


@functools.cache
def _oom_counter() -> str | None:
    paths = []
    for line in read("/proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        # A container sees its own group at the root of the mount.
        if not controllers:
            paths += [f"/sys/fs/cgroup{group}/memory.events", "/sys/fs/cgroup/memory.events"]
        elif "memory" in controllers.split(","):
            paths += [f"/sys/fs/cgroup/memory{group}/memory.oom_control", "/sys/fs/cgroup/memory/memory.oom_control"]
    return next((path for path in [*paths, "/proc/vmstat"] if _OOM_KILLS.search(read(path))), None)
