"""Tables and paragraphs for `doctor` and `check`."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

from .. import printable
from .environment import Environment, differences

WIDTH = 120


def table(rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> list[str]:
    """Aligns the columns, those in `right` to the right. A long last column is wrapped."""
    cells = [[printable("" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for *row, last in cells:
        start = "  " + "".join(
            f"{cell.rjust(widths[number]) if number in right else cell.ljust(widths[number])}  "
            for number, cell in enumerate(row)
        )
        lines += paragraph(last, start) or [start.rstrip()]
    return lines


def paragraph(text: str, start: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        max(WIDTH, len(start) + 40),
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_long_words=False,
        break_on_hyphens=False,
    )


def heading(environment: Environment) -> str:
    versions = [f"{name} {environment.packages[name]}" for name in ("python", "torch") if name in environment.packages]
    return printable(f"{environment.python} ({', '.join(versions)})")


def version_table(compared: Sequence[Environment]) -> list[str]:
    differing = differences(compared)
    if not differing:
        return ["The package versions are the same."]
    # A package in two versions is the likelier cause, so such packages come before those that one side lacks.
    names = sorted(differing, key=lambda name: None in differing[name])
    rows = [[name, *(version or "-" for version in differing[name])] for name in names]
    return ["Packages that differ", *table([["", *(environment.label for environment in compared)], *rows])]
