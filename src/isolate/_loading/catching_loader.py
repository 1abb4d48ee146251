"""The SampleLoader of a worker. It names the sample in an exception, and makes a caught exception a bad sample."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from isolate._diagnosis.origin import origin_of, take_origin
from isolate._loading.sample_loader import SampleLoader
from isolate._loading.tasks import Task, as_given
from isolate._process.outcomes import Raised
from isolate._process.protocol import POSITION
from isolate._state.rng_adapters import global_states
from isolate._state.rng_checkpoint import RngCheckpoint
from isolate._supervise.bad_samples import Case
from isolate._supervise.catcher import Catcher
from isolate._supervise.naming import name_batch, name_sample
from isolate._supervise.on_crash import Loaded, in_one_call
from isolate._supervise.recipe import Moment
from isolate._supervise.recovery import record_caught
from isolate._supervise.retry import Attempt
from isolate._supervise.subsets import locate


class CatchingLoader(SampleLoader):
    """A task that is `per_sample` is left to the base class, whose sandboxes do the same for themselves."""

    catcher: Catcher | None = None
    _is_fresh = _is_searching = False

    def start_catching(self, source: Any, is_fresh: bool, is_trial_due: Callable[[], bool]) -> None:
        """`is_trial_due()`: whether a first exception must reach the trainer, to be tried in a fresh interpreter."""
        self.catcher = Catcher(self._options, source)
        self._source, self._is_fresh, self._is_trial_due = source, is_fresh, is_trial_due

    def is_needed_for(self, task: Task) -> bool:
        """If not, the source runs its own loop, and comes here only with an exception that the catcher takes."""
        if self.catcher and (not self.catcher.has_passed or self._self_protected):
            return True
        return super().is_needed_for(task)

    def each(
        self, task: Task, candidates: Callable[[Any], Iterable[Any]], only_chooses: bool = False, **kwargs: Any
    ) -> Iterator[Loaded]:
        if task.per_sample:
            return super().each(task, candidates, only_chooses, **kwargs)
        on_crash = self._on_crash(self._loader(only_chooses, kwargs), candidates)
        return on_crash.each(task.indices, may_know=not self.catcher or super().is_needed_for(task))

    def rest(
        self, task: Task, candidates: Callable[[Any], Iterable[Any]], start: int, **kwargs: Any
    ) -> Iterator[Loaded]:
        """As `each`, from the sample at `start` on, whose first exception the catcher has just taken."""
        return self._on_crash(self._loader(False, kwargs, start), candidates).each(task.indices, False, start)

    def together(self, task: Task, chosen: list[Loaded], **kwargs: Any) -> Any:
        if task.per_sample:
            return super().together(task, chosen, **kwargs)
        is_whole = len(chosen) == len(task.indices) and all(
            one.key is index and not one.is_substitute for one, index in zip(chosen, task.indices, strict=True)
        )

        def load(indices: list[Any]) -> Any:
            assert self._box
            self._box.progress[POSITION] = -1
            if is_whole:
                return self._dataset.__getitems__(as_given(task))
            return self._load(self._dataset, indices, **kwargs)

        def attempt(indices: list[Any]) -> Any:
            try:
                if self.catcher and not self._is_self_protected(indices[0]):
                    return self.catcher.run(load, self._name_batch, indices, may_retry=self._is_searching)
                return load(indices)
            except Exception as error:
                self._name_batch(error, indices)
                if self._is_searching:  # Each of its samples has passed alone.
                    origin_of(error).incident = None
                raise

        return in_one_call(chosen, attempt)

    def searching_if_caught(self, load_batch: Callable[[], Any]) -> Any:
        """For `__getitems__`. If that raises what is to be caught, it is called again with each sample tried alone."""
        if self.catcher is None:
            return load_batch()
        self._checkpoint.save()
        try:
            return load_batch()
        except Exception as error:
            if not origin_of(error).incident:
                raise
            take_origin(error)
        self._checkpoint.restore()  # An on_crash function may have drawn, and is called again.
        return self.search(load_batch)

    def search(self, load_batch: Callable[[], Any]) -> Any:
        self._checkpoint.find_generators()
        self._is_searching = True
        try:
            return load_batch()
        finally:
            self._is_searching = False

    @functools.cached_property
    def _checkpoint(self) -> RngCheckpoint:
        return RngCheckpoint(self._source)

    def _loader(self, only_chooses: bool, kwargs: dict[str, Any], taken_at: int | None = None) -> Callable[..., Any]:
        assert self._box
        progress, clear_note = self._box.progress, self._box.clear_note
        load_one = functools.partial(self._load, self._dataset, **kwargs)

        def load(index: Any, position: int) -> Any:
            if position == taken_at:
                return self._sample(load_one, index, is_taken=True)
            progress[POSITION] = position
            clear_note()
            if not only_chooses:
                return self._sample(load_one, index)
            if not self._is_searching:
                return None
            self._checkpoint.save()
            value = self._sample(load_one, index)
            self._checkpoint.restore()  # It only shows whether the sample is bad.
            return value

        return load

    def _sample(self, load: Callable[[Any], Any], index: Any, is_taken: bool = False) -> Any:
        """The sample, or Bad."""
        catcher = self.catcher
        try:
            if catcher is None or self._is_self_protected(index):
                return load(index)
            return (catcher.retry if is_taken else catcher.run)(load, self._name_sample, index)
        except Exception as error:
            self._name_sample(error, index)
            origin = origin_of(error)
            if not (catcher and origin.incident) or (not catcher.has_passed and self._is_trial_due()):
                raise
            caught, origin.incident = Raised(error, incident=origin.incident), None
        part, inner = locate(self._dataset, index)
        moment = Moment(((inner,), {}), global_states(), None, self._is_fresh)
        case = Case(type(part).__name__, inner, function=self._sandboxed, moment=moment)
        ending = record_caught(self._bad_samples_of(part), case, Attempt(caught, self._is_fresh), self._options)
        if isinstance(ending, Raised):
            raise ending.take()
        take_origin(caught.take())
        return ending

    def _name_sample(self, error: Exception, index: Any) -> None:
        if not origin_of(error).sample:
            name_sample(error, self._dataset, index, self._options.describe)

    def _name_batch(self, error: Exception, indices: list[Any]) -> None:
        name_batch(error, self._dataset, indices, self._options.describe)
