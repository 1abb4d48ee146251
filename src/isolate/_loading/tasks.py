"""What a worker is asked for, and how a sampler's batches become that."""

from __future__ import annotations

import collections
import contextlib
import copy
import operator
import random
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import torch

from isolate._options import Options
from isolate._supervise.fingerprint import index_key
from isolate._supervise.retry import Attempt

#: So many of the sampler's other indices go along with a task, as candidates to replace a bad sample.
CANDIDATES = 32
#: Where all that the sampler may draw is known, a few are enough: they only make the choice differ between epochs.
_CANDIDATES_THAT_SEED = 4

#: A sampler's batch: its indices, and Task.form.
Drawn = tuple[list[Any], Any]


class Task(NamedTuple):
    epoch: int
    number: int
    #: The batch's indices; for an iterable, the seed that its data pipes share.
    indices: Any
    #: Indices of the batches just before this one, or after one of the first, which may replace a bad sample.
    candidates: Sequence[Any] = ()
    #: For `__getitems__`, what the sampler gave the indices in, if not in a list: a name, or that very collection.
    form: Any = None
    #: Whether each sample is loaded in a sandbox, where it can fail alone.
    per_sample: bool = False
    #: The attempt at the whole batch, if that died among the samples.
    lost: Attempt | None = None
    #: For an iterable, the number of samples.
    size: int = 1


def replacement_candidates(index: Any, task: Task, population: Sequence[Any] | None) -> Iterator[Any]:
    """Best first. They follow from the batch, and use none of the user's generators."""
    chooser = random.Random(
        str([index_key(one) for one in (index, *task.indices[-1:], *task.candidates[-_CANDIDATES_THAT_SEED:])])
    )
    for pool in (population, task.candidates, task.indices):
        if pool is not None:
            yield from (pool[at] for at in chooser.sample(range(len(pool)), min(len(pool), 256)))


def as_given(task: Task) -> Any:
    """The batch as `__getitems__` gets it from torch."""
    return in_form(task.form, task.indices) if isinstance(task.form, str | None) else task.form


def in_form(form: Any, indices: list[Any]) -> Any:
    """Other indices in the form of a batch: `table[indices]` means another thing for each form."""
    if isinstance(form, list):  # A subclass, which may have attributes.
        form = copy.copy(form)
        form[:] = indices
        return form
    return _FORMS[form](indices) if isinstance(form, str) and indices else indices


_FORMS: dict[str, Any] = {"tensor": torch.stack, "array": np.array, "tuple": tuple, "whole": operator.itemgetter(0)}


def drawn_from(batches: Iterable[Any], sees_form: bool = False, is_batched: bool = True) -> Iterator[Drawn]:
    """`sees_form`: whether the dataset is passed each batch as the sampler has given it."""
    batches = batches if is_batched else ([index] for index in batches)
    return map(_split if sees_form else lambda batch: (list(batch), None), batches)


def _split(batch: Any) -> Drawn:
    """Its indices and its form. Only the dataset knows what a dict or a slice means, so that counts as one index."""
    if type(batch) is list or isinstance(batch, Iterator):
        return list(batch), None
    if type(batch) is tuple or (isinstance(batch, torch.Tensor | np.ndarray) and batch.ndim):
        return list(batch), "tuple" if type(batch) is tuple else "array" if isinstance(batch, np.ndarray) else "tensor"
    batch = copy.deepcopy(batch)  # The sampler may fill the same object again before a lost batch is sent once more.
    is_of_indices = isinstance(batch, list | range | Set | collections.deque)
    return (list(batch), batch) if is_of_indices else ([batch], "whole")


class Tasks:
    """One epoch's tasks. The sampler is asked no earlier than torch would ask it, unless a sample must be replaced.

    `expects_bad()` says whether the next task may have a sample that is known to be bad. In a resumed pass, `batches`
    begin with the one of number `first`, and those that are done give only candidates.
    """

    def __init__(
        self,
        batches: Iterator[Drawn],
        epoch: int,
        options: Options,
        population: Sequence[Any] | None,
        expects_bad: Callable[[], object],
        first: int = 0,
        is_done: Callable[[int], bool] = lambda number: False,
    ) -> None:
        self._batches = enumerate(batches, first)
        self._is_done = is_done
        self._epoch = epoch
        self._expects_bad = expects_bad
        wanted = 0 if options.on_crash != "replace" else CANDIDATES if population is None else _CANDIDATES_THAT_SEED
        self._lately: collections.deque[Any] = collections.deque(maxlen=wanted)
        self._ahead: collections.deque[Task] = collections.deque()
        #: The epoch's first batches, which are each other's candidates. None where they are not needed.
        self._first: list[Task] | None = [] if wanted == CANDIDATES else None
        self._first_samples = self._longest = 0

    def __iter__(self) -> Tasks:
        return self

    def __next__(self) -> Task:
        while self._is_done((task := self._ahead.popleft() if self._ahead else self._draw()).number):
            pass
        return self.with_candidates(task) if self._lacks_candidates(task) and self._expects_bad() else task

    def with_candidates(self, task: Task) -> Task:
        """Even the first sample needs others that can replace it, so for that the sampler is read ahead."""
        if self._first is None or not self._lacks_candidates(task):
            return task
        with contextlib.suppress(StopIteration):
            while self._first_samples < CANDIDATES + len(task.indices):
                self._ahead.append(self._draw())
        others = [index for other in self._first if other.number != task.number for index in other.indices]
        return task._replace(candidates=others[:CANDIDATES])

    def _lacks_candidates(self, task: Task) -> bool:
        return self._first is not None and len(task.candidates) < CANDIDATES

    def _draw(self) -> Task:
        number, (indices, form) = next(self._batches)
        task = Task(self._epoch, number, indices, list(self._lately), form)
        if self._lately.maxlen:
            self._lately.extend(indices)
        if self._first is not None and self._first_samples < CANDIDATES + self._longest:
            self._first.append(task)
            self._first_samples += len(indices)
            self._longest = max(self._longest, len(indices) * self._lacks_candidates(task))
        return task
