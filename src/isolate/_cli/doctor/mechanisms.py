"""The child that tries each of isolate's own mechanisms for real."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import tempfile
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import isolate
from isolate._files import forbid_shrinking, memory_file

from .events import Reporter, summarise


class Mechanism(NamedTuple):
    attempt: Callable[[], object]
    #: What is lost if it does not work, and what to do about that.
    consequence: str
    cure: str


def _shared_memory() -> None:
    descriptor = memory_file("isolate-doctor")
    os.ftruncate(descriptor, 4096)
    forbid_shrinking(descriptor)
    os.close(descriptor)


def _deadlock_detection() -> None:
    reader, writer = os.pipe()
    pid = os.fork()
    if not pid:
        os.close(writer)
        os.read(reader, 1)
        os._exit(0)
    try:
        with open(f"/proc/{pid}/task/{pid}/syscall") as file:
            file.read()
    finally:
        os.close(writer)
        os.close(reader)
        os.waitpid(pid, 0)


def _lock(scope: Any) -> None:
    with isolate.locked("isolate-doctor", scope=scope):
        pass


def _sandbox(start: Literal["fork", "fresh"]) -> None:
    from .mechanisms import answer  # This file runs as __main__, where a fresh interpreter would not find it.

    with tempfile.TemporaryDirectory() as reports:
        call = isolate.sandboxed(answer, start=start, retries=0, report_dir=reports)
        pid, data = call(crash=False)
        if pid == os.getpid():
            raise RuntimeError(f"the call ran in the caller's process (ISOLATE={os.environ.get('ISOLATE', '')})")
        if not (data == 7).all():
            raise RuntimeError("an array came back changed")
        try:
            call(crash=True)
        except isolate.CrashError as error:
            if "SIGSEGV" not in str(error):
                raise


def answer(crash: bool) -> tuple[int, Any]:
    import numpy

    if crash:
        ctypes.string_at(8)
    return os.getpid(), numpy.full(1 << 20, 7, "u1")


MECHANISMS = {
    "C helper": Mechanism(
        functools.partial(importlib.import_module, "isolate._native"),
        "There is no sandbox and no FFTW planner lock; locked() still works.",
        "Install isolate in this environment, with a C compiler at hand.",
    ),
    "lock": Mechanism(functools.partial(_lock, "process"), "locked() cannot be used.", "Install isolate again."),
    "machine-wide lock": Mechanism(
        functools.partial(_lock, "machine"),
        'locked(scope="machine") cannot be used.',
        "Give this user a writable temporary folder on a file system that has flock.",
    ),
    "shared memory (memfd)": Mechanism(
        _shared_memory,
        "Arrays travel through files in the temporary folder, which may be slower.",
        "Allow memfd_create in the container's seccomp profile, or point TMPDIR at a tmpfs.",
    ),
    "deadlock detection": Mechanism(
        _deadlock_detection,
        "A sandbox that deadlocks after its fork is noticed only by its timeout.",
        'Pass timeout=, or start="fresh".',
    ),
    "forked sandbox": Mechanism(
        functools.partial(_sandbox, "fork"), "sandboxed() cannot protect a call by forking.", 'Try start="fresh".'
    ),
    "fresh sandbox": Mechanism(
        functools.partial(_sandbox, "fresh"),
        "A library that survives no fork cannot be sandboxed.",
        "Make sure that a new interpreter can import isolate, cffi, numpy and cloudpickle.",
    ),
}


def main() -> None:
    reporter, arguments = Reporter.begin()
    for name in arguments["mechanisms"]:
        reporter.send("trying", name=name)
        try:
            MECHANISMS[name].attempt()
            reporter.send("tried", name=name, error=None)
        except Exception as error:
            reporter.send("tried", name=name, error=summarise(error))
    reporter.send("done")


if __name__ == "__main__":
    main()
