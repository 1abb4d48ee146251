"""Tries work in a fresh interpreter on mere suspicion, while its own sandbox stays as it is.

A fork that has lost its threads may spin or wait with a deadline, as a healthy sample does. One that has inherited a
library's state may raise, as a damaged sample does. So nothing is concluded unless the fresh interpreter gives the
sample. Otherwise the trial is thrown away with all its changes, and the first sandbox goes on.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TypeVar

from isolate._diagnosis.text import plain
from isolate._errors import SandboxError
from isolate._options import Options
from isolate._process.outcomes import Outcome, Raised, Returned, Stalled
from isolate._process.watchdog import SUSPECT_SECONDS, Limits, Response
from isolate._state import notices
from isolate._supervise import warm_up
from isolate._supervise.retry import Attempt, is_fork_error
from isolate._supervise.run_log import run_log
from isolate._supervise.slot import SandboxSlot, Suspicion
from isolate._supervise.start_method import StartMethod

#: What bounds the parts of a trial that the first sandbox has no time for, such as the interpreter's start.
_PATIENT = Stalled(60.0, was_busy=True)
#: To do better than a stalled fork, a trial must need less than this share of the fork's time.
_SHARE = 0.75

_PLAIN_BUGS = NameError, TypeError, ValueError, LookupError, AttributeError, AssertionError, OSError

AnySlot = TypeVar("AnySlot", bound=SandboxSlot)


class Trials:
    """For one call of one thread, or one worker of a loader."""

    def __init__(self, options: Options, start_method: StartMethod) -> None:
        self.start_method = start_method
        self.has_passed = False
        self._has_done_without_script = False
        self._options = options
        self._family = start_method.family

    def limits(
        self, slot: SandboxSlot, phase: str, name: Callable[[], str], timeout: float | None, may_try: bool
    ) -> Limits:
        """`phase` is "start", "setup", "first sample" or "sample". `may_try`: whether a trial could do the work."""
        is_first = phase != "sample"
        if timeout and self._options.timeout and slot.sandbox:
            timeout += warm_up.extra_time(self._family, self._options.timeout, is_first, slot.sandbox.longest_seconds)
        if suspicion := slot.suspicion:
            stall = suspicion.outcome
            if isinstance(stall, Stalled) and phase.endswith(suspicion.phase):
                return Limits(name, timeout, is_first, rival=stall._replace(seconds=_SHARE * stall.seconds))
            return Limits(name, timeout, is_first, rival=_PATIENT, is_start=phase == "start")
        if phase == "start":
            return Limits(name, timeout, is_first, is_start=True)
        is_possible = may_try and self._options.retries and not slot.is_fresh and self.start_method.may_go_fresh
        return Limits(name, timeout, is_first, self._respond if is_possible else None)

    def suspects(self, slot: SandboxSlot, outcome: Outcome, may_try: bool) -> bool:
        """Whether it earns a trial. In a fresh slot, a pickled copy that raises may lack what its constructor does."""
        if not (isinstance(outcome, Raised) and may_try):
            return isinstance(outcome, Stalled)
        error = outcome.error
        # A loop over a dataset ends with one of the first two.
        is_meant = isinstance(error, IndexError | StopIteration | SandboxError) or not isinstance(error, Exception)
        if self.has_passed or is_meant or slot.suspicion or is_fork_error(error):
            return False
        return (slot.could_rebuild or not slot.is_fresh) and self.is_due_for_exception(slot.is_fresh)

    def is_due_for_exception(self, is_fresh: bool) -> bool:
        """Whether an exception that comes before any sample has passed may still earn a trial."""
        is_possible = bool(self._options.retries) and (is_fresh or self.start_method.may_go_fresh)
        return is_possible and not run_log().knows("raises anyway", self._family, is_fresh)

    def run(
        self,
        suspected: SandboxSlot,
        suspicion: Suspicion,
        name: str,
        new_slot: Callable[[], AnySlot],
        attempt: Callable[[AnySlot], Returned | Attempt | None],
    ) -> tuple[AnySlot, Returned] | None:
        """Returns the fresh slot and its result, if it does better. An attempt gives None if it ends with no sample."""
        outcome = suspicion.outcome
        ways = [True] if suspected.is_fresh else [False, True]
        while ways:
            slot = new_slot()
            slot.suspicion, slot.rebuilds = suspicion, ways[0] or self.start_method.rebuilds
            try:
                with notices.holding() as held:
                    ending = attempt(slot)
                    if isinstance(ending, Returned) and not _recovers(suspected, outcome, slot):
                        self._adopt(slot, outcome, name, was_fresh=suspected.is_fresh)
                        return slot, ending
                    held.clear()
            except BaseException:  # such as Ctrl-C, which must not use the trial up
                run_log().learn("interrupted", self._family, self._interruptions())
                raise
            finally:
                if slot.suspicion:
                    slot.close()
            if isinstance(ending, Attempt) and ending.could_not_import and not self._has_done_without_script:
                self._has_done_without_script = True
            elif not isinstance(ending, Returned) and slot.could_rebuild and _may_lack_constructor(ending, outcome):
                del ways[0]
            else:
                break
        self._after_failure(suspected, suspicion, name, ending)
        return None

    def note_first_pass(self, seconds: float) -> None:
        """The first sample of a process has passed."""
        if self._options.timeout:
            warm_up.note_pass(self._family, self._options.timeout, seconds)

    def _respond(self, seconds: float) -> Response:
        """Only one process makes the trial. The others wait until it is known to help."""
        if self.start_method.is_known_to_need_fresh:
            return "end"
        return "suspend" if run_log().learn("stall", self._family, seconds, self._interruptions()) else "wait"

    def _interruptions(self) -> int:
        return len(run_log().values_of("interrupted", self._family))

    def _after_failure(
        self, suspected: SandboxSlot, suspicion: Suspicion, name: str, ending: Returned | Attempt | None
    ) -> None:
        outcome, log = suspicion.outcome, logging.getLogger("isolate").warning
        if isinstance(outcome, Raised):
            note_raises_anyway(self._family, suspected.is_fresh)
        elif isinstance(ending, Attempt) and not ending.has_died and outcome.seconds == SUSPECT_SECONDS[-1]:
            reason = plain(_text_of(ending.outcome), 2000)
            log(
                "isolate: %s may have stalled in its fork, and cannot run in a fresh interpreter: %s",
                plain(name),
                reason,
            )
        has_run = not (isinstance(ending, Attempt) and ending.is_in_start_up)
        if suspicion.is_stream and has_run and suspected.sandbox and suspected.sandbox.has_connections():
            log(
                "isolate: %s was begun a second time, in a fresh interpreter that did no better than its fork. If it "
                'takes its items from a queue on a server, those of that trial are lost. start="fork" forbids trials.',
                plain(name),
            )

    def _adopt(self, slot: SandboxSlot, outcome: Stalled | Raised, name: str, was_fresh: bool) -> None:
        slot.suspicion, self.has_passed = None, True
        if slot.rebuilds:
            self.start_method.always_rebuild()
        if isinstance(outcome, Stalled):
            how = "spinning" if outcome.was_busy else "waiting"
            self.start_method.stay_fresh(f"{name} stalled: it was still {how} after {outcome.waited:g} s", slot.losses)
        elif not was_fresh:
            doubt = "if a setting in a library was meant to cause that exception, make the setting in setup="
            self.start_method.stay_fresh(f"{name} raised {_text_of(outcome)}", [doubt, *slot.losses])


def note_raises_anyway(family: str, is_fresh: bool) -> None:
    """No further exception in such a process earns a trial."""
    run_log().learn("raises anyway", family, is_fresh)


def _may_lack_constructor(trial: Attempt | None, first: Stalled | Raised) -> bool:
    """A constructor may take long, so it is not run again for a sample that is merely slow, or has a plain bug."""
    if trial is None or trial.has_died:
        return not (trial and trial.incident.cause == "timeout")
    return not (isinstance(trial.error, _PLAIN_BUGS) and _text_of(trial.outcome) == _text_of(first))


def _recovers(suspected: SandboxSlot, outcome: Stalled | Raised, trial: SandboxSlot) -> bool:
    """The trial may have been quick only because the fork had filled a cache. A healthy fork is then as quick."""
    assert trial.sandbox
    return isinstance(outcome, Stalled) and suspected.recovers(0.5 + 1.5 * trial.sandbox.longest_seconds)


def _text_of(outcome: object) -> str:
    return f"{type(outcome.error).__name__}: {outcome.error}" if isinstance(outcome, Raised) else ""
