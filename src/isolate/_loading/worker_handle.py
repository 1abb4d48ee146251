"""Makes a worker look like one of multiprocessing's processes, from the trainer and from inside."""

from __future__ import annotations

import itertools
import math
import multiprocessing.process
import os
import signal
from collections.abc import Callable
from typing import Any, NamedTuple

_process: Any = multiprocessing.process


class ProcessName(NamedTuple):
    """Programs number their workers' devices, logs and progress bars by it."""

    name: str
    identity: tuple[int, ...]
    parent_name: str
    parent: int

    @classmethod
    def next(cls) -> ProcessName:
        unstarted: Any = multiprocessing.Process()
        return cls(unstarted.name, unstarted._identity, unstarted._parent_name, os.getpid())

    def assume(self) -> None:
        """In the worker."""
        current = _CurrentProcess(name=self.name)
        vars(current).update(_identity=self.identity, _parent_name=self.parent_name, _parent_pid=self.parent)
        _process._current_process = current
        _process._parent_process = _Trainer(self.parent_name, self.parent, None)
        _process._process_counter, _process._children = itertools.count(1), set()


class _CurrentProcess(multiprocessing.Process):
    #: Libraries read it, and then start no pool of their own. multiprocessing itself still lets a worker have children.
    daemon = True


class _Trainer(_process._ParentProcess):  # type: ignore[misc]
    def is_alive(self) -> bool:
        return True  # A worker does not outlive it.


class WorkerHandle:
    """An item of the iterator's `_workers`. It follows its slot to the process that replaces a dead one."""

    daemon = True

    def __init__(self, slot: Any, stop: Callable[[Any], None]) -> None:
        self._slot, self._stop = slot, stop
        self.name: str = slot.process_name.name

    @property
    def pid(self) -> int | None:
        child = self._slot.child
        return child.server if child else None

    ident = pid

    @property
    def exitcode(self) -> int | None:
        child = self._slot.child
        return None if not child or self.is_alive() else os.waitstatus_to_exitcode(child.status or 0)

    def is_alive(self) -> bool:
        child = self._slot.child
        return bool(child and not child.has_ended())

    def join(self, timeout: float | None = None) -> None:
        if child := self._slot.child:
            child.await_exit(math.inf if timeout is None else timeout)

    def terminate(self) -> None:
        """If the pass goes on, another process takes over."""
        self._stop(self._slot)

    def kill(self) -> None:
        if child := self._slot.child:
            child.send_signal(signal.SIGKILL)
