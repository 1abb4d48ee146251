"""A DataLoader with num_workers=0. Its sandbox shares the trainer's generators and state, as a decorator's does."""

from __future__ import annotations

import dataclasses
import functools
import os
import pickle
from collections.abc import Iterator
from typing import Any

from torch.utils.data import default_collate, default_convert

from isolate.data.function import Sandboxed
from isolate.data.judge import Bad
from isolate.data.loading.fetching import IterableJob, MapJob
from isolate.data.loading.job import Task
from isolate.data.loading.samples import Samples
from isolate.data.residents import resident_for
from isolate.data.route import Route
from isolate.diagnosis.errors import error_for
from isolate.transport.codec import Encoder, Side


class MapBatches:
    """It lasts as long as its loader, and so do the sandbox and the caches in it."""

    def __init__(self, job: MapJob) -> None:
        self.process = os.getpid()
        self._job = job
        self._samples = Samples(job.dataset, job.options, job.sample_function(), job.population)
        self._options = dataclasses.replace(job.options, on_crash="raise", avoid=None, describe=None)
        self._collate_is_torchs = job.functions[0] in (default_collate, default_convert)
        self._whole = Sandboxed(functools.partial(_load_whole, job), self._options, "collate_fn")
        self._route: Route | None = None

    def load(self, task: Task) -> list[Any]:
        """The batch, or nothing if all its samples were dropped."""
        job, timeout = self._job, self._job.options.timeout
        # The user's collate_fn needs a sandbox too, so it goes along with the samples, unless each must be timed.
        together = job.in_one_call or not (self._collate_is_torchs or timeout or job.options.setup)
        if together and not self._samples.has_known_bad(task.indices):
            batch = self._whole_route().try_once((task.indices, None), timeout and timeout * len(task.indices))
            if batch is not NotImplemented:
                return [batch]
        samples = job.settle(task, self._samples, None)
        if not samples or self._collate_is_torchs:
            return [job.collate(samples)] if samples else []
        route = self._whole_route()
        side = Side(is_caller=True, forked=not route.seat.is_fresh)
        try:  # As bytes, because a collate_fn may write to its samples, and arguments arrive read-only.
            return [route.call((None, Encoder(side).encode(samples)), {})]
        except Bad as bad:
            failure = dataclasses.replace(bad.failure, target=type(job.dataset).__name__, stage="collate_fn")
        raise error_for(failure)

    def _whole_route(self) -> Route:
        self._route = self._route or Route(self._options, [resident_for(self._whole), resident_for(self._job.dataset)])
        return self._route


def _load_whole(job: MapJob, dataset: Any, indices: list[Any] | None, pickled: bytes | None) -> Any:
    if indices is None:
        return job.collate(pickle.loads(pickled or b""))
    return job.collate(dataset.__getitems__(indices) if job.in_one_call else [dataset[index] for index in indices])


class IterableBatches:
    def __init__(self, job: IterableJob) -> None:
        self.process = os.getpid()
        self._job = job
        options = dataclasses.replace(job.options, on_crash="raise", avoid=None)
        self._stream = Sandboxed(functools.partial(_stream, job), options, "__iter__")

    def open(self, shared_seed: int | None) -> Iterator[Any]:
        batches: Iterator[Any] = self._stream(self._job.dataset, shared_seed)
        return batches


def _stream(job: IterableJob, dataset: Any, shared_seed: int | None) -> Iterator[Any]:
    return job.batches(shared_seed)
