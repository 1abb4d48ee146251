"""Descriptors that no child may keep: a stray copy of a channel would hide its owner's death from the other end."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator

from isolate import _atfork

# Held across every fork, so that no thread forks between another's opening of a descriptor and its entry here.
_lock = threading.RLock()
_private: set[int] = set()
_passed = threading.local()


def _usable_lock() -> threading.RLock:
    """A shutdown stops daemon threads wherever they are, and then finalisers come to close their sandboxes."""
    if sys.is_finalizing():
        if _lock.acquire(blocking=False):
            _lock.release()
        else:
            _lock._at_fork_reinit()  # type: ignore[attr-defined]
    return _lock


def open_private(opener: Callable[[], Iterable[int]]) -> list[int]:
    """Calls `opener`, whose descriptors will be closed in every forked child."""
    with _usable_lock():
        opened = list(opener())
        _private.update(opened)
    return opened


def close_private(*descriptors: int) -> None:
    with _usable_lock():
        for descriptor in descriptors:
            if descriptor in _private:
                _private.remove(descriptor)
                os.close(descriptor)


@contextlib.contextmanager
def passing(descriptors: Iterable[int]) -> Iterator[None]:
    """Lets the children that this thread forks in the block keep these descriptors."""
    _passed.descriptors = set(descriptors)
    try:
        yield
    finally:
        _passed.descriptors = set()


def _close_in_child() -> None:
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
    with contextlib.suppress(OSError):
        close_private(*(_private - getattr(_passed, "descriptors", set())))


# Not wrapped in Python functions: a Ctrl-C that came during the fork would be raised in one, and keep the lock held.
_atfork.register("descriptors", before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_close_in_child)
