"""The serial runs: the first gives the right answers, and the others show how far those can be trusted."""

from __future__ import annotations

import dataclasses
import gc
import pickle
import random
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

from .. import CannotRun
from ..doctor.events import Reporter
from .orders import Orders
from .seeds import Seeded, ThreadSeeded, global_state, seed_globals
from .subject import EndOfStream, Stream, build, classes, explain
from .values import Fields, differences, snapshot, weight

_FEWEST_SAMPLES = 8
_MOST_BYTES = 256 << 20


@dataclasses.dataclass
class Reference:
    #: By index, in the order of loading.
    samples: dict[int, Fields]
    #: The indices whose loading moved a global random generator.
    random: set[int]

    @staticmethod
    def read(path: str) -> Reference:
        with open(path, "rb") as file:
            reference: Reference = pickle.load(file)
        return reference


def record(factory: Callable[[], Any], orders: Orders, reporter: Reporter) -> dict[str, Any]:
    dataset = build(factory)
    is_stream = isinstance(dataset, Stream)
    try:
        length = len(dataset)
    except Exception as error:
        raise CannotRun(f"len(dataset) raised {explain(error)}") from error
    count = min(length, orders.samples)
    reference = Reference({}, set())
    durations: list[float] = []
    size, first_done = 0, 0.0
    for index in range(count) if is_stream else random.Random(0).sample(range(length), count):
        reporter.tell("sample", index=index)
        seed_globals(index)
        before = global_state()
        started = time.monotonic()
        try:
            sample = Seeded(dataset)[index]
        except EndOfStream:
            break
        except Exception as error:
            raise CannotRun(f"even in a serial run, sample {index} raises {explain(error)}") from error
        reference.samples[index] = snapshot(sample)
        durations.append(time.monotonic() - started)
        if global_state() != before:
            reference.random.add(index)
        size += weight(reference.samples[index])
        first_done = first_done or time.monotonic()
        out_of_time = len(durations) >= _FEWEST_SAMPLES and time.monotonic() - first_done > orders.seconds
        if out_of_time or (size > _MOST_BYTES and len(durations) > 1):
            break
    if not durations:
        raise CannotRun("the dataset is empty")
    with open(orders.reference, "wb") as file:
        pickle.dump(reference, file)
    warm = durations[1:] or durations  # The first may compile or open something.
    return {
        "loads": len(durations),
        "rate": len(warm) / max(sum(warm), 1e-6),
        "slowest": max(durations),
        "length": None if is_stream else length,
        "random": len(reference.random),
        "classes": [[kind.__module__, kind.__qualname__] for kind in classes(dataset)],
    }


def repeat(factory: Callable[[], Any], orders: Orders, reporter: Reporter) -> dict[str, Any]:
    """Loads the same samples in a second process, and then under each condition that workers change harmlessly."""
    reference = Reference.read(orders.reference)
    indices = list(reference.samples)
    dataset = build(factory)
    unstable: set[str] = set()

    def compare(condition: str, order: Iterable[int]) -> None:
        for index in order:
            reporter.tell("sample", index=index)
            try:
                found = differences(reference.samples[index], snapshot(Seeded(dataset)[index]), unstable)
            except Exception as error:
                raise CannotRun(f"in a second serial run, sample {index} raises {explain(error)}") from error
            if found:
                unstable.update(found)
                how = f"sample {index} {next(iter(found.values()))}"
                reporter.tell("unstable", fields=list(found), condition=condition, how=how)

    started = time.monotonic()
    compare("process", indices)
    passes = 1
    while passes < 2 or (passes < 20 and time.monotonic() - started < orders.seconds / 2):
        compare("order", indices if orders.stream else random.Random(passes).sample(indices, len(indices)))
        passes += 1
    if (torch := sys.modules.get("torch")) and (threads := torch.get_num_threads()) > 1:
        torch.set_num_threads(1)
        compare("threads", indices)
        torch.set_num_threads(threads)
        passes += 1
    reporter.tell("compared", loads=passes * len(indices))

    # Some races need cold caches, so the threads get a new dataset for each round, if the factory can be called again.
    dataset = None
    gc.collect()
    dataset = Seeded(build(factory))
    return {"rebuilds": _agrees(dataset, reference, unstable, reporter)}


def rehearse(factory: Callable[[], Any], orders: Orders, reporter: Reporter) -> dict[str, Any]:
    """Whether a thread's own generators can stand in for the global ones."""
    reference = Reference.read(orders.reference)
    dataset = ThreadSeeded(build(factory))
    before = global_state()
    return {"thread_seeds": _agrees(dataset, reference, orders.ignored, reporter) and global_state() == before}


def _agrees(dataset: Seeded, reference: Reference, ignored: Iterable[str], reporter: Reporter) -> bool:
    for index, expected in reference.samples.items():
        reporter.tell("sample", index=index)
        if differences(expected, snapshot(dataset[index]), set(ignored)):
            return False
    return True
