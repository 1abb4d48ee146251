"""The child's side of `child.run`: reads its arguments, and reports what happens, one JSON line at a time."""

from __future__ import annotations

import json
import os
import resource
import sys
from typing import Any

from .location import record_crashes


class Reporter:
    """Events go to a file of their own, so they survive a crash, and the output of the user's code stays out."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    @classmethod
    def begin(cls) -> tuple[Reporter, dict[str, Any]]:
        reporter = cls(sys.argv.pop())  # The user's modules may parse the command line.
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
        record_crashes(reporter.folder)
        with open(os.path.join(reporter.folder, "arguments")) as file:
            return reporter, json.load(file)

    def send(self, event: str, /, **facts: Any) -> None:
        """Each event also restarts the parent's timeout."""
        descriptor = os.open(os.path.join(self.folder, "events"), os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, json.dumps({"event": event, **facts}).encode() + b"\n")
        finally:
            os.close(descriptor)


def summarise(error: BaseException) -> str:
    """An exception in one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
