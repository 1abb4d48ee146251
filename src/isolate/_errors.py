"""The exceptions that carry a report."""

from __future__ import annotations

import contextlib
from typing import Any

from isolate._diagnosis import reportfile, wording
from isolate._diagnosis.failure import Failure


class SandboxError(RuntimeError):
    """A sandbox could not do its work. `failure` holds the facts, when there was a failure to examine.

    The stock DataLoader rebuilds a worker's exception from its text alone, so the facts are then read back from the
    report file that the text names.
    """

    __module__ = "isolate"

    def __init__(self, message: str = "", failure: Failure | None = None) -> None:
        super().__init__(message)
        self.failure = failure if failure is not None else _failure_named_in(str(message))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.failure), self.__dict__


class CrashError(SandboxError):
    """The sandbox died: of a signal, by calling exit(), at its memory limit, or by a kill from outside."""

    __module__ = "isolate"


class HangError(SandboxError):
    """The sandbox deadlocked or ran out of time."""

    __module__ = "isolate"


def error_for(failure: Failure) -> SandboxError:
    kind = HangError if failure.cause in ("deadlock", "timeout") else CrashError
    return kind(str(failure), failure)


def _failure_named_in(text: str) -> Failure | None:
    if path := wording.report_named_in(text):
        with contextlib.suppress(OSError, ValueError):
            return reportfile.load(path)
    return None
