"""Batcher's named samplers, and how any sampler's order is made to follow from a seed."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler

from isolate._loading.tasks import Drawn, drawn_from
from isolate._options import whole_number
from isolate._state.rng_adapters import global_states, preserving_global_states, set_global_states

NAMES = ("linear", "permutation", "uniform", "label-uniform", "label-permutation", "label-distribution")
#: Changing the global generators' states takes longer than a small batch does, so it is done for this many at a time.
_BATCHES_PER_TURN = 32


def seed_for(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed((seed >> 24, seed & 0xFFFFFF, 1))  # Python's seeds the same generator in the same way.
    torch.default_generator.manual_seed(seed)


def samplers_for(
    dataset: Any, sampler: Any, batch_sampler: Any, batch_size: Any, drop_last: bool, labels: Any, weights: Any
) -> tuple[Any, Any]:
    """The sampler and the batch sampler for Batcher's arguments."""
    if batch_sampler is not None:
        if sampler is not None or batch_size is not None or drop_last or weights is not None:
            raise ValueError(
                "batch_sampler= settles the batches, so sampler=, batch_size= and drop_last= cannot go with it"
            )
        return None, batch_sampler
    if sampler is not None and not isinstance(sampler, Iterable):
        raise TypeError(f"sampler must be a torch sampler, a list of indices or a name, not {sampler!r}")
    if sampler is None or isinstance(sampler, str):
        sampler = NamedSampler(sampler or "linear", len(dataset), labels, weights)
    elif weights is not None:
        raise ValueError('weights= and sampler="label-distribution" go together')
    size = 1 if batch_size is None else whole_number("batch_size", batch_size, 1)
    return sampler, BatchSampler(sampler, size, bool(drop_last))


class SeededDraws:
    """The sampler finds the global generators seeded, and as it left them. The trainer's draws are not disturbed."""

    def __init__(self, batch_sampler: Any, seed: int, lock: AbstractContextManager[Any]) -> None:
        self._batch_sampler, self.seed, self._lock = batch_sampler, seed, lock
        self.is_named = type(batch_sampler) is BatchSampler and isinstance(batch_sampler.sampler, NamedSampler)
        #: Of the global generators, after the sampler's latest turn.
        self.states: dict[str, bytes] = {}

    def begin(self) -> Iterator[Drawn]:
        """Call it, and draw from what it returns, only during a `turn()`."""
        batches = self._batch_sampler
        if self.is_named:
            batches.sampler.generator = torch.Generator().manual_seed(self.seed)
            batches = BatchSampler(iter(batches.sampler), batches.batch_size, batches.drop_last)
        else:
            seed_globals(self.seed)
        return drawn_from(batches)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        if self.is_named:
            yield
            return
        with self._lock, preserving_global_states():
            set_global_states(self.states)
            yield
            self.states = global_states()

    def in_turns(self, batches: Iterator[Drawn]) -> Iterator[Drawn]:
        def draw(count: int = _BATCHES_PER_TURN) -> list[Drawn]:
            with self.turn():
                return list(itertools.islice(batches, count))

        if self.is_named:
            return batches
        return itertools.chain(draw(1), itertools.chain.from_iterable(iter(draw, [])))  # Many samplers start only now.


class NamedSampler:
    """An epoch has as many samples as the dataset."""

    def __init__(self, name: str, length: int, labels: Any, weights: Any) -> None:
        if name not in NAMES:
            raise ValueError(f"sampler must be a torch sampler or one of {', '.join(map(repr, NAMES))}, not {name!r}")
        if (weights is not None) != (name == "label-distribution"):
            raise ValueError('weights= and sampler="label-distribution" go together')
        self._name = name
        self._length = length
        self.generator = torch.Generator()
        #: All that it may draw.
        self.population: Any = range(length)
        if name.startswith("label-"):
            if labels is None or np.ndim(labels) != 1:
                raise ValueError(f"sampler={name!r} needs labels=, with one label for each sample")
            classes, members = np.unique(np.asarray(labels), return_inverse=True)
            self._sizes = torch.bincount(torch.from_numpy(members), minlength=len(classes))
            self._by_class = torch.argsort(torch.from_numpy(members), stable=True)
            self._weights = _class_weights(classes.tolist(), weights)
            self.population = (
                np.flatnonzero(self._weights.numpy()[members]).tolist() if weights is not None else self.population
            )

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Any:
        everything = range(self._length)
        if self._name == "linear" or not self._length:
            return iter(everything)
        if self._name in ("permutation", "uniform"):
            return iter(RandomSampler(everything, replacement=self._name == "uniform", generator=self.generator))
        places = self._in_turn() if self._name == "label-permutation" else self._at_random()
        return iter(self._by_class[places].tolist())

    def _at_random(self) -> torch.Tensor:
        """A class, and then one of its samples. WeightedRandomSampler cannot take more than 2**24 samples."""
        classes = torch.multinomial(self._weights, self._length, replacement=True, generator=self.generator)
        within = torch.randint(2**62, (self._length,), generator=self.generator) % self._sizes[classes]
        return (self._sizes.cumsum(0) - self._sizes)[classes] + within

    def _in_turn(self) -> torch.Tensor:
        """Each round has every class once, and a class repeats a sample only when it has given all of them."""
        count = len(self._sizes)
        rounds = -(-self._length // count)
        columns, first = [], 0
        for size in self._sizes.tolist():
            shuffles = torch.rand(-(-rounds // size), size, generator=self.generator, dtype=torch.float64).argsort(
                dim=1
            )
            columns.append(first + shuffles.flatten()[:rounds])
            first += size
        order = torch.rand(rounds, count, generator=self.generator).argsort(dim=1)
        return torch.stack(columns, dim=1).gather(1, order).flatten()[: self._length]


def _class_weights(classes: list[Any], weights: Mapping[Any, float] | Iterable[float] | None) -> torch.Tensor:
    if weights is None:
        return torch.ones(len(classes), dtype=torch.float64)
    if isinstance(weights, Mapping):
        if differing := set(classes) ^ set(weights):
            raise ValueError(
                f"weights= must name exactly the labels that occur, but differs in {sorted(differing, key=str)[:5]}"
            )
        weights = [weights[label] for label in classes]
    values = torch.tensor([float(weight) for weight in weights], dtype=torch.float64)
    if len(values) != len(classes) or not values.isfinite().all() or (values < 0).any() or not values.any():
        raise ValueError(f"weights= needs a number for each of the {len(classes)} labels: none negative, and not all 0")
    return values
