"""What a caller and its sandbox agree on."""

from __future__ import annotations

import signal
from dataclasses import dataclass
from typing import Any, Protocol

# A reply is (status, value, the handler's changes, the mark of its output and events, whether it needs renewal, the
# request's number). One that goes into the reply log is only (value, changes).
RETURNED, RAISED, UNREADABLE = range(3)

# Slots of the black box's `progress`. A sandbox can scribble on them, so nothing that bounds a wait depends on them.
# STEP goes up while a sample waits for its next attempt.
REQUESTS, ANSWER, OVER_MEMORY, STEP, STAGE, POSITION, SHARED, SHARED_INODE = range(8)

#: The exit code of a fresh interpreter whose import of the caller's script would have destroyed a file.
UNSAFE_IMPORT = 197

_LAST_SIGNAL = signal.NSIG - 1  # SIGRTMAX, by a name that the other systems have too
#: Asks a sandbox whose threads all wait whether a timer or a child could still wake it.
QUESTION = _LAST_SIGNAL - 6
#: Tells a forked sandbox that its caller is dead.
ORPHANED = _LAST_SIGNAL - 7


@dataclass(frozen=True)
class Launch:
    """The options that belong to the process. Targets with equal ones can share it."""

    env: tuple[tuple[str, str | None], ...] = ()
    python: str | None = None
    max_memory: int | None = None
    max_calls: int | None = None


class Handler(Protocol):
    """The work that a sandbox does."""

    def answer(self, request: Any) -> Any: ...

    def changes(self) -> Any:
        """What else the caller must learn after a request, whether it returned or raised."""
