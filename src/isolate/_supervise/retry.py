"""Decides whether a call that failed is tried again, and in which kind of process.

A mended fork keeps everything as the caller has it, so it comes first. A fresh interpreter is for what a fork breaks.
"""

from __future__ import annotations

from collections.abc import Callable

from isolate._diagnosis.failure import Incident
from isolate._process.sandbox import Died

#: How libraries say that they cannot work after a fork.
_FORK_ERRORS = (
    "Cannot re-initialize CUDA in forked subprocess",
    "Cannot re-initialize XPU in forked subprocess",
    "CUDA initialized before forking",  # numba
    "is not fork-safe",  # fsspec
    "was held by another thread during the fork",  # our own locks
)
#: Tries that end through no fault of the sample, such as a kill from outside, before a call is given up.
_MAX_BLAMELESS = 20


def is_fork_error(error: BaseException) -> bool:
    text = str(error.__cause__)
    return any(sign in text for sign in _FORK_ERRORS)


def is_blameless(incident: Incident) -> bool:
    """Only the OOM killer picks its victim by what it does."""
    return incident.cause == "killed" and "OOM" not in (incident.detail or "")


class Climb:
    """The tries of one call."""

    def __init__(self, retries: int, may_go_fresh: bool, is_known: Callable[[str | None], bool]) -> None:
        self._retries = retries
        self._may_go_fresh = may_go_fresh and retries > 0
        self._is_known = is_known
        #: Deaths in which the sample had no part: a kill from outside, or an end before the call was taken up.
        self.blameless: list[Incident] = []
        #: The failures that the sample may have caused, each with whether it was in a fresh interpreter.
        self.incidents: list[tuple[Incident, bool]] = []

    def after(self, death: Died, was_fresh: bool, was_alone: bool) -> str | None:
        """Returns "again", "fresh", or None to give up. `was_alone`: the process had served no other sample."""
        incident = death.incident
        if is_blameless(incident) or not (death.began or was_alone):
            self.blameless.append(incident)
            return "again" if len(self.blameless) < _MAX_BLAMELESS and (self._retries or not death.began) else None
        self.incidents.append((incident, was_fresh))
        if incident.cause == "timeout":
            return None
        if incident.cause in ("memory", "killed"):
            return "again" if not was_alone and self._retries else None
        can_climb = self._may_go_fresh and not was_fresh and not self._is_known(incident.site)
        if can_climb and incident.cause == "deadlock":
            return "fresh"
        if len(self.incidents) <= self._retries:
            return "again"
        return "fresh" if can_climb else None

    def stay_forked(self) -> None:
        self._may_go_fresh = False
