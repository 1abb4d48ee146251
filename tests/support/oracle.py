"""Judges a scenario: each field of each sample is the plain dataset's, or isolate has warned of its attribute."""

import collections
import dataclasses
import re

from scenarios import CLASS_NAME, play

#: This warning is about a fault that the plain dataset has too. It neither excuses a field nor counts against isolate.
COPIED_GENERATOR = "every worker has a copy of the generator"


@dataclasses.dataclass
class Verdict:
    #: For each kind of fault, which is mostly a habit's name, its first instance.
    faults: dict = dataclasses.field(default_factory=dict)
    counts: collections.Counter = dataclasses.field(default_factory=collections.Counter)


def check(scenario):
    return compare(scenario, play(scenario, is_protected=False), play(scenario, is_protected=True))


def compare(scenario, plain, protected):
    assert not plain.error, f"the plain dataset failed in {scenario}: {plain.error}"
    verdict, parts = Verdict(), scenario.parts()
    warned = [text for text in protected.warnings if COPIED_GENERATOR not in text]
    verdict.counts.update(
        {"examples": 1, "crashes": protected.crashes, "kills": protected.kills, "warnings": len(warned)}
    )
    verdict.counts.update(_step_kind(step) for step in scenario.steps)
    if protected.error:
        verdict.faults["error"] = protected.error
    if all(part.is_typical for part in parts.values()):
        verdict.counts["typical examples"] += 1
        if warned:
            verdict.faults["needless warning"] = warned[0]
    elif not warned:
        verdict.counts["other examples that needed no warning"] += 1

    excused = {name for name, part in parts.items() if not part.is_exact and _is_named(part, warned)}
    # After an error, the protected run has fewer steps.
    for step, (expected, got) in enumerate(zip(plain.samples, protected.samples, strict=False)):
        records = [[sample.get("record") for sample in samples] for samples in (expected, got)]
        if records[0] != records[1]:
            if scenario.order in excused:
                verdict.counts["examples cut short by a warning about the order"] += 1
            else:
                verdict.faults[scenario.order] = f"step {step} gave the records {records[1]}, not {records[0]}"
            break  # Every field depends on the records so far.
        verdict.counts["bad records skipped"] += sum("record" in one and one["record"] is None for one in got)
        for place, (wanted, sample) in enumerate(zip(expected, got, strict=True)):
            for field in wanted.keys() - {"record", "pid"}:
                verdict.counts["fields compared"] += 1
                if sample[field] == wanted[field]:
                    continue
                if field in excused:
                    verdict.counts["fields excused by a warning"] += 1
                else:
                    text = f"step {step}, sample {place} gave {sample[field]!r:.200}, not {wanted[field]!r:.200}"
                    verdict.faults.setdefault(field, f"{text}; the warnings were {warned}")
    return verdict


def reduce(scenario, kind, tries):
    """A smaller scenario with the same kind of fault, found in at most that many tries."""
    fields = dataclasses.fields(scenario)
    defaults = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}

    def attempt(**changes):
        nonlocal scenario, tries
        smaller = dataclasses.replace(scenario, **changes)
        smaller = dataclasses.replace(smaller, steps=tuple(_steps_within(smaller.parts(), smaller.steps)))
        if tries and smaller != scenario:
            tries -= 1
            if kind in check(smaller).faults:
                scenario = smaller

    attempt(habits=tuple(name for name in scenario.habits if name == kind))
    for length in (4, 1):
        for start in reversed(range(0, len(scenario.steps), length)):
            attempt(steps=scenario.steps[:start] + scenario.steps[start + length :])
    for name, default in defaults.items():
        attempt(**{name: default})
    return scenario


def _is_named(part, warnings):
    return any(re.search(rf"\b{CLASS_NAME}\.{name}\b", text) for name in part.attributes for text in warnings)


def _steps_within(parts, steps):
    """Leaves out the changes to habits that the dataset no longer has."""
    for step in steps:
        if step[0] == "epoch" and any(change and change[0] not in parts for change in step[3:]):
            yield step[:3]
        elif step[0] != "change" or step[1] in parts:
            yield step


def _step_kind(step):
    if step[0] == "change" and step[1].endswith("Order"):
        return "steps: reshuffle"
    return f"steps: epoch of {step[1]}'s loader" if step[0] == "epoch" else f"steps: {step[0]}"
