"""Keeps a one-off warm-up that outlasts timeout= from condemning every sample in turn.

Each timeout ends its process, so the next sample would have to warm up again. The clock leaves out imports and
compilation by itself. Any other warm-up looks like a hang, until a process's first sample is given longer and passes.
"""

from __future__ import annotations

import logging

from isolate._supervise.run_log import run_log

#: Until a first sample has passed, those after the first and the second timeout get so many times the limit.
_FACTORS = (4, 16)
_MAX_EXTRA_SECONDS = 120.0


def extra_time(family: str, timeout: float, is_first: bool, longest: float) -> float:
    """For a sample that may be the first of its process. `longest` is the most that any has taken in that process."""
    if measured := run_log().values_of("warm-up", family):
        return 1.5 * float(measured[0]) if is_first or longest < measured[0] / 2 else 0.0
    count = len(run_log().values_of("cold timeout", family)) if is_first else 0
    return min(timeout * (_FACTORS[count - 1] - 1), _MAX_EXTRA_SECONDS) if 0 < count <= len(_FACTORS) else 0.0


def note_timeout(family: str) -> None:
    """A sample has been given up that was the first of its process."""
    count = len(run_log().values_of("cold timeout", family))
    run_log().learn("cold timeout", family, min(count, len(_FACTORS)))


def note_pass(family: str, timeout: float, seconds: float) -> None:
    """The first sample of a process has taken this long."""
    if run_log().values_of("warm-up", family):
        return
    run_log().learn("warm-up", family, seconds if seconds > timeout / 2 else 0.0)
    if seconds > timeout and run_log().learn("told of warm-up", family):
        run_log().forget_verdicts(family)
        logging.getLogger("isolate").warning(
            "isolate: the first sample of a new process took %.1f s, more than the timeout of %g s. That is taken for "
            "a warm-up: each process gets that time on top, and the samples that timed out before will be tried "
            "again. A warm-up in setup= has no time limit.",
            seconds,
            timeout,
        )
