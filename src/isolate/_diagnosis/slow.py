"""What a slow process is doing, seen from outside: a signal would cut its system calls short."""

from __future__ import annotations

import os
from collections import Counter

from isolate._diagnosis import procfs
from isolate._diagnosis.native_stacks import AddressSpace
from isolate._diagnosis.text import plain
from isolate._maps import mappings

_WAITS: dict[str, dict[str, tuple[int, ...]]] = {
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
_ON_A_DESCRIPTOR = ("reading", "writing to", "connecting", "waiting for a file lock on")
_STATES = {"R": "computing", "D": "waiting for a disk or file system", "T": "stopped", "t": "stopped by a debugger"}


def describe_slow(pid: int) -> str:
    """One line, such as "process 4242 is reading /data/0057.ply; it has used 0.2 s of CPU and holds 310 MB"."""
    tasks = [task for task in procfs.tasks(pid) if task.state not in "ZX"]
    if not tasks:
        return f"process {pid} has ended, or /proc does not show it"
    first, *rest = (_activity(pid, task) for task in tasks)
    parts = [f"process {pid} is {first}"]
    if rest:
        counts = ", ".join(f"{count} {activity}" for activity, count in Counter(rest).most_common(4))
        parts.append(f"other threads: {counts}")
    if process := procfs.process(pid):
        parts.append(f"it has used {process.cpu_seconds:.1f} s of CPU and holds {process.resident_bytes / 1e6:.0f} MB")
    return plain("; ".join(parts), 1000)


def _activity(pid: int, task: procfs.Task) -> str:
    call = procfs.system_call(pid, task.id) if task.state in "SD" else None
    if call is None or call.address is None or call.number < 0:
        return _STATES.get(task.state, "waiting")
    machine = os.uname().machine
    activity = next((words for words, numbers in _WAITS.items() if call.number in numbers.get(machine, ())), None)
    if activity is None:
        frames = AddressSpace(mappings(pid)).stack([call.address])
        return f"waiting in {frames[0]}" if frames else f"waiting in system call {call.number}"
    if activity not in _ON_A_DESCRIPTOR:
        return activity
    try:
        return f"{activity} {os.readlink(f'/proc/{pid}/fd/{call.arguments[0]}')}"
    except OSError:
        return f"{activity} descriptor {call.arguments[0]}"
