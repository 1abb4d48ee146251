"""Keeps a sandbox from collecting its caller's garbage, whose finalisers may wait for threads that the fork lost."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_lock = threading.RLock()
_forking: set[int] = set()
_was_on = False


@contextlib.contextmanager
def frozen_in_child() -> Iterator[None]:
    """A child that this thread forks in the block freezes all that it inherits, which also keeps its pages shared.

    The collector is off meanwhile, since other fork hooks run in the child before ours and could start it.
    """
    global _was_on
    with _lock:
        if not _forking:
            _was_on = gc.isenabled()
        _forking.add(threading.get_ident())
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            _forking.discard(threading.get_ident())
            if not _forking and _was_on:
                gc.enable()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    if threading.get_ident() in _forking:
        gc.freeze()
    if _forking and _was_on:
        gc.enable()
    _forking.clear()


os.register_at_fork(after_in_child=_after_fork_in_child)
