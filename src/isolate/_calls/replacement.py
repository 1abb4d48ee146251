"""Finds samples that may replace a bad one without reaching into another split of the dataset."""

from __future__ import annotations

import functools
import itertools
import random
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from isolate import _torch_internals
from isolate._diagnosis.failure import Failure
from isolate._supervise.fingerprint import index_key, length_of
from isolate._supervise.on_crash import OnCrash
from isolate._supervise.run_log import warn_once
from isolate._supervise.subsets import indices_in, inner_datasets, is_subset, unwrap

_DRAWS = 256

#: Its `batch` is the keys of the stock loader's latest batch with a bad sample, and `replaced` has, by the id() of
#: each part, the (bad index, replacement) pairs in that batch.
_latest = threading.local()


class _Callers(NamedTuple):
    """What the stack says of the loading that is under way."""

    #: A dataset that leads to ours, and those of its indices that are being loaded in this pass. None if not known.
    split: tuple[Any, Sequence[Any]] | None
    #: The stock loader's present batch, and the indices in it that lead to our dataset, as that has them.
    whole_batch: list[Any]
    batch: list[Any]


class Replacements:
    """For one call. Candidates come best first. They follow from the index, and use none of the user's generators."""

    def __init__(self, dataset: Any, served: Iterable[Any]) -> None:
        self._dataset = dataset
        self._served = served

    def resolve(self, on_crash: OnCrash, failure: Failure) -> Any:
        """For one sample. The stock loader asks for those of a batch in separate calls, so replacements are noted."""
        index = failure.index
        if on_crash.policy != "replace":
            return on_crash.resolve(index, failure).value
        whole, batch = list(map(index_key, self._callers.whole_batch)), self._callers.batch
        if getattr(_latest, "batch", None) != whole:
            _latest.batch, _latest.replaced = whole, {}
        replaced, key = _latest.replaced.setdefault(id(self._dataset), []), index_key(index)
        if [bad for bad, _ in replaced].count(key) >= list(map(index_key, batch)).count(key):  # It is another pass.
            replaced.clear()
        on_crash.taken += [*batch, *(other for _, other in replaced if batch)]
        loaded = on_crash.resolve(index, failure)
        replaced.append((key, loaded.key))
        return loaded.value

    def of_same_split(self, index: Any) -> Iterator[Any]:
        chooser, (split, _, batch) = random.Random(str(index_key(index))), self._callers
        if split:
            # The dataset may be one part in a thousand, so the split is gone through in full if need be.
            outer, indices = split
            length = len(indices)
            start = chooser.randrange(length)
            draws = chooser.sample(range(length), min(length, _DRAWS))
            places = itertools.chain(draws, range(start, length), range(start))
            yield from indices_in(self._dataset, outer, map(indices.__getitem__, places), subclasses=True)
            return
        # A worker serves one loader. In the trainer, only the batch is surely from the split that is being loaded.
        for safe in list(self._served) if _torch_internals.worker_info() else [], batch:
            yield from chooser.sample(safe, min(len(safe), _DRAWS))

    def of_any_split(self, index: Any) -> Iterator[Any]:
        if self._callers.split:
            return
        chooser, name, served = random.Random(str(index_key(index))), type(self._dataset).__name__, list(self._served)
        warn_once(
            ("unknown split", name),
            f"it is not known which part of {name} is being loaded, so a replacement may come from any of it. If it "
            "also holds your validation split, load it through a Subset or isolate.DataLoader.",
        )
        yield from chooser.sample(served, min(len(served), 16))
        if isinstance(index_key(index), int) and (size := length_of(self._dataset)):
            yield from chooser.sample(range(size), min(size, _DRAWS))

    @functools.cached_property
    def _callers(self) -> _Callers:
        """The split is what the stock loader's sampler may draw, or else the outermost Subset on the stack."""
        subset, inner, is_hidden = None, self._dataset, False
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        for frame in frames:
            if fetched := _torch_internals.batch_being_fetched(frame):
                break
            caller = frame.f_locals.get("self") if frame.f_code.co_name in ("__getitem__", "__getitems__") else None
            narrows = is_subset(caller, subclasses=True)
            if any(unwrap(part) is inner for part in inner_datasets(caller, subclasses=True)):
                subset, inner = caller if narrows else subset, caller
            elif narrows and caller is not inner:
                is_hidden = True  # It narrows the choice further, through a wrapper that we cannot follow.
        split: Any = None if is_hidden or subset is None else (subset, range(len(subset)))
        if not fetched:
            return _Callers(split, [], [])
        outer, whole = fetched[0], list(fetched[1])
        batch = list(indices_in(self._dataset, outer, whole, subclasses=True))
        samplers = (_torch_internals.sampler_being_served(frame, outer) for frame in frames)
        population = _population_of(next((one for one in samplers if one is not None), None)) if batch else None
        if population is not None and len(population):
            split = outer, population
        return _Callers(split, whole, batch)


def _population_of(batch_sampler: Any) -> Sequence[Any] | None:
    """All that it may draw, if it is one of torch's own or a plain list. Running it might draw random numbers."""
    data, kind = sys.modules["torch.utils.data"], type(batch_sampler)
    if kind in (list, tuple):
        return [index for batch in batch_sampler if type(batch) in (list, tuple, range) for index in batch]
    sampler: Any = batch_sampler.sampler if kind is data.BatchSampler else None
    kind = type(sampler)
    if kind in (list, tuple, range) or (kind.__module__ in ("numpy", "torch") and hasattr(kind, "__dlpack__")):
        return sampler  # type: ignore[no-any-return]
    if kind is data.WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().tolist()  # type: ignore[no-any-return]
    return _torch_internals.population_of(sampler, is_batched=False)
