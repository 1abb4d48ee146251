"""Loads the samples of a report from a dataset that is at hand, and says what came of it."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from isolate._diagnosis.facts import fields_of
from isolate._diagnosis.failure import Failure
from isolate._diagnosis.origin import summary_of
from isolate._diagnosis.values import Unrestored
from isolate._supervise.fingerprint import description_of

from .. import lines_without
from .narrow import Finding, narrow
from .rebuild import Subject
from .trials import Step, Trials, say

_SHOWN_SUSPECTS = 16


class Verdict(NamedTuple):
    status: int
    lines: list[str]
    #: Whether it has failed as in the report. Another exception gives the status 1 too.
    has_died: bool = False


def replay(failure: Failure, subject: Subject, timeout: float | None, inline: bool) -> Verdict:
    if subject.record.lost:
        say(f"This may not be the sample that failed: {subject.record.lost}.")
    verdicts = []
    for index in subject.record.moved_to:
        moved = dataclasses.replace(failure, index=index, recent=())  # The earlier indices mean other samples now.
        verdict = _replay(moved, subject, timeout, inline)
        verdicts.append(
            verdict._replace(lines=[f"The record of {failure.label} is now {moved.label}.", *verdict.lines])
        )
        if verdict.has_died:
            return verdicts[-1]
    return verdicts[0] if verdicts else _replay(failure, subject, timeout, inline)


def _replay(failure: Failure, subject: Subject, timeout: float | None, inline: bool) -> Verdict:
    trials = Trials(subject, dataclasses.replace(subject.options, timeout=timeout or subject.options.timeout))
    history, last = _steps(failure, subject)
    if inline:
        trials.run_inline([*history, *last])
        return Verdict(0, [f"{failure.label} loads this time."])
    say(f"Loading {failure.label} alone.")
    death = trials.run(last)
    error, finding = trials.error, death and Finding(death, last[: last.index(death.step)])
    if not (finding or error) and history:
        finding = narrow(trials, history, last, may_be_heap=failure.cause in ("signal", "garbled"))
    if finding:
        return Verdict(1, _describe(finding, failure, subject), has_died=True)
    if error and failure.cause == "exception":
        is_same = str(failure.detail).partition(":")[0] == type(error).__name__
        verdict = f"{failure.label} raises {'again' if is_same else 'another exception this time'}: {summary_of(error)}"
        return Verdict(1, [*str(error.__cause__ or "").strip().splitlines(), verdict], has_died=is_same)
    if error:
        return Verdict(1, [f"{failure.label} does not crash this time, but raises {type(error).__name__}: {error}"])
    tried = f", alone or after the {len(history)} samples before it" if history else ""
    if trials.was_cut_short:
        tried += f", in its first {subject.max_items} items. It may be endless, so the replay stops there"
    return Verdict(0, [f"{failure.label} does not fail this time{tried}."])


def _steps(failure: Failure, subject: Subject) -> tuple[list[Step], list[Step]]:
    """The samples that may have done damage earlier, and the sample or batch that failed."""
    is_batch = subject.method == "__getitems__" and isinstance(failure.index, list)
    # A failure at the sandbox's start has no index, and any sample will start a sandbox.
    index: Any = 0 if failure.index is None and failure.stage else failure.index
    last = [Step(each) for each in (index if is_batch and index else [index])]
    recent = () if failure.confirmed or subject.call else failure.recent
    history = [Step(each) for each in recent if not isinstance(each, Unrestored)]
    last[0].random_states = subject.random_states
    if history:
        history[0].random_states = subject.first_random_states
    return history, last


def _describe(finding: Finding, failure: Failure, subject: Subject) -> list[str]:
    def failure_at(step: Step) -> Failure:
        index = failure.index if subject.call else step.index
        description = description_of(subject.options.describe if index is not None else None, subject.thing, index)
        facts = fields_of(finding.death.incident)
        return Failure(**facts, target=failure.target, index=index, description=description, stage=finding.death.stage)

    def label(step: Step) -> str:
        one = failure_at(step)
        return one.label + (f" ({one.description})" if one.description else "")

    victim, suspects = label(finding.death.step), finding.suspects
    lines = lines_without(str(failure_at(finding.death.step)), "carry on")
    if finding.death.stage:
        verdict = "It fails before any sample is loaded."
    elif finding.needs_heap_checks:
        verdict = f"The guilty sample is {victim}: under glibc's heap checks, it fails alone."
    elif not suspects:
        verdict = f"{victim} fails alone."
    elif finding.follows_any:
        verdict = f"{victim} passes alone, and fails after other samples, but no one of them is to blame."
    elif len(suspects) == 1:
        verdict = f"The guilty sample is {label(suspects[0])}: {victim} fails after it, and passes without it."
    else:
        shown = ", ".join(repr(step.index) for step in suspects[:_SHOWN_SUSPECTS])
        more = ", ..." * (len(suspects) > _SHOWN_SUSPECTS)
        verdict = f"{victim} passes alone, and fails after these {len(suspects)} samples together: {shown}{more}"
    return [*lines, verdict]
