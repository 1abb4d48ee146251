"""Forks the caller, and mends what a fork breaks in the child."""

from __future__ import annotations

import contextlib
import os
import random
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import NoReturn

from isolate._native import lib
from isolate._process import collector
from isolate._process.descriptors import passing
from isolate._process.output import warning_filters
from isolate._standard import resource

#: What a terminal or a scheduler sends to a whole job.
JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def fork(main: Callable[[], None], keep: Iterable[int], steps_down: bool = False) -> int:
    """Runs `main` in a mended child, which keeps the given private descriptors. Returns the id to wait for.

    With `steps_down`, `main` runs in a grandchild.
    """
    if sys.version_info >= (3, 12):
        _silence_warning_about_threads()
    collector.freeze_in_children()
    lib.isolate_flush_stdio(False)  # The child drops what this leaves, or it would be written twice.
    random_state = random.getstate()
    on_main_thread = threading.current_thread() is threading.main_thread()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    try:
        with passing(keep):
            pid = os.fork()
            if pid == 0:
                _run_child(main, random_state, on_main_thread, steps_down)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pid


def _run_child(
    main: Callable[[], None],
    random_state: tuple[object, ...],
    on_main_thread: bool,
    steps_down: bool,
) -> NoReturn:
    try:
        lib.isolate_stop_reporting_crashes()
        lib.isolate_drop_stdio()
        if on_main_thread:  # The kernel ties this to the forking thread, which only the main one outlives.
            lib.isolate_die_with_parent()
        if steps_down:
            _step_down_a_generation()
        random.setstate(random_state)  # Python reseeds it in a child.
        main()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # never back into the caller's code


def _step_down_a_generation() -> None:
    """numba's OpenMP layer ends a direct child of the process that started it, but lets a grandchild run.

    The process in between only waits, and then ends in the same way as its child.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pid = os.fork()
    if pid == 0:
        lib.isolate_die_with_parent()
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # or it would hold the channel, and the caller's pipes, open
    status = os.waitpid(pid, 0)[1]
    if os.WIFSIGNALED(status):
        number = os.WTERMSIG(status)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        os.kill(os.getpid(), number)
    os._exit(os.WEXITSTATUS(status))


def _silence_warning_about_threads() -> None:
    """Python warns of the very deadlocks that isolate detects and cures."""
    text = r"This process .* is multi-threaded"
    if not any(message and message.pattern == text for _, message, *_ in warning_filters()):
        warnings.filterwarnings("ignore", text, DeprecationWarning, __name__)
