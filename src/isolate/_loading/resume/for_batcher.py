"""A Batcher's state. Its random draws follow from the seed, the epoch and the batch, so workers have no part in it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from isolate._loading.resume import plain
from isolate._loading.resume.checkpoints import Checkpoints, Resume
from isolate._loading.resume.progress import Position, Progress
from isolate._loading.resume.sampler_history import Reading
from isolate._loading.samplers import SeededDraws
from isolate._loading.tasks import Drawn


class BatcherCheckpoints(Checkpoints):
    kind = "Batcher"

    def __init__(self, batcher: Any) -> None:
        super().__init__(batcher, batcher._source.options)
        #: Of the latest pass.
        self._epoch = 0
        self._draws: SeededDraws | None = None

    def epoch_to_resume(self, batcher: Any) -> int | None:
        """None if no pass waits, or if set_epoch() has asked for another since."""
        if self.resume and batcher.epoch != self.resume.state["epoch"]:
            self.resume = None
        if self.resume is None:
            return None
        batcher.set_epoch(epoch := batcher.epoch)
        batcher.epoch += 1
        return epoch  # type: ignore[no-any-return]

    def begin_epoch(self, epoch: int, draws: SeededDraws) -> tuple[Progress, int, Iterator[Drawn]]:
        saved = self.resume and self.resume.state["global_generators"]
        with draws.turn():
            progress, first, batches = self._begin(draws.begin, (), Reading(seed=draws.seed))
        if saved and progress.sampler and progress.sampler.has_loaded_own_state:
            draws.states = plain.decode_rng_states(saved)
        self._epoch, self._draws = epoch, draws
        return progress, first, draws.in_turns(batches)

    def _sampler_of(self, batcher: Any) -> Any:
        return batcher.batch_sampler

    def _settings(self, batcher: Any) -> dict[str, Any]:
        size = getattr(batcher.batch_sampler, "batch_size", None) if batcher.sampler is not None else None
        return {"num_workers": None, "persistent_workers": None, "batch_size": size}

    def _own_entries(self, batcher: Any, position: Position | None) -> dict[str, Any]:
        draws = self._draws if position and self._sampler and self._sampler.is_stateful else None
        return {
            "seed": batcher.seed,
            "epoch": self._epoch if position else batcher.epoch,
            "sampler_epoch": batcher._told,
            "global_generators": draws and plain.encode(draws.states),
        }

    def _take(self, batcher: Any, resume: Resume) -> Resume | None:
        state, self._progress = resume.state, None
        if resume.is_own:  # Ranks may have seeds of their own, to draw differently.
            batcher.seed = batcher._source.seed = state["seed"]
        batcher.epoch, batcher._told = state["epoch"], state["sampler_epoch"]
        return resume if state["is_in_pass"] else None
