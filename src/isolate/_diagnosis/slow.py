"""What a slow process is doing, seen from outside: a signal would cut its system calls short."""

from __future__ import annotations

from collections import Counter

from isolate._diagnosis import procfs
from isolate._diagnosis.native_stacks import AddressSpace
from isolate._diagnosis.text import plain
from isolate._diagnosis.waits import ON_A_DESCRIPTOR, activity_of
from isolate._maps import mappings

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
    activity = activity_of(call)
    if activity is None:
        frames = AddressSpace(mappings(pid)).stack([call.address])
        return f"waiting in {frames[0]}" if frames else f"waiting in system call {call.number}"
    if activity not in ON_A_DESCRIPTOR:
        return activity
    descriptor = call.arguments[0]
    return f"{activity} {procfs.descriptor_name(pid, descriptor) or f'descriptor {descriptor}'}"
