"""What the threads of a process wait for, by the system calls that they are in."""

from __future__ import annotations

import platform
import struct
from typing import Literal

from isolate._diagnosis import procfs
from isolate._maps import mappings

#: "computing"  some thread runs, or is ready to
#: "outside"    it waits for a disk, a server or another process
#: "threads"    every thread waits for another, with a deadline or without
#: "idle"       anything else, such as a sleep or an event loop
Occupation = Literal["computing", "outside", "threads", "idle"]

_MACHINE = platform.machine()
FUTEX = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221, "s390x": 238}.get(_MACHINE)
_FUTEX_PRIVATE = 128
_FUTEX_WAITS = (0, 9)  # FUTEX_WAIT and FUTEX_WAIT_BITSET
_POLL = {"x86_64": (7, 271), "aarch64": (73,)}.get(_MACHINE, ())
_POLLFD = struct.Struct("ihh")

_ACTIVITIES: dict[str, dict[str, tuple[int, ...]]] = {
    "reading": {"x86_64": (0, 17, 19, 45, 47), "aarch64": (63, 65, 67, 207, 212)},
    "writing to": {"x86_64": (1, 18, 20, 44, 46), "aarch64": (64, 66, 68, 206, 211)},
    "connecting": {"x86_64": (42,), "aarch64": (203,)},
    "waiting for a file lock on": {"x86_64": (72, 73), "aarch64": (25, 32)},
    "opening a file": {"x86_64": (2, 257), "aarch64": (56,)},
    "waiting in poll or select": {"x86_64": (7, 23, 232, 270, 271, 281), "aarch64": (22, 72, 73)},
    "waiting for a lock or another thread": {"x86_64": (202,), "aarch64": (98,)},
    "sleeping": {"x86_64": (34, 35, 230), "aarch64": (101, 115)},
    "waiting for a child process": {"x86_64": (61, 247), "aarch64": (95, 260)},
}
ON_A_DESCRIPTOR = ("reading", "writing to", "connecting", "waiting for a file lock on")


def activity_of(call: procfs.SystemCall) -> str | None:
    return next((words for words, numbers in _ACTIVITIES.items() if call.number in numbers.get(_MACHINE, ())), None)


def occupation_of(pid: int) -> Occupation:
    if procfs.state(pid) == "R":
        return "computing"
    tasks = procfs.tasks(pid)
    states = {task.state for task in tasks}
    if "R" in states or "D" in states:
        return "computing" if "R" in states else "outside"
    calls = [procfs.system_call(pid, task.id) for task in tasks]
    if calls and all(thread_wait(pid, call) for call in calls):
        return "threads"
    return "outside" if any(call and _waits_for_outside(pid, call) for call in calls) else "idle"


def thread_wait(pid: int, call: procfs.SystemCall | None) -> Literal["endless", "timed"] | None:
    """How a thread waits for another thread of its process. None if the thread does anything else."""
    if call is None or call.number != FUTEX or len(call.arguments) < 4:
        return None
    address, operation, _, deadline = call.arguments[:4]
    # pthread_join does not mark its futex as private. No other process can wake one that lies in private memory.
    if operation & 127 in _FUTEX_WAITS and (operation & _FUTEX_PRIVATE or _is_private(pid, address)):
        return "timed" if deadline else "endless"
    return None


def _is_private(pid: int, address: int) -> bool:
    return any(one.start <= address < one.end and "p" in one.permissions for one in mappings(pid))


def _waits_for_outside(pid: int, call: procfs.SystemCall) -> bool:
    """An eventfd or an epoll is how a library waits for its own threads, or for nothing, so those do not count."""
    activity = activity_of(call)
    if call.number in _POLL:
        entries = procfs.memory(pid, call.arguments[0], min(call.arguments[1], 64) * _POLLFD.size)
        descriptors = [entry[0] for entry in _POLLFD.iter_unpack(entries[: -(len(entries) % _POLLFD.size) or None])]
    elif activity in ON_A_DESCRIPTOR:
        descriptors = [call.arguments[0]]
    elif call.number == FUTEX:
        return not thread_wait(pid, call)
    else:
        return activity in ("opening a file", "waiting for a child process")
    return any(not procfs.descriptor_name(pid, descriptor).startswith("anon_inode:") for descriptor in descriptors)
