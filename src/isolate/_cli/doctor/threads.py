"""What each thread of a stuck process does, by its system call, and in which libraries, by its native stack."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from isolate._diagnosis import procfs
from isolate._diagnosis.native_stacks import AddressSpace, Frame, responsible_frame
from isolate._diagnosis.waits import activity_of, thread_wait
from isolate._maps import mappings

from .libraries import runtime_of

SPINNING = "spinning"
#: glibc's mutex has its owner's thread id at this offset. Its waiters expect the value 2.
_MUTEX_OWNER, _MUTEX_CONTENDED = 8, 2
_TAKES_A_LOCK = re.compile(r"pthread_(mutex|rwlock)_\w*lock|PyThread_acquire_lock|PyMutex_Lock")


class ThreadState(NamedTuple):
    id: int
    #: SPINNING, "endless" or "timed" for a wait for another thread, or words such as "reading".
    activity: str
    address: int | None = None
    #: The thread that it joins, and the holder of the mutex that it wants. Any number but a known id means nothing.
    joined: int = 0
    holder: int = 0
    #: The pool's runtime, such as GNU OpenMP, and the library that called it; or else only the library.
    libraries: tuple[str, ...] = ()
    wants_lock: bool = False

    @property
    def waits_for_threads(self) -> bool:
        return self.activity in (SPINNING, "endless", "timed")


def thread_states(pid: int) -> list[ThreadState]:
    """The main thread comes first. Call it before the stacks are taken, since that interrupts the system calls."""
    states = []
    for task in procfs.tasks(pid):
        call = procfs.system_call(pid, task.id)
        if task.state == "R" or not call:
            states.append(ThreadState(task.id, SPINNING if task.state == "R" else "waiting"))
        elif wait := thread_wait(pid, call):
            futex, _, expected = call.arguments[:3]  # pthread_join expects the id of the thread.
            owner = procfs.memory(pid, futex + _MUTEX_OWNER, 4) if expected == _MUTEX_CONTENDED else b""
            states.append(ThreadState(task.id, wait, call.address, expected, int.from_bytes(owner, sys.byteorder)))
        else:
            states.append(ThreadState(task.id, activity_of(call) or "waiting", call.address))
    return states


def with_stacks(
    pid: int, states: Sequence[ThreadState], stacks: Mapping[int, Sequence[int]], python_stack: Sequence[str]
) -> list[ThreadState]:
    """`stacks` has the addresses of each thread that could be asked. `python_stack` is the main thread's."""
    space = AddressSpace(mappings(pid))
    # Conditions, events and futures wait on a lock too, but one that no other thread holds.
    in_condition = any("/threading.py:" in frame for frame in python_stack[:1])
    found = []
    for state in states:
        frames = space.stack(stacks.get(state.id) or ([state.address] if state.address else []))
        wants_lock = state.id == pid and any(_TAKES_A_LOCK.search(frame.function or "") for frame in frames)
        found.append(state._replace(libraries=_libraries(space, frames), wants_lock=wants_lock and not in_condition))
    return found


def _libraries(space: AddressSpace, frames: Sequence[Frame]) -> tuple[str, ...]:
    runtimes = [found.name for frame in frames if (found := runtime_of(frame.path)) and found.kind in ("OpenMP", "TBB")]
    frame = responsible_frame(frames)
    if not frame or frame.is_intermediary or "/lib-dynload/" in frame.path:
        return ()
    runtime = runtime_of(frame.path)
    return tuple(dict.fromkeys([*runtimes[:1], runtime.name if runtime else space.library_of(frame)[0]]))
