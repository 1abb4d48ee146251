"""Loads a batch one sample at a time, and applies `on_crash`: the slow way, for a batch that may have a bad sample."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from isolate._calls.bound_call import BoundCall
from isolate._calls.function import Sandboxed
from isolate._calls.look_ahead import LookAhead
from isolate._diagnosis.blackbox import BlackBox
from isolate._diagnosis.failure import Failure
from isolate._loading.decorated import self_protected
from isolate._loading.tasks import Task
from isolate._options import Options
from isolate._process.protocol import POSITION
from isolate._state.targets import target_for
from isolate._supervise.avoided import Avoided
from isolate._supervise.bad_samples import BadSamples, Case, suspects_among
from isolate._supervise.known_samples import KnownSamples
from isolate._supervise.on_crash import Loaded, OnCrash, in_one_call
from isolate._supervise.subsets import indices_in, inner_datasets, locate, parts_of, unwrap


class SampleLoader:
    """For a task that is `per_sample`: each sample is a sandboxed call, as under the decorator. `box` is that of the
    worker that this runs in, if any.
    """

    def __init__(
        self, dataset: Any, load: Callable[..., Any], options: Options, avoid_layers: list[int], box: BlackBox | None
    ) -> None:
        self._dataset = dataset
        self._load = load
        self._options = options
        self._box = box
        avoid = options.avoid
        self._avoided = Avoided(avoid, dataset, avoid_layers, options.describe, is_loader=True) if avoid else None
        self._known_samples = KnownSamples(target_for(dataset), options, options.describe)
        self._bad_samples: dict[int, BadSamples] = {}
        self._calls: dict[int, BoundCall] = {}

    @functools.cached_property
    def _self_protected(self) -> set[int]:
        return self_protected(self._dataset)

    def is_needed_for(self, task: Task) -> bool:
        if task.per_sample:
            return True
        if self._avoided and self._avoided.may_list_any(task.indices):
            return any(map(self._known, task.indices))
        return self._options.on_crash != "raise" and any(map(self._known, suspects_among(self._dataset, task.indices)))

    def each(
        self, task: Task, candidates: Callable[[Any], Iterable[Any]], only_chooses: bool = False, **kwargs: Any
    ) -> Iterator[Loaded]:
        """The samples, or what takes their place. With `only_chooses`, one is loaded only to see whether it is bad."""
        is_plain = not (kwargs or task.lost or self._avoided or self._self_protected)
        ahead = is_plain and LookAhead(self._dataset, task.indices, lambda part: self._calls.get(id(unwrap(part))))
        is_whole = not inner_datasets(whole := unwrap(self._dataset))

        def load(index: Any, position: int) -> Any:
            if ahead and position >= 0:
                part, inner = (whole, index) if is_whole else locate(self._dataset, index)
                return ahead.call(self._call_for(part), inner)
            if not self._is_self_protected(index):
                return self._load_in_sandbox(task, index, position, kwargs)
            if self._box:
                self._box.progress[POSITION] = position
                self._box.clear_note()
            return self._load(self._dataset, index, **kwargs)

        on_crash = self._on_crash(load, candidates)
        # A first call asks by itself whether its sample has failed before.
        yield from on_crash.each(task.indices, may_know=bool(self._avoided or task.lost))
        if lost := task.lost:
            part = locate(self._dataset, task.indices[0])[0]
            if on_crash.leaves_unexplained(lost, self._call_for(part).start_method.is_fresh):
                indices, recent = self._within(part, task.indices), self._within(part, lost.recent)
                case = Case(type(part).__name__, indices, recent=recent)
                self._bad_samples_of(part).record_transient(case, lost._replace(stage=None))

    def together(self, task: Task, chosen: list[Loaded], **kwargs: Any) -> Any:
        """One call of `__getitems__` for the samples that `each` has chosen, which all lie in one part."""

        def load(indices: list[Any]) -> Any:
            part = locate(self._dataset, indices[0])[0]
            if id(part) not in self._self_protected:
                return self._call_for(part).call_passed_batch(self._within(part, indices), kwargs)
            if self._box:
                self._box.progress[POSITION] = -1
            return self._load(self._dataset, indices, **kwargs)

        return in_one_call(chosen, load)

    def close(self) -> None:
        for call in self._calls.values():
            call.close()

    def _on_crash(self, load: Callable[[Any, int], Any], candidates: Callable[[Any], Iterable[Any]]) -> OnCrash:
        def bad_samples(index: Any) -> BadSamples:
            return self._bad_samples_of(locate(self._dataset, index)[0])

        return OnCrash(self._options.on_crash, load, self._known, candidates, bad_samples)

    def _load_in_sandbox(self, task: Task, index: Any, position: int, kwargs: dict[str, Any]) -> Any:
        """The death that cost the batch counts as the first attempt at the sample that it was in."""
        part, inner = locate(self._dataset, index)
        call, lost = self._call_for(part), task.lost
        if not lost or position < 0 or position != lost.position or call.start_method.is_fresh > lost.is_fresh:
            return call.call((inner,), kwargs)
        call.close()  # so that the next attempt is alone
        first = lost._replace(stage=None, position=None, recent=self._within(part, lost.recent))
        return call.call_again(first._replace(was_alone=lost.was_alone and position == 0), (inner,), kwargs)

    def _is_self_protected(self, index: Any) -> bool:
        return bool(self._self_protected) and id(locate(self._dataset, index)[0]) in self._self_protected

    def _within(self, part: Any, indices: Sequence[Any]) -> list[Any]:
        return list(indices_in(part, self._dataset, indices))

    def _call_for(self, part: Any) -> BoundCall:
        if id(part) not in self._calls:
            function = self._sandboxed
            targets = [target_for(function), target_for(part)]
            # A private sandbox goes with the loader. Many parts share one instead.
            self._calls[id(part)] = BoundCall(function.options, targets, is_private=self._is_one_part)
            self._calls[id(part)].bad_samples = self._bad_samples_of(part)
        return self._calls[id(part)]

    @functools.cached_property
    def _is_one_part(self) -> bool:
        return len(parts_of(self._dataset)) == 1

    @functools.cached_property
    def _sandboxed(self) -> Sandboxed:
        for part in parts_of(self._dataset):  # One fork then serves them all.
            target_for(part).kinds.add(self._options.kind)
        function = Sandboxed(self._load, dataclasses.replace(self._options, avoid=None), "__getitem__")
        function.is_of_proxy = True
        return function

    def _bad_samples_of(self, part: Any) -> BadSamples:
        if id(part) not in self._bad_samples:
            options = dataclasses.replace(self._options, avoid=None)
            self._bad_samples[id(part)] = BadSamples(options, target_for(part), True, self._known_samples)
        return self._bad_samples[id(part)]

    def _known(self, index: Any) -> Failure | None:
        if self._avoided and (listed := self._avoided.failure_at(self._dataset, index, self._options.policy)):
            return listed
        part, inner = locate(self._dataset, index)
        return None if id(part) in self._self_protected else self._bad_samples_of(part).known(inner)
