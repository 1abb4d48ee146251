"""Sandboxes that are forked ahead, for a slot whose samples keep crashing.

A fork of a large caller takes longer than the rest of a recovery, so a template makes them in the background. They have
the dataset as it was when the template was forked, and serve only while nothing but random generators has changed.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from isolate._errors import SandboxError
from isolate._process.child import reap_the_dying
from isolate._process.outcomes import Died, Outcome
from isolate._process.protocol import Handler, Launch
from isolate._process.sandbox import Sandbox
from isolate._process.template import Template

#: One for a bad sample's retry, and one for the sample after it.
_COUNT = 2
#: There are spares after so many crashes in a row of sandboxes that had lived for less than so many seconds.
_CRASHES, _SHORT_LIFE = 4, 60.0


class Spares:
    """Those that have been taken die too when this is closed."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._template: Template | None = None
        self._ordered: list[Sandbox] = []
        self._crashes, self._started_at = 0, 0.0

    def note_ending(self, outcome: Outcome) -> None:
        """A hang starts the count again, since a template might pass its cause on to every fork."""
        has_crashed = isinstance(outcome, Died) and outcome.began and outcome.incident.cause in ("signal", "exit")
        self._crashes = self._crashes + 1 if has_crashed and time.monotonic() - self._started_at < _SHORT_LIFE else 0

    def take(self, is_current: bool) -> Sandbox | None:
        """Call it for each new sandbox. `is_current`: whether a fork of the template would do."""
        self._started_at = time.monotonic()
        if self._template and not is_current:  # They were forked in vain, as the next might be.
            self._crashes = -3 * _CRASHES
        if self._template and self._crashes >= _CRASHES:
            self.order(1)
            with contextlib.suppress(OSError, IndexError):
                if self._template.await_start(child := self._ordered[0].child) and not child.has_ended():
                    return self._ordered.pop(0)
        self.close()
        return None

    def begin_if_due(self, make_handler: Callable[[], Handler]) -> None:
        """Forks the template. Call it right after the fork of a sandbox with that handler."""
        if self._crashes >= _CRASHES:
            makers = [make_handler]
            self._template = Template(self._launch, lambda: makers[0]())
            with contextlib.suppress(OSError):  # At a limit, the slot does without.
                self._template.start()
            makers.clear()  # It holds the datasets, which must go when their user lets go of them.

    def order(self, count: int = _COUNT) -> None:
        """Until there are so many, if there is a template."""
        with contextlib.suppress(SandboxError, OSError):
            while self._template and len(self._ordered) < count:
                self._ordered.append(Sandbox(self._launch, None, False, self._template))

    def close(self) -> None:
        template, self._template = self._template, None
        while self._ordered:
            self._ordered.pop().stop()
        if template:
            reap_the_dying()  # Only the template can.
            template.stop()
