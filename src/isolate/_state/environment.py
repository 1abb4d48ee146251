"""The working folder and environment variables that a constructor ran with, for when it runs again."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple


class Environment(NamedTuple):
    folder: str | None
    variables: frozenset[tuple[str, str]]


def working_folder() -> str | None:
    with contextlib.suppress(OSError):  # The folder may have been deleted.
        return os.getcwd()
    return None


def set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def present() -> Environment:
    return _shared(Environment(working_folder(), frozenset(os.environ.items())))


@functools.lru_cache(maxsize=1)
def _shared(environment: Environment) -> Environment:
    """A thousand datasets need only one copy."""
    return environment


@contextlib.contextmanager
def reverted(then: Environment, now: Environment) -> Iterator[None]:
    """Undoes, in a sandbox, what its caller has changed between the two. A value from `env=` stays."""
    old, new = dict(then.variables), dict(now.variables)
    names = {name for name, _ in then.variables ^ now.variables if os.environ.get(name) == new.get(name)}
    with contextlib.ExitStack() as stack:
        stack.callback(set_variables, {name: new.get(name) for name in names})
        set_variables({name: old.get(name) for name in names})
        if then.folder and now.folder and then.folder != now.folder:
            with contextlib.suppress(FileNotFoundError):  # The constructor may not need the folder.
                os.chdir(then.folder)
                stack.callback(os.chdir, now.folder)
        yield
