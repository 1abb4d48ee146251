"""The working folder and environment variables that a constructor ran with, for when it runs again."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from isolate._process import server
from isolate._process.existing_files import Identity, identity

#: Pairs of a variable's name and value as bytes, and one of _FOLDER and what `_folder` returns.
Environment = frozenset[tuple[bytes, Any]]

_FOLDER = b"="  # No variable has this name.
#: Unlike os.environ, it can be copied while another thread changes it.
_variables: dict[bytes, bytes] = getattr(os.environ, "_data", {})


def present() -> Environment:
    return _shared(frozenset([*_variables.copy().items(), (_FOLDER, _folder())]))


@functools.lru_cache(maxsize=1)
def _shared(environment: Environment) -> Environment:
    """A thousand datasets need only one copy."""
    return environment


@contextlib.contextmanager
def reverted(before: Environment, after: Environment, now: Environment) -> Iterator[None]:
    """In a sandbox. The arguments are the caller's: before its constructor ran, after that, and now.

    What `env=` has set stays. So does what the constructor sets, unless the caller has changed that since.
    """
    given = {os.fsencode(name) for name, _ in server.current.launch.env} if server.current else set()
    names = {name for name, _ in (before ^ now) | (after ^ now)} - given
    own, wanted = dict(present()), dict(before)
    for name in names:
        _set(name, wanted.get(name))
    start = present()
    try:
        yield
    finally:
        kept = {name for name, _ in start ^ present()} - {name for name, _ in after ^ now}
        for name in names - kept:
            _set(name, own.get(name))


def _folder() -> tuple[str, Identity] | None:
    with contextlib.suppress(OSError):  # The folder may have been deleted.
        return os.getcwd(), identity(os.stat(os.curdir))
    return None


def _set(name: bytes, value: Any) -> None:
    if name == _FOLDER:
        with contextlib.suppress(OSError):  # It may be gone, or another may have taken its name.
            if value and identity(os.stat(value[0])) == value[1]:
                os.chdir(value[0])
    elif value is None:
        os.environb.pop(name, None)
    else:
        os.environb[name] = value
