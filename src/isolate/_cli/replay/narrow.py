"""Finds which of the earlier samples did the damage that a later one ran into."""

from __future__ import annotations

from typing import NamedTuple

from .. import CannotRun
from ..samples import with_heap_checks
from .trials import Death, Step, Trials, say


class Finding(NamedTuple):
    death: Death
    #: The fewest earlier samples after which it was seen to happen. Empty if the one that died needs none.
    suspects: list[Step]
    #: It takes glibc's heap checks to show it.
    under_checks: bool = False
    #: It also happens after the other samples, so no one of them is to blame.
    follows_any: bool = False


def narrow(trials: Trials, history: list[Step], last: list[Step], may_be_heap: bool) -> Finding | None:
    steps = [*history, *last]
    say(f"It passes alone. Loading the {len(history)} samples before it too.")
    death = trials.run(steps)
    if may_be_heap and (finding := _with_heap_checks(trials, steps)):
        return finding
    if death is None:
        return None
    victim, earlier = death.step, steps[: steps.index(death.step)]
    if not earlier or (alone := trials.run([victim])):
        return Finding(alone or death if earlier else death, [])
    suspects = earlier
    while len(suspects) > 1:
        say(f"It happens again, after {len(suspects)} samples. Narrowing them down.")
        for fewer in _smaller(suspects):
            if again := trials.run([*fewer, victim]):
                death, suspects = again, fewer
                if again.step is not victim:
                    victim, suspects = again.step, fewer[: fewer.index(again.step)]
                break
        else:
            break
    others = [step for step in earlier if step not in suspects and step is not victim]
    return Finding(death, suspects, follows_any=bool(suspects and others and trials.run([*others, victim])))


def _smaller(suspects: list[Step]) -> list[list[Step]]:
    """The halves; then all but an eighth, since damage may need some of the others to lay the heap out."""
    half, eighth = len(suspects) // 2, -(-len(suspects) // 8)
    lesser = [suspects[:at] + suspects[at + eighth :] for at in range(0, len(suspects), eighth)]
    return [suspects[half:], suspects[:half], *(lesser if len(suspects) > 2 else ())]


def _with_heap_checks(trials: Trials, steps: list[Step]) -> Finding | None:
    """Whether damage shows depends on how the heap happens to lie. These checks do not."""
    say("Loading them under glibc's heap checks.")
    checked = Trials(trials.subject, with_heap_checks(trials.options))
    try:
        death = checked.run(steps)
        alone = death and not death.stage and checked.run([death.step])
        # The checks themselves must not be what fails.
        other = death and next((step for step in reversed(steps) if step.index != death.step.index), None)
        if alone and not (other and checked.run([other])):
            return Finding(alone, [], under_checks=True)
    except CannotRun as reason:
        say(f"That cannot be done: {reason}")
    return None
