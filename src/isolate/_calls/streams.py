"""Generators and iterators that run in a sandbox of their own.

An item is made only when it is asked for, so random draws and changes to the dataset interleave as without isolate.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator
from typing import Any

from isolate import _atfork
from isolate._calls.bound_call import BoundCall
from isolate._errors import SandboxError
from isolate._options import Options
from isolate._process.sandbox import Died
from isolate._state.targets import Target
from isolate._supervise.bad_samples import Case
from isolate._supervise.call_handler import CLOSE, OPEN, SEND, THROW
from isolate._supervise.recovery import Recovery
from isolate._supervise.slot import Raised, SandboxSlot

#: Routes whose stream has ended, by tokens. The next epoch takes one, and with it the dataset as that one left it.
_idle: dict[tuple[int, ...], Any] = {}
_MAX_IDLE = 8


class Stream:
    def __init__(self, options: Options, residents: list[Target], args: Any, kwargs: Any) -> None:
        self._route: BoundCall = _idle.pop(tuple(target.token for target in residents), None) or BoundCall(
            options, residents, True
        )
        self._held = [target.get() for target in residents]
        self._args, self._kwargs = args, kwargs
        self._process = os.getpid()
        self._opened_in: tuple[SandboxSlot, int] | None = None
        self._given = 0

    def open(self) -> None:
        Recovery(self._route, self._open, self._args).run(None)

    def items(self) -> Generator[Any, Any, Any]:
        try:
            # Until an item has been given out, it can start again elsewhere.
            more, item = Recovery(self._route, self._first, self._args).run(None)
            while more:
                self._given += 1
                try:
                    sent = yield item
                except GeneratorExit:
                    if self._process == os.getpid() and self._route.seat.sandbox:
                        with contextlib.suppress(SandboxError):
                            self._step(CLOSE)
                    raise
                except BaseException as error:
                    more, item = self._step(THROW, error)
                else:
                    more, item = self._step(SEND, sent)
            return item
        finally:
            self._rest()

    def _open(self, seat: SandboxSlot) -> None:
        self._route.attempt(seat, OPEN, self._args, self._kwargs)
        self._opened_in = seat, seat.starts

    def _first(self, seat: SandboxSlot) -> Any:
        if not seat.sandbox or self._opened_in != (seat, seat.starts):
            self._open(seat)
        return self._route.attempt(seat, SEND, (), {})

    def _step(self, action: int, *args: Any) -> Any:
        route = self._route
        if self._process != os.getpid() or not (route.seat.sandbox and route.seat.sandbox.is_open):
            raise SandboxError(f"{route.name(self._args)} cannot go on: its sandbox has ended, or is another process's")
        try:
            return route.attempt(route.seat, action, args, {})
        except Raised as raised:
            error = raised.error
        except Died as death:
            remark = f"it had given {self._given} items, and a stream cannot be resumed"
            incidents = [(death.incident, route.seat.is_fresh)]
            case = Case(route.target(self._args), None, incidents, "iteration", (), [remark], self._held[0])
            stuck = death.incident.cause in ("deadlock", "timeout")
            error = (stuck and death.thread_error) or route.judge.record_bad(case)
        raise error

    def _rest(self) -> None:
        route = self._route
        sandbox = route.seat.sandbox
        if self._process != os.getpid() or not sandbox:
            return
        if sandbox.needs_renewal or route.tokens in _idle:
            route.seat.close()
            return
        _idle[route.tokens] = route
        for tokens in list(_idle)[:-_MAX_IDLE]:
            _idle.pop(tokens, None)


def drop_idle(tokens: tuple[int, ...]) -> None:
    """For a function that holds its dataset, which the route would then keep alive."""
    _idle.pop(tokens, None)


def _forget_in_child() -> None:
    _parents.append(dict(_idle))  # Freeing them would copy their pages.
    _idle.clear()


_parents: list[Any] = []
_atfork.register("streams", after_in_child=_forget_in_child)
