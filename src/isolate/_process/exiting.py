"""The one rule for the end of the program.

An exit handler stops each of isolate's processes, so that they flush their files. It leaves out those that a daemon
thread may still be using. Once Python is finalizing, nothing more is stopped: daemon threads are frozen with whatever
locks they hold, a wait would wake them inside torch, which aborts, and the modules' globals may be gone. The kernel
ends what is left when the program's descriptors close.
"""

from __future__ import annotations

import atexit
import itertools
import multiprocessing.util
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable

from isolate._process.child import reap_the_dying

#: How long processes get to finish the work that they are in, when nobody wants its result any more.
GRACE_SECONDS = 1.0


class StoppedWhenFreed:
    """Something that holds processes."""

    _is_finalizing = staticmethod(sys.is_finalizing)

    def __del__(self) -> None:
        if not self._is_finalizing():
            self.close()

    def close(self) -> None:
        raise NotImplementedError


class OwnedProcess(StoppedWhenFreed):
    """A process that only the process which started it may stop. A fork of that one has a mere copy of this object."""

    _owner = 0

    def close(self) -> None:
        self.stop()

    def hang_up(self) -> None:
        """Asks the process to end, and does not wait."""
        raise NotImplementedError

    def await_leaving(self, grace: float) -> None:
        """After `hang_up()`, gives the process the time that `stop()` would give it."""

    def stop(self, grace: float = 0.0) -> None:
        """Ends the process and waits for it. A busy one is killed after `grace` seconds."""
        raise NotImplementedError

    def is_in_use(self) -> bool:
        """Whether the exit handler must leave it running."""
        raise NotImplementedError

    def _has_started(self) -> None:
        global _finalizer_in
        self._owner = os.getpid()
        _started[next(_numbers)] = self
        if _finalizer_in != self._owner:  # The workers of multiprocessing skip atexit.
            _finalizer_in = self._owner
            multiprocessing.util.Finalize(None, _stop_at_exit, exitpriority=0)

    def _may_stop(self) -> bool:
        return not self._is_finalizing() and self._owner == os.getpid()


def stop_together(
    processes: Iterable[OwnedProcess],
    is_spared: Callable[[OwnedProcess], bool] = lambda _: False,
    grace_for_each: float = 0.0,
) -> None:
    """All are asked first, and none is killed before the last has had its time. Busy ones share GRACE_SECONDS."""
    processes, deadline = list(processes), time.monotonic() + GRACE_SECONDS
    for process in itertools.filterfalse(is_spared, processes):
        process.hang_up()
    reap_the_dying()
    for process in itertools.filterfalse(is_spared, processes):
        process.await_leaving(max(grace_for_each, deadline - time.monotonic()))
    for process in itertools.filterfalse(is_spared, processes):
        process.stop()


def _stop_at_exit() -> None:
    # The newest first: a template is in use until its sandboxes have gone.
    started = [reference() for reference in _started.valuerefs()]  # A copy: a daemon thread may start another.
    stop_together(filter(None, reversed(started)), lambda process: process.is_in_use())


_started: weakref.WeakValueDictionary[int, OwnedProcess] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_finalizer_in = 0

atexit.register(_stop_at_exit)
