"""All of isolate's fork hooks, in one order that does not depend on which module was imported first."""

from __future__ import annotations

import functools
import gc
import operator
import os
import threading
import types
from collections.abc import Callable

#: The `before` hooks run from the top down. The hooks after a fork, in the parent and in the child, run from the
#: bottom up, so each entry encloses the entries below it.
ORDER = (
    # Waits for other threads to leave their libraries. Those threads may need any lock that a later hook takes.
    "process_locks",
    # Marks the machine-wide locks that the forking thread holds, after the wait that Ctrl-C may cut short.
    "machine_locks",
    # Ends OpenMP's pool. That waits for the pool's threads, so it comes before any hook that holds other threads up.
    "openmp",
    # Waits for a pinning thread to finish taking in a reply. That may need any lock that a later hook takes.
    "pinning",
    # Waits for other threads to leave the libraries of lock_module. They then hold off for a short while only.
    "module_locks",
    # Keeps the garbage collector off until the hooks below have made the child's state safe for finalisers.
    "collector",
    # These only make the child forget its parent's objects, and do not depend on each other.
    "thread_slots",
    "streams",
    "run_log",
    "tracker",
    "change_logs",
    # These close what the child has of its parent's sandboxes, before the hooks above drop any reference to a sandbox.
    "sandboxes",
    "children",
    "channels",
    # Makes results in shared memory private: as late as possible before the fork, and before anything can write to a
    # result after the fork.
    "blocks",
    # Holds a lock across the fork itself. The lock is taken last, so that no hook waits while holding it, and it is
    # freed first, because other hooks close descriptors.
    "descriptors",
)

Hook = Callable[[], object]

_NO_HOOK = type(None)  # a callable that does nothing, and runs no Python code
_PHASES = ("before", "after_in_parent", "after_in_child")
_entries: dict[str, types.SimpleNamespace] = {}
#: By process id, because a child may inherit its parent's lock while another thread holds it.
_locks: dict[int, threading.RLock] = {}


def register(
    name: str, *, before: Hook | None = None, after_in_parent: Hook | None = None, after_in_child: Hook | None = None
) -> None:
    """Sets the hooks of one entry of ORDER, replacing any that it had. On a system without fork they never run."""
    if name not in ORDER:
        raise ValueError(f"the fork hook {name!r} has no place in isolate._atfork.ORDER")
    with _locks.setdefault(os.getpid(), threading.RLock()):
        # Python orders hooks by the time of their registration, so the entries below this one reserve their places
        # now. The entries above wait until they are needed, and so enclose the hooks of libraries imported meanwhile.
        for lower in reversed(ORDER[ORDER.index(name) :]):
            if lower not in _entries:
                _reserve(lower)
        vars(_entries[name]).update(
            before=before or _NO_HOOK,
            after_in_parent=after_in_parent or _NO_HOOK,
            after_in_child=after_in_child or _NO_HOOK,
        )


def register_last(before: Hook) -> None:
    """Runs it after every other `before` hook, of any library. Those run from the end of Python's list to its start."""
    hook = functools.partial(before)
    os.register_at_fork(before=hook)
    for hooks in gc.get_referrers(hook):  # gc.freeze() hides the list, and the hook then stays where it is.
        if type(hooks) is list:
            hooks.remove(hook)
            hooks.insert(0, hook)


def _reserve(name: str) -> None:
    """Python calls each entry separately, so a hook that raises is reported and the other hooks still run.

    No Python function stands between the fork and a hook. A Ctrl-C that came during the fork would be raised in that
    function, and would skip a hook that only releases a lock.
    """
    entry = _entries[name] = types.SimpleNamespace(**dict.fromkeys(_PHASES, _NO_HOOK))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**{phase: functools.partial(operator.methodcaller(phase), entry) for phase in _PHASES})
