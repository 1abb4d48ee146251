"""The flags of `run`. All but --lock are options of `install`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple


class Flag(NamedTuple):
    name: str
    #: The keyword of `install`, which checks the value.
    option: str
    #: From the typed text to a JSON value.
    read: Callable[[str], Any]
    metavar: str
    help: str
    #: Whether it may be given several times. `read` then gets the texts, joined by commas.
    repeats: bool = False


def _number(text: str) -> int | float | str | None:
    """Other text is left for the table of options, to read as a size or to refuse."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return None if text.lower() == "none" else text


def _path(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))  # The script may change its folder.


def _list_or_indices(text: str) -> str | list[int]:
    is_indices = re.fullmatch(r"\d+(,\d+)*", text) and not os.path.exists(text)
    return [int(index) for index in text.split(",")] if is_indices else _path(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


FLAGS = (
    Flag("--on-crash", "on_crash", str, "raise|replace|drop", "what follows a bad sample (default: raise)"),
    Flag("--catch", "catch", _names, "NAME[,NAME]", "exceptions that make a sample bad, such as OSError", True),
    Flag("--timeout", "sample_timeout", _number, "SECONDS", "the time limit of one sample (default: none)"),
    Flag("--retries", "retries", _number, "N", "how often a failed sample is tried again (default: 1)"),
    Flag("--max-failures", "max_failures", _number, "N|SHARE|none", "bad samples to pass over (default: 20)"),
    Flag("--start", "start", str, "auto|fork|fresh", "how sandboxes are started (default: auto)"),
    Flag("--max-memory", "max_memory", _number, "SIZE", "renew a sandbox that has grown by this much, such as 2GB"),
    Flag("--max-calls", "max_calls", _number, "N", "renew a sandbox after this many samples"),
    Flag("--report-dir", "report_dir", _path, "FOLDER", "where reports go (default: ~/.cache/isolate/reports)"),
    Flag("--avoid", "avoid", _list_or_indices, "FILE|I,J", "samples not to load: a file that lists them, or indices"),
    Flag("--remember", "remember", _path, "FILE", "keep the bad samples there, and do not load those of earlier runs"),
    Flag("--lock", "lock", _names, "MODULE", "let one thread at a time into this module's native library", True),
)

_NAMES = {flag.option: flag.name for flag in FLAGS if flag.option != "lock"} | {"timeout": "--timeout"}
_KEYWORD = re.compile(rf'\b({"|".join(_NAMES)})=(?:"(\w+)"|(\d+(?:\.\d+)?(?:e-\d+)?))?')


def with_flags(text: str) -> str:
    """For isolate's own sentences: `on_crash="drop"` becomes `--on-crash drop`."""
    return _KEYWORD.sub(lambda match: f"{_NAMES[match[1]]} {match[2] or match[3] or ''}".rstrip(), text)
