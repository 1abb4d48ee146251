"""What /proc says about a process, without disturbing it. Whatever is hidden or gone is None or empty."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

#: The threads that watch a sandbox's memory and connections. Reports and the deadlock rule leave them out.
_GUARD_THREAD = "isolate-guard"
_OOM_KILLS = re.compile(r"^oom_kill (\d+)$", re.MULTILINE)


class Process(NamedTuple):
    pid: int
    state: str  # R running, S sleeping, D in the kernel, T or t stopped, Z dead
    parent: int
    session: int
    cpu_seconds: float
    resident_bytes: int


class Task(NamedTuple):
    """One thread."""

    id: int
    name: str
    state: str
    blocked_signals: int
    caught_signals: int
    context_switches: int

    def handles(self, signal: int) -> bool:
        """Whether the thread would run a handler for this signal now."""
        bit = 1 << (signal - 1)
        return bool(self.caught_signals & bit) and not self.blocked_signals & bit and self.state not in "TtZX"


class SystemCall(NamedTuple):
    """How a thread entered the kernel. The number is -1 if the thread is running, or is not in a system call."""

    number: int
    arguments: tuple[int, ...] = ()
    #: Of the instruction at which the thread waits. None if it is running.
    address: int | None = None


def read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def fields(path: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in read(path).split("\n"))
    return {name: value.strip() for name, _, value in pairs}


def status(path: str) -> dict[str, str]:
    return fields(f"{path}/status")


def descriptor_name(pid: int | str, descriptor: int) -> str:
    """A path, or a name such as "socket:[4711]"."""
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    except OSError:
        return ""


def descriptor_names(pid: int | str) -> dict[int, str]:
    with contextlib.suppress(OSError):
        descriptors = map(int, os.listdir(f"/proc/{pid}/fd"))
        return {descriptor: name for descriptor in descriptors if (name := descriptor_name(pid, descriptor))}
    return {}


def socket_rows(pid: int | str, *tables: str) -> list[list[str]]:
    """The fields of each socket in such tables as "tcp". 1 and 2 are its addresses, and 9 is its inode."""
    return [line.split() for table in tables for line in read(f"/proc/{pid}/net/{table}").splitlines()[1:]]


def has_tcp_connections(pid: int) -> bool:
    """Whether it has any that this process does not have."""
    own = set(descriptor_names(pid).values()).difference(descriptor_names("self").values())
    return not {f"socket:[{row[9]}]" for row in socket_rows(pid, "tcp", "tcp6")}.isdisjoint(own)


def is_writing_a_file(pid: int) -> bool:
    """Whether it has a file open only for writing, and not for appending, that this process does not have."""
    ours = set(descriptor_names("self").values())
    for descriptor, name in descriptor_names(pid).items():
        if name.startswith("/") and not name.startswith(("/dev/null", "/dev/pts")) and name not in ours:
            flags = int(fields(f"/proc/{pid}/fdinfo/{descriptor}").get("flags", "0"), 8)
            if flags & (os.O_ACCMODE | os.O_APPEND) == os.O_WRONLY:
                return True
    return False


def memory(pid: int, address: int, size: int) -> bytes:
    with contextlib.suppress(OSError, OverflowError, ValueError), open(f"/proc/{pid}/mem", "rb", buffering=0) as file:
        return os.pread(file.fileno(), size, address)
    return b""


def process(pid: int | Literal["self"]) -> Process | None:
    text = read(f"/proc/{pid}/stat")
    words = text.rpartition(")")[2].split()  # The name, in brackets, may hold anything.
    if len(words) < 22:
        return None
    return Process(
        pid=int(text.partition(" ")[0]),
        state=words[0],
        parent=int(words[1]),
        session=int(words[3]),
        cpu_seconds=(int(words[11]) + int(words[12])) / os.sysconf("SC_CLK_TCK"),
        resident_bytes=int(words[21]) * os.sysconf("SC_PAGE_SIZE"),
    )


def state(pid: int | None) -> str:
    """The letter of `Process.state` alone, for callers that poll."""
    return read(f"/proc/{pid}/stat").rpartition(")")[2][1:2]


def tasks(pid: int) -> list[Task]:
    """The threads of a process, beginning with the main thread."""
    found = []
    with contextlib.suppress(OSError):
        for thread in sorted(map(int, os.listdir(f"/proc/{pid}/task")), key=lambda thread: (thread != pid, thread)):
            facts = status(f"/proc/{pid}/task/{thread}")
            if facts.get("State") and facts.get("Name") != _GUARD_THREAD:
                # Some container runtimes leave the signal masks out. The thread is then taken to handle every signal.
                masks = int(facts.get("SigBlk", "0"), 16), int(facts.get("SigCgt", "-1"), 16)
                switches = sum(int(facts.get(f"{kind}_ctxt_switches", 0)) for kind in ("voluntary", "nonvoluntary"))
                found.append(Task(thread, facts.get("Name", ""), facts["State"][0], *masks, switches))
    return found


def system_call(pid: int, thread: int) -> SystemCall | None:
    words = read(f"/proc/{pid}/task/{thread}/syscall").split()
    if len(words) < 3:
        return SystemCall(-1) if words else None
    *arguments, _stack_pointer, address = (int(word, 16) for word in words[1:])
    return SystemCall(int(words[0]), tuple(arguments), address)


def wait_until(condition: Callable[[], bool], seconds: float, pause: float = 0.001) -> None:
    """Polls a condition on another process, and gives up in silence after `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(pause)


def cgroups() -> list[tuple[str, str]]:
    """The controllers and the path of each control group of this process. Version 2 names no controllers."""
    lines = (line.partition(":")[2].partition(":") for line in read("/proc/self/cgroup").splitlines())
    return [(controllers, group) for controllers, _, group in lines]


def oom_kills() -> int | None:
    """How many processes the OOM killer has ended in this control group, or failing that on this machine."""
    path = _oom_counter()
    match = _OOM_KILLS.search(read(path)) if path else None
    return int(match[1]) if match else None


@functools.cache
def _oom_counter() -> str | None:
    paths = []
    for controllers, group in cgroups():
        # A container sees its own group at the root of the mount.
        if not controllers:
            paths += [f"/sys/fs/cgroup{group}/memory.events", "/sys/fs/cgroup/memory.events"]
        elif "memory" in controllers.split(","):
            paths += [f"/sys/fs/cgroup/memory{group}/memory.oom_control", "/sys/fs/cgroup/memory/memory.oom_control"]
    return next((path for path in [*paths, "/proc/vmstat"] if _OOM_KILLS.search(read(path))), None)
