"""The caller's side of a sandbox's prints and events, which it shows in the order in which they came."""

from __future__ import annotations

import contextlib
import math
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from isolate._process.descriptors import close_private
from isolate._process.events import EventReader
from isolate._process.spool import TAIL, Spool
from isolate._transport.blocks import Garbled


class Forwarder:
    def __init__(self) -> None:
        #: The end of what has been printed since the owner last emptied this, for a report.
        self.tail = b""
        self._spools: list[Spool] = []
        with contextlib.ExitStack() as stack:
            for stream in (lambda: sys.stdout, lambda: sys.stderr):
                self._spools.append(spool := Spool(stream))
                stack.callback(spool.close)
                stack.callback(close_private, spool.ends.writer)
            self._events = EventReader()
            stack.pop_all()
        #: The sandbox's descriptors, in the order of its Ends.
        self.ends = (*self._spools[0].ends, *self._spools[1].ends, self._events.file)
        #: Close these once the sandbox has them.
        self.writers = [spool.ends.writer for spool in self._spools]

    @property
    def size(self) -> int:
        """How many printed bytes have been forwarded."""
        return sum(spool.size for spool in self._spools)

    def forward(self, on_event: Callable[[Any], None], seconds: float = math.inf) -> None:
        """Raises Garbled."""
        deadline = time.monotonic() + seconds
        written = [spool.written() for spool in self._spools]  # First, so that no print overtakes an event.
        for pickled, printed in self._events.new_events():
            self._forward_prints(printed)
            try:
                event = pickle.loads(pickled)
            except Exception:  # such as a warning of a class that only the sandbox has
                continue
            on_event(event)
            if time.monotonic() > deadline:
                return
        self._forward_prints(written)

    def forward_last(self, on_event: Callable[[Any], None]) -> None:
        with contextlib.suppress(Garbled):
            self.forward(on_event)
        self._forward_prints([None, None])

    def close(self) -> None:
        self._events.close()
        while self._spools:
            self._spools.pop().close()

    def _forward_prints(self, sizes: Sequence[int | None]) -> None:
        for spool, size in zip(self._spools, sizes, strict=False):  # Showing an event may have ended the sandbox.
            self.tail = (self.tail + spool.forward(size))[-2 * TAIL :]
