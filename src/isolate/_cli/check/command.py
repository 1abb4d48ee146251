"""`python -m isolate check`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import tempfile

from .. import CannotRun
from ..doctor.environment import Environment, differences, environments
from ..doctor.options import JSON_VERSION, add_common_options, at_least, seconds
from ..factory import FACTORY_HELP, parse_factory
from ..progress import Progress
from .config import SERIAL, WAYS, TrialConfig
from .report import comparison, cure_as_code, report
from .results import SKIPPED, Result, Row
from .runner import TrialRunner

# Each trial loads samples for one such slice of --seconds. Starting the trials' processes takes most of the rest.
_TIME_SLICES = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("factory", help=FACTORY_HELP)
    add("--seconds", type=seconds, default=60, help="about how long to take; more catches rarer races (default: 60)")
    add("--samples", type=at_least(1), default=2000, metavar="N", help="most samples to compare (default: 2000)")
    add("--workers", type=at_least(1), default=2, metavar="N", help="DataLoader workers (default: 2)")
    add("--threads", type=at_least(2), default=4, metavar="N", help="loading threads (default: 4)")
    add("--timeout", type=seconds, default=30, metavar="SECONDS", help="least silence that is a hang (default: 30)")
    add("--way", action="append", choices=WAYS, help="try only this way of loading; may be repeated (default: all)")
    add("--no-cures", action="store_true", help="only look for faults")
    add_common_options(parser)
    parser.epilog = "Exit status: 0 if the dataset is sound, 1 if it found a fault, 2 if it could not run or compare."


def run(arguments: argparse.Namespace) -> int:
    parse_factory(arguments.factory)
    with environments(arguments.python) as compared:
        for environment in compared:
            if missing := [name for name in ("numpy", "torch") if name not in environment.has]:
                raise CannotRun(f"{environment.python} lacks {' and '.join(missing)}, which the check needs there")
        ways = [way for name in WAYS if name in (arguments.way or WAYS) for way in WAYS[name]]
        expected_trials = 2 + len(ways) + (0 if arguments.no_cures else 4)
        with Progress("check", None) as progress:
            results = []
            for position, environment in enumerate(compared):
                progress.total = progress.done + expected_trials * (len(compared) - position)
                results.append(_check_in(environment, ways, arguments, progress))
    if arguments.json:
        entries = [
            {"python": environment.python, "packages": environment.packages, "line": cure_as_code(result)}
            | dataclasses.asdict(result)
            for environment, result in zip(compared, results, strict=True)
        ]
        document = {"version": JSON_VERSION, "factory": arguments.factory, "environments": entries}
        print(json.dumps(document | {"differences": differences(compared)}, indent=2))
    elif len(compared) > 1:
        print("\n".join(comparison(arguments.factory, compared, results)))
    else:
        print("\n".join(report(arguments.factory, compared[0], results[0])))
    verdicts = {result.verdict for result in results}
    return 1 if "fault" in verdicts else 0 if verdicts == {"sound"} else 2


def _check_in(environment: Environment, ways: list[str], arguments: argparse.Namespace, progress: Progress) -> Result:
    with tempfile.TemporaryDirectory(prefix="isolate-check-") as folder:
        config = TrialConfig(
            factory=arguments.factory,
            reference=os.path.join(folder, "reference"),
            samples=arguments.samples,
            workers=arguments.workers,
            threads=arguments.threads,
            seconds=arguments.seconds / _TIME_SLICES,
        )
        try:
            return TrialRunner(environment, config, arguments.timeout, progress).run(ways, not arguments.no_cures)
        except CannotRun as refusal:
            if len(arguments.python) < 2:
                raise
            # When environments are compared, a dataset that does not load in one of them is a result.
            return Result("not run", rows=[Row(SERIAL, None, SKIPPED, str(refusal))])
