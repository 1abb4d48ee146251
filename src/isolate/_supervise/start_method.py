"""Whether the next sandbox of a dataset or function is a fork or a fresh interpreter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from isolate._options import Options
from isolate._supervise.fingerprint import family_name
from isolate._supervise.run_log import run_log
from isolate._supervise.subsets import parts_of


class StartMethod:
    """`families` are the classes that are served. What is learned is logged for the first, and reaches all workers."""

    def __init__(self, options: Options, families: Sequence[str]) -> None:
        self.is_automatic = options.start_is_automatic
        self.is_fresh = self._needs_fresh = options.starts_fresh
        self._families = families
        self._follows_log = self.is_automatic
        self.catch_up()

    @classmethod
    def for_loader(cls, options: Options, dataset: Any) -> StartMethod:
        """What is learned must hold for the datasets inside a Subset, and not for every Subset."""
        return cls(options, [family_name(type(part)) for part in parts_of(dataset)])

    def catch_up(self) -> bool:
        """Goes fresh if any process has found that one of the classes needs it. Returns whether they need it."""
        if self._follows_log and any(run_log().knows("fresh", family) for family in self._families):
            self.is_fresh = self._needs_fresh = True
        return self._needs_fresh

    def try_fresh(self) -> None:
        self.is_fresh = True

    def end_trial(self) -> None:
        self.is_fresh = self._needs_fresh

    def stay_fresh(self) -> bool:
        """Returns whether this is the first time, in any process, that the class has needed it."""
        self.is_fresh = self._needs_fresh = True
        return run_log().learn("fresh", self._families[0])

    def fall_back(self) -> None:
        """This dataset cannot reach a fresh interpreter, even if another of its class has needed one."""
        self.is_fresh = self._needs_fresh = self._follows_log = False
