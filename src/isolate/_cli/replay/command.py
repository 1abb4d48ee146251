"""`python -m isolate replay`."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile

from isolate._diagnosis import reportfile
from isolate._diagnosis.failure import Failure
from isolate._diagnosis.values import Unrestored
from isolate._diagnosis.wording import replay_command
from isolate._supervise.reproduce import LOADER_STAGES

from .. import CannotRun, printable
from ..doctor.options import seconds
from ..factory import FACTORY_HELP, parse_factory
from ..samples import prepare_process
from .rebuild import NeedsFactory, rebuild
from .rerun import rerun, why_no_rerun
from .trials import say
from .verdict import Verdict, replay
from .withhold import FileGuard


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("report", help="the file that a failure's text names")
    add("factory", nargs="?", help=f"if asked for: {FACTORY_HELP}")
    add("--rerun", action="store_true", help="if the report is not enough, start its script again to get the dataset")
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
        parse_factory(arguments.factory)
    if failure.stage in LOADER_STAGES and (arguments.gdb or arguments.inline or arguments.factory):
        raise CannotRun(f"that failure was in {failure.stage}, which only the script's own loader can run again")
    if arguments.gdb:
        _exec_gdb(["--rerun"] * arguments.rerun, [failure.report or "", *filter(None, [arguments.factory])])
    variables = dict(os.environ)
    prepare_process()
    if arguments.inline:
        os.environ["ISOLATE"] = "off"
    say(f"The report: {str(failure).splitlines()[0]}")
    with tempfile.TemporaryDirectory(prefix="isolate-replay-") as folder:
        if not arguments.factory:  # Importing the script, or a constructor, can empty a log too.
            FileGuard(folder).install()
        verdict = _from_report(failure, arguments)
        verdict = verdict or rerun(failure, variables, folder, arguments.timeout, arguments.inline)
    print("\n".join(map(printable, verdict.lines)))
    return verdict.status


def _from_report(failure: Failure, arguments: argparse.Namespace) -> Verdict | None:
    """None if the script is to be started again."""
    obstacle = why_no_rerun(failure)
    line = replay_command(failure, "--rerun")
    if failure.stage in LOADER_STAGES:
        if arguments.rerun and not obstacle:
            return None
        way_out = f", but {obstacle}" if obstacle else f":\n  {line}"
        raise CannotRun(f"that failure was in {failure.stage}, so the script must be started again{way_out}")
    try:
        subject = rebuild(failure, arguments.factory)
    except NeedsFactory as reason:
        why = f"{failure.target.partition('(')[0]} cannot be rebuilt from the report alone: {reason}."
        if arguments.rerun and not obstacle:
            say(why)
            return None
        recipe = failure.recipe
        what = "Batcher" if recipe.get("batcher") else "dataset" if recipe.get("method", True) else "function"
        other_way = f"Its script cannot be started again: {obstacle}." if obstacle else f"Start its script:\n  {line}"
        raise CannotRun(
            f"{why}\n{other_way}\n{'Name' if obstacle else 'Or name'} a function that returns the {what}:\n"
            f"  {replay_command(failure)} module:factory"
        ) from None
    verdict = replay(failure, subject, arguments.timeout, arguments.inline)
    if subject.record.lost and not (verdict.status or arguments.factory):
        raise CannotRun(f"the report's factory does not give the sample that failed: {subject.record.lost}.")
    # Only an exception suggests that the dataset lacks something that its script sets up.
    if verdict.has_died or not verdict.status or obstacle or arguments.factory:
        return verdict
    if arguments.rerun:
        say(verdict.lines[-1])
        return None
    say(f"If the dataset needs what its script sets up, use: {line}")
    return verdict


def _read_report(path: str) -> Failure:
    try:
        failure = reportfile.load(path)
    except OSError as error:
        raise CannotRun(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise CannotRun(str(error)) from None
    if failure.stage == "trainer":
        raise CannotRun("that crash was outside any sandbox, so the report names no sample. Run the script again.")
    if isinstance(failure.index, Unrestored):
        raise CannotRun(f"the report has only the text of its index, {failure.index}, which cannot be loaded")
    return failure


def _exec_gdb(flags: list[str], words: list[str]) -> None:
    gdb = shutil.which("gdb")
    if gdb is None:
        raise CannotRun("gdb is not installed. Install it, or run `replay --inline` under another debugger.")
    # A library that calls exit() raises no signal for gdb to stop at.
    commands = ["set breakpoint pending on", "break exit", "run", "backtrace 20"]
    inline = [sys.executable, "-m", "isolate", "replay", "--inline", *flags, "--", *words]
    os.execv(gdb, [gdb, "--quiet", *(word for command in commands for word in ("-ex", command)), "--args", *inline])
