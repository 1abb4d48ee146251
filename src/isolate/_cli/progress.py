"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

from __future__ import annotations

import os
import sys
import time

from . import printable

_BAR_WIDTH = 20
_SECONDS_BETWEEN_DRAWS = 0.1
_SECONDS_BETWEEN_LINES = 10.0


class Progress:
    """Use it in a `with` block, which erases the bar. It starts no thread, so the process stays safe to fork.

    `total` may be None if it is unknown, and may be changed on the way.
    """

    def __init__(self, label: str, total: int | None) -> None:
        self.label = label
        self.total = total
        self.done = 0
        self._status = ""
        self._terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._started = time.monotonic()
        self._next_draw = self._started + (0 if self._terminal else _SECONDS_BETWEEN_LINES)

    def __enter__(self) -> Progress:
        self.update()
        return self

    def __exit__(self, *exception: object) -> None:
        self._erase()

    def advance(self, steps: int = 1, status: str | None = None) -> None:
        self.done += steps
        self.update(status)

    def update(self, status: str | None = None) -> None:
        """Redraws only when a redraw is due, so call it freely while waiting, to keep the elapsed time running."""
        if status is not None:
            self._status = status
        now = time.monotonic()
        if now < self._next_draw:
            return
        self._next_draw = now + (_SECONDS_BETWEEN_DRAWS if self._terminal else _SECONDS_BETWEEN_LINES)
        count = str(self.done) if self.total is None else f"{self.done}/{self.total}"
        text = f"{count}  {now - self._started:.0f} s  {printable(self._status)}".rstrip()
        if not self._terminal:
            print(f"{printable(self.label)}: {text}", file=sys.stderr, flush=True)
            return
        if self.total:
            filled = min(_BAR_WIDTH, _BAR_WIDTH * self.done // self.total)
            text = f"[{'#' * filled:-<{_BAR_WIDTH}}] {text}"
        columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        line = f"{printable(self.label)} {text}"[: columns - 1]
        print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)

    def say(self, line: str) -> None:
        """Prints a line that stays, above the bar."""
        self._erase()
        print(printable(line), file=sys.stderr, flush=True)

    def _erase(self) -> None:
        if self._terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._next_draw = 0.0
