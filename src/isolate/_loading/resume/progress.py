"""How far the trainer has come in a pass. That is the last batch delivered to it, and not the last one loaded."""

from __future__ import annotations

import collections
import logging
from typing import Any, NamedTuple

from isolate._loading.resume.sampler_pass import SamplerPass
from isolate._loading.stats import Stats

#: A framework may hold one batch ahead, and be in the middle of its step with another.
_MAX_HELD = 2


class Position(NamedTuple):
    batches: int = 0
    #: The number of the first task that is not done, and those of later ones that are, as with in_order=False.
    first_undone: int = 0
    done_early: tuple[int, ...] = ()
    #: The worker whose batch comes next.
    turn: int = 0
    #: Each worker's WorkerState after its last task that is done.
    workers: tuple[Any, ...] = ()

    def has_done(self, number: int) -> bool:
        return number < self.first_undone or number in self.done_early


class Progress:
    def __init__(
        self, start: Position, sampler: SamplerPass | None, stats: Stats, explains_if_empty: bool = False
    ) -> None:
        self.sampler = sampler
        self.has_ended = False
        self._explains_if_empty = explains_if_empty
        self._stats = stats
        #: After each of the latest batches.
        self._positions = collections.deque([start], _MAX_HELD + 1)
        #: It also counts the tasks since then that gave no batch. One that has raised is thus loaded again after a
        #: resume, unless the trainer has gone on past it.
        self.latest = start

    def position(self, held: int = 0) -> Position:
        """As it was before the last `held` batches."""
        return self._positions[max(0, len(self._positions) - 1 - held)]

    def note_end(self) -> None:
        if self._explains_if_empty and len(self._positions) == 1 and not self.has_ended:
            logging.getLogger("isolate").warning(
                "isolate: this pass over the loader is empty, since its state was taken after the last batch of a "
                "pass that had not ended. The next pass is the next epoch."
            )
        self.has_ended = True

    def note_done(self, number: int, samples: int | None, worker: int = 0, worker_state: Any = None) -> None:
        """`samples` is None unless the task has given a batch."""
        batches, first, early, _, workers = self.latest
        early += (number,)
        while first in early:
            first += 1
        early = tuple([later for later in early if later > first]) if len(early) > 1 or number > first else ()
        if workers:
            workers = (*workers[:worker], worker_state or workers[worker], *workers[worker + 1 :])
        self.latest = Position(batches + (samples is not None), first, early, worker + 1, workers)
        if samples is not None:
            self._positions.append(self.latest)
            self._stats.samples += samples
            self._stats.batches += 1
            if self.sampler:
                self.sampler.forget_before(self._positions[0].first_undone)
