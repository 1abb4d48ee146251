"""Loads a batch's samples one at a time and applies `on_crash`: the slow way, for a batch that has a bad sample."""

from __future__ import annotations

import dataclasses
import functools
import os
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from isolate.broker.sandbox import Died
from isolate.data.fingerprint import index_key
from isolate.data.function import Sandboxed, unwrap
from isolate.data.guest import CALL
from isolate.data.judge import Bad, Judge
from isolate.data.ledger import ledger
from isolate.data.loading.parts import locate, parts_of
from isolate.data.options import Options
from isolate.data.recovery import Recovery
from isolate.data.residents import resident_for
from isolate.data.route import Route
from isolate.diagnosis.errors import error_for
from isolate.diagnosis.failure import Failure, Incident

#: Stand-ins that are tried for one bad sample.
_MAX_REPLACEMENTS = 32


class Mishap(NamedTuple):
    """How a worker died in a batch."""

    #: The place in the batch of the sample that it was loading, or -1.
    position: int
    incident: Incident
    #: The indices that it had served before.
    recent: list[Any]


class Loaded(NamedTuple):
    #: Differs from the index that was asked for if the sample was replaced.
    key: Any
    value: Any
    #: The value is what a callable `on_crash` returned.
    is_stand_in: bool = False


class Samples:
    """`function(part, index, **kwargs)` loads one sample. `population` is all that the sampler may draw, if known."""

    def __init__(
        self, dataset: Any, options: Options, function: Callable[..., Any], population: Sequence[Any] | None
    ) -> None:
        self._dataset = dataset
        self._options = options
        self._function = function
        self._population = population
        self._judges: dict[int, Judge] = {}
        self._routes: dict[int, Route] = {}
        self._goes_on = options.on_crash != "raise"
        self._listers = _listed_by(options, dataset)

    def has_known_bad(self, indices: Sequence[Any]) -> bool:
        if self._goes_on:
            ledger().refresh()
        if self._options.avoid or (self._goes_on and ledger().bad_indices):
            return any(self._known_bad(index) for index in indices)
        return False

    def settle(self, index: Any, spares: Sequence[Any], load: Callable[[Any], Any]) -> Loaded | None:
        """Loads a sample or what takes its place. None if it is dropped. `load` may raise Bad."""
        if (failure := self._known_bad(index)) is None:
            try:
                return Loaded(index, load(index))
            except Bad as bad:
                failure = bad.failure
        policy = self._options.on_crash
        if callable(policy):
            return Loaded(index, policy(failure), is_stand_in=True)
        if policy == "raise":
            raise error_for(failure)
        if policy == "drop":
            return None
        tries = 0
        for other in self._stand_ins(index, spares):
            if index_key(other) != index_key(index) and not self._known_bad(other):
                try:
                    return Loaded(other, load(other))
                except Bad:
                    if (tries := tries + 1) == _MAX_REPLACEMENTS:
                        break
        raise self.judge(locate(self._dataset, index)[0]).too_many(
            f"no good sample was found to replace {failure.label}"
        )

    def in_sandbox(self, index: Any, mishap: Mishap | None = None, **kwargs: Any) -> Any:
        """Loads a sample through the ladder. A `mishap` counts as its first try."""
        part, inner = locate(self._dataset, index)
        route = self.route(part)
        if mishap is None:
            return route.call((inner,), kwargs)
        route.seat.stop()  # so that the next try is alone
        located = (locate(self._dataset, earlier) for earlier in mishap.recent)
        route.history.extend(earlier for holder, earlier in located if holder is part)
        route.seat.served = len(mishap.recent)
        recovery = Recovery(route, lambda seat: route.attempt(seat, CALL, (inner,), kwargs), (inner,))
        return recovery.run(Died(mishap.incident, began=True, thread_error=None))

    def route(self, part: Any) -> Route:
        if id(part) not in self._routes:
            options = dataclasses.replace(self._options, avoid=None)
            self._routes[id(part)] = Route(options, [resident_for(self._sandboxed), resident_for(part)])
        return self._routes[id(part)]

    def judge(self, part: Any) -> Judge:
        if id(part) not in self._judges:
            options = self._options if id(part) in self._listers else dataclasses.replace(self._options, avoid=None)
            self._judges[id(part)] = Judge(options, resident_for(part), is_dataset=True)
        return self._judges[id(part)]

    def close(self) -> None:
        for route in self._routes.values():
            route.seat.close()

    @functools.cached_property
    def _sandboxed(self) -> Sandboxed:
        for part in parts_of(self._dataset):  # One fork then serves them all.
            resident_for(part).kinds.add(self._options.kind)
        return Sandboxed(self._function, dataclasses.replace(self._options, avoid=None), "__getitem__")

    def _known_bad(self, index: Any) -> Failure | None:
        whole = unwrap(self._dataset)
        part, inner = locate(whole, index)
        if part is not whole and id(whole) in self._listers and (listed := self.judge(whole).known_bad(index, False)):
            return listed
        return self.judge(part).known_bad(inner, self._goes_on)

    def _stand_ins(self, index: Any, spares: Sequence[Any]) -> Iterator[Any]:
        """They follow from the batch, and use none of the user's generators."""
        chooser = random.Random(str([index_key(one) for one in (index, *spares[-4:])]))
        for pool in (self._population or (), spares):
            yield from (pool[at] for at in chooser.sample(range(len(pool)), min(len(pool), 256)))


def _listed_by(options: Options, dataset: Any) -> set[int]:
    """The id() of the dataset whose indices `avoid=` lists: the loader's own, or else its parts."""
    if options.avoid is None:
        return set()
    refusals, found = [], set()
    for candidate in [unwrap(dataset), *parts_of(dataset)]:
        try:
            options.avoid.check_belongs_to(candidate)
        except ValueError as refusal:
            refusals.append(refusal)
        else:
            found.add(id(candidate))
            if candidate is unwrap(dataset):
                break
    if not found:
        raise refusals[-1]
    return found


def name_parts(dataset: Any, options: Options) -> list[str]:
    """Gives each part a name that all workers know it by, and checks that `avoid=` fits."""
    _listed_by(options, dataset)
    residents = [resident_for(part) for part in parts_of(dataset)]
    for resident in residents:
        resident.lineage = resident.lineage or f"{os.getpid()}.{resident.token}"
    return [str(resident.lineage) for resident in residents]
