"""Keeps code that runs a second time in a fresh interpreter, a script or a constructor, from destroying files.

Only the call itself tells "w+b" from "r+b", or a log from a temporary file, so this is an audit hook.
"""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

Identity = tuple[int, int]

_DESTRUCTIVE = {"os.remove": "remove", "os.rename": "move", "os.truncate": "empty", "shutil.rmtree": "remove"}
#: Files are stamped by a clock that lags by up to one tick.
CLOCK_REALTIME_COARSE = 5

#: Set in an interpreter that is only on trial: when that began. It must leave all older files alone.
trial_began: int | None = None
_active: list[tuple[Mapping[Identity, str], int, list[str]]] = []


def now() -> int:
    return time.clock_gettime_ns(CLOCK_REALTIME_COARSE)


def identity(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


def written_files() -> dict[int, Identity]:
    """By descriptor, each named file that this process has open for writing."""
    found = {}
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):  # The link's permissions are the descriptor's.
                if descriptor > 2 and os.lstat(f"/proc/self/fd/{descriptor}").st_mode & stat.S_IWUSR:
                    status = os.fstat(descriptor)
                    if stat.S_ISREG(status.st_mode) and status.st_nlink:
                        found[descriptor] = identity(status)
    return found


@contextlib.contextmanager
def protecting(written: Mapping[Identity, str], older_than: int | None) -> Iterator[list[str]]:
    """`written` names who writes to each file. Gives a list of what was refused, since the code may catch the error."""
    refused: list[str] = []
    if written or older_than:
        _install_hook()
    _active.append((written, older_than or 0, refused))
    try:
        yield refused
    finally:
        _active.pop()


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active:
        return
    verb = "empty" if event == "open" and arguments[2] & os.O_TRUNC else _DESTRUCTIVE.get(event)
    if verb is None or isinstance(path := arguments[0], int):
        return
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return
    written, older_than, refused = _active[-1]
    has_contents = stat.S_ISDIR(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_size)
    if holder := written.get(identity(status)):
        refused.append(f"{verb} the file {os.fsdecode(path)}, which {holder} writes to")
    elif has_contents and status.st_ctime_ns < older_than:
        refused.append(f"{verb} {os.fsdecode(path)}")
    else:
        return
    raise PermissionError(f"isolate does not let code that runs a second time {refused[-1]}")
