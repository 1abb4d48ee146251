"""Which libraries share a lock, and which of their functions take it."""

from __future__ import annotations

import itertools
import os
import re
import struct
from collections.abc import Collection
from fnmatch import translate
from typing import NamedTuple

from isolate import _atfork
from isolate._native import module_locks
from isolate.locks import _process
from isolate.locks._elf import Process, SharedObject
from isolate.locks._process import LockLostInFork
from isolate.locks._redirect import Library, Memory, redirect_callers, stub_jumps


class Request(NamedTuple):
    libraries: list[Library]
    exempt: re.Pattern[str]


_libraries: dict[range, Library] = {}
_lock_of: dict[Library, int] = {}
_new_locks = itertools.count()
_jumps: list[Library] = []
#: The latest for each module.
_requests: dict[object, Request] = {}


def covers(module: object, objects: Collection[SharedObject]) -> bool:
    return {one.span for one in objects} <= {library.span for library in _requests[module].libraries}


def lock_libraries(
    module: object, objects: Collection[SharedObject], exempt: Collection[str], is_compiled: bool, process: Process
) -> list[Library]:
    """Puts a module's libraries under one lock, with those of any module that shares one of them."""
    memory = Memory()
    if not _jumps:
        _set_up(process)
    for one in objects:
        if one.span not in _libraries:
            library = Library(one)
            library.add_exports(one)
            _libraries[one.span] = library
        if is_compiled:
            _libraries[one.span].add_virtual_functions(one)
    libraries = [_libraries[one.span] for one in objects]
    lock, group = _join(libraries, process)
    _requests[module] = Request(libraries, re.compile("|".join(map(translate, exempt)) or "(?!)"))
    for library in libraries:
        # Of two modules on one library, each must exempt a function.
        patterns = [request.exempt for request in _requests.values() if library in request.libraries]
        for function in library.functions:
            is_exempt = all(any(map(pattern.match, function.names)) for pattern in patterns)
            module_locks.assign(function.stub, None if is_exempt else lock)
    for library in [*libraries, *_jumps]:
        library.publish(memory)
    # What another thread has loaded meanwhile may have got the real addresses.
    with Process() as process:
        redirect_callers(process, Memory(), group, _jumps)
    return libraries


def _set_up(process: Process) -> None:
    interpreter = process.at(process.program.look_up("PyEval_SaveThread")) or process.program
    if not module_locks.set_up(interpreter.span.start, len(interpreter.span)):
        raise OSError("a longjmp out of it cannot be followed with this version of glibc")
    _jumps.extend(stub_jumps(process))
    _atfork.register("module_locks", before=module_locks.before_fork, after_in_parent=module_locks.after_fork)
    _atfork.register_last(module_locks.after_other_hooks)
    _process.library_waits = module_locks.waits


def _join(libraries: list[Library], process: Process) -> tuple[int, list[Library]]:
    earlier = sorted({_lock_of[library] for library in libraries if library in _lock_of})
    if any(map(module_locks.is_lost, earlier)):
        raise LockLostInFork(
            f"another thread was in {libraries[0].file_name} during the fork that made this process, so it cannot be "
            'used here. Let that thread finish before forking, or start workers with multiprocessing_context="spawn".'
        )
    lock = earlier[0] if earlier else next(_new_locks)
    group = list(dict.fromkeys([*libraries, *(library for library, old in _lock_of.items() if old in earlier)]))
    _describe(lock, group, process)
    for old in earlier[1:]:
        module_locks.merge(old, lock)
    _lock_of.update(dict.fromkeys(group, lock))
    return lock, group


def _describe(lock: int, group: list[Library], process: Process) -> None:
    own = [one for one in process.objects if any(one.span == library.span for library in group)]
    # A binding's last call returns straight into Python or libffi, so those are callers even if the library needs them.
    below = [one for one in process.dependencies(own) if not one.file_name.startswith(("libpython", "libffi"))]
    ranges = b"".join(struct.pack("=QQ", one.span.start, len(one.span)) for one in own + below)
    name = " and ".join(library.file_name for library in group[:2]) + " and others" * (len(group) > 2)
    module_locks.describe_lock(lock, os.fsencode(name), ranges, len(own))
