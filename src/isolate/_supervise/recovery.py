"""Takes a call that has failed once up the ladder, until it passes or is given up."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from isolate._diagnosis.failure import Failure
from isolate._diagnosis.text import plain
from isolate._errors import SandboxError
from isolate._process.sandbox import Died
from isolate._state.rng_adapters import global_states
from isolate._supervise.bad_samples import Case
from isolate._supervise.recipe import Moment
from isolate._supervise.retry import Climb, is_fork_error
from isolate._supervise.run_log import run_log
from isolate._supervise.slot import Raised, SandboxSlot

if TYPE_CHECKING:
    from isolate._calls.bound_call import BoundCall


class Recovery:
    """`attempt(seat)` is one try of the call."""

    def __init__(
        self, route: BoundCall, attempt: Callable[[SandboxSlot], Any], args: tuple[Any, ...], kwargs: Any = None
    ) -> None:
        options, family = route.options, route.judge.family
        self._route = route
        self._attempt = attempt
        self._args = args
        self._seat = route.seat
        self._may_fork = options.start == "auto" and not options.starts_fresh
        self._climb = Climb(options.retries, self._may_fork, lambda site: run_log().knows("site", family, site))
        self._kwargs = kwargs or {}
        self._recent = list(route.history)[-route.seat.served :] if route.seat.served else []
        self._moment = Moment()
        self._remarks: list[str] = []
        self._fork_error: BaseException | None = None
        #: Whether it was fresh, for each kind of sandbox that has got as far as the sample.
        self._has_started: set[bool] = set()

    def run(self, mishap: Exception | None) -> Any:
        while True:
            if ending := mishap and self._after(mishap):
                try:
                    raise ending
                finally:
                    del ending, mishap  # or the traceback would hold them, and they the traceback
            try:
                result = self._attempt(self._seat)
            except (Died, Raised, SandboxError) as error:
                mishap = error.with_traceback(None)
            else:
                self._passed()
                return result

    def _after(self, mishap: Exception) -> BaseException | None:
        """What to raise, or None to try again."""
        if isinstance(mishap, Died):
            return self._after_death(mishap)
        error = mishap.error if isinstance(mishap, Raised) else mishap
        seat, on_trial = self._seat, self._seat is not self._route.seat
        if seat.is_fresh and seat.stage and self._may_fork:
            return self._fresh_cannot_serve(error, on_trial)
        if isinstance(mishap, Raised) and not seat.is_fresh and self._may_fork and is_fork_error(error):
            if self._route.options.retries and self._fork_error is None:
                self._fork_error, self._seat = error, self._route.seat_for(True)
                return None
        elif on_trial and self._climb.incidents and self._climb.incidents[-1][0].cause != "deadlock":
            self._remarks.append(f"in a fresh interpreter it raised {type(error).__name__}: {error}")
            return self._give_up()
        elif on_trial:
            self._passed()
        return error

    def _after_death(self, death: Died) -> BaseException | None:
        seat, incident = self._seat, death.incident
        if self._moment.arguments is None:  # A try that passes will move the generators on.
            first = seat.first_random_states if self._recent else None
            self._moment = Moment((self._args, self._kwargs), global_states(), first, seat.is_fresh)
        if death.thread_error and incident.cause in ("deadlock", "timeout") and not is_fork_error(death.thread_error):
            return death.thread_error
        if seat.is_fresh and seat.stage == "start" and incident.cause == "exit":
            python = self._route.options.python or "a fresh interpreter"
            reason = "; ".join(incident.output[-1:]) or f"it exited with code {incident.exit_code}"
            refusal = SandboxError(plain(f"{python} cannot serve as a sandbox: {reason}", 2000))
            return self._fresh_cannot_serve(refusal, seat is not self._route.seat) if self._may_fork else refusal
        if seat.stage is None:
            self._has_started.add(seat.is_fresh)
        if seat.stage and seat.is_fresh in self._has_started:  # Start-up has passed before: this is no verdict.
            step = self._climb.after(Died(incident, False, None), seat.is_fresh, was_alone=False)
        else:
            step = self._climb.after(death, seat.is_fresh, was_alone=not seat.served)
        if step == "fresh":
            self._seat = self._route.seat_for(True)
        elif step is None:
            if not self._climb.incidents or self._climb.incidents[-1][0] is not incident:
                self._climb.incidents.append((incident, seat.is_fresh))
            return self._give_up()
        return None

    def _fresh_cannot_serve(self, error: BaseException, on_trial: bool) -> BaseException | None:
        reason = str(error) if isinstance(error, SandboxError) else f"{type(error).__name__}: {error}"
        self._remarks.append(f"a fresh interpreter could not be tried: {reason}")
        self._climb.stay_forked()
        self._may_fork = False
        if not on_trial:  # Another dataset of its class has needed one. This one may not.
            self._seat = self._route.seat = self._route.seat_for(False)
            return None
        self._seat.close()
        self._seat = self._route.seat
        if self._fork_error:
            refusal = SandboxError(f"{self._route.name(self._args)} cannot run in a fork, and {self._remarks[-1]}")
            refusal.__cause__ = self._fork_error
            return refusal
        return self._give_up()

    def _case(self) -> Case:
        route = self._route
        return Case(
            route.target(self._args),
            route.index(self._args),
            self._climb.incidents,
            stage=self._seat.stage or ("iteration" if route.residents[0].get().streams else None),
            recent=self._recent,
            remarks=self._remarks,
            function=route.residents[0].get(),
            moment=self._moment,
        )

    def _give_up(self) -> BaseException:
        route, case = self._route, self._case()
        if self._seat is not route.seat:
            self._seat.stop()
        if self._remarks or self._seat is not route.seat:  # The fresh step has been tried for these places.
            for incident, _ in case.incidents:
                run_log().learn("site", route.judge.family, incident.site)
        return route.judge.record_bad(case, route.seat.self_changing(route.tokens[-1]))

    def _passed(self) -> None:
        route, incidents = self._route, self._climb.incidents
        if route.is_indexed and self._args:
            route.history.append(self._args[0])
        if self._seat is not route.seat:
            route.seat = self._seat
            if run_log().learn("fresh", route.judge.family):
                self._say_why_fresh()
        elif incidents and incidents[0][0].cause != "memory":
            route.judge.record_transient(self._case(), route.seat.self_changing(route.tokens[-1]))
        elif self._climb.blameless:
            earlier = [(self._climb.blameless[0], route.seat.is_fresh)]
            route.judge.record_transient(
                self._case()._replace(incidents=earlier), route.seat.self_changing(route.tokens[-1])
            )

    def _say_why_fresh(self) -> None:
        route = self._route
        if self._fork_error:
            why = f"{route.name(self._args)} raised {type(self._fork_error).__name__}: {self._fork_error}"
        else:
            failure = Failure(**vars(self._climb.incidents[-1][0]), target=route.target(self._args))
            why = str(failure).partition("\n")[0].replace(failure.label, route.name(self._args), 1)
        losses = ["module state that the dataset's own code does not name is not carried over", *self._seat.losses]
        logging.getLogger("isolate").warning(
            'isolate: in a fork, %s. It works in a fresh interpreter, which serves it from now on: %s. start="fresh" '
            "goes there at once.",
            plain(why),
            "; ".join(losses),
        )


class LostBatch:
    """A call of __getitems__ that died. Its samples are loaded one by one next."""

    def __init__(self, route: BoundCall, indices: Any, death: Died) -> None:
        seat = route.seat
        batches = list(route.history)[-seat.served :] if seat.served else []
        self._judge = route.judge
        self._case = Case(
            type(route.judge.dataset).__name__,
            list(indices),
            [(death.incident, seat.is_fresh)],
            recent=[index for batch in batches for index in batch][-(route.history.maxlen or 0) :],
            function=route.residents[0].get(),
            moment=Moment(None, global_states(), seat.first_random_states, seat.is_fresh),
        )

    def tell_unless_explained(self) -> None:
        """If no sample was to blame, the heap may have been damaged earlier."""
        is_routine = self._case.incidents[0][0].cause in ("deadlock", "memory")  # A new process is the cure for these.
        if not is_routine and not self._judge.has_convicted(self._case.index):
            self._judge.record_transient(self._case)
