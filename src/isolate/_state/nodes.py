"""A node watches one part of a dataset that can change, such as a dict, an array or a random generator.

The caller sends its changes to the sandbox as a *delta*, and the sandbox sends its own back as a *report*. To notice a
change cheaply, a node has *probes*: lists of [kind, live object, keys, expected values, node], which probes.c checks.
A node whose probes are dear also has *hints*, which are quick probes that show only some changes.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from isolate._native import Unbound

# The kinds of probe, as probes.c numbers them.
DICT = 0
KEYS = 1
ATTRIBUTES = 2
LIST = 3
REGION = 4
POLL = 5
SIZE = 6
#: The value of a name that is not bound. It is a class, so that a pickle keeps its identity.
UNBOUND: Any = Unbound
#: The key of a change that is not to one entry.
WHOLE: Any = ...

_SCALARS = {int, float, bool, str, bytes, complex, type(None)}


def is_scalar(value: Any) -> bool:
    kind = type(value)
    return kind in _SCALARS or issubclass(kind, np.number | np.bool_)


def same_size(container: Any, size: int) -> list[Any]:
    """A probe of no node."""
    return [SIZE, container, None, size, None]


class Node:
    """The base class watches nothing. It suits an immutable part, such as a tuple, that only leads to other parts."""

    #: Identifies the node in both the caller and the sandbox: an int, or the name of a setting or global generator.
    number: Any = None
    #: How messages name it, such as "Scans.transforms[0]".
    path = ""
    #: In a library's object: the path of the outermost one, which is the name that the user knows.
    library_path = ""
    #: About how long checking the probes takes, in units of 10 ns.
    cost = 0
    #: Whether the caller's object shows the numbers and strings that a sandbox sets. True for the user's own objects.
    writes_back = False
    #: Whether it may have state that no node sees.
    is_opaque = False
    #: Whether a delta may hold arbitrary objects, in which case the graph must be walked again.
    holds_objects = False

    def __init__(self, subject: Any) -> None:
        self.subject = subject
        #: The object that holds the state: the subject, or the dict of its attributes.
        self.live = subject
        self.probes: list[list[Any]] = []
        self.hints: list[list[Any]] = []
        self.roots: set[int] = set()

    def children(self) -> Iterable[tuple[Any, Any]]:
        """(key, object), as of the last `remember()`."""
        return ()

    def child(self, key: Any) -> Any:
        return dict(self.children())[key]

    def name_of(self, key: Any) -> str:
        """How messages name an entry."""
        return self.path

    def path_to(self, key: Any) -> str:
        return self.name_of(key)

    def part(self, key: Any = WHOLE) -> Any:
        """Equal for the nodes of all graphs that watch this entry."""
        return id(self.live)

    def parts(self) -> Iterable[Any]:
        return [self.part()]

    def remember(self) -> None:
        """Records the present state as the one that both processes have, for the probes to compare with."""

    def delta(self) -> Any:
        """In the caller: returns the changes since the last `remember()`, or None, and remembers the new state."""

    def apply(self, delta: Any) -> None:
        """In the sandbox: makes the caller's changes."""

    def start_reporting(self) -> None:
        """In the sandbox, before the first `changes()`."""
        self.remember()

    def changes(self) -> dict[Any, tuple[Any, Any]]:
        """In the sandbox: returns (old, new) by key for what has changed, and remembers the new state."""
        return {}

    def copy(self) -> Any:
        """What `put(WHOLE, ...)` takes."""
        raise NotImplementedError

    def put(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def was_overwritten(self, key: Any, expected: Any) -> bool:
        """In the caller: whether the caller has changed an entry that held `expected` after a sandbox's change."""
        return False

    def was_shuffled(self) -> bool:
        """Whether most of it has changed at once, which its hints show on the very next call."""
        return False

    def clear_count(self) -> bytes:
        """Differs after each `clear()` of a container."""
        return b""

    def summary(self) -> Any:
        """A small value by which two processes can tell whether their copies look alike."""

    def drop_subject(self) -> None:
        """Called if the watched object is a root, which could never be freed while its own node held it."""

    def release(self) -> None:
        """Probes refer to their node, and the cycle would keep a dataset's memory until a collection."""
        self.probes, self.hints = [], []
