"""The check's results, with one row for each trial. The fields of Result and Row are the keys of --json."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass, field
from typing import Literal

from ..doctor.child import Ending
from .config import TrialConfig

RIGHT, WRONG, CRASHED, HUNG, RAISED = "right", "wrong data", "crashed", "hung", "raised"
UNSTABLE, SKIPPED = "differs from itself", "not run"
FAULTS = (WRONG, CRASHED, HUNG, RAISED)

_SIGNALS = {signal.strsignal(number): number.name for number in signal.Signals}
# Python and torch print these lines when a worker dies, and they would hide the library's own last message.
_NOISE = re.compile(r"ERROR: Unexpected .* in worker|Warning: |warnings\.warn|warn\(|^self\.pid = os\.fork")
_ERROR_LINE = re.compile(r"abort|assert|corrupt|error|fail|fatal|terminat|\(\): ", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    way: str
    cure: str | None
    outcome: str
    cause: str | None = None
    #: How many samples were loaded; for a fault, about how many it took.
    loads: int = 0
    samples_per_second: float | None = None
    #: The library that crashed or hung. None for a damaged heap, since the library that notices is seldom to blame.
    library: str | None = None
    #: The mechanism of a fault, as far as it is known.
    why: str | None = None


@dataclass
class Result:
    verdict: Literal["sound", "fault", "unrepeatable", "not run"] = "sound"
    classes: list[str] = field(default_factory=list)
    #: The dataset's length, or None for an iterable; and how many distinct samples were compared.
    length: int | None = None
    samples: int = 0
    rows: list[Row] = field(default_factory=list)
    #: The first cure that made everything right.
    cure: str | None = None
    #: Those that `lock_module` was tried on.
    modules: list[str] = field(default_factory=list)
    #: What limits the evidence.
    remarks: list[str] = field(default_factory=list)

    def failed_ways(self) -> list[str]:
        return [row.way for row in self.rows if row.cure is None and row.outcome in FAULTS]


def row_for(config: TrialConfig, ending: Ending) -> Row:
    done = ending.last("done") or {}
    counted = [event["loads"] for event in ending.events if "loads" in event]
    loads = counted[-1] if counted else len(ending.all("sample"))
    library = None if ending.location.heap_corruption else ending.location.library

    def row(outcome: str, cause: str | None, rate: float | None = None) -> Row:
        return Row(config.way, config.cure, outcome, cause, loads, rate and float(f"{rate:.3g}"), library)

    if ending.how in ("deadlock", "silence"):
        return row(HUNG, _with_location(ending.detail or "deadlock", ending))
    if ending.how != "done":
        return row(CRASHED, _with_location(ending.detail, ending))
    if "died" in done:
        name = ending.location.signal or _SIGNALS.get(done["died"])
        death = f"got {name}" if name else done["died"]
        return row(CRASHED, _with_location(f"a worker {death}", ending))
    if "raised" in done:
        cause = re.sub(r"Error: Seeded\b", "Error: dataset", done["raised"])  # The loader names our wrapper.
        return row({"CrashError": CRASHED, "HangError": HUNG}.get(cause.partition(":")[0], RAISED), cause)
    if "refusal" in done:
        return row(RAISED, done["refusal"])
    if "unpicklable" in done:
        return row(SKIPPED, f"the dataset does not pickle ({done['unpicklable']})")
    if done.get("wrong"):
        return row(WRONG, f"{done['wrong']} of {loads} wrong, silently; {done['first_wrong']}", done["rate"])
    return row(RIGHT, None, done.get("rate"))


def _with_location(cause: str, ending: Ending) -> str:
    cause += str(ending.location)
    if ending.events and ending.events[-1]["event"] == "sample":
        cause += f", on sample {ending.events[-1]['index']}"
    output = [line for line in ending.output if not _NOISE.search(line)]
    output = [line for line in output if _ERROR_LINE.search(line)] or output
    return f"{cause}; it printed: {output[-1][:200]}" if output else cause
