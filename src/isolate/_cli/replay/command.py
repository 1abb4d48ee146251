"""`python -m isolate replay`."""

from __future__ import annotations

import argparse
import dataclasses
import os
import shutil
import sys
from typing import Any

from isolate._diagnosis import reportfile
from isolate._diagnosis.failure import Failure
from isolate._diagnosis.values import Unrestored
from isolate._supervise.fingerprint import description_of

from .. import CannotRun, lines_without, printable
from ..doctor.options import seconds
from ..factory import split_factory
from ..samples import prepare_process
from .narrow import Finding, narrow
from .rebuild import Subject, rebuild
from .trials import Step, Trials, say

_SHOWN_SUSPECTS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("report", help="the file that a failure's text names")
    add("factory", nargs="?", help="module:name or file.py:name of a callable that returns the dataset, if asked for")
    add("--timeout", type=seconds, metavar="SECONDS", help="for one sample (default: as in the run that failed)")
    add("--gdb", action="store_true", help="run it in gdb, which stops at the fault")
    add("--inline", action="store_true", help="run it in this process, with no sandbox, for another debugger")
    parser.epilog = (
        "It imports and runs the code that the report names, so replay only reports that you trust. "
        "Exit status: 1 if it fails again, 0 if it does not, 2 if it could not run."
    )


def run(arguments: argparse.Namespace) -> int:
    failure = _read_report(arguments.report)
    if arguments.factory:
        split_factory(arguments.factory)
    if arguments.gdb:
        _exec_gdb([failure.report or "", *filter(None, [arguments.factory])])
    prepare_process()
    if arguments.inline:
        os.environ["ISOLATE"] = "off"
    say(f"The report: {str(failure).splitlines()[0]}")
    subject = rebuild(failure, arguments.factory)
    trials = Trials(subject, dataclasses.replace(subject.options, timeout=arguments.timeout or subject.options.timeout))
    history, last = _steps(failure, subject)
    if arguments.inline:
        trials.run_inline([*history, *last])
        print(f"{failure.label} loads this time.")
        return 0
    say(f"Loading {failure.label} alone.")
    death = trials.run(last)
    error, finding = trials.error, death and Finding(death, last[: last.index(death.step)])
    if not (finding or error) and history:
        finding = narrow(trials, history, last, may_be_heap=failure.cause in ("signal", "garbled"))
    if finding:
        print("\n".join(map(printable, _verdict(finding, failure, subject))))
    elif error:
        print(printable(f"{failure.label} does not crash this time, but raises {type(error).__name__}: {error}"))
    else:
        tried = f", alone or after the {len(history)} samples before it" if history else ""
        print(f"{failure.label} does not fail this time{tried}.")
    return 1 if finding or error else 0


def _read_report(path: str) -> Failure:
    try:
        failure = reportfile.load(path)
    except OSError as error:
        raise CannotRun(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise CannotRun(str(error)) from None
    if failure.stage in ("worker_init_fn", "collate_fn"):
        raise CannotRun(f"that failure was in {failure.stage}, and only a dataset's own code can be replayed")
    if isinstance(failure.index, Unrestored):
        raise CannotRun(f"the report has only the text of its index, {failure.index}, which cannot be loaded")
    return failure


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


def _verdict(finding: Finding, failure: Failure, subject: Subject) -> list[str]:
    def failure_at(step: Step) -> Failure:
        index = failure.index if subject.call else step.index
        description = description_of(subject.options.describe if index is not None else None, subject.thing, index)
        facts = vars(finding.death.incident)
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


def _exec_gdb(words: list[str]) -> None:
    gdb = shutil.which("gdb")
    if gdb is None:
        raise CannotRun("gdb is not installed. Install it, or run `replay --inline` under another debugger.")
    # A library that calls exit() raises no signal for gdb to stop at.
    commands = ["set breakpoint pending on", "break exit", "run", "backtrace 20"]
    replay = [sys.executable, "-m", "isolate", "replay", "--inline", "--", *words]
    os.execv(gdb, [gdb, "--quiet", *(word for command in commands for word in ("-ex", command)), "--args", *replay])
