"""Stands in for subprocess mode where it cannot work, so that a shared codebase still runs with ISOLATE=off."""

from __future__ import annotations

import os
import sys
from typing import Any

from isolate.diagnosis.errors import SandboxError


def _require_off(what: str) -> None:
    if os.environ.get("ISOLATE") != "off":
        raise SandboxError(
            f"{what} needs Linux, and this is {sys.platform}. Set ISOLATE=off to run the same code without a sandbox."
        )


def sandboxed(*target: Any, **options: Any) -> Any:
    _require_off("isolate.sandboxed")
    return target[0] if target else lambda later: later


def note(**facts: Any) -> None:
    """There is no report to keep them for."""


def refresh(dataset: Any) -> None:
    """There is no sandbox to renew."""


def failures() -> list[Any]:
    return []
