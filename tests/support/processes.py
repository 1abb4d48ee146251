"""Waits for events, and looks at processes from outside."""

import contextlib
import os
import time

import psutil

#: Only a test that has failed waits this long.
PATIENCE = 120


def wait_until(condition):
    deadline, pause = time.monotonic() + PATIENCE, 0.001
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
        pause = min(2 * pause, 0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def members(leader):
    """The living processes of the session that `leader` began."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.NoSuchProcess):
            if os.getsid(pid) == leader.pid and not is_gone(pid):
                found.append(psutil.Process(pid))
    return found
