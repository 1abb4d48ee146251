"""Generators and iterators that run in a sandbox of their own.

An item is made only when it is asked for, so random draws and changes to the dataset interleave as without isolate.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import sys
import threading
from collections.abc import Generator, Iterator
from typing import Any

from isolate import _atfork
from isolate._calls.bound_call import BoundCall
from isolate._errors import SandboxError
from isolate._options import Options
from isolate._process.outcomes import Returned
from isolate._state.targets import Target
from isolate._supervise.bad_samples import Case
from isolate._supervise.call_handler import CLOSE, RECORDED, SEND, STREAM_STATE, THROW
from isolate._supervise.journal import Journal
from isolate._supervise.recorder import has_method
from isolate._supervise.request import FirstItem
from isolate._supervise.retry import Attempt

#: The latest pass, by tokens. The next takes over its sandbox, and with it the dataset as that pass left it.
_latest: dict[tuple[int, ...], Stream] = {}
_MAX_IDLE = 8


class Stream:
    """One pass over what a sandboxed function gives. If its sandbox dies, a new one takes it up where it was."""

    def __init__(self, options: Options, targets: list[Target], args: Any, kwargs: Any) -> None:
        self._options, self._targets = options, targets
        self._args, self._kwargs = args, kwargs
        self._call = BoundCall(options, targets, is_private=True)
        self._dataset = targets[1].get if len(targets) == 2 else lambda: None
        self._process = os.getpid()
        #: Another thread may ask for the state. The state between two items is all that there is to give.
        self._lock = threading.RLock()
        self._journal: Journal | None = None
        self._is_open = self._is_busy = self._has_ended = self._may_serve_again = False
        #: The state methods that the iterator has.
        self._iterator_methods: list[str] = []
        #: Whether the dataset has a state_dict() that this pass answers for, which it may have to long after its end.
        self._has_state = False
        #: The caller has loaded a state since the pass ended, so a new sandbox has no need to resume the pass.
        self._is_superseded = False

    def iterator(self, is_lazy: bool) -> Iterator[Any]:
        held = [target.get() for target in self._targets]
        if not is_lazy:
            self._request(None)
        return StatefulIterator(self, held) if self._iterator_methods else self._items(held)

    def call_state_method(self, name: str, args: Any, kwargs: Any, of_iterator: bool = False) -> Any:
        arguments = self._call.pickled((args, kwargs))
        with self._lock:
            value = self._request(STREAM_STATE, name, arguments, of_iterator)
            if name == "load_state_dict" and self._journal:
                self._journal.add_load((arguments, of_iterator))
        return value

    def load_state_dict(self, args: Any, kwargs: Any) -> None:
        """For a state that the caller's dataset has loaded, and that a new sandbox would inherit from there."""
        self._is_superseded = self._has_ended
        if not self._has_ended:
            self.call_state_method("load_state_dict", args, kwargs)
        elif self._is_running():
            arguments = "load_state_dict", self._call.pickled((args, kwargs))
            if not (self._may_serve_again and type(self._call.try_once(STREAM_STATE, arguments, {})) is Returned):
                self._call.close()

    def forget(self, token: int) -> None:
        """The dataset is gone, and the journal has some of its attributes."""
        _latest.pop(self._call.tokens, None)

    def renew(self, token: int) -> None:
        """The sandbox's slot attends to that."""

    def _items(self, held: list[Any]) -> Generator[Any, Any, Any]:
        """`held` keeps the function and the dataset alive."""
        try:
            more, item = self._step(SEND)
            while more:
                try:
                    sent = yield item
                except GeneratorExit:
                    if self._is_running():
                        with contextlib.suppress(SandboxError):
                            self._request(CLOSE)
                    raise
                except BaseException as error:
                    more, item = self._step(THROW, error)
                else:
                    more, item = self._step(SEND, sent)
            return item
        finally:
            self._has_ended = True
            if not (self._has_state or self._iterator_methods):
                self._args, self._kwargs, self._journal = (), {}, None
                if self._is_running() and self._call.is_due_for_renewal:
                    self._call.close()

    def _step(self, action: int, value: Any = None) -> tuple[bool, Any]:
        with self._lock:
            more, item, records = self._request(action, value)
            assert self._journal
            self._journal.add(records)
            if value is not None:
                self._journal.give_up("a value or an exception has been sent into it")
        return more, item

    def _request(self, action: int | None, *args: Any) -> Any:
        """With no action, it only opens the stream."""
        call = self._call
        if self._process != os.getpid():
            raise SandboxError(f"{call.name(self._args)} cannot go on: its sandbox is another process's")
        with self._lock:
            if self._is_busy:
                raise SandboxError(f"{call.name(self._args)} cannot be used in the middle of an item")
            self._is_busy = True
            try:
                if self._journal is None:
                    self._begin()
                result = self._try(action, args)
                return result.value if isinstance(result, Returned) else self._persist(result, action, args)
            finally:
                self._is_busy = False

    def _begin(self) -> None:
        self._journal = Journal(1, bool(self._options.retries), self._dataset)
        last = _latest.pop(self._call.tokens, None)
        if last and last._has_ended and last._may_serve_again and not last._call.is_due_for_renewal:
            self._call, last._call = last._call, self._call
        _latest[self._call.tokens] = self
        self._targets[-1].add_slot(self)
        for tokens, stream in list(_latest.items())[:-_MAX_IDLE]:
            if not stream._has_state or stream._call.is_orphaned:
                _latest.pop(tokens, None)

    def _persist(self, failed: Attempt | None, action: int | None, args: tuple[Any, ...]) -> Any:
        call, journal = self._call, self._journal
        assert journal

        def attempt() -> Returned | Attempt | None:
            # A new sandbox has served only what it must to get here, so another would run out of memory just the same.
            result = self._try(action, args)
            return result._replace(was_alone=True) if isinstance(result, Attempt) else result

        def describe() -> Case:
            given = f"it had given {journal.steps} item{'s' * (journal.steps != 1)}"
            return call.case(self._args, {})._replace(stage="iteration", remarks=[given] * bool(journal.steps))

        if failed is None:
            raise SandboxError(f"{call.name(self._args)} has lost its sandbox, and {journal.why_not_resumable()}")
        return call.persist(attempt, describe, failed, journal.why_not_resumable)

    def _try(self, action: int | None, args: tuple[Any, ...]) -> Returned | Attempt | None:
        """None if the stream has no sandbox, and cannot be resumed in one."""
        if not (self._is_open and self._call.is_running) and type(opened := self._open()) is not Returned:
            return opened
        if action is None:
            return Returned(None)
        if action == SEND and self._journal and not self._journal.steps:
            first = FirstItem(self._args, {**self._kwargs, RECORDED: self._journal.replay()}, operator.itemgetter(0))
            return self._call.try_once(action, args, {}, may_try=first)
        return self._call.try_once(action, args, {})

    def _open(self) -> Returned | Attempt | None:
        call, journal, timeout = self._call, self._journal, self._options.timeout
        assert journal
        self._is_open = self._may_serve_again = False
        while not journal.why_not_resumable():
            replay = journal.replay()
            timeout_for_all = timeout and timeout * (1 + len(replay.digests if replay else ()))
            result = call.try_open(self._args, {**self._kwargs, RECORDED: replay}, timeout_for_all, bool(replay))
            if isinstance(result, Returned):
                self._iterator_methods, has_loaded, records = result.value
                self._is_open, self._may_serve_again = True, not has_loaded
                self._has_state = self._targets[0].get().name == "__iter__" and has_method(
                    self._dataset(), "state_dict"
                )
                journal.add(records)
            if isinstance(result, Returned) or not journal.rules_out(result):
                return result
            call.close()
        return None

    def _is_running(self, is_finalizing: Any = sys.is_finalizing) -> bool:
        """Once Python is finalizing, a sandbox is left to the kernel. The globals may be gone by then."""
        return not is_finalizing() and self._is_open and self._call.is_running and self._process == os.getpid()


class StatefulIterator:
    """Stands for an iterator that has state_dict() or load_state_dict(), and has just those that it has."""

    def __init__(self, stream: Stream, held: list[Any]) -> None:
        self._stream, self._held = stream, held
        self._items = stream._items(held)
        vars(self).update({name: functools.partial(_call_iterator, stream, name) for name in stream._iterator_methods})

    def __iter__(self) -> StatefulIterator:
        return self

    def __next__(self) -> Any:
        if self._stream._has_ended:  # It may have been given an earlier state.
            self._stream._has_ended, self._items = False, self._stream._items(self._held)
        return next(self._items)

    def close(self) -> None:
        self._items.close()


def _call_iterator(stream: Stream, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return stream.call_state_method(name, args, kwargs, of_iterator=True)


def latest_pass(dataset: Target) -> Stream | None:
    """The pass whose sandbox has the dataset's state, if the caller's dataset does not."""
    for tokens, stream in reversed(list(_latest.items())):
        if tokens[-1] == dataset.token and stream._has_state:
            return None if stream._is_superseded and not stream._is_running() else stream
    return None


def _forget_in_child() -> None:
    _parents.append(dict(_latest))  # Freeing them would copy their pages.
    _latest.clear()


_parents: list[Any] = []
_atfork.register("streams", after_in_child=_forget_in_child)
