"""Works out what happened to a sandbox that is dead, stuck or slow. What cannot be learned is left out."""

from __future__ import annotations

import functools
import os
import re
import signal
from collections.abc import Sequence
from dataclasses import replace

from isolate._diagnosis import procfs, python_stacks
from isolate._diagnosis.blackbox import BlackBox, Record, ThreadRecord
from isolate._diagnosis.facts import Cause, Incident, Thread
from isolate._diagnosis.hints import hint_for
from isolate._diagnosis.native_stacks import AddressSpace, Frame, in_allocator, readable, responsible_frame
from isolate._diagnosis.text import last_lines, signal_name
from isolate._maps import mappings, parse_maps
from isolate._native import lib

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP, signal.SIGSYS}
#: The kernel gives no address with this code, as for a pointer that is not canonical.
_SI_KERNEL = 0x80
#: A fault within this distance of the stack pointer is a stack overflow, since the stack that is in use is mapped.
_OVERFLOW_DISTANCE = 65536
#: How long to wait for the native stacks, and again for the Python ones. It exceeds the helper's limit on one step.
_STACK_SECONDS = 1.0
_OVERFLOW = "stack overflow"
_ALLOCATOR_COMPLAINT = re.compile(
    r"(malloc|free|realloc|munmap_chunk|mremap_chunk|malloc_consolidate|tcache_thread_shutdown)\(\): "
    r"|double free or corruption|corrupted (size vs\. prev_size|double-linked list)|malloc\.c:\d+"
)


def examine_exit(box: BlackBox, status: int | None, output: bytes, printed: int = 0) -> Incident:
    """`status` is from waitpid, or None if someone else reaped the process. `output` is the tail of the `printed`
    bytes that it has written.
    """
    record = box.record()
    # A library's handler ends the process with a signal of the same kind, or with a status other than 0.
    has_failed = status is None or (os.WTERMSIG(status) in _FAULTS if os.WIFSIGNALED(status) else status != 0)
    signalled = record.ending == lib.ISOLATE_BOX_SIGNALLED or (box.has_offered_fault() and has_failed)
    signalled = signalled and 0 < record.signal < signal.NSIG
    exited = record.ending == lib.ISOLATE_BOX_EXITED and 0 <= record.exit_code < 256
    if signalled and 0 < record.printed_before_offer <= printed:  # A crash printer would bury the library's last words.
        output = output[: record.printed_before_offer - 1 - printed]
    incident = Incident(cause="exit", note=box.note(), output=last_lines(output))

    # The record is trusted over the exit status, which may show only a later kill of a process that was already dying.
    if signalled and record.sent_by_other:
        sender = f"process {record.sender}" if record.sender > 0 else "another process"
        incident = replace(incident, cause="killed", signal=signal_name(record.signal), detail=f"sent by {sender}")
    elif signalled:
        return _with_stacks(replace(incident, cause="signal", signal=signal_name(record.signal)), box, record)
    elif exited:
        return _with_stacks(replace(incident, exit_code=record.exit_code), box, record)
    elif status is None:
        incident = replace(incident, cause="killed", detail="it left no record, and its exit status is unknown")
    elif not os.WIFSIGNALED(status):
        incident = replace(incident, exit_code=os.WEXITSTATUS(status))
    elif (number := os.WTERMSIG(status)) in _FAULTS:
        damaged = _allocator_complained(incident.output)
        incident = replace(incident, cause="signal", signal=signal_name(number), heap_corruption=damaged)
    else:
        incident = replace(incident, cause="killed", signal=signal_name(number), detail=_probable_killer(box, number))
    return replace(incident, hint=hint_for(incident))


def examine_stuck(box: BlackBox, pid: int, cause: Cause, detail: str | None, output: bytes) -> Incident:
    """Takes the stacks of a live process. Its threads stay stopped, so the caller must kill the process next."""
    tasks = procfs.tasks(pid)
    # The system calls are read first, because the stack signal interrupts them.
    calls = {task.id: procfs.system_call(pid, task.id) for task in tasks}
    records = _collect_stacks(box, pid, tasks)
    space = AddressSpace(mappings(pid))
    python = python_stacks.parse(box.python_text()) if records else {}
    serving_id = box.record().serving_thread
    serving = next((record.id for record in records.values() if record.python_id == serving_id), pid)

    incident = Incident(cause=cause, detail=detail, note=box.note(), output=last_lines(output))
    frames: list[Frame] = []
    others = []
    for task in tasks:
        if record := records.get(task.id):
            stack, python_stack = space.stack(record.addresses), python.get(record.python_id, ())
        else:
            call = calls[task.id]
            stack, python_stack = space.stack([call.address] if call and call.address else []), ()
        if task.id == serving:
            frames = stack
        else:
            others.append(Thread(f"{task.name} (thread {task.id})", readable(stack), python_stack))

    incident = replace(incident, python_stack=python.get(serving_id, ()), other_threads=tuple(others))
    blamed = responsible_frame(frames)
    # No library is named for a thread that only waits in libc or runs bytecode.
    if blamed and not blamed.is_intermediary:
        library, version = space.library_of(blamed)
        incident = replace(incident, library=library, library_version=version)
    # A loop is caught at a different instruction each time, so the site is the line that called it.
    site = _site(cause, incident.library, _python_place(incident))
    return replace(incident, native_stack=readable(frames), site=site, hint=hint_for(incident, frames))


def _with_stacks(incident: Incident, box: BlackBox, record: Record) -> Incident:
    thread = box.dying_thread()
    space = _address_space(box.maps_text())
    frames = space.stack(thread.addresses)
    incident = replace(
        incident, native_stack=readable(frames), python_stack=_python_stack(box, thread, incident.output)
    )
    if incident.cause == "signal":
        has_address = record.signal in (signal.SIGSEGV, signal.SIGBUS) and 0 < record.code != _SI_KERNEL
        incident = replace(
            incident,
            address=record.address if has_address else None,
            detail=_crash_detail(record, thread, has_address),
        )
        damaged = in_allocator(frames) or (record.signal == signal.SIGABRT and _allocator_complained(incident.output))
        incident = replace(incident, heap_corruption=damaged and incident.detail != _OVERFLOW)

    place = _python_place(incident)
    if blamed := responsible_frame(frames):
        library, version = space.library_of(blamed)
        incident = replace(incident, library=library, library_version=version)
        if incident.detail == _OVERFLOW:
            place = f"{_OVERFLOW} from {place}"  # The fault may come at any instruction of the recursion.
        elif blamed.path and not blamed.is_intermediary:
            place = f"{blamed.file}+{blamed.offset:#x}"
    site = _site(incident.signal or f"exit {incident.exit_code}", incident.library, place)
    return replace(incident, site=site, hint=hint_for(incident, frames))


@functools.lru_cache(maxsize=2)
def _address_space(maps: str) -> AddressSpace:
    """Cached, because parsing takes milliseconds, and all forks of one caller have the same mappings of code."""
    return AddressSpace(parse_maps(maps))


def _crash_detail(record: Record, thread: ThreadRecord, has_address: bool) -> str | None:
    addresses = thread.addresses
    if has_address and addresses and record.address == addresses[0]:
        return "a call through a null pointer" if record.address == 0 else "a jump to where there is no code"
    if (
        has_address
        and record.signal == signal.SIGSEGV
        and abs(record.address - record.stack_pointer) < _OVERFLOW_DISTANCE
    ):
        return _OVERFLOW
    if record.unwinding_faulted:
        return "the stack seems to be overwritten"
    if thread.python_id != record.serving_thread:
        return "in a background thread"
    return None


def _python_stack(box: BlackBox, thread: ThreadRecord, output: Sequence[str]) -> tuple[str, ...]:
    # After a fatal error of its own, the interpreter has printed the stacks and shut faulthandler down.
    stacks = python_stacks.parse(box.python_text() or "\n".join(output))
    own = stacks.get(thread.python_id) or stacks.get(0, ())
    # The stack of a pool's thread does not show the user's code. The serving thread, which waits for the pool, does.
    return own if any(map(python_stacks.is_yours, own)) else stacks.get(box.record().serving_thread) or own


def _python_place(incident: Incident) -> str | None:
    return python_stacks.place(incident.python_stack[0]) if incident.python_stack else None


def _site(what: str, library: str | None, place: str | None) -> str | None:
    return " ".join(filter(None, [what, library, place])) if library or place else None


def _allocator_complained(output: Sequence[str]) -> bool:
    return any(map(_ALLOCATOR_COMPLAINT.search, output[-2:]))


def _probable_killer(box: BlackBox, number: int) -> str | None:
    before = box.oom_kills_at_start
    if number == signal.SIGKILL and before is not None and (procfs.oom_kills() or 0) > before:
        return "probably by the OOM killer"  # The kernel's count does not say which process it killed.
    return None


def _collect_stacks(box: BlackBox, pid: int, tasks: Sequence[procfs.Task]) -> dict[int, ThreadRecord]:
    """Makes each thread write its native stack and stop. One of the stopped threads then writes the Python stacks."""
    number = lib.isolate_stack_signal()
    able = [task.id for task in tasks if task.handles(number)][: lib.ISOLATE_BOX_MAX_THREADS - 1]
    asked = [thread for thread in able if lib.isolate_ask_for_stack(pid, thread) == 0]
    procfs.wait_until(lambda: len(box.stopped_threads(len(asked))) == len(asked), _STACK_SECONDS)
    records = {record.id: record for record in box.stopped_threads(len(asked)) if record.id in asked}
    if records and lib.isolate_ask_for_stack(pid, next(iter(records))) == 0:
        procfs.wait_until(lambda: box.record().python_done == lib.ISOLATE_BOX_DONE, _STACK_SECONDS)
    return records
