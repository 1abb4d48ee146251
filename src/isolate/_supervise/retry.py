"""Decides whether work that has failed is tried again, and in which kind of process. Nothing here has side effects.

A fork has everything as the caller has it, so it comes first. A fresh interpreter is for what a fork breaks.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from isolate._diagnosis.facts import Incident
from isolate._diagnosis.text import plain
from isolate._errors import SandboxError
from isolate._process.outcomes import Died, Raised

#: How libraries say that they cannot work after a fork.
_FORK_ERRORS = (
    "Cannot re-initialize CUDA in forked subprocess",
    "Cannot re-initialize XPU in forked subprocess",
    "CUDA initialized before forking",  # numba
    "is not fork-safe",  # fsspec
    "was held by another thread during the fork",  # our own locks
)
#: Attempts that end through no fault of the sample, as by a kill from outside, before the work is given up.
MAX_BLAMELESS = 20


class Attempt(NamedTuple):
    """One attempt that did not return."""

    outcome: Raised | Died
    is_fresh: bool
    #: As in Failure.stage. None in a sample.
    stage: str | None = None
    #: Whether the process had served nothing before.
    was_alone: bool = True
    #: The indices that the process had served, oldest first.
    recent: Sequence[Any] = ()
    #: Set if it ended among the samples of a whole batch: the sample's place in the batch, or -1 if that is unknown.
    position: int | None = None
    #: Whether the process was fresh because of an earlier attempt at this same work.
    is_trial: bool = False

    @property
    def is_in_start_up(self) -> bool:
        return self.stage in ("start", "setup", "worker_init_fn")

    @property
    def has_died(self) -> bool:
        return isinstance(self.outcome, Died)

    @property
    def error(self) -> BaseException:
        assert isinstance(self.outcome, Raised)
        return self.outcome.error

    @property
    def incident(self) -> Incident:
        assert isinstance(self.outcome, Died)
        return self.outcome.incident


class Step(enum.Enum):
    #: In a new process of the same kind.
    RETRY = enum.auto()
    GO_FRESH = enum.auto()
    #: A fresh interpreter cannot serve, so the next attempt is in a fork.
    BACK_TO_FORK = enum.auto()
    #: Load the samples of the batch one at a time, to find the one to blame.
    SPLIT = enum.auto()
    GIVE_UP = enum.auto()
    RAISE = enum.auto()
    #: The fresh interpreter has cured what the fork broke, and the code then raised an exception of its own.
    STAY_FRESH_AND_RAISE = enum.auto()


class Decision(NamedTuple):
    step: Step
    #: What to raise.
    raised: Raised | None = None
    #: A sentence for the report, if one comes to be written.
    remark: str | None = None
    #: When it is given up, the deaths that it is given up for. The report is that of the last.
    deaths: Sequence[Attempt] = ()


@dataclasses.dataclass(frozen=True)
class RetryPolicy:
    retries: int
    #: Whether the user has left the choice between fork and fresh interpreter to isolate.
    is_automatic: bool
    #: False for an iterator that has given items and cannot be resumed.
    can_restart: bool = True
    #: A loader loads a lost batch again even with retries=0.
    always_repeats: bool = False
    #: Whether a death at the last attempt's place in the code has already been tried in a fresh interpreter, in vain.
    is_known_site: bool = False
    #: What messages call the work, and a fresh interpreter.
    name: str = "it"
    interpreter: str = "a fresh interpreter"

    def decide(self, attempts: Sequence[Attempt]) -> Decision:
        """What follows the last of these attempts at one call or batch."""
        last = attempts[-1]
        if refusal := self._refusal(last):
            return self._after_refusal(attempts, refusal)
        if isinstance(last.outcome, Raised):
            return self._after_exception(attempts, last.outcome)
        return self._after_death(attempts, last.outcome)

    def _refusal(self, attempt: Attempt) -> Raised | None:
        """Why a fresh interpreter cannot serve at all, if that is what the attempt shows."""
        if isinstance(attempt.outcome, Raised):
            return attempt.outcome if attempt.is_fresh and attempt.is_in_start_up else None
        if not _is_unfit_interpreter(attempt):
            return None
        incident = attempt.incident
        reason = "; ".join(incident.output[-1:]) or f"it exited with code {incident.exit_code}"
        return Raised(SandboxError(plain(f"{self.interpreter} cannot serve as a sandbox: {reason}", 2000)))

    def _may_go_fresh(self, attempts: Sequence[Attempt]) -> bool:
        is_possible = self.is_automatic and self.can_restart and not any(map(self._refusal, attempts))
        return is_possible and not attempts[-1].is_fresh

    def _after_refusal(self, attempts: Sequence[Attempt], refusal: Raised) -> Decision:
        *earlier, last = attempts
        if not self.is_automatic:
            return Decision(Step.RAISE, refusal)
        error = refusal.error
        reason = str(error) if isinstance(error, SandboxError) else f"{type(error).__name__}: {error}"
        remark = f"a fresh interpreter could not be tried: {reason}"
        if last.is_trial and (fork_error := first_fork_error(earlier)):
            hopeless = SandboxError(f"{self.name} cannot run in a fork, and {remark}")
            hopeless.__cause__ = fork_error
            return Decision(Step.RAISE, Raised(hopeless))
        if len(deaths := blamed(earlier)) > self.retries:
            return Decision(Step.GIVE_UP, remark=remark, deaths=deaths)
        return Decision(Step.BACK_TO_FORK, remark=remark)

    def _after_exception(self, attempts: Sequence[Attempt], raised: Raised) -> Decision:
        error = raised.error
        if is_fork_error(error) and self._may_go_fresh(attempts) and (self.retries or self.always_repeats):
            return Decision(Step.GO_FRESH)
        if not attempts[-1].is_trial:
            return Decision(Step.RAISE, raised)
        deaths = blamed(attempts)
        if deaths and deaths[-1].incident.cause != "deadlock":  # The exception does not show that the crash is cured.
            remark = f"in a fresh interpreter it raised {type(error).__name__}: {error}"
            return Decision(Step.GIVE_UP, remark=remark, deaths=deaths)
        return Decision(Step.STAY_FRESH_AND_RAISE, raised)

    def _after_death(self, attempts: Sequence[Attempt], death: Died) -> Decision:
        last, cause, deaths = attempts[-1], death.incident.cause, blamed(attempts)
        if death.thread_error and not is_fork_error(death.thread_error.error):
            return Decision(Step.RAISE, death.thread_error)
        is_blamed = bool(deaths) and deaths[-1] is last
        if is_blamed and last.position is not None:
            return Decision(Step.SPLIT)
        if not is_blamed:
            is_lost_batch = self.always_repeats and last.position is not None
            may_repeat = bool(self.retries) or is_lost_batch or not death.began or _has_started_before(attempts)
            is_retried = may_repeat and len(attempts) - len(deaths) < MAX_BLAMELESS
            deaths.append(last)
        elif cause == "timeout":
            is_retried = False
        elif cause in ("memory", "killed"):  # Earlier samples may have taken the memory.
            is_retried = bool(self.retries) and not last.was_alone
        else:
            is_retried = len(deaths) <= self.retries
            may_go_fresh = self.retries and not self.is_known_site and self._may_go_fresh(attempts)
            if may_go_fresh and (cause == "deadlock" or not is_retried):  # Another fork would deadlock again.
                return Decision(Step.GO_FRESH)
        return Decision(Step.RETRY) if is_retried and self.can_restart else Decision(Step.GIVE_UP, deaths=deaths)


def blamed(attempts: Sequence[Attempt]) -> list[Attempt]:
    """The deaths that the work itself may have caused."""
    return [
        attempt
        for count, attempt in enumerate(attempts, 1)
        if isinstance(death := attempt.outcome, Died)
        and (death.began or attempt.was_alone)
        and not (
            is_blameless(death.incident) or _is_unfit_interpreter(attempt) or _has_started_before(attempts[:count])
        )
    ]


def death_to_report(attempts: Sequence[Attempt]) -> Attempt | None:
    """For work that has passed in the end. A process that ran out of memory has merely been renewed."""
    deaths = [one for one in attempts if one.has_died and not _is_unfit_interpreter(one)]
    first = next(iter(blamed(attempts) or deaths), None)
    return first if first and first.incident.cause != "memory" else None


def is_blameless(incident: Incident) -> bool:
    """A kill from outside says nothing of the sample. Only the OOM killer picks its victim by what it does."""
    return incident.cause == "killed" and "OOM" not in (incident.detail or "")


def is_fork_error(error: BaseException) -> bool:
    text = str(error.__cause__)  # the traceback in the sandbox
    return any(sign in text for sign in _FORK_ERRORS)


def first_fork_error(attempts: Sequence[Attempt]) -> BaseException | None:
    return next(filter(is_fork_error, (attempt.error for attempt in attempts if not attempt.has_died)), None)


def _has_started_before(attempts: Sequence[Attempt]) -> bool:
    """Whether the last attempt ended in a start-up that an earlier process of its kind had got through."""
    last = attempts[-1]
    return last.is_in_start_up and any(one.is_fresh == last.is_fresh and not one.is_in_start_up for one in attempts)


def _is_unfit_interpreter(death: Attempt) -> bool:
    """An interpreter exits at its start if it has another version, lacks NumPy, or cannot import the script."""
    return death.is_fresh and death.stage == "start" and death.incident.cause == "exit"
