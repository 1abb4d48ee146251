"""Counts the sandboxes that a thread has lost or renewed. It needs no C helper."""

import threading


class _Counts(threading.local):
    restarts = 0


this_thread = _Counts()
