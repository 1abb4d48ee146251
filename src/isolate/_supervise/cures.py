"""What may have cured a bad sample since an earlier job wrote its entry. Each function gives the reason, or None."""

from __future__ import annotations

import builtins

from isolate._options import Options
from isolate._supervise import records
from isolate._supervise.bad_entry import Entry
from isolate._supervise.same_record import View


def cured_outside(entry: Entry, view: View) -> str | None:
    if entry.outage:
        return f"{entry.failure.detail} may have been a fault of the system"
    for path, then in entry.files.items():
        if (records.stamp_of(path) or [])[:1] != (then or [])[:1]:
            return f"{path} has changed"
    # A worker may have reached more functions than the trainer does, through objects that it has made.
    if not (view.code.issuperset(entry.code) or view.code.issubset(entry.code)):
        return "the dataset's code has changed"
    return None


def cured_by_options(entry: Entry, options: Options) -> str | None:
    limit = limit_for(entry.failure.cause, options)
    if entry.limit is not None and (limit is None or limit > entry.limit):
        return f"the limit on its {'time' if entry.failure.cause == 'timeout' else 'memory'} has been raised"
    kinds = [getattr(builtins, kind, kind) if isinstance(kind, str) else kind for kind in options.catch]
    names = {kind.rpartition(".")[2] if isinstance(kind, str) else kind.__name__ for kind in kinds}
    if entry.classes and names.isdisjoint(entry.classes):
        return f"catch= does not name {entry.classes[0]}"
    return None


def limit_for(cause: str, options: Options) -> float | None:
    return {"timeout": options.timeout, "memory": options.max_memory}.get(cause)
