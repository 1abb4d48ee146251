"""The stored form of a DataLoader's workers: their generators and attributes, and their places in an iterable."""

from __future__ import annotations

import array
import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from isolate._loading.pending import WorkerState
from isolate._loading.resume import plain
from isolate._state.carrying import CARRIED, GENERATOR, LOST
from isolate._supervise.journal import Origin, StreamPosition


class WorkerEncoder:
    """From one batch to the next only one worker moves, so what has been encoded is kept while it is in use."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, Any]] = {}
        self._used: dict[int, tuple[Any, Any]] = {}
        #: A journal's states of shared generators, which only grow, and those of them that are encoded.
        self._draws: tuple[Any, list[tuple[int, str]]] = None, []

    def encode(self, workers: Sequence[WorkerState]) -> tuple[dict[str, Any], ...]:
        self._known, self._used = self._used, {}
        return tuple(
            {
                "snapshot": self._once(worker.snapshot, plain.encode),
                "has_ended": worker.has_ended,
                "stream": worker.stream and self._stream(worker.stream),
            }
            for worker in workers
        )

    def _once(self, part: Any, encode: Callable[[Any], Any]) -> Any:
        entry = self._used[id(part)] = self._known.get(id(part)) or (part, encode(part))
        return entry[1]

    def _stream(self, stream: StreamPosition) -> dict[str, Any]:
        return {
            "steps": stream.steps,
            "first": stream.first,
            "digests": self._once(
                stream, lambda _: plain.as_text(memoryview(stream.digests)[: stream.steps - stream.first])
            ),
            "origins": tuple(self._once(origin, lambda one: plain.encode(tuple(one))) for origin in stream.origins),
            "draws": self._encoded_draws(stream.rng_states) if stream.rng_states else (),
            "no_start": stream.no_start,
            "no_checkpoint": stream.no_checkpoint,
        }

    def _encoded_draws(self, rng_states: dict[int, Any]) -> tuple[tuple[int, str], ...]:
        done = self._draws[1] if self._draws[0] is rng_states else []
        new = list(itertools.islice(reversed(rng_states), len(rng_states) - len(done)))
        done += [(step, plain.encode(rng_states[step])) for step in reversed(new)]
        self._draws = rng_states, done
        return tuple(done)


def decode_worker(saved: dict[str, Any]) -> WorkerState:
    stream = saved["stream"]
    if stream:
        draws = {step: plain.decode_rng_states(text) for step, text in stream["draws"] if step < stream["steps"]}
        origins = tuple(map(_decode_origin, stream["origins"]))
        digests = array.array("q", plain.as_bytes(stream["digests"]))
        reasons = stream["no_start"], stream["no_checkpoint"]
        stream = StreamPosition(stream["steps"], stream["first"], digests, origins, draws, *reasons)
    return WorkerState(checked_snapshot(plain.decode(saved["snapshot"])), stream, saved["has_ended"])


def checked_snapshot(snapshot: dict[Any, Any] | None) -> dict[Any, Any] | None:
    """The pickles inside it are loaded later, with no check. An object that is not plain data counts as lost."""
    for saved in (snapshot or {}).values():
        if isinstance(saved, bytes):
            plain.loads(saved)
        for key, change in list(saved.items()) if isinstance(saved, dict) else ():
            if not isinstance(change, dict) and change[0] in (CARRIED, GENERATOR):
                try:
                    plain.loads(change[1])
                except pickle.UnpicklingError:
                    saved[key] = LOST, None, True, None
    return snapshot


def _decode_origin(text: str) -> Origin:
    (states, rng_states), steps, snapshot = plain.decode(text)
    if isinstance(states, bytes):
        plain.loads(states)
    return Origin((states, plain.checked_rng_states(rng_states)), steps, checked_snapshot(snapshot))
