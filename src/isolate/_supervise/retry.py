"""Decides whether work that has failed is tried again, and in which kind of process. Nothing here has side effects.

A fork has everything as the caller has it, so it comes first. A fresh interpreter is for what a fork breaks.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from isolate._diagnosis.facts import Incident
from isolate._diagnosis.python_stacks import shorten, your_code
from isolate._diagnosis.text import plain
from isolate._errors import SandboxError
from isolate._process.outcomes import Died, Raised, SharedDescriptor
from isolate._process.protocol import UNSAFE_IMPORT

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
    #: Whether it was suspended on the way, for a fresh interpreter that did no better.
    was_tried: bool = False
    #: Whether the process had yet to give a sample.
    was_cold: bool = False

    @property
    def is_in_start_up(self) -> bool:
        return self.stage in ("start", "setup", "worker_init_fn")

    @property
    def has_died(self) -> bool:
        return isinstance(self.outcome, Died)

    @property
    def is_caught(self) -> bool:
        """Whether it has raised what `catch=` names, also in its retries."""
        return isinstance(self.outcome, Raised) and self.outcome.incident is not None

    @property
    def could_not_import(self) -> bool:
        """The next interpreter does without the script."""
        return self.stage == "start" and self.has_died and self.incident.exit_code == UNSAFE_IMPORT

    @property
    def shared(self) -> SharedDescriptor | None:
        return self.outcome.shared if isinstance(self.outcome, Died) else None

    @property
    def error(self) -> BaseException:
        assert isinstance(self.outcome, Raised)
        return self.outcome.error

    @property
    def incident(self) -> Incident:
        """Of a death, or of an exception that `is_caught`."""
        assert self.outcome.incident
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
    #: The next attempt is in a fork that has the shared descriptor to itself.
    BORROW = enum.auto()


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
    #: Of the descriptor that an attempt has shared: whether no other sandbox has it, and whether that comes first.
    can_borrow: bool = False
    prefers_loan: bool = False
    #: Whether another attempt makes the earlier items again, and checks them.
    is_stream: bool = False
    #: What messages call the work, and a fresh interpreter.
    name: str = "it"
    interpreter: str = "a fresh interpreter"

    def decide(self, attempts: Sequence[Attempt]) -> Decision:
        """What follows the last of these attempts at one call or batch."""
        last = attempts[-1]
        is_no_cure = last.is_trial and (self._refusal(last) or not last.has_died)
        if last.shared or (is_no_cure and last_sharing(attempts)):
            return self._after_sharing(attempts)
        if refusal := self._refusal(last):
            return self._after_refusal(attempts, refusal)
        if isinstance(last.outcome, Raised):
            return self._after_exception(attempts, last.outcome)
        return self._after_death(attempts, last.outcome)

    def refuse_sharing(self, attempts: Sequence[Attempt], obstacle: str) -> Raised:
        sharing = last_sharing(attempts)
        assert sharing and sharing.shared
        rows = [f"{self.name} uses {sharing.shared.description}, which was opened before its sandbox was forked."]
        rows[0] += " Processes that share it take each other's data, so this use of it was stopped."
        if yours := your_code(sharing.incident.python_stack):
            rows.append(f"  your code    {shorten(yours)}")
        if fresh := self._why_not_fresh(attempts):
            rows.append(f"  fresh        {fresh}")
        rows.append(f"  obstacle     {obstacle}")
        rows.append("  way out      open it in setup=, which runs in each sandbox, or on first use inside the sample")
        return Raised(SandboxError("\n".join(plain(row, 2000) for row in rows)))

    def _after_sharing(self, attempts: Sequence[Attempt]) -> Decision:
        """A fresh interpreter opens its own. Failing that, one fork can do what the caller itself would have done."""
        if not (self.retries or self.always_repeats):
            return Decision(Step.RAISE, self.refuse_sharing(attempts, "retries=0 forbids another attempt"))
        if not self.can_restart:
            return Decision(Step.RAISE, self.refuse_sharing(attempts, "the stream cannot be resumed"))
        last = attempts[-1]
        if last.shared and last.shared.has_data and not (last.shared.is_file or last.was_cold or self.is_stream):
            obstacle = "earlier samples may have come from its buffer, and another process would give those again"
            return Decision(Step.RAISE, self.refuse_sharing(attempts, obstacle))
        may_go_fresh = self.is_automatic and not any(one.is_fresh for one in attempts)
        if self.can_borrow and (self.prefers_loan or not may_go_fresh) and len(attempts) < MAX_BLAMELESS:
            return Decision(Step.BORROW, remark=self._why_not_fresh(attempts))
        if may_go_fresh:
            return Decision(Step.GO_FRESH)
        obstacle = "another sandbox has it, or has left it in the middle of its data"
        return Decision(Step.RAISE, self.refuse_sharing(attempts, obstacle))

    def _why_not_fresh(self, attempts: Sequence[Attempt]) -> str | None:
        for attempt in reversed(attempts):
            if refusal := self._refusal(attempt):
                return f"a fresh interpreter could not be tried: {_reason(refusal.error)}"
            if attempt.is_fresh and not attempt.has_died:
                return f"in a fresh interpreter it raised {_reason(attempt.error)}"
        return None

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
        remark = self._why_not_fresh(attempts)
        if last.is_trial and (fork_error := first_fork_error(earlier)):
            hopeless = SandboxError(f"{self.name} cannot run in a fork, and {remark}")
            hopeless.__cause__ = fork_error
            return Decision(Step.RAISE, Raised(hopeless))
        deaths = blamed(earlier)
        if len(deaths) > self.retries or (deaths and deaths[-1].incident.cause == "timeout"):
            return Decision(Step.GIVE_UP, remark=remark, deaths=deaths)
        return Decision(Step.BACK_TO_FORK, remark=remark)

    def _after_exception(self, attempts: Sequence[Attempt], raised: Raised) -> Decision:
        error = raised.error
        if is_fork_error(error) and self._may_go_fresh(attempts) and (self.retries or self.always_repeats):
            return Decision(Step.GO_FRESH)
        deaths = blamed(attempts) if attempts[-1].is_trial else []
        if deaths and deaths[-1].incident.cause != "deadlock":  # The exception does not show that the crash is cured.
            return Decision(Step.GIVE_UP, remark=self._why_not_fresh(attempts), deaths=deaths)
        if raised.incident:  # Its sandbox has made the retries.
            return (
                Decision(Step.GIVE_UP, deaths=attempts[-1:]) if attempts[-1].position is None else Decision(Step.SPLIT)
            )
        return Decision(Step.RAISE, raised)

    def _after_death(self, attempts: Sequence[Attempt], death: Died) -> Decision:
        last, cause, deaths = attempts[-1], death.incident.cause, blamed(attempts)
        if death.thread_error and not is_fork_error(death.thread_error.error):
            return Decision(Step.RAISE, death.thread_error)
        is_blamed = bool(deaths) and deaths[-1] is last
        if is_blamed and last.position is not None:
            return Decision(Step.SPLIT)
        may_go_fresh = self.retries and not self.is_known_site and self._may_go_fresh(attempts)
        if not is_blamed:
            is_lost_batch = self.always_repeats and last.position is not None
            may_repeat = bool(self.retries) or is_lost_batch or not death.began or _has_started_before(attempts)
            is_retried = may_repeat and len(attempts) - len(deaths) < MAX_BLAMELESS
            deaths.append(last)
        elif cause == "timeout":
            if may_go_fresh and not last.was_tried:  # The fork may have stalled.
                return Decision(Step.GO_FRESH)
            is_retried = False
        elif cause in ("memory", "killed"):  # Earlier samples may have taken the memory.
            is_retried = bool(self.retries) and not last.was_alone
        else:
            is_retried = len(deaths) <= self.retries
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
        and not death.shared
        and not (
            is_blameless(death.incident) or _is_unfit_interpreter(attempt) or _has_started_before(attempts[:count])
        )
    ]


def death_to_report(attempts: Sequence[Attempt]) -> Attempt | None:
    """For work that has passed in the end. A process that ran out of memory has merely been renewed."""
    deaths = [one for one in attempts if one.has_died and not (one.shared or _is_unfit_interpreter(one))]
    first = next(iter(blamed(attempts) or deaths), None)
    return first if first and first.incident.cause != "memory" else None


def is_blameless(incident: Incident) -> bool:
    """A kill from outside says nothing of the sample. Only the OOM killer picks its victim by what it does."""
    return incident.cause == "killed" and "OOM" not in (incident.detail or "")


def is_fork_error(error: BaseException) -> bool:
    return tells_of_fork(str(error.__cause__))


def tells_of_fork(traceback: str) -> bool:
    return any(sign in traceback for sign in _FORK_ERRORS)


def first_fork_error(attempts: Sequence[Attempt]) -> BaseException | None:
    return next(filter(is_fork_error, (attempt.error for attempt in attempts if not attempt.has_died)), None)


def last_sharing(attempts: Sequence[Attempt]) -> Attempt | None:
    return next((attempt for attempt in reversed(attempts) if attempt.shared), None)


def _reason(error: BaseException) -> str:
    return str(error) if isinstance(error, SandboxError) else f"{type(error).__name__}: {error}"


def _has_started_before(attempts: Sequence[Attempt]) -> bool:
    """Whether the last attempt ended in a start-up that an earlier process of its kind had got through."""
    last = attempts[-1]
    return last.is_in_start_up and any(one.is_fresh == last.is_fresh and not one.is_in_start_up for one in attempts)


def _is_unfit_interpreter(death: Attempt) -> bool:
    """An interpreter exits at its start if it has another version, lacks NumPy, or cannot import the script."""
    return death.is_fresh and death.stage == "start" and death.incident.cause == "exit"
