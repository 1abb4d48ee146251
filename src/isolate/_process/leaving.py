"""What a sandbox does on its way out. It follows multiprocessing, which ends the workers of torch's loader."""

from __future__ import annotations

import contextlib
import multiprocessing.process
import multiprocessing.util
import os
import signal
import sys
import threading
from collections.abc import Iterable
from typing import Any, NoReturn

from isolate._native import lib
from isolate._process import flushing

#: Where concurrent.futures lists the threads that it wakes and joins at the exit.
_EXECUTOR_THREADS = {"concurrent.futures.thread": "_threads_queues", "concurrent.futures.process": "_threads_wakeups"}

_util: Any = multiprocessing.util


def disown_inherited() -> None:
    """In a new fork. The caller's finalizers, child processes and executors are not the sandbox's to end."""
    _util._finalizer_registry.clear()
    _util._exiting = False
    multiprocessing.process._children = set()  # type: ignore[attr-defined]
    for module, name in _EXECUTOR_THREADS.items():
        getattr(sys.modules.get(module), name, {}).clear()
    _util._run_after_forkers()  # Else a manager's proxy shares the caller's connection, and a Queue has no thread.


def leave_when_done(inherited_files: Iterable[Any]) -> NoReturn:
    """Waits for the threads and processes that the work has started, until the caller sends SIGTERM."""
    try:
        signal.signal(signal.SIGTERM, lambda number, frame: _flush_and_exit(0, inherited_files))
        _util._exit_function()
        _join_threads()
    finally:
        _flush_and_exit(0, inherited_files)


def leave_now(code: int, inherited_files: Iterable[Any]) -> NoReturn:
    """In the middle of a request, where the caller would wait for ever for a thread that does not end."""
    flushing.flush_before_leaving(inherited_files)
    _util._run_finalizers()  # A Queue sends what it still holds.
    _exit(code)


def _join_threads() -> None:
    if threading.active_count() == 1:
        return
    # This has executors finish their work, and wakes the threads that wait for the main one. It does nothing, or
    # fails, if the sandbox was forked while the caller was exiting, or by a thread that native code had started.
    with contextlib.suppress(Exception):
        threading._shutdown()  # type: ignore[attr-defined]
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()


def _flush_and_exit(code: int, inherited_files: Iterable[Any]) -> NoReturn:
    try:
        flushing.flush_before_leaving(inherited_files)
    finally:
        _exit(code)


def _exit(code: int) -> NoReturn:
    lib.isolate_check_connections(False)
    os._exit(code)
