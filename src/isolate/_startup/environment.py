"""The environment variables through which `run` reaches the script's interpreter, and all that it starts."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # as in _imports.py
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

#: The Python that it is meant for, which sitecustomize.py compares, and then a last line with the options as JSON.
RUN = "ISOLATE_RUN"
#: Set by `replay --rerun`: what it asks of the script's processes, as JSON.
RERUN = "ISOLATE_RERUN"

_SITE = os.path.join("isolate", "_startup", "site")


def run_options() -> dict[str, Any] | None:
    """The options for `install`. None unless `run` has started this process, or one above it."""
    import json

    options: dict[str, Any] | None = json.loads(os.environ.get(RUN, "").rpartition("\n")[2] or "null")
    return options


def users_path(variables: Mapping[str, str]) -> list[str]:
    """The entries of PYTHONPATH, less the hook's."""
    path = variables["PYTHONPATH"].split(os.pathsep) if variables.get("PYTHONPATH") else []
    return [entry for entry in path if not entry.endswith(_SITE)]


def with_hook(variables: Mapping[str, str], options: Mapping[str, Any] | None) -> dict[str, str]:
    """With None for the options, the hook runs but installs nothing."""
    import json

    folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
    return {
        **variables,
        RUN: f"{sys.version}{os.path.realpath(sys.prefix)}\n{json.dumps(options)}",
        "PYTHONPATH": os.pathsep.join([folder, *users_path(variables)]),
    }
