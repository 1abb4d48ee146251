"""The doctor's report, for a person."""

from __future__ import annotations

import os
from collections import Counter

from .environment import Environment
from .examine import Facts, Import
from .findings import Finding
from .limits import size
from .text import heading, paragraph, table


def report(environment: Environment, facts: Facts, findings: list[Finding]) -> list[str]:
    lines = [heading(environment)]
    if facts.imports:
        lines += ["", *table([("import", "outcome", "seconds", "threads started"), *map(_import, facts.imports)], [2])]
    if facts.libraries:
        rows = [
            (
                f"{library.name} {library.version or ''}".strip(),
                library.threads,
                library.module,
                library.package or "system",
                os.path.basename(library.path) if library.package else library.path,
            )
            for library in sorted(facts.libraries, key=lambda library: library.kind)
        ]
        lines += ["", *table([("library", "threads", "loaded by", "shipped by", "file"), *rows], [1])]
    lines += ["", *table(_settings(facts))]
    for finding in findings:
        lines += ["", *paragraph(finding.what, f"{finding.level.upper():7}")]
        lines += [*paragraph(finding.consequence, "       so    "), *paragraph(finding.cure, "       cure  ")]
    counts = Counter(finding.level for finding in findings)
    summary = ", ".join(f"{counts[level]} {level}{'s' * (counts[level] != 1)}" for level in ("fault", "risk", "note"))
    return [*lines, "", f"{summary}. To try your own dataset: python -m isolate check file.py:factory"]


def _import(entry: Import) -> tuple[str, ...]:
    names = Counter([*entry.python_threads, *entry.native_threads])
    threads = ", ".join(f"{count} ({name})" for name, count in names.items())
    return entry.module, entry.outcome, "" if entry.seconds is None else f"{entry.seconds:.1f}", threads


def _settings(facts: Facts) -> list[tuple[str, str]]:
    limits = facts.limits
    shm = f"{size(limits.shm_size)}, {size(limits.shm_free or 0)} free" if limits.shm_size else "not writable"
    memory = size(limits.memory)
    if limits.cgroup_memory:
        memory += f", of which {size(limits.cgroup_memory)} may be used"
    if limits.address_space:
        memory += f"; {size(limits.address_space)} of address space a process"
    rows = [
        ("start method", facts.start_method or "unknown"),
        ("numba's layer", facts.numba["layer"] if facts.numba else ""),
        ("/dev/shm", shm),
        ("open files", f"{limits.descriptors or 'no limit'} (hard limit: {limits.descriptors_hard or 'none'})"),
        ("memory", memory),
        (
            "cores",
            f"{limits.cores}, with a quota of {limits.cgroup_cores:g}" if limits.cgroup_cores else f"{limits.cores}",
        ),
        ("works here", ", ".join(name for name, error in facts.mechanisms.items() if not error)),
        ("does not work", ", ".join(name for name, error in facts.mechanisms.items() if error)),
    ]
    return [row for row in rows if row[1]]
