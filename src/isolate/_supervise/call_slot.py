"""A slot whose sandbox serves one call at a time, and is kept in step with the caller's datasets."""

from __future__ import annotations

import functools
import pickle
import sys
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from isolate import _torch_internals
from isolate._errors import SandboxError
from isolate._options import Options
from isolate._process.child import reap_the_dying
from isolate._process.outcomes import Raised, RequestUnreadable, Returned
from isolate._state.carrying import PROVEN
from isolate._state.change_log import ChangeLog, forget_oldest
from isolate._state.contents import CannotTransfer
from isolate._state.handover import before_direct_use
from isolate._state.pickling import TransferPickler
from isolate._state.rng_adapters import global_states
from isolate._state.targets import Target
from isolate._state.tracker import StateTracker
from isolate._supervise import hazards
from isolate._supervise.call_handler import CALL, OPEN, PREPARE, CallHandler, fresh_handler
from isolate._supervise.retry import Attempt
from isolate._supervise.slot import SandboxSlot
from isolate._supervise.subsets import parts_of
from isolate._transport.codec import Encoder, Side, explain

_EVERYTHING = 0  # No target has this token.

_ANSWERS = (Returned, Raised)

Name = Callable[[], str]


class CallSlot(SandboxSlot):
    """A forked slot serves the targets that it was given. A fresh one takes in any."""

    _tracker: StateTracker | None = None

    def __init__(self, options: Options, is_fresh: bool, targets: list[Target]) -> None:
        super().__init__(options, is_fresh)
        #: Held during a call.
        self.busy = threading.Lock()
        #: The global generators when the present sandbox began, for `replay`.
        self.first_random_states: dict[str, bytes] | None = None
        self._targets: dict[int, Target] = {}
        self._has_torch = False
        #: The tokens of the targets that have been called, and the calls that the present sandbox is ready for.
        self._users: set[int] = set()
        self._prepared: set[tuple[int, ...]] = set()
        self._gone: list[int] = []
        self.change_log = ChangeLog()
        self._admit(targets)

    def call(
        self, action: int, tokens: tuple[int, ...], args: Any, kwargs: Any, timeout: float | None, name: Name
    ) -> Returned | Attempt:
        """One attempt. `tokens` name the function, and then its dataset if it is a method."""
        try:
            result = self._try(action, tokens, args, kwargs, timeout, name)
            if type(result) is not RequestUnreadable:
                return result  # type: ignore[return-value]
            # The sandbox cannot be told what the caller now has. A new one has it from the start.
            self.close()
            complaint = f"{name()} was changed in a way that its stream cannot follow"
            if action <= OPEN:
                result = self._try(action, tokens, args, kwargs, timeout, name)
                if not isinstance(result, RequestUnreadable):
                    return result
                self.stop()
                complaint = f"the sandbox cannot load the arguments of {name()}"
            return self._failed(Raised(SandboxError(f"{complaint}: {result.reason}")), None)
        except BaseException:  # A signal handler may raise at any line, and leave a change unsent.
            self.stop()
            raise

    def takes(self, options: Options, is_fresh: bool, targets: list[Target]) -> bool:
        """Whether this slot can serve the targets too."""
        if (options.kind, is_fresh) != (self._options.kind, self.is_fresh):
            return False
        if is_fresh:
            self._admit(targets)
        return all(target.token in self._targets for target in targets)

    def has_users(self) -> bool:
        is_alive = any(target.get() is not None for target in list(self._targets.values()))
        return is_alive and bool(self._users or self.first_random_states is None)

    def calls_served(self) -> int:
        """By the present sandbox, or by the one that has just died."""
        return self._served

    def last_call(self) -> float:
        return self._tracker.last_call() if self._tracker else 0.0

    def self_changing(self, token: int) -> set[str]:
        return self._tracker.self_changing(token) if self._tracker else set()

    def renew(self, token: int) -> None:
        """Has the next call start a new sandbox. Any thread may call this."""
        self._gone.append(_EVERYTHING)
        if token not in self._targets:  # It is a part of the dataset.
            self.change_log.renew(None)

    def forget(self, token: int) -> None:
        """A target is gone. Any thread may call this, at any time."""
        self._gone.append(token)
        self._users.discard(token)
        if not self._users and self.busy.acquire(blocking=False):
            try:
                self.close()
            finally:
                self.busy.release()

    def stop(self, grace: float = 0.0) -> None:
        self._prepared.clear()
        self.change_log.is_open = False
        super().stop(grace)

    def close(self) -> None:
        """Also lets go of the datasets' parts."""
        self.stop()
        reap_the_dying()
        tracker, self._tracker = self._tracker, None
        if tracker:
            try:
                if _EVERYTHING not in self._gone:
                    tracker.check_last_calls()
            finally:
                tracker.graph.release()

    def _admit(self, targets: list[Target]) -> None:
        for target in targets:
            self._targets[target.token] = target
            target.add_slot(self)
            target.add_slot(self.change_log)

    def _try(
        self, action: int, tokens: tuple[int, ...], args: Any, kwargs: Any, timeout: float | None, name: Name
    ) -> Returned | Attempt | RequestUnreadable:
        sandbox, is_new = self.sandbox, False
        if action == OPEN:
            self.change_log.begin_pass()
        is_ready = sandbox and sandbox.is_open and tokens in self._prepared
        if not is_ready or self._gone or ("torch" in sys.modules) != self._has_torch:
            self._catch_up(may_restart=action <= OPEN)
            is_new = not self.is_running
            if failed := self._prepare(tokens, name):
                return failed
        sandbox, tracker = self.sandbox, self._tracker
        assert sandbox and tracker
        view = changes = None
        try:
            try:
                begun = tracker.begin(tokens, args[0] if args else None, is_new)
            except CannotTransfer as error:
                return RequestUnreadable(str(error))
            try:
                sandbox.stage((action, tokens, args, kwargs, tracker.updates))
            except Exception as error:
                return self._failed(_not_sent(error, args, kwargs, sandbox.side, name()), None)
            tracker.updates = []
            outcome = sandbox.exchange(timeout, name)
            if not isinstance(outcome, _ANSWERS):
                if isinstance(outcome, RequestUnreadable):
                    return outcome
                return self._failed(outcome, None, f"the result of {name()}")
            view, changes = begun, outcome.changes
        finally:
            tracker.end(view, changes)
        self._served += 1
        if tracker.may_owe_warnings and (action != OPEN or isinstance(outcome, Returned)):
            tracker.warn_of_resets(begun)
        if changes:
            hazards.warn_of_copied_generators(tracker.graph, changes)
            if PROVEN in changes and self._targets[tokens[0]].get().is_of_proxy:
                before_direct_use(parts_of(self._targets[tokens[-1]].get()), self.change_log, tokens[-1])
        if action == CALL and sandbox.needs_renewal:
            self.stop()
        return outcome if isinstance(outcome, Returned) else self._failed(outcome, None)

    def _catch_up(self, may_restart: bool) -> None:
        """Acts on what `renew` and `forget` have left."""
        if may_restart and _EVERYTHING in self._gone:
            self.close()
        while self._gone:
            token = self._gone.pop()
            self._targets.pop(token, None)
            self._prepared = {prepared for prepared in self._prepared if token not in prepared}
            if self._tracker:
                self._tracker.forget(token)
        if ("torch" in sys.modules) != self._has_torch and may_restart:
            self.close()  # There is one more generator to keep in step.
            self._has_torch = "torch" in sys.modules

    def _prepare(self, tokens: tuple[int, ...], name: Name) -> Attempt | RequestUnreadable | None:
        """Starts a sandbox if there is none, brings the targets into it, and runs setup=, with no time limit."""
        options = self._options
        self._users.add(tokens[-1])
        try:
            if not self.is_running:
                self.stop()
                self.change_log.settle_all()
                forget_oldest()
                (self._start_fresh if self.is_fresh else self._fork)()
                self.change_log.is_open = True
                self.first_random_states = global_states()
            if tokens in self._prepared:
                return None
            for token in reversed(tokens) if self.is_fresh else ():
                self._transfer(token, is_dataset=token != tokens[0])
        except SandboxError as error:
            self.close()
            return self._failed(Raised(error.with_traceback(None)), "start")
        assert self.sandbox and self._tracker
        if not (self.is_fresh or options.setup):
            hazards.warn_of_shared_handles(self._tracker.graph, tokens[1:])
        if self.is_fresh or options.setup or options.max_memory:
            info = _torch_internals.worker_info()
            worker = info and (info.id, info.num_workers, info.seed)
            try:
                self.sandbox.stage((PREPARE, tokens, (worker,), {}, self._tracker.updates))
            except Exception as error:
                return self._failed(_not_sent(error, (), {}, self.sandbox.side, name()), "start")
            self._tracker.updates = []
            outcome = self.sandbox.exchange(None, name)
            if isinstance(outcome, RequestUnreadable):
                return outcome
            if not isinstance(outcome, Returned):
                return self._failed(outcome, "setup" if options.setup and not self.is_fresh else "start")
        self._prepared.add(tokens)
        return None

    def _fork(self) -> None:
        if self._tracker is None:
            self._tracker = self._new_tracker(Side(is_caller=True, forked=True))
            self._tracker.add(list(self._targets))
        graph = self._tracker.graph
        roots = {token: target.get() for token, target in self._targets.items()}
        self._tracker.before_fork()
        hazards.flush(files := hazards.writable_files(graph))
        self._start(lambda: CallHandler(graph, roots, files))

    def _start_fresh(self) -> None:
        self.close()
        self._tracker = self._new_tracker(self._start(functools.partial(fresh_handler, self._has_torch)).side)
        self._tracker.send_settings()

    def _new_tracker(self, side: Side) -> StateTracker:
        targets = self._targets  # The tracker must not refer to the slot, which stops its sandbox when it is freed.

        def find(token: int) -> Any:
            return targets[token].get() if token in targets else None

        return StateTracker(
            self.change_log, find, lambda deltas, known: TransferPickler(side, known).dumps(deltas, "a change")
        )

    def _transfer(self, token: int, is_dataset: bool) -> None:
        assert self._tracker
        root = self._targets[token].get()
        name, dataset = (type(root).__name__, root) if is_dataset else (root.name, None)
        self._tracker.adopt(token, lambda nodes, known: self._pack(root, name, nodes, known, dataset))


def _not_sent(error: Exception, args: Any, kwargs: Any, side: Side, name: str) -> Raised:
    if isinstance(error, MemoryError | OSError):
        return Raised(SandboxError(f"there is no room to send the arguments of {name}: {error}"))
    reason = explain(SimpleNamespace(args=args, kwargs=kwargs), "", error, Encoder(side).encode).removeprefix(".")
    return Raised(pickle.PicklingError(f"{name} cannot be called in its sandbox: {reason}"))
