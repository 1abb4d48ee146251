"""The parts of a dataset that can change. Each node has a probe, which probes.c checks on every call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from isolate._native import probes

DICT = 0
KEYS = 1
ATTRIBUTES = 2
LIST = 3
REGION = 4
POLL = 5
UNBOUND: Any = NotImplemented

_SCALARS = {int, float, bool, str, bytes, complex, type(None)}


def is_scalar(value: Any) -> bool:
    kind = type(value)
    return kind in _SCALARS or issubclass(kind, np.number | np.bool_)


class Node:
    """A part that cannot change itself, such as a tuple. It only leads to others."""

    #: The same at both ends.
    number: Any = None
    #: Roughly the nanoseconds that its probes take, over ten.
    cost = 0
    #: Whether changes by the sandbox travel back. True in the user's own objects.
    returns = False
    #: Whether it has any changes to send back.
    reports = False
    #: Whether a delta may hold any object, and so may change which nodes there are.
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
        """Takes the present state for the one that both ends have."""

    def delta(self) -> Any:
        """In the caller: what has changed, which is then remembered. None for nothing."""

    def apply(self, delta: Any) -> None:
        """In the sandbox."""

    def start_reporting(self) -> None:
        """In the sandbox, before the first `report()`."""
        self.remember()

    def report(self) -> Any:
        """In the sandbox: the changes that travel back. None for nothing."""

    def take(self, report: Any) -> None:
        """In the caller."""

    def outline(self) -> Any:
        """Equal in two processes whose copies look alike."""

    def let_go(self) -> None:
        """The subject is a root, which could never be freed if it were held."""

    def release(self) -> None:
        """Probes refer to their node, and the cycle would keep a dataset's memory until a collection."""
        self.probes = []


class Polled(Node):
    """A part that is sent whole whenever `mark()` gives something new."""

    def __init__(self, subject: Any, mark: Callable[[], Any], cost: int) -> None:
        super().__init__(subject)
        self.cost = cost
        self.probes = [[POLL, mark, None, mark(), self]]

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


class Bulk(Polled):
    """A container too large to copy, or of a kind without keys. What it holds is not looked into."""

    holds_objects = True

    def __init__(self, subject: Any) -> None:
        if isinstance(subject, list | dict):
            cost = len(subject) if isinstance(subject, dict) else len(subject) // 8
            super().__init__(subject, lambda: probes.identities(subject), 10 + cost)
        else:
            super().__init__(subject, lambda: probes.identities(list(subject)), 20 + 2 * len(subject))

    def outline(self) -> Any:
        return len(self.subject)

    def read(self) -> Any:
        return dict(self.subject) if isinstance(self.subject, dict) else list(self.subject)

    def write(self, state: Any) -> None:
        self.subject.clear()
        (self.subject.update if isinstance(self.subject, dict | set) else self.subject.extend)(state)


class Array(Polled):
    """The values of a NumPy array, a tensor or a bytearray."""

    def __init__(self, subject: Any) -> None:
        def mark() -> Any:
            values = _as_array(subject)
            return values.shape, probes.digest(values.ravel("K").view(np.uint8))

        values = _as_array(subject)
        if isinstance(subject, np.ndarray) and values.flags.c_contiguous:  # Its memory stays put while we view it.
            flat = values.reshape(-1).view(np.uint8).data
            super().__init__(subject, functools.partial(probes.digest, flat), 10 + values.nbytes // 64)
        else:
            super().__init__(subject, mark, 200 + values.nbytes // 16)

    def outline(self) -> Any:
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
