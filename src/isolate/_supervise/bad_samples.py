"""Turns failed tries into a Failure, keeps it, and says when there have been too many."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from isolate import _torch_internals
from isolate._diagnosis import reportfile
from isolate._diagnosis.failure import Failure, Incident
from isolate._diagnosis.text import plain
from isolate._errors import SandboxError, error_for
from isolate._options import Options
from isolate._process.child import reap_the_dying
from isolate._state.targets import Target
from isolate._supervise import fingerprint
from isolate._supervise.recipe import Moment, recipe_for
from isolate._supervise.retry import is_blameless
from isolate._supervise.run_log import run_log

_log = logging.getLogger("isolate")


class Bad(Exception):
    """A sample is bad, and `on_crash` decides what follows."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Case(NamedTuple):
    """One call, and how its tries went."""

    #: What a report calls it: "Scans", or "decode('a.jpg')".
    target: str
    index: Any
    #: Each with whether it was in a fresh interpreter.
    incidents: Sequence[tuple[Incident, bool]]
    stage: str | None = None
    recent: Sequence[Any] = ()
    remarks: Sequence[str] = ()
    function: Any = None
    moment: Moment = Moment()


class BadSamples:
    """For one dataset or function, which `subject` stands for."""

    def __init__(self, options: Options, subject: Target, is_dataset: bool) -> None:
        self.options = options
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

    def known_bad(self, index: Any, goes_on: bool) -> Failure | None:
        """A sample from `avoid=`; or, if the run goes on past bad samples, one that has failed already."""
        key = index if type(index) is int else fingerprint.index_key(index)
        avoid = self.options.avoid
        if avoid and key in avoid.samples and (listed := avoid.failure_at(self.dataset, index)):
            remark = f"it was not loaded, because it is listed in {avoid.source}"
            return dataclasses.replace(listed, remarks=(remark,), policy=self.options.policy)
        if not goes_on:
            return None
        book = run_log()
        book.refresh()
        if key not in book.bad_indices:
            return None
        dataset = self.dataset
        known = book.bad.get(self._key, {}).get(self._sample(dataset, index))
        if known is None or known.marks is None:
            return None
        # A change to the dataset may have cured it. A hang is too dear to try again, if describe= says it is the same.
        if not (known.failure.cause == "timeout" and self.options.describe):
            marks = fingerprint.attribute_marks(dataset)
            if any(marks.get(name) != mark for name, mark in known.marks.items()):
                return None
        return known.failure

    def record_bad(self, case: Case, self_changing: Collection[str] = ()) -> Bad | SandboxError:
        """The exception to raise for a call that was given up. `self_changing`: attributes that calls write."""
        incident, was_fresh = case.incidents[-1]
        is_confirmed = len(case.incidents) > 1 and not is_blameless(incident)
        confirmed = ("fresh" if was_fresh else "fork") if is_confirmed else None
        failure = self._failure(case, incident, confirmed=confirmed)
        if case.stage or is_blameless(incident) or self.options.on_crash == "raise":
            reap_the_dying()  # No new sandbox may follow, which would see to that.
        if case.stage or is_blameless(incident):
            return error_for(self._save(failure, case, self_changing))
        book, key, dataset = run_log(), self._key, self.dataset
        if case.target.endswith(")"):  # a call, and not an index
            sample = None, f"{case.target} {fingerprint.call_mark(case.moment.arguments)}"
        else:
            sample = self._sample(dataset, case.index)
        is_new = book.learn("bad", key, sample)
        earlier = book.bad.get(key, {})
        failure = dataclasses.replace(failure, bad_so_far=len(earlier) + (sample not in earlier))
        if sample in earlier:
            failure = dataclasses.replace(failure, report=earlier[sample].failure.report)
        else:
            failure = self._save(failure, case, self_changing)
        marks = {name: mark for name, mark in fingerprint.attribute_marks(dataset).items() if name not in self_changing}
        book.add_bad(key, sample, failure, marks)
        if self.options.on_crash != "raise":
            limit = self.options.max_failures
            if limit is not None and len(book.bad[key]) > limit:
                return self.too_many(f"{len(book.bad[key])} samples are bad, which is more than max_failures={limit}")
            if is_new:
                self._tell(failure)
        return Bad(failure)

    def record_transient(self, case: Case, self_changing: Collection[str] = ()) -> None:
        """The sample failed and then passed alone."""
        failure = self._save(self._failure(case, case.incidents[0][0], delivered=True), case, self_changing)
        run_log().add_delivered()
        self._tell(failure)

    def has_convicted(self, indices: Sequence[Any]) -> bool:
        bad = {key for key, _ in list(run_log().bad.get(self._key, ()))}
        return not bad.isdisjoint(map(fingerprint.index_key, indices))

    def too_many(self, reason: str) -> SandboxError:
        samples = list(run_log().bad.get(self._key, {}).values())
        if not samples:
            return SandboxError(reason)
        first = samples[0].failure
        return type(error_for(first))(f"{reason}. The first was:\n{first}", first)

    def _failure(self, case: Case, incident: Incident, **verdict: Any) -> Failure:
        worker = _torch_internals.worker_info()
        describe = self.options.describe if case.index is not None else None
        return Failure(
            **vars(incident),
            target=case.target,
            index=case.index,
            description=fingerprint.description_of(describe, self.dataset, case.index),
            stage=case.stage,
            recent=tuple(case.recent),
            remarks=tuple(case.remarks),
            policy=self.options.policy,
            rank=_torch_internals.rank(),
            worker=worker and worker.id,
            **verdict,
        )

    def _save(self, failure: Failure, case: Case, self_changing: Collection[str]) -> Failure:
        # The samples before it are replayed only if it has not been shown to fail alone.
        moment = case.moment._replace(first_random_states=None) if failure.confirmed else case.moment
        function = case.function if self._is_dataset else self._subject.get()
        recipe = recipe_for(self._subject, function, case.index, moment, self.options, self_changing)
        failure = dataclasses.replace(failure, recipe=recipe)
        return reportfile.save(failure, self.options.report_dir, lambda: run_log().learn("cannot save"))

    def _tell(self, failure: Failure) -> None:
        """The first failure at a place gets its whole report, and later ones a line."""
        text = str(failure)
        if not run_log().learn("told", self._key, failure.site, failure.delivered):
            outcome = "; it passed alone and was delivered" * failure.delivered
            text = text.partition("\n")[0] + outcome + (f" ({plain(failure.report)})" if failure.report else "")
        _log.warning("isolate: %s", text)

    def _identity(self) -> str:
        """What tells the dataset from others of its class. A spawned worker's copy has only its contents."""
        if self._subject.lineage:
            return self._subject.lineage
        attributes = getattr(self.dataset, "__dict__", {})
        texts = sorted(str(value) for value in attributes.values() if isinstance(value, str | os.PathLike))
        return f"{fingerprint.length_of(self.dataset)} {fingerprint.call_mark(repr(texts))}"

    def _sample(self, dataset: Any, index: Any) -> tuple[Any, str]:
        what = fingerprint.description_of(self.options.describe, dataset, index)
        return fingerprint.index_key(index), what or fingerprint.record_mark(dataset, index)
