"""The child's side of `child.run`: it reads its orders, and tells what happens, one JSON line at a time."""

from __future__ import annotations

import faulthandler
import json
import os
import resource
import signal
import sys
from typing import Any

#: Makes a process write its Python stacks. It is sent only just before the kill.
STACK_SIGNAL = signal.SIGUSR2


class Reporter:
    """Files, not pipes: what was written survives a crash, and nothing that the user's code prints gets in."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    @classmethod
    def begin(cls) -> tuple[Reporter, dict[str, Any]]:
        reporter = cls(sys.argv.pop())  # The user's modules may parse the command line.
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
        reporter.record_stacks()
        with open(os.path.join(reporter.folder, "orders")) as file:
            return reporter, json.load(file)

    def record_stacks(self) -> None:
        """Has this process write its Python stacks if it crashes. A worker calls it again, since torch takes over."""
        stacks = self._open(f"stacks-{os.getpid()}")
        faulthandler.disable()
        faulthandler.enable(stacks)
        faulthandler.register(STACK_SIGNAL, stacks)

    def tell(self, event: str, /, **facts: Any) -> None:
        """Each event is also a sign of life."""
        descriptor = self._open("events")
        try:
            os.write(descriptor, json.dumps({"event": event, **facts}).encode() + b"\n")
        finally:
            os.close(descriptor)

    def _open(self, name: str) -> int:
        return os.open(os.path.join(self.folder, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def summarise(error: BaseException) -> str:
    """An exception in one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
