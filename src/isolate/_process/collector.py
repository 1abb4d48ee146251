"""Keeps a child from collecting its parent's garbage, whose finalisers may wait for threads that the fork lost."""

from __future__ import annotations

import gc
import threading

from isolate import _atfork

_once = threading.Lock()
_lock = threading.RLock()
_forking: set[int] = set()
_was_enabled = False


def freeze_in_children() -> None:
    """From now on each child freezes all that it inherits, which also keeps its pages shared.

    That includes the DataLoader's workers: they collect between samples, outside any sandbox.
    """
    if _once.acquire(blocking=False):
        _atfork.register(
            "collector", before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
        )


def _before_fork() -> None:
    """Turns the collector off, because other fork hooks run in the child before ours, and could start a collection."""
    global _was_enabled
    with _lock:
        if not _forking:
            _was_enabled = gc.isenabled()
        _forking.add(threading.get_ident())
        gc.disable()


def _after_fork_in_parent() -> None:
    with _lock:
        _forking.discard(threading.get_ident())
        if not _forking and _was_enabled:
            gc.enable()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    gc.freeze()
    _forking.clear()
    if _was_enabled:
        gc.enable()
