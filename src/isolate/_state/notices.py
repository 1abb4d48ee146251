"""The warnings about state that isolate cannot keep in step. Each is given once in a run."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator

RESET = (
    "{} has changed in a sandbox or worker, and the next one, or a copy, starts without that change: isolate could not "
    "carry over all that may belong with it. That is harmless if it is only opened or computed again. If samples "
    "depend on it, derive it from the index, or keep it in shared memory such as multiprocessing.Value."
)
REFILLED = (
    "{} was filled again with other values after a sandbox or worker was replaced, so samples differ from those of an "
    "undisturbed run. Cache only what follows from its key."
)
OVERWRITTEN = (
    "{} was changed both by samples, in their sandbox, and by the caller, whose copy lacks the samples' changes. "
    "Assign a new object instead of changing it in place."
)
LATE = (
    "{} has changed, and the latest samples may have been loaded without the change, since comparing it on every call "
    "would take too long. It has arrived now. To be sure, call isolate.refresh(dataset) after such a change."
)
UNWATCHED = (
    "{} is beyond what isolate can watch in a dataset, so a change inside it may not pass between the caller and the "
    "sandbox. If you change it in place, call isolate.refresh(dataset) afterwards. Samples must not write to it."
)

#: The run's log, which all workers share, adds the function that gives a warning unless it knows the fact.
outlets: list[Callable[[tuple[object, ...], str], None]] = []
_held = threading.local()


def warn(message: str, names: Iterable[str]) -> None:
    if (held := getattr(_held, "notices", None)) is not None:
        return held.append((message, list(names)))  # type: ignore[no-any-return]
    for name in sorted(names):
        for outlet in outlets:
            outlet((message[:32], re.sub(r"\[\d+\]", "[]", name)), message.format(name))


@contextlib.contextmanager
def holding() -> Iterator[list[tuple[str, list[str]]]]:
    """Gives this thread's warnings only if they are left in the list, for a sandbox that may be thrown away."""
    outer = getattr(_held, "notices", None)
    held: list[tuple[str, list[str]]] = []
    _held.notices = held
    try:
        yield held
    finally:
        _held.notices = outer
    for notice in held:
        warn(*notice)
