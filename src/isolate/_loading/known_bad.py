"""A loader's bad samples, for its `stats()` and its state."""

from __future__ import annotations

from typing import Any

from isolate._options import Options
from isolate._supervise import remember_file
from isolate._supervise.bad_entry import Entry
from isolate._supervise.known_samples import known_samples
from isolate._supervise.run_log import run_log


class KnownBad:
    """Those of the datasets that `dataset` is made of, whichever loader has met them."""

    def __init__(self, dataset: Any, options: Options) -> None:
        self._dataset, self._options = dataset, options
        self._known = known_samples(dataset, options)
        self._version: object = None
        self._entries: list[Entry] = []
        self._text: str | None = None
        #: By the id() of each of `_entries`.
        self._lines: dict[int, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return KnownBad, (self._dataset, self._options)

    def count(self) -> int:
        self._update()
        return len(self._entries)

    def dump(self) -> str:
        """The text of a file for `remember=`, with the latest entry of each sample. It is empty if there are none."""
        self._update()
        if self._text is None:
            self._lines = {id(one): self._lines.get(id(one)) or remember_file.text_of([one]) for one in self._entries}
            self._text = "".join([remember_file.HEADER, *self._lines.values()]) if self._lines else ""
        return self._text

    def load(self, text: str) -> None:
        """Raises ValueError for a text that `dump` cannot have given."""
        contents = remember_file.parse(text.encode(), "the list of bad samples in the loader's state")
        if contents.damage or len(contents.data) != len(text.encode()):
            reason = contents.damage[0] if contents.damage else "its end"
            raise ValueError(f"the list of bad samples in the loader's state is damaged at {reason}")
        self._known.adopt(contents.entries, is_own=True)

    def _update(self) -> None:
        (log := run_log()).refresh()
        if log.version is not self._version:
            self._version, entries = log.version, self._known.latest()
            self._lines = {id(one): self._lines[id(one)] for one in entries if id(one) in self._lines}
            self._entries, self._text = entries, None
