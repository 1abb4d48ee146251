"""A slot whose sandbox serves one call at a time, and is kept in step with the caller's datasets."""

from __future__ import annotations

import functools
import os
import pickle
import sys
import threading
from types import SimpleNamespace
from typing import Any

from isolate import _torch_internals
from isolate._errors import SandboxError
from isolate._options import Options
from isolate._process.child import reap_the_dying
from isolate._process.outcomes import Died, Logged, Outcome, Raised, RequestUnreadable, Returned, Stalled
from isolate._state.carrying import PROVEN
from isolate._state.change_log import ChangeLog, forget_oldest
from isolate._state.contents import CannotTransfer
from isolate._state.handover import before_direct_use
from isolate._state.nodes import same_size
from isolate._state.pickling import TransferPickler
from isolate._state.rng_adapters import global_states
from isolate._state.targets import Target
from isolate._state.tracker import StateTracker, View
from isolate._supervise import hazards, restarts
from isolate._supervise.call_handler import CALL, OPEN, PREPARE, SEND, SERIES, CallHandler, fresh_handler
from isolate._supervise.quick_call import QuickCall
from isolate._supervise.request import FirstItem, Request, Series
from isolate._supervise.retry import Attempt
from isolate._supervise.slot import SandboxSlot, Suspicion
from isolate._supervise.spares import Spares
from isolate._supervise.start_method import StartMethod
from isolate._supervise.subsets import parts_of
from isolate._supervise.trials import Trials
from isolate._transport.codec import Encoder, Side, explain

_EVERYTHING = 0  # No target has this token.

_ANSWERS = (Returned, Raised)


class CallSlot(SandboxSlot):
    """A forked slot serves the targets that it was given. A fresh one takes in any."""

    #: The fresh slot that has done the latest call better, and takes this one's place.
    successor: CallSlot | None = None
    _tracker: StateTracker | None = None
    _takes_turns = True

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
        #: The answers that have come during a trial. The caller takes on their changes only if that passes.
        self._held: list[tuple[Request, View, Returned | Raised]] = []
        #: What a stalled sandbox has sent after all.
        self._late: list[Outcome] = []
        self._quick: dict[tuple[int, ...], QuickCall] = {}
        self._spares = Spares(options.launch)
        self.change_log = ChangeLog()
        self._admit(targets)

    def call(self, request: Request) -> Returned | Attempt:
        """One attempt. Of a series, it gives what has come of the last call that was made."""
        try:
            result: Any = None
            if self._quick and request.action == CALL and not request.series and request.tokens in self._quick:
                result = self._quick[request.tokens].call(request.args, request.kwargs)
                if type(result) is Returned:
                    self._served += 1
                    return result
            result = self._try(request, began=result)
            if type(result) is not RequestUnreadable:
                return result  # type: ignore[no-any-return]
            # The sandbox cannot be told what the caller now has. A new one has it from the start.
            self.close()
            complaint = f"{request.name()} was changed in a way that its stream cannot follow"
            if request.action <= OPEN:
                result = self._try(request)
                if not isinstance(result, RequestUnreadable):
                    return result  # type: ignore[no-any-return]
                self.stop()
                complaint = f"the sandbox cannot load the arguments of {request.name()}"
            return self._failed(Raised(SandboxError(f"{complaint}: {result.reason}")), None)
        except BaseException:  # A signal handler may raise at any line, and leave a change unsent.
            self.stop()
            raise

    def is_warm_for(self, tokens: tuple[int, ...]) -> bool:
        """Whether its sandbox has given a sample, and needs no preparation for such a call."""
        return self._has_passed and tokens in self._prepared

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
        self._quick.clear()
        self._late.clear()
        self.change_log.is_open = False
        super().stop(grace)

    def close(self) -> None:
        """Also lets go of the datasets' parts."""
        self.stop()
        # A fork frees the other threads' slots before its hooks have run, while lost threads still hold locks.
        if is_own := self._started_by == os.getpid():
            reap_the_dying()
            self._spares.close()
        tracker, self._tracker = self._tracker, None
        if tracker:
            try:
                if is_own and _EVERYTHING not in self._gone:
                    tracker.check_last_calls()
            finally:
                tracker.graph.release()

    def _admit(self, targets: list[Target]) -> None:
        for target in targets:
            self._targets[target.token] = target
            target.add_slot(self)
            target.add_slot(self.change_log)

    def _try(self, request: Request, began: float | None = None) -> Returned | Attempt | RequestUnreadable:
        """`began` is the time at which a QuickCall has sent the request."""
        action, tokens, _, _, _, _, _, _, series = request
        sandbox, is_new = self.sandbox, False
        if action == OPEN:
            self.change_log.begin_pass()
        is_ready = sandbox and sandbox.is_open and tokens in self._prepared
        if not began and (not is_ready or self._gone or ("torch" in sys.modules) != self._has_torch):
            self._catch_up(may_restart=action <= OPEN)
            is_new, series = not self.is_running, None
            if ending := self._prepare(request):
                return ending
        sandbox, tracker = self.sandbox, self._tracker
        assert sandbox and tracker
        view = changes = None
        try:
            views = {tokens: self._quick[tokens].view} if began else self._stage(request, series, is_new)
            if not isinstance(views, dict):
                return views
            if tracker.updates:
                tracker.updates, self._quick = [], {}
            outcome = self._exchange(request, "sample" if self._has_passed else "first sample", began)
            while series and type(outcome) is Logged:
                self._take_logged(series, views, outcome)
                request = series.request_at(len(series.values))
                outcome = self._exchange(request, "sample", sandbox.latest_logged())
            if not isinstance(outcome, _ANSWERS):
                if isinstance(outcome, RequestUnreadable):
                    return outcome
                if action == CALL:
                    self._spares.note_ending(outcome)
                stage = "start" if isinstance(outcome, Died) and not (outcome.began or self._served) else None
                return self._failed(outcome, stage, f"the result of {request.name()}")  # type: ignore[arg-type]
            if self.successor:
                return outcome  # type: ignore[return-value]
            if self.suspicion:
                self._held.append((request, views[tokens], outcome))
            else:
                view, changes = views[request.tokens], outcome.changes
        finally:
            tracker.end(view, changes)
        self._served += 1
        if view and (changes or tracker.may_owe_warnings):
            self._act_on_changes(action, request.tokens, view, outcome)
        trials = request.trials
        if isinstance(outcome, Returned) and not (self._has_passed and trials.has_passed) and action in (CALL, SEND):
            self._note_pass(trials)
        elif view and action == CALL and not (changes or series or view.uses_rngs) and trials.has_passed:
            self._allow_quick_calls(tokens, view)
        if action == CALL and sandbox.needs_renewal and not self.suspicion:
            restarts.this_thread.restarts += 1
            self.stop()
        return outcome if isinstance(outcome, Returned) else self._failed(outcome, None)

    def _stage(
        self, request: Request, series: Series | None, is_new: bool
    ) -> dict[tuple[int, ...], View] | Attempt | RequestUnreadable:
        """With the caller's changes. Returns the view for each of the tokens."""
        (action, tokens, args, kwargs, *_), sandbox, tracker = request, self.sandbox, self._tracker
        assert sandbox and tracker
        try:
            if series:
                views = tracker.begin_series(series.tokens, series.indices)
                action, args = SERIES, (series.indices, series.tokens if len(views) > 1 else None)
            else:
                views = {tokens: tracker.begin(tokens, args[:1], is_new)}
        except CannotTransfer as error:
            return RequestUnreadable(str(error))
        try:
            sandbox.stage((action, tokens, args, kwargs, tracker.updates))
        except Exception as error:
            self._quick.clear()  # The updates have yet to be sent.
            return self._failed(_not_sent(error, args, kwargs, sandbox.side, request.name()), None)
        return views

    def _allow_quick_calls(self, tokens: tuple[int, ...], view: View) -> None:
        assert self._tracker and self.sandbox
        if any(self.sandbox.channel.block_news()) or (tokens in self._quick and not self._quick[tokens].is_stale):
            return
        if self._has_passed and (guards := self._tracker.guards_for(view)):
            guards.append(same_size(self._gone, 0))
            self._quick[tokens] = QuickCall(self.sandbox, self.change_log, view, tokens, guards)

    def _take_logged(self, series: Series, views: dict[tuple[int, ...], View], logged: Logged) -> None:
        tracker, first = self._tracker, len(series.values)
        assert tracker
        called = series.tokens[first : first + len(logged.value)]
        tracker.drop_superseded(reports := [(called[at], changes) for at, changes in logged.changes.items()])
        for tokens, changes in reports:
            if changes:
                tracker.take_on(views[tokens], changes)
                self._act_on_changes(CALL, tokens, views[tokens], Returned(None, changes))
        for tokens in set(called) if len(views) > 1 else views:
            tracker.take_on(views[tokens], None)
            if tracker.may_owe_warnings:
                tracker.warn_of_resets(views[tokens])
        series.values.extend(logged.value)
        self._served += len(called)

    def _note_pass(self, trials: Trials) -> None:
        if self.sandbox and not self.suspicion:
            if not self._has_passed:
                trials.note_first_pass(self.sandbox.watchdog.clock.seconds if self.sandbox.watchdog else 0.0)
            self._has_passed = trials.has_passed = True
            self._spares.order()  # Not sooner, since the forks would hold the recovery up.

    def _act_on_changes(self, action: int, tokens: tuple[int, ...], view: View, outcome: Returned | Raised) -> None:
        tracker, self._quick = self._tracker, {}
        assert tracker
        if tracker.may_owe_warnings and (action != OPEN or isinstance(outcome, Returned)):
            tracker.warn_of_resets(view)
        if changes := outcome.changes:
            hazards.warn_of_copied_generators(tracker.graph, changes)
            if PROVEN in changes and self._targets[tokens[0]].get().is_of_proxy:
                before_direct_use(parts_of(self._targets[tokens[-1]].get()), self.change_log, tokens[-1])

    def _exchange(self, request: Request, phase: str, began: float | None = None) -> Outcome:
        """If a successor has done the whole request instead, this is its result."""
        sandbox, trials, timeout = self.sandbox, request.trials, request.timeout if phase.endswith("sample") else None
        assert sandbox
        self._was_tried = False
        outcome = sandbox.exchange(
            lambda: trials.limits(self, phase, request.name, timeout, bool(request.may_try)), began
        )
        while type(outcome) is not Returned and trials.suspects(self, outcome, bool(request.may_try)):
            assert isinstance(outcome, Stalled | Raised)
            if better := self._try_fresh(
                request, Suspicion(outcome, phase.removeprefix("first "), request.action != CALL)
            ):
                return better
            if isinstance(outcome, Raised):
                break
            self._was_tried = True
            sandbox.resume()
            outcome = self._late.pop() if self._late else sandbox.wait()
        return outcome

    def _keep(self, outcome: Outcome) -> None:
        self._late.append(outcome)

    def _try_fresh(self, request: Request, suspicion: Suspicion) -> Returned | None:
        request = request._replace(series=None)
        first_item, targets = request.may_try, [self._targets[token] for token in request.tokens]

        def attempt(slot: CallSlot) -> Returned | Attempt | None:
            if not isinstance(first_item, FirstItem):
                return slot.call(request)
            opened = slot.call(request._replace(action=OPEN, args=first_item.args, kwargs=first_item.kwargs))
            result = slot.call(request) if isinstance(opened, Returned) else opened
            return result if isinstance(result, Attempt) or first_item.is_item(result.value) else None

        assert self._tracker
        undo = self.change_log.rewind() if isinstance(first_item, FirstItem) else bool
        with self._tracker.paused():
            new_slot = functools.partial(CallSlot, self._options, True, targets)
            passed = request.trials.run(self, suspicion, request.name(), new_slot, attempt)
        if not passed:
            undo()
            return None
        self.close()
        self.successor, result = passed
        self.successor._take_on_held()
        return result

    def _take_on_held(self) -> None:
        assert self._tracker
        for _, view, outcome in self._held:
            self._tracker.end(view, outcome.changes)
        for request, view, outcome in self._held:
            self._act_on_changes(request.action, request.tokens, view, outcome)
        self._held.clear()

    def _catch_up(self, may_restart: bool) -> None:
        """Acts on what `renew` and `forget` have left."""
        if may_restart and _EVERYTHING in self._gone:
            self.close()
        self._quick.clear()
        while self._gone:
            token = self._gone.pop()
            self._targets.pop(token, None)
            self._prepared = {prepared for prepared in self._prepared if token not in prepared}
            if self._tracker:
                self._tracker.forget(token)
        if ("torch" in sys.modules) != self._has_torch and may_restart:
            self.close()  # There is one more generator to keep in step.
            self._has_torch = "torch" in sys.modules

    def _prepare(self, request: Request) -> Returned | Attempt | RequestUnreadable | None:
        """Starts a sandbox if there is none, brings the targets into it, and runs setup=, with no time limit."""
        options, tokens, start_method = self._options, request.tokens, request.trials.start_method
        self._users.add(tokens[-1])
        try:
            if not self.is_running:
                self.stop()
                self.change_log.settle_all()
                forget_oldest()
                (self._start_fresh if self.is_fresh else self._fork)(start_method)
                self.change_log.is_open = True
                self.first_random_states = global_states()
            if tokens in self._prepared:
                return None
            assert self._tracker
            self._tracker.send_changed_settings()
            self.rebuilds = self.rebuilds if self.suspicion else self.is_fresh and start_method.rebuilds
            for token in reversed(tokens) if self.is_fresh else ():
                self._transfer(token, is_dataset=token != tokens[0])
        except SandboxError as error:
            self.close()
            return self._failed(self._refused(error), "start")
        assert self.sandbox and self._tracker
        info = _torch_internals.worker_info()
        worker = info and (info.id, info.num_workers, info.seed)
        # A fresh interpreter first takes in the targets alone, since a trial may time setup= apart from that.
        for phase in ["start"] * self.is_fresh + ["setup"] * bool(self.is_fresh or options.setup or options.max_memory):
            try:
                self.sandbox.stage((PREPARE, tokens * (phase == "setup"), (worker,), {}, self._tracker.updates))
            except Exception as error:
                return self._failed(_not_sent(error, (), {}, self.sandbox.side, request.name()), "start")
            self._tracker.updates, self._quick = [], {}
            outcome = self._exchange(request, phase)
            if isinstance(outcome, RequestUnreadable) or self.successor:
                return outcome  # type: ignore[return-value]
            if not isinstance(outcome, Returned):
                return self._failed(outcome, "setup" if options.setup and not self.is_fresh else "start")  # type: ignore[arg-type]
        self._prepared.add(tokens)
        return None

    def _fork(self, start_method: StartMethod) -> None:
        if self._tracker is None:
            self._tracker = self._new_tracker(Side(is_caller=True, forked=True))
            self._tracker.add(list(self._targets))
        graph = self._tracker.graph
        roots = {token: target.get() for token, target in self._targets.items()}
        self._tracker.before_fork()
        hazards.flush(files := hazards.writable_files(graph))
        if spare := self._spares.take(self._tracker.has_only_drawn and not start_method.borrowed):
            self._make_way()
            self.sandbox = spare
            self._tracker.send_generators()
            return
        self._start(make_handler := functools.partial(CallHandler, graph, roots, files), start_method)
        if not start_method.borrowed:
            self._spares.begin_if_due(make_handler)
            self._tracker.has_only_drawn = True

    def _start_fresh(self, start_method: StartMethod) -> None:
        self.close()
        world = _torch_internals.world() if self._has_torch else None
        sandbox = self._start(functools.partial(fresh_handler, world), start_method)
        self._tracker = self._new_tracker(sandbox.side)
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
