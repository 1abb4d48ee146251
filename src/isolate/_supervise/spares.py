"""Sandboxes that are forked ahead, for a slot whose samples keep crashing.

A fork of a large caller takes longer than the rest of a recovery, so a template makes them in the background. They have
the dataset as it was when the template was forked, and serve only while nothing but random generators has changed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from isolate._errors import SandboxError
from isolate._process.child import reap_the_dying
from isolate._process.protocol import Handler, Launch
from isolate._process.sandbox import Sandbox
from isolate._process.template import Template

#: One for a bad sample's retry, and one for the sample after it.
_COUNT = 2


class Spares:
    """Those that have been taken die too when this is closed."""

    def __init__(self, launch: Launch, make_handler: Callable[[], Handler]) -> None:
        makers = [make_handler]
        self._launch = launch
        self._ordered: list[Sandbox] = []
        self._template = Template(launch, lambda: makers[0]())
        with contextlib.suppress(OSError):  # At a limit, the slot does without.
            self._template.start()
        makers.clear()  # It holds the datasets, which must go when their user lets go of them.

    def order(self, count: int = _COUNT) -> None:
        """Until there are so many."""
        with contextlib.suppress(SandboxError, OSError):
            while len(self._ordered) < count:
                self._ordered.append(Sandbox(self._launch, None, False, self._template))

    def take(self) -> Sandbox | None:
        self.order(1)
        with contextlib.suppress(OSError, IndexError):
            if self._template.await_start(child := self._ordered[0].child) and not child.has_ended():
                return self._ordered.pop(0)
        return None

    def close(self) -> None:
        while self._ordered:
            self._ordered.pop().stop()
        reap_the_dying()  # Only the template can.
        self._template.stop()
