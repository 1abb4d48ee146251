"""What is known to be bad in one dataset or function. It records each failure, and says when there are too many."""

from __future__ import annotations

import dataclasses
import logging
import os
import sys
import traceback
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from isolate import _torch_internals
from isolate._diagnosis import reportfile
from isolate._diagnosis.failure import Failure
from isolate._diagnosis.text import plain
from isolate._errors import SandboxError, error_for
from isolate._options import Options
from isolate._process.child import reap_the_dying
from isolate._process.outcomes import Raised
from isolate._startup.environment import run_options
from isolate._startup.flags import with_flags
from isolate._state.state_digest import state_digest
from isolate._state.targets import Target
from isolate._supervise import fingerprint
from isolate._supervise.recipe import Moment, recipe_for
from isolate._supervise.reproduce import how_started, how_to_replay
from isolate._supervise.retry import Attempt, is_blameless
from isolate._supervise.run_log import run_log


class Bad(NamedTuple):
    """Returned in place of a sample that is bad. `on_crash` decides what follows."""

    failure: Failure


class Case(NamedTuple):
    """The call or batch that has failed, for its report."""

    #: "Scans", or "decode('a.jpg')".
    target: str
    index: Any = None
    #: Set if the work is no single sample, so that no sample can be blamed.
    stage: str | None = None
    #: The indices that the process had served before the first failure.
    recent: Sequence[Any] = ()
    remarks: Sequence[str] = ()
    #: The Sandboxed that was called.
    function: Any = None
    moment: Moment = Moment()
    #: The dataset's attributes that its own calls change.
    self_changing: Collection[str] = ()

    @property
    def label(self) -> str:
        return Failure(cause="exit", target=self.target, index=self.index, stage=self.stage).label

    def failure(self, attempt: Attempt) -> Failure:
        facts = {"target": self.target, "index": self.index, "recent": tuple(self.recent)}
        return Failure(
            **vars(attempt.incident), **facts, stage=attempt.stage or self.stage, remarks=tuple(self.remarks)
        )


class BadSamples:
    """`subject` is the dataset or the function. What is recorded goes into the run's log, which all workers read."""

    def __init__(self, options: Options, subject: Target, is_dataset: bool) -> None:
        self._options = options
        self._subject = subject
        self._is_dataset = is_dataset
        thing = subject.get()
        #: Equal for all instances of a class, in every worker.
        self.family = fingerprint.family_name(type(thing) if is_dataset else thing)
        self._key = f"{self.family} {self._identity() if is_dataset else ''}"
        if options.avoid and is_dataset:
            options.avoid.check_belongs_to(thing, options.describe)

    @property
    def dataset(self) -> Any:
        return self._subject.get() if self._is_dataset else None

    def known(self, index: Any, only_listed: bool = False) -> Failure | None:
        """The failure of a sample that `avoid=` lists, or that has failed already in a run that goes on past it."""
        key = index if type(index) is int else fingerprint.index_key(index)
        options = self._options
        if options.avoid and key in options.avoid.samples and (listed := options.avoid.failure_at(self.dataset, index)):
            remark = f"it was not loaded, because it is listed in {options.avoid.source}"
            return dataclasses.replace(listed, remarks=(remark,), policy=options.policy)
        if only_listed or options.on_crash == "raise" or key not in run_log().bad_indices():
            return None
        known = run_log().bad_in(self._key).get(self._sample(index))
        if known is None or known.marks is None:
            return None
        # A change to the dataset may have cured it. A hang is too dear to try again, if describe= says it is the same.
        if known.failure.cause == "timeout" and options.describe:
            return known.failure
        (then,) = known.marks
        now = None if then is None else state_digest(self.dataset)
        return known.failure if (options.describe if now is None else now == then) else None

    def record_bad(self, case: Case, deaths: Sequence[Attempt]) -> Bad | Raised:
        """For work that is given up. It is an error if no sample is to blame, or if too many are."""
        last = deaths[-1]
        is_confirmed = len(deaths) > 1 and not is_blameless(last.incident)
        failure = self._failure(case, last, confirmed=("fresh" if last.is_fresh else "fork") if is_confirmed else None)
        blames_sample = not (failure.stage or is_blameless(failure) or last.position is not None)
        if not blames_sample or self._options.on_crash == "raise":
            reap_the_dying()  # The start of the next sandbox would do this, but there may be none.
        if not blames_sample:
            return Raised(error_for(self._save(failure, case)))

        if case.target.endswith(")"):  # a call, and not an index
            sample = None, f"{case.target} {fingerprint.call_mark(case.moment.arguments)}"
        else:
            sample = self._sample(case.index)
        is_new = run_log().learn("bad", self._key, sample)
        earlier = run_log().bad_in(self._key)
        failure = dataclasses.replace(failure, bad_so_far=len(earlier) + (sample not in earlier))
        if sample in earlier:
            first = earlier[sample].failure
            failure = dataclasses.replace(failure, report=first.report, replay=first.replay)
        else:
            failure = self._save(failure, case)
        is_asked_for = self._is_dataset and self._options.on_crash != "raise"
        run_log().add_bad(self._key, sample, failure, [state_digest(self.dataset) if is_asked_for else None])
        if self._options.on_crash != "raise":
            count, limit = len(run_log().bad_in(self._key)), self._options.max_failures
            if limit is not None and count > limit:
                reason = f"{count} samples are bad, which is more than max_failures={limit}"
                return Raised(self.too_many(with_flags(reason) if failure.under_run else reason))
            if is_new:
                self._log(failure)
        return Bad(failure)

    def record_transient(self, case: Case, death: Attempt) -> None:
        """For work that failed, and then passed in a new process."""
        failure = self._save(self._failure(case, death, delivered=True), case)
        run_log().add_delivered()
        self._log(failure)

    def too_many(self, reason: str) -> SandboxError:
        samples = list(run_log().bad_in(self._key).values())
        if not samples:
            return SandboxError(reason)
        first = samples[0].failure
        return type(error_for(first))(f"{reason}. The first was:\n{first}", first)

    def _failure(self, case: Case, death: Attempt, **verdict: Any) -> Failure:
        worker = _torch_internals.worker_info()
        describe = self._options.describe if case.index is not None else None
        return dataclasses.replace(
            case.failure(death),
            description=fingerprint.description_of(describe, self.dataset, case.index),
            policy=self._options.policy,
            rank=_torch_internals.rank(),
            worker=worker and worker.id,
            python=sys.executable or None,
            under_run=_follows_flags(case),
            **verdict,
        )

    def _save(self, failure: Failure, case: Case) -> Failure:
        # The samples before it are replayed only if it has not been shown to fail alone.
        moment = case.moment._replace(first_random_states=None) if failure.confirmed else case.moment
        function = case.function if self._is_dataset else self._subject.get()
        recipe = recipe_for(self._subject, function, case.index, moment, self._options, case.self_changing)
        failure = dataclasses.replace(failure, recipe=recipe | how_started())
        failure = dataclasses.replace(failure, replay=how_to_replay(failure))
        return reportfile.save(failure, self._options.report_dir, lambda: run_log().learn("cannot save"))

    def _log(self, failure: Failure) -> None:
        """The first failure at a place in the code gets its whole report, and later ones a line."""
        text = str(failure)
        if not run_log().learn("told", self._key, failure.site, failure.delivered):
            outcome = "; it passed alone and was delivered" * failure.delivered
            text = text.partition("\n")[0] + outcome + (f" ({plain(failure.report)})" if failure.report else "")
        logging.getLogger("isolate").warning("isolate: %s", text)

    def _identity(self) -> str:
        """What tells the dataset from others of its class. A spawned worker's copy has only its contents."""
        if self._subject.shared_name:
            return self._subject.shared_name
        attributes = getattr(self.dataset, "__dict__", {})
        texts = sorted(str(value) for value in attributes.values() if isinstance(value, str | os.PathLike))
        return f"{fingerprint.length_of(self.dataset)} {fingerprint.call_mark(repr(texts))}"

    def _sample(self, index: Any) -> tuple[Any, str]:
        what = fingerprint.description_of(self._options.describe, self.dataset, index)
        return fingerprint.index_key(index), what or fingerprint.record_mark(self.dataset, index)


def _follows_flags(case: Case) -> bool:
    """The flags of `run` reach a dataset only through a DataLoader: on our engine, or in torch's own fetch loop."""
    if run_options() is None:
        return False
    function = case.function
    if function is None or str(getattr(function.function, "__module__", "")).startswith("isolate._loading."):
        return True
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return function.name in ("__getitem__", "__getitems__") and "torch.utils.data._utils.fetch" in callers
