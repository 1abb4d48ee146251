"""One function of one dataset, called from one thread, and what follows when a sample is bad."""

from __future__ import annotations

import collections
import reprlib
from collections.abc import Callable, Iterable
from typing import Any

from isolate._diagnosis.failure import Failure
from isolate._diagnosis.text import plain, safe_repr
from isolate._errors import SandboxError, error_for
from isolate._options import Options
from isolate._process.sandbox import Died
from isolate._state.targets import Target
from isolate._supervise import thread_slots
from isolate._supervise.bad_samples import Bad, BadSamples
from isolate._supervise.call_handler import CALL
from isolate._supervise.fingerprint import index_key
from isolate._supervise.recovery import LostBatch, Recovery
from isolate._supervise.retry import is_fork_error
from isolate._supervise.run_log import join_trainer, run_log
from isolate._supervise.slot import Raised, SandboxSlot

#: Stand-ins that are tried for one bad sample.
MAX_REPLACEMENTS = 32
_HISTORY = 1024
_NO_KEYWORDS: dict[str, Any] = {}


class BoundCall:
    """`residents` are the function, a `Sandboxed`, and then its dataset if it is a method."""

    def __init__(self, options: Options, residents: list[Target], alone: bool = False) -> None:
        join_trainer()
        function = residents[0].get()
        self.options = options
        self.residents = residents
        self.tokens = tuple(target.token for target in residents)
        self.judge = BadSamples(options, residents[-1], is_dataset=len(residents) == 2)
        #: The latest indices that were served.
        self.history: collections.deque[Any] = collections.deque(maxlen=_HISTORY)
        self._method: str = function.name
        self.is_indexed = len(residents) == 2 and self._method == "__getitem__"
        self._screens = self.is_indexed and (options.on_crash != "raise" or options.avoid is not None)
        self._alone = alone
        self._args: tuple[Any, ...] = ()
        needed_fresh = options.start == "auto" and run_log().knows("fresh", self.judge.family)
        self.seat = self.seat_for(options.starts_fresh or needed_fresh)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the result. Raises Bad, the code's own exception, or SandboxError."""
        if self._screens and args and (known := self.judge.known_bad(args[0], self.options.on_crash != "raise")):
            raise Bad(known)
        try:
            result = self.attempt(self.seat, CALL, args, kwargs)
        except (Died, Raised, SandboxError) as mishap:
            mishaps = [mishap.with_traceback(None)]
        else:
            if self.is_indexed and args:
                self.history.append(args[0])
            return result
        # Outside the handler, so that the user's exception does not get ours as its context.
        return Recovery(self, lambda seat: self.attempt(seat, CALL, args, kwargs), args, kwargs).run(mishaps.pop())

    def try_once(self, args: tuple[Any, ...], timeout: float | None) -> Any:
        """Loads a batch. If the sandbox fails, it blames nothing, and returns a LostBatch or NotImplemented."""
        try:
            samples = self.attempt(self.seat, CALL, args, _NO_KEYWORDS, timeout)
        except Died as death:
            lost = LostBatch(self, args[0], death)
            if not self.seat.is_fresh and run_log().knows("fresh", self.judge.family):
                self.seat = self.seat_for(True)
            return lost
        except Raised as raised:
            error = raised.error
        else:
            self.history.append(args[0])
            return samples
        if is_fork_error(error):
            return NotImplemented
        raise error

    def insist(self, args: tuple[Any, ...], timeout: float | None) -> Any:
        """Loads a batch whose samples have each passed alone. If that fails, `on_crash` has no sample to act on."""
        try:
            return Recovery(self, lambda seat: self.attempt(seat, CALL, args, _NO_KEYWORDS, timeout), args).run(None)
        except Bad as bad:
            raise error_for(bad.failure) from None

    def go_on(self, failure: Failure, stand_ins: Callable[[], Iterable[Any]]) -> Any:
        """Applies `on_crash`, other than "drop"."""
        policy = self.options.on_crash
        if callable(policy):
            return policy(failure)
        if policy == "raise":
            raise error_for(failure)
        tried = {index_key(failure.index)}
        for index in stand_ins():
            if index_key(index) in tried or self.judge.known_bad(index, goes_on=True):
                continue
            tried.add(index_key(index))
            try:
                return self.call((index,), _NO_KEYWORDS)
            except Bad:
                if len(tried) > MAX_REPLACEMENTS:
                    break
        raise self.judge.too_many(f"no good sample was found to replace {failure.label}")

    def name(self, args: tuple[Any, ...] | None = None) -> str:
        """Of a call with these arguments, or of the one under way."""
        args = self._args if args is None else args
        return Failure(cause="exit", target=self.target(args), index=self.index(args)).label

    def target(self, args: tuple[Any, ...]) -> str:
        dataset = self.judge.dataset
        if self.is_indexed:
            return type(dataset).__name__
        shown = ", ".join(_brief(argument) for argument in args[:4]) + ", ..." * (len(args) > 4)
        return f"{'' if dataset is None else f'{type(dataset).__name__}.'}{self._method}({shown})"

    def index(self, args: tuple[Any, ...]) -> Any:
        return args[0] if args and (self.is_indexed or isinstance(args[0], int | str)) else None

    def seat_for(self, is_fresh: bool) -> SandboxSlot:
        if self._alone:
            return SandboxSlot(self.options, is_fresh, self.residents)
        return thread_slots.seat_for(self.options, is_fresh, self.residents)

    def attempt(self, seat: SandboxSlot, action: int, args: tuple[Any, ...], kwargs: Any, timeout: Any = None) -> Any:
        if not seat.busy.acquire(False):  # A signal handler or a finaliser has called while this thread waits.
            seat = SandboxSlot(self.options, seat.is_fresh, self.residents)
            seat.busy.acquire()
        try:
            if seat.sandbox is None and not self._alone:
                thread_slots.make_room(seat)
            self._args = args
            return seat.call(action, self.tokens, args, kwargs, timeout or self.options.timeout, self.name)
        finally:
            self._args = ()
            seat.busy.release()


def _brief(argument: Any) -> str:
    if hasattr(argument, "shape") and hasattr(argument, "dtype") and len(argument.shape):
        return f"<{type(argument).__name__} {'x'.join(map(str, argument.shape))}>"
    return plain(safe_repr(argument) if isinstance(argument, str) else reprlib.repr(argument), 80)
