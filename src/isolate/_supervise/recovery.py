"""Carries out what the RetryPolicy decides, and records how the work ended. Calls, streams and loaders all use it."""

from __future__ import annotations

import logging
import multiprocessing
import os
import threading
from collections.abc import Callable, Collection
from typing import NamedTuple

from isolate._diagnosis import procfs
from isolate._diagnosis.origin import add_to_traceback
from isolate._diagnosis.text import plain
from isolate._options import Options
from isolate._process import server
from isolate._process.outcomes import Raised, SharedDescriptor
from isolate._supervise import loans, warm_up
from isolate._supervise.bad_samples import Bad, BadSamples, Case
from isolate._supervise.retry import Attempt, RetryPolicy, Step, blamed, death_to_report, first_fork_error, last_sharing
from isolate._supervise.run_log import run_log, warn_once
from isolate._supervise.start_method import StartMethod


class Split(NamedTuple):
    """A batch has died or raised among its samples, which are now to be loaded one at a time."""

    attempt: Attempt
    case: Case


class Recovery:
    """The attempts at one call or batch, from the first that failed. Each is made with `start_method.is_fresh`.

    `describe()` is called once, right after a failure, because a later attempt moves the random generators on.
    The sandbox `takes_turns` with its caller unless it is a loader's worker.
    """

    def __init__(
        self,
        options: Options,
        start_method: StartMethod,
        bad_samples: BadSamples,
        describe: Callable[[], Case],
        always_repeats: bool = False,
        takes_turns: bool = True,
        is_stream: bool = False,
    ) -> None:
        self._takes_turns, self._is_stream = takes_turns, is_stream
        self._options = options
        self._start_method = start_method
        self._bad_samples = bad_samples
        self._describe = describe
        self._always_repeats = always_repeats
        self._attempts: list[Attempt] = []
        self._case = Case("")
        self._is_on_trial = self._has_done_without_script = False

    def after_failure(self, attempt: Attempt, why_not_resumable: str | None = None) -> Raised | Bad | Split | None:
        """Returns how the work ends, or None if it is to be tried again."""
        if attempt.could_not_import and not self._has_done_without_script:
            self._has_done_without_script = True
            return None
        attempt = attempt._replace(is_trial=self._is_on_trial and attempt.is_fresh)
        self._attempts.append(attempt)
        if attempt.shared and not self._case.target:  # A refusal names the work.
            self._case = self._describe()
        step, raised, remark, deaths = self._policy(attempt, not why_not_resumable).decide(self._attempts)
        if step is Step.RAISE:
            if attempt.is_trial and raised is attempt.outcome:
                self._explain_exception()
            self.end_trial()
            return raised
        if step is Step.BORROW:
            self._borrow(remark)
            return None
        case = self._case if self._case.target else self._describe()
        self._case = case._replace(remarks=[*case.remarks, *filter(None, [why_not_resumable, remark])])
        if step is Step.GO_FRESH or (step is Step.RETRY and attempt.is_trial):
            self._is_on_trial = True
            self._start_method.try_fresh()
            return None
        if attempt.is_trial and step is Step.SPLIT:
            self._stay_fresh(())
        self.end_trial()
        if step is Step.BACK_TO_FORK:
            self._start_method.fall_back()
        elif step is Step.SPLIT:
            self._attempts.clear()
            is_cure_known = not attempt.is_fresh and self._start_method.catch_up()
            return None if is_cure_known else Split(attempt, self._case)
        elif step is Step.GIVE_UP and deaths[-1].is_caught:
            return record_caught(self._bad_samples, self._case, deaths[-1], self._options)
        elif step is Step.GIVE_UP:
            for death in deaths if any(one.is_trial for one in self._attempts) else ():
                run_log().learn("site", self._bad_samples.family, death.incident.site)
            if deaths[0].incident.cause == "timeout" and deaths[0].was_cold:
                warm_up.note_timeout(self._start_method.family)
            return self._bad_samples.record_bad(self._case, deaths)
        return raised

    def give_up(self, why_not_resumable: str | None) -> Raised | Bad:
        """For a stream that was to be tried again, but could not be resumed. The error is that of its failure."""
        self.end_trial()
        if last_sharing(self._attempts) and not blamed(self._attempts):
            return self._policy(self._attempts[-1], False).refuse_sharing(self._attempts, str(why_not_resumable))
        if deaths := blamed(self._attempts) or [attempt for attempt in self._attempts if attempt.has_died]:
            remarks = [*self._case.remarks, *filter(None, [why_not_resumable])]
            return self._bad_samples.record_bad(self._case._replace(remarks=remarks), deaths)
        return Raised(self._attempts[0].error)

    def after_success(self, is_fresh: bool, losses: Collection[str]) -> None:
        """`losses`: what did not reach the sandbox, if that is fresh."""
        if self._is_on_trial and is_fresh:
            self._stay_fresh(losses)
        elif death := death_to_report(self._attempts):
            self._bad_samples.record_transient(self._case, death)
        self.end_trial()

    def end_trial(self) -> None:
        """Unless the fresh interpreter has proved to help, later work starts in a fork again."""
        if self._is_on_trial:
            self._is_on_trial = False
            self._start_method.end_trial()

    def _policy(self, attempt: Attempt, can_restart: bool) -> RetryPolicy:
        shared = (sharing := last_sharing(self._attempts)) and sharing.shared
        return RetryPolicy(
            self._options.retries,
            self._start_method.is_automatic,
            can_restart,
            self._always_repeats,
            is_known_site=attempt.has_died and run_log().knows("site", self._bad_samples.family, attempt.incident.site),
            is_stream=self._is_stream,
            can_borrow=bool(shared and loans.is_free(shared, self._takes_turns)),
            prefers_loan=bool(shared and self._prefers_loan(shared)),
            name=self._case.label if self._case.target else RetryPolicy.name,
            interpreter=self._options.python or RetryPolicy.interpreter,
        )

    def _explain_exception(self) -> None:
        """The exception may be the sample's own, or come from something that the fresh interpreter lacks."""
        if blamed(self._attempts) and run_log().learn("raised fresh", self._start_method.family):
            logging.getLogger("isolate").warning(
                "isolate: %s deadlocked in a fork, so the exception that follows is from a fresh interpreter. If that "
                "lacks something that the constructor does, put isolate.sandboxed on the class, or do it in setup=.",
                plain(self._case.label),
            )

    def _prefers_loan(self, shared: SharedDescriptor) -> bool:
        """The trainer waits during its own call, so with a loan that is just the program as it was written."""
        is_main = self._takes_turns and threading.current_thread() is threading.main_thread()
        is_own_call = is_main and (not _is_in_worker() or _is_workers_own(shared))
        return is_own_call or run_log().knows("borrows", self._start_method.family)

    def _borrow(self, remark: str | None) -> None:
        self.end_trial()
        sharing = last_sharing(self._attempts)
        assert sharing and sharing.shared
        self._start_method.borrowed.add(sharing.shared._replace(has_data=False))
        if _is_workers_own(sharing.shared):
            return
        warn_once(
            ("borrows", self._start_method.family),
            plain(
                f"{self._case.label} uses {sharing.shared.description}, which was opened before its sandbox was "
                "forked. That sandbox now has it, and others are refused it. Samples will be wrong if the caller uses "
                f"it too, so better open it in setup=.{f' ({remark})' if remark else ''}",
                2000,
            ),
        )

    def _stay_fresh(self, losses: Collection[str]) -> None:
        self._is_on_trial = False
        if (sharing := last_sharing(self._attempts)) and sharing.shared:
            why = f"{self._case.label} would share {sharing.shared.description} with other processes"
            losses = ["it is opened anew there, without what was done to it since it was first opened", *losses]
        elif error := first_fork_error(self._attempts):
            why = f"{self._case.label} raised {type(error).__name__}: {error}"
        else:
            in_forks = [attempt for attempt in blamed(self._attempts) if not attempt.is_fresh]
            why = str(self._case.failure(in_forks[-1])).partition("\n")[0]
        self._start_method.stay_fresh(why, losses)


def record_caught(bad_samples: BadSamples, case: Case, attempt: Attempt, options: Options) -> Bad | Raised:
    """For an exception that `catch=` names. Where the run does not go on, that exception is what is raised."""
    assert isinstance(attempt.outcome, Raised)
    if case.stage:  # No sample is to blame.
        return attempt.outcome
    remarks = [*case.remarks, *["it raised again when it was retried"] * bool(options.retries)]
    ending = bad_samples.record_bad(case._replace(recent=(), remarks=remarks), [attempt])
    if isinstance(ending, Raised) or options.on_crash != "raise":
        return ending
    add_to_traceback(attempt.error, ending.failure.report and f"isolate: its report is {plain(ending.failure.report)}")
    return attempt.outcome


def _is_in_worker() -> bool:
    return bool(server.current or multiprocessing.current_process().daemon)


def _is_workers_own(shared: SharedDescriptor) -> bool:
    """Whether a worker of torch's loader has opened it for its samples, as in worker_init_fn."""
    if server.current or not _is_in_worker():
        return False
    trainers = procfs.descriptor_names(os.getppid()).values()
    return bool(trainers) and procfs.descriptor_name("self", shared.number) not in trainers
