"""Applies `on_crash` to bad samples, and splits a batch to find them. The decorator and the loaders both use it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from isolate._diagnosis.failure import Failure
from isolate._errors import SandboxError, error_for
from isolate._supervise.bad_samples import Bad, BadSamples
from isolate._supervise.fingerprint import index_key
from isolate._supervise.retry import Attempt

#: Replacements that are tried for one bad sample.
MAX_REPLACEMENTS = 32


class Loaded(NamedTuple):
    #: Differs from the index that was asked for if the sample was replaced.
    key: Any
    value: Any
    #: Whether the value is what a callable `on_crash` returned.
    is_substitute: bool = False


@dataclasses.dataclass
class OnCrash:
    """For one call or batch."""

    policy: str | Callable[[Failure], Any]
    #: `load(index, position)` gives the sample, or Bad. A replacement has -1 minus the position of the bad sample.
    load: Callable[[Any, int], Any]
    #: What is known of an index without loading it.
    known: Callable[[Any], Failure | None]
    #: The indices that may replace a bad one, best first.
    candidates: Callable[[Any], Iterable[Any]]
    #: Those of the dataset that holds an index.
    bad_samples: Callable[[Any], BadSamples]
    #: Counts the bad samples that were met.
    met: int = 0
    #: The batch's indices, and the replacements so far. None of them replaces a sample while another candidate can.
    taken: list[Any] = dataclasses.field(default_factory=list)
    #: Candidates that are worse than a repeat, since they may be of another split.
    last_resort: Callable[[Any], Iterable[Any]] = lambda index: ()

    def resolve(self, index: Any, failure: Failure, position: int = 0) -> Loaded:
        """What takes the place of a bad sample, under any policy but "drop"."""
        if callable(self.policy):
            return Loaded(index, self.policy(failure), is_substitute=True)
        if self.policy == "raise":
            raise error_for(failure)
        tried, taken = {index_key(index)}, set(map(index_key, self.taken))
        allowed = itertools.chain(self.candidates(index), self.taken)
        for other in itertools.chain(_repeats_last(allowed, taken), _repeats_last(self.last_resort(index), taken)):
            if index_key(other) not in tried and not self.known(other):
                tried.add(index_key(other))
                if type(value := self.load(other, -1 - position)) is not Bad:
                    self.taken.append(other)
                    return Loaded(other, value)
                if len(tried) > MAX_REPLACEMENTS:
                    break
        raise self.bad_samples(index).too_many(f"no good sample was found to replace {failure.label}")

    def each(self, indices: Sequence[Any], may_know: bool = True, start: int = 0) -> Iterator[Loaded]:
        """A batch's samples from `start` on, or what takes their place. `may_know`: whether one may be known bad."""
        self.taken.extend(indices)
        for position, index in itertools.islice(enumerate(indices), start, None):
            value = Bad(failure) if may_know and (failure := self.known(index)) else self.load(index, position)
            if type(value) is not Bad:
                yield Loaded(index, value)
                continue
            self.met += 1
            if self.policy != "drop":
                yield self.resolve(index, value.failure, position)

    def leaves_unexplained(self, lost: Attempt, is_fresh: bool) -> bool:
        """Whether the death of the whole batch is worth a report, now that its samples were loaded one at a time.

        It may come from heap damage by an earlier sample. For a deadlock or a lack of memory, a new process is the
        usual cure.
        """
        is_cured = lost.incident.cause in ("deadlock", "memory", "exception") or is_fresh > lost.is_fresh
        return lost.position == -1 and not self.met and not is_cured


def _repeats_last(candidates: Iterable[Any], taken: set[Any]) -> Iterator[Any]:
    repeats = []
    for candidate in candidates:
        if index_key(candidate) in taken:
            repeats.append(candidate)
        else:
            yield candidate
    yield from repeats


def in_one_call(chosen: list[Loaded], load_together: Callable[[list[Any]], Any]) -> Any:
    """What `__getitems__` gives for the samples that `OnCrash.each` has left. It may pad, stack or draw for all."""
    indices = [one.key for one in chosen if not one.is_substitute]
    batch = load_together(indices) if indices else []
    if len(indices) == len(chosen):
        return batch
    if not isinstance(batch, list) or len(batch) != len(indices):
        raise not_a_list("on_crash= has returned a sample", batch)
    samples = iter(batch)
    return [one.value if one.is_substitute else next(samples) for one in chosen]


def not_a_list(reason: str, batch: Any) -> SandboxError:
    return SandboxError(
        f"{reason}, but __getitems__ returns {type(batch).__name__}, not a list with one sample for each index. "
        'on_crash="replace" with retries=1 works with any result, and so does a loader\'s "drop".'
    )
