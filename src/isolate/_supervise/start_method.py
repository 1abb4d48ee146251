"""Whether the next sandbox of a dataset or function is a fork or a fresh interpreter."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from typing import Any

from isolate._diagnosis.text import plain
from isolate._options import Options
from isolate._process.outcomes import SharedDescriptor
from isolate._startup.environment import run_options
from isolate._supervise.fingerprint import family_name
from isolate._supervise.run_log import run_log
from isolate._supervise.subsets import parts_of


class StartMethod:
    """`families` are the classes that are served. What is learned is logged for the first, and reaches all workers."""

    def __init__(self, options: Options, families: Sequence[str]) -> None:
        self.is_automatic = options.start_is_automatic
        self.is_fresh = self._needs_fresh = options.starts_fresh
        self.family = families[0]
        #: The inherited descriptors that a fork is to have to itself, if they are free.
        self.borrowed: set[SharedDescriptor] = set()
        self._families = families
        self._follows_log = self.is_automatic
        self.catch_up()

    @classmethod
    def for_loader(cls, options: Options, dataset: Any) -> StartMethod:
        """What is learned must hold for the datasets inside a Subset, and not for every Subset."""
        return cls(options, [family_name(type(part)) for part in parts_of(dataset)])

    @property
    def may_go_fresh(self) -> bool:
        return self._follows_log

    @property
    def is_known_to_need_fresh(self) -> bool:
        return self._follows_log and any(run_log().knows("fresh", family) for family in self._families)

    @property
    def rebuilds(self) -> bool:
        """Whether a fresh interpreter runs the constructor again, even of a dataset that pickles."""
        return any(run_log().knows("rebuild", family) for family in self._families)

    def always_rebuild(self) -> None:
        run_log().learn("rebuild", self.family)

    def catch_up(self) -> bool:
        """Goes fresh if any process has found that one of the classes needs it. Returns whether they need it."""
        if self.is_known_to_need_fresh:
            self.is_fresh = self._needs_fresh = True
        return self._needs_fresh

    def try_fresh(self) -> None:
        self.is_fresh = True

    def end_trial(self) -> None:
        self.is_fresh = self._needs_fresh

    def stay_fresh(self, why: str, losses: Collection[str]) -> None:
        """The first process to find that the class needs it tells the user what happened in a fork."""
        self.is_fresh = self._needs_fresh = True
        if run_log().learn("fresh", self.family):
            logging.getLogger("isolate").warning(
                "isolate: in a fork, %s. It works in a fresh interpreter, which serves it from now on: %s. "
                "%s goes there at once.",
                plain(why, 600),
                "; ".join(["module state that the dataset's own code does not name is not carried over", *losses]),
                'start="fresh"' if run_options() is None else "--start fresh",
            )

    def fall_back(self) -> None:
        """This dataset cannot reach a fresh interpreter, even if another of its class has needed one."""
        self.is_fresh = self._needs_fresh = self._follows_log = False
