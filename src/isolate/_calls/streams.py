"""Generators and iterators that run in a sandbox of their own.

An item is made only when it is asked for, so random draws and changes to the dataset interleave as without isolate.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Generator
from typing import Any

from isolate import _atfork
from isolate._calls.bound_call import BoundCall
from isolate._errors import SandboxError
from isolate._options import Options
from isolate._process.outcomes import Returned
from isolate._state.targets import Target
from isolate._supervise.call_handler import CLOSE, OPEN, SEND, THROW
from isolate._supervise.retry import Attempt

#: Calls whose stream has ended, by tokens. The next epoch takes one, and with it the dataset as that one left it.
_idle: dict[tuple[int, ...], BoundCall] = {}
_MAX_IDLE = 8


class Stream:
    """One pass over what a sandboxed function gives."""

    def __init__(self, options: Options, targets: list[Target], args: Any, kwargs: Any) -> None:
        tokens = tuple(target.token for target in targets)
        idle = _idle.pop(tokens, None)
        self._call = idle or BoundCall(options, targets, is_private=True)
        self._held = [target.get() for target in targets]
        self._args, self._kwargs = args, kwargs
        self._process = os.getpid()
        self._is_open = False
        self._given = 0

    def open(self) -> None:
        self._persist(self._try_open)

    def items(self) -> Generator[Any, Any, Any]:
        try:
            more, item = self._persist(self._try_first)
            while more:
                self._given += 1
                try:
                    sent = yield item
                except GeneratorExit:
                    if self._is_running():
                        with contextlib.suppress(SandboxError):
                            self._step(CLOSE)
                    raise
                except BaseException as error:
                    more, item = self._step(THROW, error)
                else:
                    more, item = self._step(SEND, sent)
            return item
        finally:
            if self._is_running():
                _keep_for_next_pass(self._call)

    def _try_open(self) -> Returned | Attempt:
        result = self._call.try_once(OPEN, self._args, self._kwargs)
        self._is_open = isinstance(result, Returned)
        return result

    def _try_first(self) -> Returned | Attempt:
        if not (self._is_open and self._call.is_running) and isinstance(failed := self._try_open(), Attempt):
            return failed
        return self._call.try_once(SEND, (), {})

    def _step(self, action: int, *args: Any) -> Any:
        if not self._is_running():
            name = self._call.name(self._args)
            raise SandboxError(f"{name} cannot go on: its sandbox has ended, or is another process's")
        result = self._call.try_once(action, args, {})
        if isinstance(result, Returned):
            return result.value
        return self._persist(
            self._try_first, result, f"it had given {self._given} items, and a stream cannot be resumed"
        )

    def _persist(self, attempt: Callable[[], Any], failed: Attempt | None = None, why_not: str | None = None) -> Any:
        call = self._call
        return call.persist(attempt, lambda: call.case(self._args, {})._replace(stage="iteration"), failed, why_not)

    def _is_running(self) -> bool:
        return self._call.is_running and self._process == os.getpid()


def _keep_for_next_pass(call: BoundCall) -> None:
    if call.is_due_for_renewal or call.tokens in _idle:
        call.close()
        return
    _idle[call.tokens] = call
    for tokens in list(_idle)[:-_MAX_IDLE]:
        _idle.pop(tokens, None)


def _forget_in_child() -> None:
    _parents.append(dict(_idle))  # Freeing them would copy their pages.
    _idle.clear()


_parents: list[Any] = []
_atfork.register("streams", after_in_child=_forget_in_child)
