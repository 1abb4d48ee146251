"""What a worker is asked for, and how a sampler's batches become that."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from isolate._diagnosis.failure import Incident
from isolate._options import Options
from isolate._supervise.run_log import run_log

_SPARES = 32
#: Where all that the sampler may draw is known, candidates only make the choice of a replacement differ between epochs.
SPARES_THAT_SEED = 4


class Mishap(NamedTuple):
    """How a process died in a batch."""

    #: The place in the batch of the sample that it was loading, or -1.
    position: int
    incident: Incident
    was_fresh: bool
    #: The indices that it had served before.
    recent: list[Any]


class Task(NamedTuple):
    epoch: int
    number: int
    #: The batch's indices; for an iterable, the seed that its data pipes share.
    indices: Any
    #: Indices that the sampler has given lately, which may replace a bad one.
    replacement_candidates: Sequence[Any] = ()
    #: What the sampler gave the indices in, if not in a list.
    form: str | None = None
    #: Each sample is loaded in a further sandbox, since a worker has died in this batch.
    per_sample: bool = False
    mishap: Mishap | None = None


def in_form(form: str | None, indices: list[Any]) -> Any:
    """The indices as `__getitems__` gets them from torch: `table[indices]` means another thing for each form."""
    if form is None or not indices:
        return indices
    return torch.stack(indices) if form == "tensor" else np.array(indices) if form == "array" else tuple(indices)


def _form_of(batch: Any) -> str | None:
    forms = ((torch.Tensor, "tensor"), (np.ndarray, "array"), (tuple, "tuple"))
    return next((name for kind, name in forms if isinstance(batch, kind)), None)


class Tasks:
    """One epoch's tasks. The sampler is asked no earlier than torch would ask it, unless a sample must be replaced."""

    def __init__(self, batches: Iterator[Any], epoch: int, options: Options, population: Sequence[Any] | None) -> None:
        self._batches = enumerate(batches)
        self._epoch = epoch
        self._avoids = bool(options.avoid)
        wanted = 0 if options.on_crash != "replace" else _SPARES if population is None else SPARES_THAT_SEED
        self._lately: collections.deque[Any] = collections.deque(maxlen=wanted)
        self._ahead: collections.deque[Task] = collections.deque()
        #: The epoch's first indices, which are the candidates of its first batches. None where they are not needed.
        self._first: list[Any] | None = [] if wanted == _SPARES else None

    def __iter__(self) -> Tasks:
        return self

    def __next__(self) -> Task:
        task = self._ahead.popleft() if self._ahead else self._draw()
        if (
            self._first is not None
            and len(task.replacement_candidates) < _SPARES
            and (self._avoids or run_log().bad_indices)
        ):
            return self.with_spares(task)
        return task

    def with_spares(self, task: Task) -> Task:
        """Even the first sample needs others that can replace it, so for that the sampler is read ahead."""
        if self._first is None or len(task.replacement_candidates) == _SPARES:
            return task
        try:
            while len(self._first) < _SPARES:
                self._ahead.append(self._draw())
        except StopIteration:
            pass
        return task._replace(replacement_candidates=self._first[:_SPARES])

    def _draw(self) -> Task:
        number, batch = next(self._batches)
        indices, replacement_candidates = list(batch), []
        if self._lately.maxlen:
            self._lately.extend(indices)
            replacement_candidates = list(self._lately)
            if self._first is not None and len(self._first) < _SPARES:
                self._first += indices
        return Task(
            self._epoch, number, indices, replacement_candidates, None if type(batch) is list else _form_of(batch)
        )


def population_of(sampler: Iterable[Any] | None) -> Sequence[Any] | None:
    """All that one of torch's own samplers may draw."""
    if type(sampler) is data.BatchSampler:
        return population_of(sampler.sampler)
    if type(sampler) is data.SubsetRandomSampler:
        return sampler.indices
    if type(sampler) is data.SequentialSampler or type(sampler) is data.RandomSampler:
        return range(len(sampler.data_source))
    return range(len(sampler.dataset)) if type(sampler) is data.DistributedSampler else None  # type: ignore[arg-type]
