"""What is known to be bad in one dataset or function. It records each failure, and says when there are too many."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import sys
import traceback
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from isolate import _torch_internals
from isolate._diagnosis import reportfile
from isolate._diagnosis.facts import fields_of
from isolate._diagnosis.failure import Failure
from isolate._diagnosis.text import plain
from isolate._errors import SandboxError, error_for
from isolate._options import Options
from isolate._process.child import reap_the_dying
from isolate._process.outcomes import Raised
from isolate._startup.environment import run_options
from isolate._startup.flags import with_flags
from isolate._state.targets import Target
from isolate._supervise import budget, cures, fingerprint
from isolate._supervise.avoided import Avoided, layers_for
from isolate._supervise.bad_entry import Entry, place_of
from isolate._supervise.failure_records import log_failure, remind_trainer
from isolate._supervise.known_samples import CHANGED, KnownSamples, describes_parts, entry_for_call, say_not_applied
from isolate._supervise.recipe import Moment, recipe_for
from isolate._supervise.records import first_change, numbers_of, record_at
from isolate._supervise.reproduce import how_started, how_to_replay
from isolate._supervise.retry import Attempt, is_blameless
from isolate._supervise.run_log import BadInDataset, run_log
from isolate._supervise.subsets import inner_datasets, inner_indices, locate, parts_of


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
        facts |= fields_of(attempt.incident)
        return Failure(**facts, stage=attempt.stage or self.stage, remarks=tuple(self.remarks))


def suspects_among(dataset: Any, indices: Sequence[Any]) -> Sequence[Any]:
    """Those that lead to an index at which some dataset has a bad sample. It reads the run's log once."""
    if not (bad := run_log().bad_indices()):
        return ()
    try:
        keys = fingerprint.index_keys(inner_indices(dataset, indices))
    except Exception:  # It is no number, or the dataset will refuse it.
        return indices
    return () if bad.isdisjoint(keys) else [index for index, key in zip(indices, keys, strict=True) if key in bad]


class BadSamples:
    """`subject` is the dataset or the function. What is recorded goes into the run's log, which all workers read.

    A loader has one for each part of its dataset, and passes those of the `whole`.
    """

    def __init__(self, options: Options, subject: Target, is_dataset: bool, whole: KnownSamples | None = None) -> None:
        self._options = options
        self._subject = subject
        self._is_dataset = is_dataset
        thing = subject.get()
        #: Equal for all instances of a class, in every worker.
        self.family = fingerprint.family_name(type(thing) if is_dataset else thing)
        self._known = whole or KnownSamples(subject, options, describes_parts(options, thing))
        self._is_of_loader = whole is not None
        self._has_parts = is_dataset and bool(inner_datasets(thing))
        self._must_recall = is_dataset and bool(options.remember) and not whole
        self._avoided = None
        if options.avoid and is_dataset:
            places = layers_for(options.avoid, thing, options.describe)
            self._avoided = Avoided(options.avoid, thing, places, options.describe)
        budget.check_share(options, self.dataset, type(thing).__name__ if is_dataset else thing.__qualname__)

    @property
    def dataset(self) -> Any:
        return self._subject.get() if self._is_dataset else None

    def known(self, index: Any) -> Failure | None:
        """The failure of a sample that `avoid=` lists, or that has failed already in a run that goes on past it."""
        options = self._options
        if self._avoided and (listed := self._avoided.failure_at(self.dataset, index, options.policy)):
            return self._at(index, listed)
        if options.on_crash == "raise":
            return None
        self._recall_once()
        if not (bad_indices := run_log().bad_indices()):
            return None
        part, key = self._locate(index)
        if key not in bad_indices or not (verdicts := self._known.bad_in(part).verdicts):
            return None
        description = fingerprint.description_of(options.describe, self.dataset, index)
        found = verdicts.get(place_of(key, record_at(part, key), description))
        entry = found and self._still_valid(found, part)
        # The sample that has broken the budget must do so again, also in a restarted job.
        if not entry or self._excess(part, entry):
            return None
        remind_trainer()
        return self._at(index, entry.marked(dataclasses.replace(entry.failure, policy=options.policy)))

    def may_know_any(self, indices: Sequence[Any]) -> bool:
        """False if `known` would give None for each of them. It takes about as long as one call of that."""
        if self._avoided and self._avoided.may_list_any(indices):
            return True
        if self._options.on_crash == "raise":
            return False
        self._recall_once()
        return len(suspects_among(self.dataset, indices)) > 0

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

        is_call = case.target.endswith(")") or not self._is_dataset
        part, key = (self._subject.get(), None) if is_call else self._locate(case.index)
        if is_call:
            part = parts_of(part)[0]
            entry = entry_for_call(failure, case.moment.arguments)
        else:
            with contextlib.suppress(ValueError):  # The write will tell of a file that has been replaced.
                self._known.recall(only_new=not self._must_recall)  # Other ranks may have added to it.
            self._must_recall = False
            entry = self._known.entry_for(part, key, failure, last.incident, case.self_changing)
            entry = dataclasses.replace(entry, limit=cures.limit_for(failure.cause, self._options))
        holder, log = self._known.key_of(part), run_log()
        is_new = log.learn("bad", holder, entry.sample)
        first = self._known.bad_in(part).first.get(entry.sample)
        count = sum(len(bad.first) for bad in self._counted()[0]) + (first is None)
        failure = dataclasses.replace(failure if is_call else entry.marked(failure), bad_so_far=count)
        if first and not is_new:
            failure = dataclasses.replace(failure, report=first.report, replay=first.replay)
        else:
            failure = self._save(failure, case)
        entry = dataclasses.replace(entry, failure=failure)
        if is_call:
            log.add_bad([(holder, entry)], None)
        else:
            self._known.add(part, entry)
        if is_new:
            self._log(failure)
        if reason := self._excess(part, entry):
            return Raised(self.too_many(with_flags(reason) if failure.under_run else reason))
        return Bad(failure)

    def record_transient(self, case: Case, death: Attempt) -> None:
        """For work that failed, and then passed in a new process."""
        failure = self._save(self._failure(case, death, delivered=True), case)
        run_log().add_delivered()
        self._log(failure)

    def too_many(self, reason: str) -> SandboxError:
        found = [(bad.order[name], one) for bad in self._counted()[0] for name, one in bad.first.items()]
        if not found:
            return SandboxError(reason)
        first = min(found, key=lambda pair: pair[0])[1]
        return type(error_for(first))(f"{reason}. The first was:\n{first}", first)

    def _recall_once(self) -> None:
        if self._must_recall:
            self._known.recall()
            self._must_recall = False

    def _locate(self, index: Any) -> tuple[Any, Any]:
        """The part that holds a sample, and the index_key there."""
        part = self.dataset
        if self._has_parts:
            with contextlib.suppress(Exception):  # The dataset will refuse the index itself.
                part, index = locate(part, index)
        return part, index if type(index) is int else fingerprint.index_key(index)

    def _at(self, index: Any, failure: Failure) -> Failure:
        """A stored failure may have been met through another Subset, and has only the JSON form of its index."""
        return dataclasses.replace(failure, target=type(self.dataset).__name__, index=index)

    def _still_valid(self, found: dict[Any, tuple[Entry, bool]], part: Any) -> Entry | None:
        """A change to the dataset may have cured a sample, or put another one at its index."""
        describe = self._options.describe
        *_, (latest, is_of_this_run) = found.values()
        # A hang is too dear to try again, if describe= says that it is the same.
        if describe and is_of_this_run and latest.failure.cause == "timeout":
            return latest
        now = None if list(found) == [None] else self._known.recent_state(part)
        if now is not None and now in found:
            entry = found[now][0]
        elif describe and now is None and (is_of_this_run or None in found):
            entry = latest
        else:
            # A restart changes much that no sample depends on, such as the job's id.
            earlier = [one for one, is_own in found.values() if not is_own and one.is_identified]
            numbers = numbers_of(part) if earlier else {}
            if not (same := [one for one in earlier if not first_change(one.numbers, numbers)]):
                if not is_of_this_run:
                    number = earlier and first_change(earlier[-1].numbers, numbers)
                    say_not_applied(latest, f"{number} has changed" if number else CHANGED)
                return None
            entry = same[-1]
        if not is_of_this_run and (cure := cures.cured_by_options(entry, self._options)):
            say_not_applied(entry, cure)
            return None
        return entry

    def _counted(self) -> tuple[list[BadInDataset], list[Any]]:
        """The bad samples that share the budget, and their datasets. A share is one of all that the loader loads."""
        known, parts = self._known, parts_of(self._subject.get())
        if budget.is_share(self._options):
            whole = known.subject.get() if self._is_of_loader else budget.dataset_around(parts)
            parts = parts if whole is None else parts_of(whole)
        return [known.bad_in(part) for part in parts], parts

    def _excess(self, part: Any, entry: Entry) -> str | None:
        """Why the run cannot go on past this sample, if those that were found before it have used the budget up."""
        given, bad = self._options.max_failures, self._known.bad_in(part)
        number = bad.order.get(bad.sample_at.get(entry.place, ""), run_log().counted)
        if given is None or self._options.on_crash == "raise":
            return None
        is_share = budget.is_share(self._options)
        if number < (budget.allowed_by(given, [part])[0] if is_share else given):
            return None
        counted, parts = self._counted()
        allowed, total = budget.allowed_by(given, parts) if is_share else (int(given), 0)
        count = sum(len(one.order) for one in counted)
        if count <= allowed or sum(other < number for one in counted for other in one.order.values()) < allowed:
            return None
        reason = f"{count} samples are bad, which is more than max_failures={given}"
        reason += f" allows: {allowed} of {total}" * is_share
        if path := self._options.remember:
            reason += f". Those in {plain(path, 1000)} count too, so delete the lines of any that are repaired"
        return reason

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
        failure = dataclasses.replace(failure, recipe=failure.recipe | recipe | how_started())
        failure = dataclasses.replace(failure, replay=how_to_replay(failure))
        return reportfile.save(failure, self._options.report_dir, lambda: run_log().learn("cannot save"))

    def _log(self, failure: Failure) -> None:
        """The first failure at a place in the code gets its whole report, and later ones a line.

        A failure that is raised is shown by its exception, so its record is only for those who ask for INFO.
        """
        text, is_raised = str(failure), failure.policy == "raise" and not failure.delivered
        holder = self._known.key_of(parts_of(self._subject.get())[0])
        if is_raised or not run_log().learn("told", holder, failure.site, failure.delivered):
            outcome = "; it passed alone and was delivered" * failure.delivered
            text = text.partition("\n")[0] + outcome + (f" ({plain(failure.report)})" if failure.report else "")
        # In plain values, and without the random states, it can go to any process.
        recipe = {name: value for name, value in failure.recipe.items() if name == "entry"}
        brief = reportfile.from_json(reportfile.to_json(dataclasses.replace(failure, recipe=recipe)))
        log_failure(logging.INFO if is_raised else logging.WARNING, text, brief)


def _follows_flags(case: Case) -> bool:
    """The flags of `run` reach a dataset only through a DataLoader: on our engine, or in torch's own fetch loop."""
    if run_options() is None:
        return False
    function = case.function
    if function is None or str(getattr(function.function, "__module__", "")).startswith("isolate._loading."):
        return True
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return function.name in ("__getitem__", "__getitems__") and "torch.utils.data._utils.fetch" in callers
