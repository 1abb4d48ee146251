"""A node watches one part of a dataset that can change, such as a dict, an array or a random generator.

The caller sends its changes to the sandbox as a *delta*, and the sandbox sends its own back as a *report*. To notice a
change cheaply, a node has *probes*: lists of [kind, live object, keys, expected values, node], which probes.c checks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from isolate._native import Unbound, probes

# The kinds of probe, as probes.c numbers them.
DICT = 0
KEYS = 1
ATTRIBUTES = 2
LIST = 3
REGION = 4
POLL = 5
#: The value of a name that is not bound. It is a class, so that a pickle keeps its identity.
UNBOUND: Any = Unbound

_SCALARS = {int, float, bool, str, bytes, complex, type(None)}


def is_scalar(value: Any) -> bool:
    kind = type(value)
    return kind in _SCALARS or issubclass(kind, np.number | np.bool_)


class Node:
    """The base class watches nothing. It suits an immutable part, such as a tuple, that only leads to other parts."""

    #: Identifies the node in both the caller and the sandbox: an int, or the name of a setting or global generator.
    number: Any = None
    #: About how long checking the probes takes, in units of 10 ns.
    cost = 0
    #: Whether the sandbox's changes to this object go back to the caller. True for the user's own objects.
    writes_back = False
    #: Whether this class of node implements report().
    has_reports = False
    #: Whether a delta may hold arbitrary objects, in which case the graph must be walked again.
    holds_objects = False

    def __init__(self, subject: Any) -> None:
        self.subject = subject
        self.probes: list[list[Any]] = []
        self.roots: set[int] = set()

    def children(self) -> Iterable[tuple[Any, Any]]:
        """(key, object), as of the last `remember()`."""
        return ()

    def child(self, key: Any) -> Any:
        return dict(self.children())[key]

    def remember(self) -> None:
        """Records the present state as the one that both processes have, for the probes to compare with."""

    def delta(self) -> Any:
        """In the caller: returns the changes since the last `remember()`, or None, and remembers the new state."""

    def apply(self, delta: Any) -> None:
        """In the sandbox: makes the caller's changes."""

    def start_reporting(self) -> None:
        """In the sandbox, before the first `report()`."""
        self.remember()

    def report(self) -> Any:
        """In the sandbox: returns the changes that go back to the caller, or None."""

    def apply_report(self, report: Any) -> None:
        """In the caller: makes the sandbox's changes."""

    def summary(self) -> Any:
        """A small value by which two processes can tell whether their copies look alike."""

    def drop_subject(self) -> None:
        """Called if the watched object is a root, which could never be freed while its own node held it."""

    def release(self) -> None:
        """Probes refer to their node, and the cycle would keep a dataset's memory until a collection."""
        self.probes = []


class Polled(Node):
    """A part that is sent whole whenever `fingerprint()` returns a new value."""

    def __init__(self, subject: Any, fingerprint: Callable[[], Any], cost: int) -> None:
        super().__init__(subject)
        self.cost = cost
        self.probes = [[POLL, fingerprint, None, fingerprint(), self]]

    def remember(self) -> None:
        for probe in self.probes:
            probe[3] = probe[1]()

    def delta(self) -> Any:
        self.remember()
        return (self.read(),)

    def apply(self, delta: Any) -> None:
        self.write(*delta)

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, state: Any) -> None:
        raise NotImplementedError


class OpaqueContainer(Polled):
    """A set, a deque, or a list or dict too large to copy. The objects that it holds are not watched."""

    holds_objects = True

    def __init__(self, subject: Any) -> None:
        if isinstance(subject, list | dict):
            cost = len(subject) if isinstance(subject, dict) else len(subject) // 8
            super().__init__(subject, lambda: probes.identities(subject), 10 + cost)
        else:
            super().__init__(subject, lambda: probes.identities(list(subject)), 20 + 2 * len(subject))

    def summary(self) -> Any:
        return len(self.subject)

    def read(self) -> Any:
        return dict(self.subject) if isinstance(self.subject, dict) else list(self.subject)

    def write(self, state: Any) -> None:
        self.subject.clear()
        (self.subject.update if isinstance(self.subject, dict | set) else self.subject.extend)(state)


class Array(Polled):
    """The values of a NumPy array, a tensor or a bytearray."""

    def __init__(self, subject: Any) -> None:
        def fingerprint() -> Any:
            values = _as_array(subject)
            return values.shape, probes.digest(values.ravel("K").view(np.uint8))

        values = _as_array(subject)
        if isinstance(subject, np.ndarray) and values.flags.c_contiguous:  # Viewed memory cannot move.
            flat = values.reshape(-1).view(np.uint8).data
            super().__init__(subject, functools.partial(probes.digest, flat), 10 + values.nbytes // 64)
        else:
            super().__init__(subject, fingerprint, 200 + values.nbytes // 16)

    def summary(self) -> Any:
        return self.probes[0][3]

    def read(self) -> Any:
        return np.array(_as_array(self.subject))

    def write(self, state: Any) -> None:
        values = _as_array(self.subject)
        if values.shape != state.shape:
            raise ValueError("an array has changed its shape")
        values[...] = state


def _as_array(subject: Any) -> Any:
    if isinstance(subject, np.ndarray):
        return subject.view(np.ndarray)
    if isinstance(subject, bytearray):
        return np.frombuffer(subject, np.uint8)
    from isolate._transport.tensors import array_view

    return array_view(subject)
