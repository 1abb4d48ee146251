"""The serial trials. The first records the reference samples, and the others show which of their values repeat."""

from __future__ import annotations

import dataclasses
import gc
import pickle
import random
import sys
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

from isolate._state.rng_adapters import global_states

from .. import CannotRun
from ..doctor.events import Reporter
from .config import TrialConfig, scan_advice
from .dataset import EndOfStream, IndexedStream, build, describe_error, loading_classes
from .seeding import Seeded, ThreadSeeded, seed_globals
from .values import Fields, approximate_bytes, differences, snapshot

_MIN_SAMPLES = 8
_MAX_BYTES = 256 << 20


@dataclasses.dataclass
class Reference:
    #: By index, in the order of loading.
    samples: dict[int, Fields]
    #: The indices of the samples that draw from a global random generator.
    random: set[int]

    @staticmethod
    def read(path: str) -> Reference:
        with open(path, "rb") as file:
            reference: Reference = pickle.load(file)
        return reference


def record_reference(factory: Callable[[], Any], config: TrialConfig, reporter: Reporter) -> dict[str, Any]:
    dataset = build(factory)
    is_stream = isinstance(dataset, IndexedStream)
    try:
        length = len(dataset)
    except Exception as error:
        raise CannotRun(f"len(dataset) raised {describe_error(error)}") from error
    count = min(length, config.samples)
    reference = Reference({}, set())
    durations: list[float] = []
    size, first_done = 0, 0.0
    for index in range(count) if is_stream else random.Random(0).sample(range(length), count):
        reporter.send("sample", index=index)
        seed_globals(index)
        before = global_states()
        started = time.monotonic()
        try:
            sample = Seeded(dataset)[index]
        except EndOfStream:
            break
        except Exception as error:
            raise _sample_raises("even in a serial run", index, error, dataset, config) from error
        reference.samples[index] = snapshot(sample)
        durations.append(time.monotonic() - started)
        if global_states() != before:
            reference.random.add(index)
        size += approximate_bytes(reference.samples[index])
        first_done = first_done or time.monotonic()
        out_of_time = len(durations) >= _MIN_SAMPLES and time.monotonic() - first_done > config.seconds
        if out_of_time or (size > _MAX_BYTES and len(durations) > 1):
            break
    if not durations:
        raise CannotRun("the dataset is empty")
    with open(config.reference, "wb") as file:
        pickle.dump(reference, file)
    warm = durations[1:] or durations  # The first sample may compile or open something.
    return {
        "loads": len(durations),
        "rate": len(warm) / max(sum(warm), 1e-6),
        "slowest": max(durations),
        "length": None if is_stream else length,
        "random": len(reference.random),
        "classes": [[kind.__module__, kind.__qualname__] for kind in loading_classes(dataset)],
    }


def check_repeatability(factory: Callable[[], Any], config: TrialConfig, reporter: Reporter) -> dict[str, Any]:
    """Loads the same samples in a second process, and then under each condition that workers change harmlessly."""
    reference = Reference.read(config.reference)
    indices = list(reference.samples)
    dataset = build(factory)
    unstable: set[str] = set()

    def compare(condition: str, order: Iterable[int]) -> None:
        for index in order:
            reporter.send("sample", index=index)
            try:
                found = differences(reference.samples[index], snapshot(Seeded(dataset)[index]), unstable)
            except Exception as error:
                raise _sample_raises("in a second serial run", index, error, dataset, config) from error
            if found:
                unstable.update(found)
                how = f"sample {index} {next(iter(found.values()))}"
                reporter.send("unstable", fields=list(found), condition=condition, how=how)

    started = time.monotonic()
    compare("process", indices)
    passes = 1
    while passes < 2 or (passes < 20 and time.monotonic() - started < config.seconds / 2):
        compare("order", indices if config.is_stream else random.Random(passes).sample(indices, len(indices)))
        passes += 1
    if (torch := sys.modules.get("torch")) and (threads := torch.get_num_threads()) > 1:
        torch.set_num_threads(1)
        compare("threads", indices)
        torch.set_num_threads(threads)
        passes += 1
    reporter.send("compared", loads=passes * len(indices))

    # Some races need cold caches, so the threads get a new dataset for each round, if the factory can be called again.
    dataset = None
    gc.collect()
    dataset = Seeded(build(factory))
    return {"can_rebuild": _matches_reference(dataset, reference, unstable, reporter)}


def check_thread_seeding(factory: Callable[[], Any], config: TrialConfig, reporter: Reporter) -> dict[str, Any]:
    """Tests whether per-thread generators give the reference samples, with no draw left to the global generators."""
    reference = Reference.read(config.reference)
    dataset = ThreadSeeded(build(factory))
    before = global_states()
    return {
        "can_seed_per_thread": _matches_reference(dataset, reference, config.ignored, reporter)
        and global_states() == before
    }


def _sample_raises(when: str, index: int, error: Exception, dataset: Any, config: TrialConfig) -> CannotRun:
    advice = "" if isinstance(dataset, IndexedStream) else f". {scan_advice(config.factory)}"  # scan needs a length.
    return CannotRun(f"{when}, sample {index} raises {describe_error(error)}{advice}")


def _matches_reference(dataset: Seeded, reference: Reference, ignored: Collection[str], reporter: Reporter) -> bool:
    for index, expected in reference.samples.items():
        reporter.send("sample", index=index)
        if differences(expected, snapshot(dataset[index]), ignored):
            return False
    return True
