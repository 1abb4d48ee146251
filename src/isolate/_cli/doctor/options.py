"""The options that `doctor` and `check` share."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable

#: The version of the output of `--json`. It goes up when a field is removed or changes its meaning.
JSON_VERSION = 1


def add_common_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--python",
        action="append",
        default=[],
        metavar="PATH",
        help="an interpreter, or a venv's or conda environment's folder, to run in; repeat it to compare several",
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def seconds(text: str) -> float:
    value = float(text)
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return value


def at_least(smallest: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < smallest:
            raise argparse.ArgumentTypeError(f"it takes at least {smallest}")
        return int(text)

    return count
