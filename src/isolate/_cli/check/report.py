"""Formats the check's results as text."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .. import printable
from ..doctor.environment import Environment
from ..doctor.text import heading, paragraph, table, version_table
from .config import (
    DECORATED_LOADER,
    DECORATOR,
    LOADER,
    LOCK,
    LOCKS,
    MODULE_LOCK,
    SANDBOX,
    SERIAL,
    SERIAL_AGAIN,
    SPAWN,
    THREADS,
    scan_advice,
)
from .results import FAULTS, RAISED, RIGHT, Result, Row


def cure_as_code(result: Result) -> str | None:
    if result.cure is None:
        return None
    methods = " and ".join(f"{name}.__getitem__" for name in result.classes)
    decorator = f"@isolate.sandboxed  # on {methods}"
    loader = "loader = isolate.DataLoader(dataset, ...)  # in place of "
    loader += "the threads" if THREADS in result.failed_ways() else "torch's"
    return {
        MODULE_LOCK: "\n".join(f'isolate.lock_module("{name}")  # or: run --lock {name}' for name in result.modules),
        LOCK: f'@isolate.locked("{_lock_name(result)}")  # on {methods}',
        SANDBOX: "dataset = isolate.sandboxed(dataset)",
        DECORATOR: decorator,
        LOADER: loader,
        DECORATED_LOADER: f"{decorator}\n{loader}",
    }[result.cure]


def _lock_name(result: Result) -> str:
    """The library's name if it is known, so that its other users get the same lock."""
    library = next((row.library for row in result.rows if row.library), "")
    name = re.match(r"(?:lib(?=.*\.so))?(\w[\w-]*)", library)
    return (name[1] if name and name[1] != "c" and "python" not in name[1] else result.classes[0]).lower()


def report(factory: str, environment: Environment, result: Result) -> list[str]:
    rows = [(row.way, row.cure or "none", row.outcome, row.loads or "", _rate(row), row.cause) for row in result.rows]
    return [
        printable(f"{factory}{_dataset_summary(result)}"),
        heading(environment),
        "",
        *table([("way", "protection", "outcome", "loads", "samples/s", "cause"), *rows], right=(3, 4)),
        "",
        *_mechanisms(result),
        *_conclusion(factory, result),
    ]


def comparison(factory: str, compared: Sequence[Environment], results: Sequence[Result]) -> list[str]:
    by_trial = [{(row.way, row.cure): row for row in result.rows} for result in results]
    order = [None, *LOCKS, SANDBOX, DECORATOR, LOADER, DECORATED_LOADER]
    trials = sorted(
        dict.fromkeys(trial for rows in by_trial for trial in rows), key=lambda trial: order.index(trial[1])
    )
    cells = [[way, cure or "none", *(_cell(rows.get((way, cure))) for rows in by_trial)] for way, cure in trials]
    lines = [printable(factory), "", *table([["way", "protection", *(each.label for each in compared)], *cells])]
    lines += ["", *version_table(compared)]
    for environment, result in zip(compared, results, strict=True):
        lines += ["", f"{printable(environment.label)}: {heading(environment)}"]
        lines += table((", ".join(filter(None, [row.way, row.cure])), row.cause) for row in result.rows if row.cause)
        lines += [*_mechanisms(result), *_conclusion(factory, result)]
    return lines


def _dataset_summary(result: Result) -> str:
    if not result.classes:
        return ""
    extent = f"{result.samples} of {result.length} samples" if result.length else f"the first {result.samples} samples"
    return f": {', '.join(result.classes)}, {extent}"


def _rate(row: Row) -> str:
    rate = row.samples_per_second
    return "" if rate is None else f"{rate:,.0f}" if rate >= 100 else f"{rate:g}"


def _cell(row: Row | None) -> str:
    return "-" if row is None else f"{row.outcome}, {_rate(row)}/s" if _rate(row) else row.outcome


def _mechanisms(result: Result) -> list[str]:
    """One paragraph for each mechanism, with the rows that show it."""
    rows: dict[str, list[str]] = {}
    for row in result.rows:
        if row.why:
            rows.setdefault(row.why, []).append(", ".join(filter(None, [row.way, row.cure])))
    return [line for why, names in rows.items() for line in [*paragraph(f"Why ({'; '.join(names)}): {why}"), ""]]


def _conclusion(factory: str, result: Result) -> list[str]:
    failed = result.failed_ways()
    line = cure_as_code(result)
    if result.verdict == "sound":
        lines = ["Sound: it gave the same samples in each of these ways."]
    elif result.verdict == "not run":
        lines = ["No verdict: the check could not run here."]
    elif result.verdict == "unrepeatable":
        lines = paragraph(
            "No verdict: the dataset differs from itself between serial runs. That is no race, but it can hide one. "
            "Have the factory turn off the randomness, or draw it from the global generators, which are seeded."
        )
    elif SERIAL in failed or SERIAL_AGAIN in failed:
        lines = paragraph("Fault: it fails even in a serial run, so neither threads nor workers are the cause.")
        if result.rows[-1].loads:
            lines += [printable(scan_advice(factory))]
    elif line:
        lines = paragraph(f"Fault in: {'; '.join(failed)}. The cheapest change that made everything right:")
        lines += ["", *(f"    {printable(part)}" for part in line.split("\n"))]
    else:
        tried = any(row.cure not in (None, *LOCKS) and row.outcome in FAULTS for row in result.rows)
        lines = paragraph(f"Fault in: {'; '.join(failed)}.{' None of the cures made everything right.' * tried}")
    if result.length and any(row.outcome == RAISED and not row.cure for row in result.rows):
        lines += ["", "The samples that raised had passed in the serial run. Others may raise even there."]
        lines += [printable(scan_advice(factory))]
    remarks = list(result.remarks)
    spawn_works = any((row.way, row.cure, row.outcome) == (SPAWN, None, RIGHT) for row in result.rows)
    if failed and spawn_works and THREADS not in failed:
        remarks.append('multiprocessing_context="spawn" also works, with a slower start and a dataset in each worker.')
    return lines + [line for remark in remarks for line in ["", *paragraph(remark)]]
