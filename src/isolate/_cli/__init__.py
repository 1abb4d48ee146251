"""The commands of `python -m isolate`."""

import re

from isolate._diagnosis.text import plain


class CannotRun(Exception):
    """A command could not do its job. The message is printed without a traceback, and the exit status is 2."""


def printable(text: str) -> str:
    """Escapes control characters, so that a name or a library's output cannot drive the terminal or forge a line."""
    return plain(text, limit=len(text))


def lines_without(report: str, heading: str) -> list[str]:
    """The lines of a failure's report, less the row whose advice does not apply to this command."""
    return re.sub(rf"\n  {heading}.*(\n   .*)*", "", report).split("\n")
