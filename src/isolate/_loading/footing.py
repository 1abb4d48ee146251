"""Whether a loader's workers are forks or fresh interpreters."""

from __future__ import annotations

import logging

from isolate._diagnosis.text import plain
from isolate._loading.parts import parts_of
from isolate._loading.source import Job
from isolate._options import Options
from isolate._state.targets import target_for
from isolate._supervise.bad_samples import BadSamples
from isolate._supervise.run_log import run_log


class Footing:
    def __init__(self, job: Job) -> None:
        options = Options(report_dir=job.options.report_dir)
        judges = [BadSamples(options, target_for(part), is_dataset=True) for part in parts_of(job.dataset)]
        #: For failures that belong to no sample.
        self.judge = judges[0]
        #: Whether the choice is the ladder's.
        self.may_change = job.options.start == "auto" and not job.options.starts_fresh
        self.remarks: list[str] = []
        self._families = {judge.family for judge in judges}
        self._is_fresh = job.options.starts_fresh
        #: Why the workers have gone fresh, until that has proved to help.
        self._on_trial: str | None = None

    def is_fresh(self) -> bool:
        return self._is_fresh or self._on_trial is not None or self.has_needed_fresh()

    def has_needed_fresh(self) -> bool:
        return self.may_change and any(run_log().knows("fresh", family) for family in self._families)

    def try_fresh(self, reason: str) -> None:
        self._on_trial = self._on_trial or reason

    def end_trial(self, has_helped: bool) -> None:
        reason, self._on_trial = self._on_trial, None
        if reason and has_helped and run_log().learn("fresh", self.judge.family):
            logging.getLogger("isolate").warning(
                "isolate: a forked worker could not load %s: %s. It works in a fresh interpreter, which serves from "
                'now on. start="fresh" goes there at once.',
                type(self.judge.dataset).__name__,
                plain(reason),
            )

    def fall_back(self, error: BaseException) -> bool:
        """A fresh worker cannot be had. If that was only the ladder's idea, forks go on, and fail in their own way."""
        if self._is_fresh:
            return False
        if self.may_change:
            self.remarks.append(f"a fresh interpreter could not be tried: {error}")
        self.may_change, self._on_trial = False, None
        return True
