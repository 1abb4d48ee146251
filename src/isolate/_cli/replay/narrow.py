"""Finds which of the earlier samples did the damage that a later one ran into."""

from __future__ import annotations

from typing import NamedTuple

from .. import CannotRun
from ..samples import with_heap_checks
from .trials import Death, Step, Trials, say


class Finding(NamedTuple):
    death: Death
    #: The fewest earlier samples after which the failure was seen. Empty if the sample fails alone.
    suspects: list[Step]
    #: The failure shows only under glibc's heap checks.
    needs_heap_checks: bool = False
    #: The failure also follows the samples that are not suspects, so no single sample is to blame.
    follows_any: bool = False


def narrow(trials: Trials, history: list[Step], last: list[Step], may_be_heap: bool) -> Finding | None:
    steps = [*history, *last]
    say(f"It passes alone. Loading the {len(history)} samples before it too.")
    death = trials.run(steps)
    if may_be_heap and (finding := _find_under_heap_checks(trials, steps)):
        return finding
    if death is None:
        return None
    victim, earlier = death.step, steps[: steps.index(death.step)]
    if not earlier:
        return Finding(death, [])
    if alone := trials.run([victim]):
        return Finding(alone, [])
    suspects = earlier
    while len(suspects) > 1:
        say(f"It happens again, after {len(suspects)} samples. Narrowing them down.")
        for fewer in _subsets_to_try(suspects):
            if again := trials.run([*fewer, victim]):
                death, suspects = again, fewer
                if again.step is not victim:
                    victim, suspects = again.step, fewer[: fewer.index(again.step)]
                break
        else:
            break
    others = [step for step in earlier if step not in suspects and step is not victim]
    return Finding(death, suspects, follows_any=bool(suspects and others and trials.run([*others, victim])))


def _subsets_to_try(suspects: list[Step]) -> list[list[Step]]:
    """Each half, and then all but each eighth, since the crash may need harmless samples to lay out the heap."""
    half, eighth = len(suspects) // 2, -(-len(suspects) // 8)
    without_an_eighth = [suspects[:at] + suspects[at + eighth :] for at in range(0, len(suspects), eighth)]
    return [suspects[half:], suspects[:half], *(without_an_eighth if len(suspects) > 2 else ())]


def _find_under_heap_checks(trials: Trials, steps: list[Step]) -> Finding | None:
    """An overflow crashes only with some layouts of the heap, whereas glibc's checks catch it with any layout."""
    say("Loading them under glibc's heap checks.")
    checked = Trials(trials.subject, with_heap_checks(trials.options))
    try:
        death = checked.run(steps)
        alone = death and not death.stage and checked.run([death.step])
        # Another sample must pass, or the checks themselves may be the cause.
        other = death and next((step for step in reversed(steps) if step.index != death.step.index), None)
        if alone and not (other and checked.run([other])):
            return Finding(alone, [], needs_heap_checks=True)
    except CannotRun as reason:
        say(f"That cannot be done: {reason}")
    return None
