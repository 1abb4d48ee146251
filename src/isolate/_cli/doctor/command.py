"""`python -m isolate doctor`."""

from __future__ import annotations

import argparse
import dataclasses
import json

from .. import CannotRun
from ..progress import Progress
from .environment import differences, environments
from .examine import Examination
from .findings import findings
from .options import JSON_VERSION, add_common_options, seconds
from .report import report
from .text import version_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "modules", nargs="*", metavar="module", help="what your program imports, in its order (default: numpy torch)"
    )
    parser.add_argument(
        "--timeout", type=seconds, default=120, metavar="SECONDS", help="how long one import may take (default: 120)"
    )
    add_common_options(parser)
    parser.epilog = "Exit status: 0 if it found no fault, 1 if it found one, 2 if it could not run."


def run(arguments: argparse.Namespace) -> int:
    named = list(dict.fromkeys(arguments.modules))
    for name in named:
        if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
            raise CannotRun(f"{name!r} is not a module's name. Write it as after `import`, such as cv2 or my.dataset.")
    results = []
    with environments(arguments.python) as compared, Progress("doctor", None) as progress:
        for environment in compared:
            modules = named or [name for name in ("numpy", "torch") if name in environment.has]
            facts = Examination(environment, arguments.timeout, progress).run(modules)
            results.append((environment, facts, findings(facts)))
            progress.advance()
    if arguments.json:
        entries = [
            {
                "python": environment.python,
                "packages": environment.packages,
                **dataclasses.asdict(facts),
                "findings": [finding._asdict() for finding in found],
            }
            for environment, facts, found in results
        ]
        document = {"version": JSON_VERSION, "environments": entries, "differences": differences(compared)}
        print(json.dumps(document, indent=2))
    else:
        sections = [report(*result) for result in results] + ([version_table(compared)] if compared[1:] else [])
        print("\n\n".join("\n".join(section) for section in sections))
    return int(any(finding.level == "fault" for _, _, found in results for finding in found))
