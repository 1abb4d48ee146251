"""Turns failed tries into a Failure, keeps it, and says when there have been too many."""

from __future__ import annotations

import dataclasses
import logging
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from isolate.broker.ladder import is_blameless
from isolate.data import fingerprint, torch_internals
from isolate.data.ledger import ledger
from isolate.data.options import Options
from isolate.data.recipe import recipe_for
from isolate.data.residents import Resident
from isolate.diagnosis import reportfile
from isolate.diagnosis.errors import SandboxError, error_for
from isolate.diagnosis.failure import Failure, Incident
from isolate.diagnosis.text import plain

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


class Judge:
    """For one dataset or function, which `subject` stands for."""

    def __init__(self, options: Options, subject: Resident, is_dataset: bool) -> None:
        self.options = options
        self._subject = subject
        self._is_dataset = is_dataset
        thing = subject.get()
        kind = type(thing) if is_dataset else thing
        #: Equal for all instances of a class, in every worker.
        self.family = f"{str(kind.__module__).replace('__mp_', '__')}.{kind.__qualname__}"
        if "<locals>" in self.family:
            self.family += f" {id(kind)}"
        if options.avoid and is_dataset:
            options.avoid.check_belongs_to(thing)

    @property
    def dataset(self) -> Any:
        return self._subject.get() if self._is_dataset else None

    def known_bad(self, index: Any, goes_on: bool) -> Failure | None:
        """A sample from `avoid=`; or, if the run goes on past bad samples, one that has failed already."""
        key = index if type(index) is int else fingerprint.index_key(index)
        avoid = self.options.avoid
        if avoid and key in avoid.samples:
            listed = avoid.samples[key][0] or Failure(cause="exit", target=type(self.dataset).__name__, index=index)
            remark = f"it was not loaded, because it is listed in {avoid.source}"
            return dataclasses.replace(listed, remarks=(remark,), policy=self.options.policy)
        if not goes_on:
            return None
        book = ledger()
        book.refresh()
        if key not in book.bad_indices:
            return None
        dataset = self.dataset
        known = book.bad.get(self._key(), {}).get(self._sample(dataset, index))
        if known is None or known.marks.get("") != str(self._subject.generation):
            return None
        # A change to the dataset may have cured it. A hang is too dear to try again, if describe= says it is the same.
        if not (known.failure.cause == "timeout" and self.options.describe):
            marks = fingerprint.attribute_marks(dataset)
            if any(marks.get(name) != mark for name, mark in known.marks.items() if name):
                return None
        return known.failure

    def convict(self, case: Case, self_changing: Iterable[str] = ()) -> Bad | SandboxError:
        """The exception to raise for a call that was given up. `self_changing`: attributes that calls write."""
        incident, was_fresh = case.incidents[-1]
        confirmed = ("fresh" if was_fresh else "fork") if len(case.incidents) > 1 else None
        failure = self._failure(case, incident, confirmed=confirmed)
        if case.stage or is_blameless(incident):
            return error_for(self._save(failure, case))
        book, key, dataset = ledger(), self._key(), self.dataset
        sample = self._sample(dataset, case.index) if case.target[-1:] != ")" else (None, case.target)
        is_new = book.learn("bad", key, sample)
        earlier = book.bad.get(key, {})
        failure = dataclasses.replace(failure, bad_so_far=len(earlier) + (sample not in earlier))
        if sample in earlier:
            failure = dataclasses.replace(failure, report=earlier[sample].failure.report)
        else:
            failure = self._save(failure, case)
        marks = {name: mark for name, mark in fingerprint.attribute_marks(dataset).items() if name not in self_changing}
        book.add_bad(key, sample, failure, {**marks, "": str(self._subject.generation)})
        if self.options.on_crash != "raise":
            limit = self.options.max_failures
            if limit is not None and len(book.bad[key]) > limit:
                return self.too_many(f"{len(book.bad[key])} samples are bad, which is more than max_failures={limit}")
            if is_new:
                self._tell(failure)
        return Bad(failure)

    def acquit(self, case: Case) -> None:
        """The sample failed and then passed alone."""
        failure = self._save(self._failure(case, case.incidents[0][0], delivered=True), case)
        ledger().add_delivered()
        self._tell(failure)

    def too_many(self, reason: str) -> SandboxError:
        samples = list(ledger().bad.get(self._key(), {}).values())
        if not samples:
            return SandboxError(reason)
        first = samples[0].failure
        return type(error_for(first))(f"{reason}. The first was:\n{first}", first)

    def _failure(self, case: Case, incident: Incident, **verdict: Any) -> Failure:
        worker = torch_internals.worker_info()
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
            rank=torch_internals.rank(),
            worker=worker and worker.id,
            **verdict,
        )

    def _save(self, failure: Failure, case: Case) -> Failure:
        recipe = recipe_for(self.dataset, case.function)
        return reportfile.save(dataclasses.replace(failure, recipe=recipe), self.options.report_dir)

    def _tell(self, failure: Failure) -> None:
        """The first failure at a place gets its whole report, and later ones a line."""
        text = str(failure)
        if not ledger().learn("told", self._key(), failure.site, failure.delivered):
            outcome = "; it passed alone and was delivered" * failure.delivered
            text = text.partition("\n")[0] + outcome + (f" ({plain(failure.report)})" if failure.report else "")
        _log.warning("isolate: %s", text)

    def _key(self) -> str:
        if self._subject.lineage:
            return self._subject.lineage
        attributes = getattr(self.dataset, "__dict__", {})
        texts = [value for value in attributes.values() if isinstance(value, str)]
        return f"{self.family} {fingerprint.length_of(self.dataset)} {reprlib.repr(texts)}"

    def _sample(self, dataset: Any, index: Any) -> tuple[Any, str]:
        what = fingerprint.description_of(self.options.describe, dataset, index)
        return fingerprint.index_key(index), what or fingerprint.record_mark(dataset, index)
