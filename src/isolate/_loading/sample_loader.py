"""Loads a batch's samples one at a time and applies `on_crash`: the slow way, for a batch that has a bad sample."""

from __future__ import annotations

import dataclasses
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from isolate._calls.bound_call import MAX_REPLACEMENTS, BoundCall
from isolate._calls.function import Sandboxed, unwrap
from isolate._diagnosis.blackbox import BlackBox
from isolate._diagnosis.failure import Failure
from isolate._errors import error_for
from isolate._loading.parts import layers_of, locate, parts_of, self_protected, trail
from isolate._loading.source import Job
from isolate._loading.tasks import SPARES_THAT_SEED, Mishap, Task
from isolate._options import Options
from isolate._process.protocol import POSITION
from isolate._process.sandbox import Died
from isolate._state.targets import target_for
from isolate._supervise.bad_samples import Bad, BadSamples, Case
from isolate._supervise.call_handler import CALL
from isolate._supervise.fingerprint import index_key
from isolate._supervise.recovery import Recovery
from isolate._supervise.run_log import run_log
from isolate._supervise.slot import Raised


class Loaded(NamedTuple):
    #: Differs from the index that was asked for if the sample was replaced.
    key: Any
    value: Any
    #: The value is what a callable `on_crash` returned.
    is_stand_in: bool = False


class Samples:
    """`box` is that of the worker that this runs in, if any."""

    def __init__(self, job: Job, options: Options, box: BlackBox | None) -> None:
        self._job = job
        self._dataset = job.dataset
        self._options = options
        self._box = box
        self._judges: dict[int, BadSamples] = {}
        self._routes: dict[int, BoundCall] = {}
        self._goes_on = options.on_crash != "raise"
        layers = layers_of(job.dataset)
        self._listers = {id(unwrap(layers[place])) for place in job.listers}
        self._self_protected = self_protected(job.dataset)
        self._is_one_part = len(parts_of(job.dataset)) == 1
        #: The last mishap that a sample has answered for.
        self._explained: Mishap | None = None
        #: For the trainer, which can read the sampler ahead when a sample must be replaced.
        self.with_spares: Callable[[Task], Task] = lambda task: task

    def has_known_bad(self, indices: Sequence[Any]) -> bool:
        if self._goes_on:
            run_log().refresh()
        if self._options.avoid or (self._goes_on and run_log().bad_indices):
            return any(self._known_bad(index) for index in indices)
        return False

    def each(self, task: Task, **kwargs: Any) -> Iterator[Loaded]:
        """The samples, or what takes their place. They are loaded in a sandbox if the task is per_sample."""
        return self._settled(task, functools.partial(self._in_sandbox if task.per_sample else self._here, task, kwargs))

    def choose(self, task: Task) -> Iterator[Loaded]:
        """As `each`, but goes only by what is known, and loads nothing."""
        return self._settled(task, lambda index, position: None)

    def together(self, indices: list[Any], **kwargs: Any) -> Any:
        """One call of the sample function in a sandbox, with a list of indices that all lead to one part."""
        located = [locate(self._dataset, index) for index in indices]
        part, timeout = located[0][0], self._options.timeout
        if id(part) in self._self_protected:
            return self._job.sample_function()(self._dataset, indices, **kwargs)
        route, inner = self._route(part), [index for _, index in located]
        try:
            return route.attempt(route.seat, CALL, (inner,), kwargs, timeout and timeout * len(indices))
        except Raised as raised:
            error = raised.error
        except Died as death:
            remark = f"each of the samples {inner!r:.200} loads alone"
            incidents = [(death.incident, route.seat.is_fresh)]
            error = route.judge.record_bad(Case(type(part).__name__, None, incidents, "__getitems__", (), [remark]))
        try:
            raise error
        finally:
            del error  # or it and its traceback would hold each other, and keep the sandbox until a collection

    def tell_if_unexplained(self, task: Task) -> None:
        """For a batch that has been loaded again. If no sample was to blame, the heap may have been damaged earlier."""
        mishap = task.mishap
        # A new process is the usual cure for a deadlock or a lack of memory.
        if mishap and mishap is not self._explained and mishap.incident.cause not in ("deadlock", "memory"):
            part = locate(self._dataset, task.indices[0])[0]
            if not (self._route(part).seat.is_fresh and not mishap.was_fresh):
                indices, recent = self._within(part, task.indices), self._within(part, mishap.recent)
                case = Case(type(part).__name__, indices, [(mishap.incident, mishap.was_fresh)], recent=recent)
                self._judge(part).record_transient(case)

    def close(self) -> None:
        for route in self._routes.values():
            route.seat.close()

    def _settled(self, task: Task, load: Callable[[Any, int], Any]) -> Iterator[Loaded]:
        """`load(index, position)` may raise Bad. A replacement has the position -1 - that of the bad sample."""
        policy = self._options.on_crash
        for position, index in enumerate(task.indices):
            if (failure := self._known_bad(index)) is None:
                try:
                    loaded = Loaded(index, load(index, position))
                except Bad as bad:
                    failure = bad.failure
                else:
                    yield loaded
                    continue
            self._explained = task.mishap
            if callable(policy):
                yield Loaded(index, policy(failure), is_stand_in=True)
            elif policy == "raise":
                raise error_for(failure)
            elif policy == "replace":
                yield self._replace(task, position, failure, load)

    def _replace(self, task: Task, position: int, failure: Failure, load: Callable[[Any, int], Any]) -> Loaded:
        index, tries = task.indices[position], 0
        for other in self._stand_ins(index, self.with_spares(task).replacement_candidates):
            if index_key(other) != index_key(index) and not self._known_bad(other):
                try:
                    return Loaded(other, load(other, -1 - position))
                except Bad:
                    if (tries := tries + 1) == MAX_REPLACEMENTS:
                        break
        judge = self._judge(locate(self._dataset, index)[0])
        raise judge.too_many(f"no good sample was found to replace {failure.label}")

    def _stand_ins(self, index: Any, replacement_candidates: Sequence[Any]) -> Iterator[Any]:
        """They follow from the batch, and use none of the user's generators."""
        chooser = random.Random(str([index_key(one) for one in (index, *replacement_candidates[-SPARES_THAT_SEED:])]))
        for pool in (self._job.population, replacement_candidates):
            if pool is not None:
                yield from (pool[at] for at in chooser.sample(range(len(pool)), min(len(pool), 256)))

    def _here(self, task: Task, kwargs: dict[str, Any], index: Any, position: int) -> Any:
        if self._box:
            self._box.progress[POSITION] = position
            self._box.clear_note()
        return self._job.sample_function()(self._dataset, index, **kwargs)

    def _in_sandbox(self, task: Task, kwargs: dict[str, Any], index: Any, position: int) -> Any:
        """Through the ladder. The task's mishap counts as the first try of the sample that it was in."""
        part, inner = locate(self._dataset, index)
        if id(part) in self._self_protected:
            return self._here(task, kwargs, index, position)
        route, mishap = self._route(part), task.mishap
        if not mishap or position < 0 or position != mishap.position or route.seat.is_fresh > mishap.was_fresh:
            return route.call((inner,), kwargs)
        self._explained = mishap
        route.seat.stop()  # so that the next try is alone
        route.history.extend(self._within(part, mishap.recent))
        route.seat.served = len(mishap.recent)
        recovery = Recovery(route, lambda seat: route.attempt(seat, CALL, (inner,), kwargs), (inner,), kwargs)
        return recovery.run(Died(mishap.incident, began=True, thread_error=None))

    def _within(self, part: Any, indices: Sequence[Any]) -> list[Any]:
        located = (locate(self._dataset, index) for index in indices)
        return [inner for holder, inner in located if holder is part]

    def _route(self, part: Any) -> BoundCall:
        if id(part) not in self._routes:
            residents = [target_for(self._sandboxed), target_for(part)]
            # A seat of its own goes with the loader. Many parts share one instead.
            self._routes[id(part)] = BoundCall(self._sandboxed.options, residents, self._is_one_part)
        return self._routes[id(part)]

    def _judge(self, layer: Any) -> BadSamples:
        if id(layer) not in self._judges:
            options = self._options if id(layer) in self._listers else dataclasses.replace(self._options, avoid=None)
            self._judges[id(layer)] = BadSamples(options, target_for(layer), is_dataset=True)
        return self._judges[id(layer)]

    @functools.cached_property
    def _sandboxed(self) -> Sandboxed:
        for part in parts_of(self._dataset):  # One fork then serves them all.
            target_for(part).kinds.add(self._options.kind)
        return Sandboxed(self._job.sample_function(), dataclasses.replace(self._options, avoid=None), "__getitem__")

    def _known_bad(self, index: Any) -> Failure | None:
        *outer, (part, inner) = trail(self._dataset, index)
        for layer, there in outer:
            if id(layer) in self._listers and (listed := self._judge(layer).known_bad(there, False)):
                return listed
        return self._judge(part).known_bad(inner, self._goes_on and id(part) not in self._self_protected)
