"""The public form of what is known about a failure."""

from __future__ import annotations

from dataclasses import dataclass

from isolate._diagnosis import wording
from isolate._diagnosis.facts import FailureFacts


@dataclass(frozen=True, kw_only=True)
class Failure(FailureFacts):
    """How a sandbox ended, and the sample that it was loading. `str()` gives the report."""

    @property
    def label(self) -> str:
        """The sample's short name: "Scans[57]", or "decode()" for a call that has no index."""
        return wording.label(self)

    def __str__(self) -> str:
        return wording.report(self)
