"""The short way for a call that is like the one before it: that changed nothing, and nothing has changed since."""

from __future__ import annotations

import sys
import time
from typing import Any

from isolate._native import calls, probes
from isolate._process.outcomes import Returned
from isolate._process.sandbox import Sandbox
from isolate._state.change_log import ChangeLog
from isolate._state.nodes import same_size
from isolate._state.tracker import View
from isolate._supervise.call_handler import CALL
from isolate._transport.simple import TYPES

_clock = time.monotonic


class QuickCall:
    """It is good until its slot sends or gets a change, or until one of the `guards` differs."""

    def __init__(
        self, sandbox: Sandbox, log: ChangeLog, view: View, tokens: tuple[int, ...], guards: list[Any]
    ) -> None:
        self.view = view
        self._sandbox, self._log, self._tokens, self._in_flight = sandbox, log, tokens, (view.token,)
        empty = [same_size(one, 0) for one in sandbox.channel.block_news()]
        self._guards = (*guards, same_size(sys.modules, len(sys.modules)), *empty)
        self._probes = (*self._guards, *view.frequent)

    @property
    def is_stale(self) -> bool:
        return bool(probes.changed(self._guards))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Returned | float | None:
        """None if nothing was sent. If the reply needs more care or has yet to come, the time of sending."""
        view, sandbox, began = self.view, self._sandbox, _clock()
        if not (sandbox.is_open and view.needs_only_probes(args, began)):
            return None
        self._log.in_flight = self._in_flight
        channel, request, ending = sandbox.channel, (CALL, self._tokens, args, kwargs, ()), sandbox.quiet_ending()
        made = calls.call(self._probes, request, channel.descriptor, TYPES, channel.packing, channel.scratch, ending)
        if made:
            view.note_indices(args[:1])
            sandbox.note_exchange(*made)
            if not made[0]:
                return began
            view.last_call = _clock()
        self._log.in_flight = ()
        return made and tuple.__new__(Returned, (made[1], None))
