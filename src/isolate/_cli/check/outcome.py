"""From how a trial's process ended to a row of the table."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass

from ..doctor.child import Ending
from .orders import Orders

RIGHT, WRONG, CRASHED, HUNG, RAISED = "right", "wrong data", "crashed", "hung", "raised"
UNSTABLE, SKIPPED = "differs from itself", "not run"
FAULTS = (WRONG, CRASHED, HUNG, RAISED)

_SIGNALS = {signal.strsignal(number): number.name for number in signal.Signals}
# What Python and torch print when a worker dies is not the library's last word.
_NOISE = re.compile(r"ERROR: Unexpected .* in worker|Warning: |warnings\.warn|warn\(|^self\.pid = os\.fork")
_COMPLAINT = re.compile(r"abort|assert|corrupt|error|fail|fatal|terminat|\(\): ", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    way: str
    cure: str | None
    outcome: str
    cause: str | None = None
    #: How many samples were loaded; for a fault, about how many it took.
    loads: int = 0
    samples_per_second: float | None = None
    #: The one that crashed or hung. For a damaged heap it is None, since whoever notices is seldom to blame.
    library: str | None = None


def judge(orders: Orders, ending: Ending) -> Row:
    done = ending.last("done") or {}
    counted = [event["loads"] for event in ending.events if "loads" in event]
    loads = counted[-1] if counted else len(ending.all("sample"))

    library = None if ending.scene.heap_corruption else ending.scene.library

    def row(outcome: str, cause: str | None, rate: float | None = None) -> Row:
        return Row(orders.way, orders.cure, outcome, cause, loads, rate and float(f"{rate:.3g}"), library)

    if ending.how in ("deadlock", "silence"):
        return row(HUNG, _located(ending.detail or "deadlock", ending))
    if ending.how != "done":
        return row(CRASHED, _located(ending.detail, ending))
    if "died" in done:
        name = ending.scene.signal or _SIGNALS.get(done["died"])
        death = f"got {name}" if name else done["died"]
        return row(CRASHED, _located(f"a worker {death}", ending))
    if "raised" in done:
        cause = done["raised"].replace("Error: Seeded[", "Error: dataset[")  # The loader names our wrapper.
        return row({"CrashError": CRASHED, "HangError": HUNG}.get(cause.partition(":")[0], RAISED), cause)
    if "refusal" in done:
        return row(RAISED, done["refusal"])
    if "unpicklable" in done:
        return row(SKIPPED, f"the dataset does not pickle ({done['unpicklable']})")
    if done.get("wrong"):
        return row(WRONG, f"{done['wrong']} of {loads} wrong, silently; {done['first_wrong']}", done["rate"])
    return row(RIGHT, None, done.get("rate"))


def _located(cause: str, ending: Ending) -> str:
    cause += str(ending.scene)
    if ending.events and ending.events[-1]["event"] == "sample":
        cause += f", on sample {ending.events[-1]['index']}"
    output = [line for line in ending.output if not _NOISE.search(line)]
    output = [line for line in output if _COMPLAINT.search(line)] or output
    return f"{cause}; it printed: {output[-1][:200]}" if output else cause
