"""A DataLoader's state: beside the sampler's, that of each worker, or without workers that of the dataset itself."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

from isolate import _torch_internals
from isolate._loading.loader_state import state_of
from isolate._loading.pending import WorkerState
from isolate._loading.resume import lightning, plain, stored
from isolate._loading.resume.checkpoints import KEPT, Checkpoints, NotResumable, Resume
from isolate._loading.resume.dataset_state import DatasetState
from isolate._loading.resume.progress import Position, Progress
from isolate._loading.resume.sampler_history import Reading
from isolate._loading.resume.sampler_pass import Begin, SamplerPass
from isolate._loading.resume.sampler_state import put_states
from isolate._loading.resume.workers import WorkerEncoder, checked_snapshot, decode_worker
from isolate._loading.samplers import seed_for
from isolate._loading.tasks import Drawn
from isolate._options import is_off
from isolate._state import rng_adapters
from isolate._state.snapshot import named_rngs


class DataLoaderCheckpoints(Checkpoints):
    kind = "DataLoader"

    def __init__(self, loader: Any) -> None:
        self._is_iterable = _torch_internals.is_iterable(loader)
        super().__init__(loader, loader._isolate_options)
        #: Of the latest pass: the workers' base seed, and the seed that data pipes share.
        self.seeds: tuple[int | None, int | None] = None, None
        self._encoder = WorkerEncoder()
        #: None with workers. An iterable's attributes count as of the start of the pass, which a resume makes again.
        self._dataset: DatasetState | None = None
        self._attributes_at_start: dict[Any, Any] = {}
        self._passes = 0
        #: A subclass's own `__iter__` may never come here.
        self._is_untracked = not type(loader).__iter__.__module__.startswith("isolate.")
        #: From a load to the next pass: the sampler's epochs after that load.
        self._epochs_at_load: list[Any] | None = None

    def load_state_dict(self, loader: Any, given: Any) -> None:
        super().load_state_dict(loader, given)
        if given and not given.get("is_untracked"):
            self._epochs_at_load = self._sampler.epochs() if self._sampler else []

    def _before_pass(self, loader: Any) -> None:
        self._note_dataset(loader)
        if self.resume and is_off():
            self.resume = None
            stored.warn_not_applied(stored.UNTRACKED)
        if self.resumes_pass and self._sampler and self._sampler.epochs() != self._epochs_at_load:
            self.resume = None
            stored.warn_not_applied("the sampler's set_epoch() has asked for another epoch than that of the state")
        if self._epochs_at_load is not None:
            self._epochs_at_load = self._epochs_at_load if self.resume else None
            self._stop_workers(loader)
        if self._dataset and self.resume:
            self._dataset.restore(checked_snapshot(plain.decode(self.resume.state["dataset_state"])) or {})
        self._is_untracked = True  # until the engine begins the pass

    def begin_unused_pass(self, begin_torchs: Callable[[], object]) -> None:
        """With workers, torch calls iter() on the sampler once more than it needs, which may move the sampler on."""
        if not (self._sampler and self._sampler.may_hide_state):
            begin_torchs()
            return
        unused = SamplerPass(self._sampler, shares_globals=True)
        unused.begin(lambda: begin_torchs() or iter(()))  # type: ignore[arg-type, return-value]
        self._history.add(unused, Reading())

    def begin_pass(
        self, begin: Begin, workers: list[WorkerState], reading: Reading
    ) -> tuple[Progress, int, Iterator[Drawn]]:
        self._is_untracked, self._passes = False, self._passes + 1
        if self._dataset and self._is_iterable:
            self._attributes_at_start = self._dataset.attributes(self._passes)
        begun = self._begin(begin, tuple(workers), reading)
        self._epochs_at_load = None
        return begun

    def next_batch(self, load: Callable[[], Any]) -> Any:
        if self._epochs_at_load is not None:
            self.resume, self._epochs_at_load, self._is_untracked = None, None, True
            stored.warn_not_applied("the batches still come from an iterator that was made before load_state_dict()")
        try:
            return self.stats.waiting_for(load)
        finally:
            if self._dataset:
                self._dataset.note_changes()

    def _state(self, loader: Any, saving: lightning.Saving) -> dict[str, Any]:
        return stored.untracked_state() if self._is_untracked else super()._state(loader, saving)

    def _sampler_of(self, loader: Any) -> Any:
        return None if self._is_iterable else _torch_internals.index_sampler(loader)

    def _settings(self, loader: Any) -> dict[str, Any]:
        size = loader.batch_size and int(loader.batch_size)
        return {"num_workers": int(loader.num_workers), "persistent_workers": _persists(loader), "batch_size": size}

    def _own_entries(self, loader: Any, position: Position | None) -> dict[str, Any]:
        workers = position.workers if position else self._workers_between_passes(loader)
        if reason := _why_not_resumable(workers):
            self._say_once(f"a job will not be able to go on from this loader's state: {reason}")
        self._note_dataset(loader)
        changes, generator = {}, None if self._sampler else loader.generator  # A sampler's entry has it too.
        if dataset := self._dataset:
            occasion = self._passes, position is None
            is_made_again = self._is_iterable and workers and not workers[0].has_ended
            attributes = self._attributes_at_start if is_made_again else dataset.attributes(occasion)
            changes = {**attributes, **dataset.generators(occasion)}
        return {
            "seed": self.seeds[0],
            "shared_seed": self.seeds[1],
            "workers": self._encoder.encode(workers),
            "dataset_state": plain.encode(changes),
            "generator": generator and plain.encode({"loader": rng_adapters.state_of(generator)}),
        }

    def _workers_between_passes(self, loader: Any) -> tuple[WorkerState, ...]:
        if not (_persists(loader) and self._progress):
            return ()
        if self._progress.has_ended or not hasattr(loader._iterator, "workers_after_prefetch"):
            return tuple(WorkerState(worker.snapshot) for worker in self._progress.latest.workers)
        return tuple(loader._iterator.workers_after_prefetch())

    def _take(self, loader: Any, resume: Resume) -> Resume | None:
        state = resume.state
        workers = tuple(map(decode_worker, state["workers"]))
        if not _persists(loader):  # What an ended worker has changed is of no further use.
            workers = tuple(WorkerState(has_ended=True) if one.has_ended else one for one in workers)
        if reason := _why_not_resumable(workers):
            raise NotResumable(reason)
        if not resume.is_own:
            if self._is_iterable and state["is_in_pass"]:
                raise NotResumable("it is another rank's, and each rank has its own place in an iterable")
            seed = seed_for(state["seed"], _torch_internals.world()[1], state["batches"])
            state = {**state, "seed": seed, "dataset_state": plain.encode({}), "generator": None}
            workers = (WorkerState(),) * len(workers)
        changes = checked_snapshot(plain.decode(state["dataset_state"])) or {}
        state_of(loader).sandboxes = []
        self._note_dataset(loader)
        if state["generator"] and loader.generator:
            put_states(named_rngs({"loader": loader.generator}), state["generator"])
        self._progress, self._is_untracked, self.seeds = None, False, (state["seed"], state["shared_seed"])
        if not state["is_in_pass"]:
            if self._dataset:  # Now, so that a later set_epoch() counts.
                self._dataset.restore(changes)
            if not workers:
                return None
            self._progress = Progress(Position(workers=workers), None, self.stats)
            self._progress.has_ended = True
        return resume._replace(state=state, workers=workers)

    def _stop_workers(self, loader: Any) -> None:
        iterator, loader._iterator = loader._iterator, None
        getattr(iterator, "_shutdown_workers", bool)()

    def _note_dataset(self, loader: Any) -> None:
        root = loader.dataset, loader.collate_fn
        if loader.num_workers or is_off():
            self._dataset = None
        elif not (self._dataset and all(map(operator.is_, self._dataset.root, root))):
            self._dataset = DatasetState(*root)


def checkpoints_of(loader: Any) -> DataLoaderCheckpoints | None:
    """None for one of torch's loaders."""
    kept: DataLoaderCheckpoints | None = vars(loader).get(KEPT)
    return kept


def _persists(loader: Any) -> bool:
    return bool(loader.persistent_workers and loader.num_workers)


def _why_not_resumable(workers: tuple[WorkerState, ...]) -> str | None:
    reasons = (worker.stream.why_not_resumable() for worker in workers if worker.stream)
    return next((f"the iterable cannot be resumed, since {reason}" for reason in reasons if reason), None)
