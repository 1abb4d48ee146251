"""One function of one dataset, as one thread calls it: the first attempt, and the further ones if that fails."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

from isolate._calls.datasets import is_dataset, is_sandboxed, selects_many
from isolate._options import Options
from isolate._process.outcomes import Raised, Returned
from isolate._process.watchdog import TICK
from isolate._state.rng_adapters import global_states
from isolate._state.targets import Target
from isolate._state.tracker import is_only_thread
from isolate._supervise.bad_samples import Bad, BadSamples, Case
from isolate._supervise.call_handler import CALL, ONCE, OPEN, STATE, Selection
from isolate._supervise.call_slot import CallSlot
from isolate._supervise.naming import call_label, index_among
from isolate._supervise.recipe import Moment
from isolate._supervise.recovery import Recovery, Split
from isolate._supervise.request import FirstItem, Request, Series
from isolate._supervise.retry import Attempt
from isolate._supervise.run_log import join_trainer, warn_once
from isolate._supervise.start_method import StartMethod
from isolate._supervise.thread_slots import this_thread
from isolate._supervise.trials import Trials
from isolate._transport.codec import Encoder, Side

#: A report lists this many of the indices that were served before its failure.
HISTORY = 1024


class BoundCall:
    """`targets` are the function, a `Sandboxed`, and then its dataset if it is a method.

    It shares a sandbox with the thread's other calls, unless it `is_private`.
    """

    def __init__(
        self, options: Options, targets: list[Target], is_private: bool = False, start_method: StartMethod | None = None
    ) -> None:
        join_trainer()
        self.tokens = tuple(target.token for target in targets)
        self.identities = tuple(id(target.get()) for target in targets)
        self.bad_samples = BadSamples(options, targets[-1], is_dataset=len(targets) == 2)
        self.start_method = start_method or StartMethod(options, [self.bad_samples.family])
        #: The latest indices that were served, or for `__getitems__` the latest batches.
        self.history: collections.deque[Any] = collections.deque(maxlen=HISTORY)
        self._options = options
        self._targets = targets
        self._method: str = targets[0].get().name
        self._is_indexed = len(targets) == 2 and self._method == "__getitem__"
        self.may_know = self._is_indexed and (options.on_crash != "raise" or options.avoid is not None)
        self._is_private = is_private
        self._slot: CallSlot | None = None
        self._renewed_with: Sequence[Target] = ()
        self._trials = Trials(options, self.start_method)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the result, or Bad. Raises the code's own exception, or SandboxError."""
        if self.may_know and args and (known := self.bad_samples.known(args[0])):
            return Bad(known)
        return self.finish(self.try_once(CALL, args, kwargs), args, kwargs)

    def finish(self, result: Returned | Attempt, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As `call`, from its first attempt on."""
        value = result.value if type(result) is Returned else self.call_again(result, args, kwargs)
        if self._is_indexed and args and type(value) is not Bad:
            if type(args[0]) is not int and selects_many(args[0]):
                value = self._selected(value, args, kwargs)
            self.history.append(args[0])
        return value

    def call_again(self, failed: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As `call`, after a first Attempt. That may have been made elsewhere, as by a loader's worker."""
        describe = functools.partial(self.case, args, kwargs, failed.recent)
        value = self.persist(lambda: self.try_once(CALL, args, kwargs), describe, failed)
        return self._selected(value, args, kwargs) if value is Selection else value

    def call_batch(self, indices: Any) -> Any:
        """Calls `__getitems__`. Returns Split if the sandbox dies among the samples, or one raises what is caught."""

        def attempt() -> Returned | Attempt:
            result = self._try_batch(indices, {ONCE: True} if self._options.catch else {})
            return result._replace(position=-1) if isinstance(result, Attempt) and not result.stage else result

        def describe() -> Case:
            case = self.case((indices,), {})
            recent = [index for batch in case.recent for index in batch][-HISTORY:]
            return case._replace(target=type(self.bad_samples.dataset).__name__, index=list(indices), recent=recent)

        if type(batch := self.persist(attempt, describe)) is not Split:
            self.history.append(indices)
        return batch

    def call_passed_batch(self, indices: Any, kwargs: dict[str, Any]) -> Any:
        """Loads samples together that have each passed alone. If that keeps dying, no sample is to blame."""

        def describe() -> Case:
            name, remark = type(self.bad_samples.dataset).__name__, f"each of the samples {indices!r:.200} loads alone"
            case = self.case((indices,), kwargs)
            return case._replace(target=name, index=None, stage="__getitems__", recent=(), remarks=[remark])

        return self.persist(lambda: self._try_batch(indices, kwargs), describe)

    def call_state_method(self, name: str, args: Any, kwargs: Any) -> Any:
        """Of the dataset, in the sandbox that serves its samples."""

        def describe() -> Case:
            return Case(type(self.bad_samples.dataset).__name__, stage=name)

        return self.persist(lambda: self.try_once(STATE, (name, self.pickled((args, kwargs))), {}), describe)

    def try_open(self, args: tuple[Any, ...], kwargs: Any, timeout: Any, resumes: bool) -> Returned | Attempt:
        """Begins a pass over a stream, or takes one up from the dataset as it was at the start of that pass."""
        if resumes and self._slot:
            self._slot.stop()
            self._slot.change_log.rewind()
        return self.try_once(OPEN, args, kwargs, timeout, may_try=not resumes)

    def pickled(self, value: Any) -> bytes:
        """For an argument that the sandbox may write to. Arrays that are sent as they are arrive read-only."""
        return Encoder(Side(is_caller=True, forked=not self.start_method.is_fresh)).encode(value)

    def indexes(self, dataset: Target) -> bool:
        return self.tokens[1:] == (dataset.token,) and self._method in ("__getitem__", "__getitems__")

    def persist(
        self,
        attempt: Callable[[], Returned | Attempt | None],
        describe: Callable[[], Case],
        failed: Attempt | None = None,
        why_not_resumable: Callable[[], str | None] | None = None,
    ) -> Any:
        """Makes attempts for as long as the RetryPolicy says. Returns the result, Bad or Split, or raises.

        An attempt returns None if it has found that its stream cannot be resumed.
        """
        result = failed or attempt()
        if isinstance(result, Returned):
            return result.value
        recovery = Recovery(
            self._options, self.start_method, self.bad_samples, describe, is_stream=bool(why_not_resumable)
        )
        try:
            while not isinstance(result, Returned):
                reason = why_not_resumable() if why_not_resumable else None
                ending = recovery.after_failure(result, reason) if result else recovery.give_up(reason)
                if isinstance(ending, Raised):
                    raise ending.take()
                if ending:
                    return ending
                result = attempt()
            recovery.after_success(self.start_method.is_fresh, self.losses)
            return result.value
        finally:
            recovery.end_trial()
            if self._slot and self._slot.is_fresh and not self.start_method.is_fresh:
                self._slot.close()

    def try_call(self, *args: Any) -> Returned | Attempt:
        """One attempt, for the commands. Nothing is retried or recorded."""
        return self.try_once(CALL, args, {})

    def try_once(
        self,
        action: int,
        args: tuple[Any, ...],
        kwargs: Any,
        timeout: Any = None,
        may_try: bool | FirstItem = False,
        series: Series | None = None,
    ) -> Returned | Attempt:
        slot = self._slot
        if slot is None or slot.sandbox is None or slot.is_fresh is not self.start_method.is_fresh:
            slot = self._slot = self._choose_slot()
        if not slot.busy.acquire(False):  # A signal handler or a finaliser has called while this thread waits.
            slot = CallSlot(self._options, slot.is_fresh, self._targets)
            slot.busy.acquire()
        timeout, may_try = timeout or self._options.timeout, may_try or action == CALL
        try:
            fields = action, self.tokens, args, kwargs, timeout, self.name, self._trials, may_try, series
            return slot.call(tuple.__new__(Request, fields))  # without the frame of its constructor
        finally:
            if slot.successor:
                self._slot, slot.successor = slot.successor, None
                self._enlist(self._slot)
            slot.busy.release()

    def request_for(self, index: Any) -> Request:
        return Request(CALL, self.tokens, (index,), {}, self._options.timeout, self.name, self._trials, True)

    def can_follow(self, first: BoundCall) -> bool:
        """Whether its calls can go in a series that begins with one of `first`."""
        slot, timeout = self._slot, self._options.timeout
        if not (slot and slot is first._slot and self.is_running and slot.is_warm_for(self.tokens)):
            return False
        # The caller sees how far a series has come only at each tick.
        return self._trials.has_passed and (self is first or is_only_thread()) and not (timeout and timeout < 2 * TICK)

    def count_unknown(self, indices: list[Any]) -> int:
        """How many of them come before the first sample that is known to be bad."""
        known = self.bad_samples.known
        may_know = self.may_know and self.bad_samples.may_know_any(indices)
        return (
            next((at for at, index in enumerate(indices) if known(index)), len(indices)) if may_know else len(indices)
        )

    @property
    def is_running(self) -> bool:
        """Whether the next attempt goes to the sandbox that the last one went to."""
        slot = self._slot
        return slot is not None and slot.is_running and slot.is_fresh is self.start_method.is_fresh

    @property
    def is_due_for_renewal(self) -> bool:
        return bool(self._slot and self._slot.sandbox and self._slot.sandbox.needs_renewal)

    @property
    def is_orphaned(self) -> bool:
        """Whether its function or its dataset is gone."""
        return any(target.get() is None for target in self._targets)

    @property
    def losses(self) -> set[str]:
        return self._slot.losses if self._slot else set()

    def renew_with(self, parts: Sequence[Target]) -> None:
        """Has `refresh(part)` renew the private sandbox too."""
        self._renewed_with = parts

    def close(self) -> None:
        if self._slot:
            self._slot.close()

    def name(self, args: tuple[Any, ...]) -> str:
        """Of a call with these arguments."""
        return self._named(args).label

    def case(self, args: tuple[Any, ...], kwargs: dict[str, Any], recent: Sequence[Any] = ()) -> Case:
        """For the report on a call that has just failed. `recent` is what another process had served before it."""
        slot = self._slot
        if not recent and slot and (served := slot.calls_served()):
            recent = list(self.history)[-served:]
        first_states = slot.first_random_states if slot and recent else None
        return self._named(args)._replace(
            recent=recent,
            function=self._targets[0].get(),
            moment=Moment((args, kwargs), global_states(), first_states, self.start_method.is_fresh),
            self_changing=slot.self_changing(self.tokens[-1]) if slot else (),
        )

    def _selected(self, value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of a slice. One that has given a view of the dataset in the sandbox is repeated here."""
        method, dataset = (target.get() for target in self._targets)
        selected = method.function(dataset, *args, **kwargs) if value is Selection else value
        if not method.is_of_proxy and is_dataset(selected, dataset) and not is_sandboxed(selected):
            names = type(dataset).__name__, type(selected).__name__
            warn_once(
                ("slice without sandbox", *names),
                "a slice of a sandboxed {} is a plain {}, whose samples may be loaded with no sandbox. "
                "Pass the slice to isolate.sandboxed.".format(*names),
            )
        return selected

    def _try_batch(self, indices: Any, kwargs: dict[str, Any]) -> Returned | Attempt:
        return self.try_once(CALL, (indices,), kwargs, self._options.timeout and self._options.timeout * len(indices))

    def _named(self, args: tuple[Any, ...]) -> Case:
        dataset = self.bad_samples.dataset
        if self._is_indexed:
            return Case(type(dataset).__name__, args[0] if args else None)
        return Case(call_label(dataset, self._method, args), index_among(args))

    def _choose_slot(self) -> CallSlot:
        is_fresh = self.start_method.is_fresh
        if not self._is_private:
            return this_thread.slots.slot_for(self._options, is_fresh, self._targets)
        if self._slot and self._slot.is_fresh is is_fresh:
            return self._slot
        self._enlist(slot := CallSlot(self._options, is_fresh, self._targets))
        return slot

    def _enlist(self, slot: CallSlot) -> None:
        if not self._is_private:
            this_thread.slots.add(slot)
        for part in self._renewed_with:
            part.add_slot(slot)
