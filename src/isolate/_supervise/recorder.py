"""A stream as its sandbox runs it. Each step leaves a record, from which another sandbox can take the stream up.

A step makes one item, or one batch of a loader. A state_dict() may leave things out, such as a shuffle buffer, so a
successor starts some steps back, and goes on only if it makes those steps exactly as they were delivered.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle

from isolate._process import server
from isolate._process.protocol import POSITION, STAGE
from isolate._supervise.digest import UNKNOWN, Digester
from isolate._supervise.rewind import RngStates, SharedRngs, scalars_rewound, watch_resume

STATE_METHODS = ("state_dict", "load_state_dict")
#: The most samples that are made again to resume a stream.
MAX_REPLAY = 100_000
#: The STAGE of a sandbox's progress while it resumes. The loaders' stages are lower.
REPLAY = 100

#: Checkpoints are at least this far apart, and a successor starts from the last but one.
_OVERLAP_STEPS, _OVERLAP_SAMPLES = 2, 32
#: A large checkpoint is followed by one sample for each so many of its bytes, up to a limit, before the next is taken.
_BYTES_PER_SAMPLE, _MAX_SAMPLES_BETWEEN = 64, 8192

#: (the dataset's and the iterator's state_dict(), pickled, or why there is none; the shared generators' states).
#: At the start of a pass, the first is None.
Checkpoint = tuple[bytes | str | None, RngStates]
#: (a step's digest, the states that the caller had given the generators for it, the checkpoint after it).
#: The record of the start has only a checkpoint. These are plain tuples, which cross the channel faster.
Record = tuple[int | None, RngStates | None, Checkpoint | None]
#: A call of load_state_dict(): its pickled arguments, and whether it is the iterator's method or the dataset's.
Load = tuple[bytes, bool]


class Replay(NamedTuple):
    """Where a successor starts, and the steps that it must make again."""

    checkpoint: Checkpoint
    #: The number of the first of those steps in the pass.
    first: int
    digests: Sequence[int]
    #: What the caller has done, by the number of the step that it came before.
    rng_states: Mapping[int, RngStates]
    loads: Mapping[int, list[Load]]
    #: The attributes that it has assigned since the last step: their values for the replay, and after it.
    scalars: dict[str, tuple[Any, Any]]


class NotResumed(Exception):
    """Says why. The sandbox that raised it is of no further use."""


def is_stateful(thing: Any) -> bool:
    return all(has_method(thing, name) for name in STATE_METHODS)


def has_method(thing: Any, name: str) -> bool:
    try:
        return callable(getattr(thing, name, None))
    except Exception:  # A __getattr__ may raise anything for a name that it does not know.
        return False


class Recorder:
    """For one pass, in steps of `size` samples. `shared` holds generators that the caller also draws from, if any.

    `is_dataset`: whether the stream is that of `iter(dataset)`, so that the dataset's state_dict() describes it.
    """

    def __init__(self, dataset: Any, size: int, shared: Any, is_dataset: bool = True, may_resume: bool = True) -> None:
        self.iterator: Any = None
        #: Some datasets start every later pass from a state that was loaded, so this process must not serve another.
        self.has_loaded = False
        self._owner = dataset
        self._dataset: Any = dataset if is_dataset else None
        self._may_resume = may_resume
        self._size = size
        self._rngs = None if shared is None else SharedRngs.of(shared)
        self._digest = Digester().digest
        self._records: list[Record] = []
        self._steps = self._checkpoints = self._next_checkpoint = 0
        self._is_stateful = False

    @property
    def steps(self) -> int:
        return self._steps

    @property
    def has_checkpoint(self) -> bool:
        """Whether one is far enough back to resume from."""
        return self._checkpoints > 1

    def open(self, begin: Callable[[], Iterator[Any]], step: Callable[[], Any], replay: Replay | None) -> None:
        """`step` makes the steps of the replay. Raises NotResumed."""
        if replay:
            self._resume(begin, step, replay)
        else:
            self._records.append((None, None, (None, self._rngs.states() if self._rngs else {})))
            self.iterator = begin()
        self._is_stateful = self._may_resume and (is_stateful(self._dataset) or is_stateful(self.iterator))
        self._plan_checkpoint(0)

    def run(self, step: Callable[[], Any]) -> Any:
        """A loader's pass goes on after an exception, so that is recorded too."""
        if not (self._is_stateful or (self._may_resume and self._steps * self._size <= MAX_REPLAY)):
            self._records.append((UNKNOWN, None, None))  # It is only counted, since nothing would be compared with it.
            return step()
        if self._rngs:
            self._rngs.before_step()
        try:
            value = step()
        except Exception as error:
            self._record(type(error))
            raise
        self._record(value)
        return value

    def take_records(self) -> list[Record]:
        records, self._records = self._records, []
        return records

    def _record(self, value: Any) -> None:
        self._steps += 1
        rng_states = self._rngs.after_step() if self._rngs else None
        is_due = self._is_stateful and self._steps >= self._next_checkpoint
        self._records.append((self._digest(value), rng_states, self._checkpoint() if is_due else None))

    def _checkpoint(self) -> Checkpoint:
        rngs, states = self._rngs.states() if self._rngs else {}, None
        try:
            parts: Any = self._dataset, None if self.iterator is self._dataset else self.iterator
            states = cloudpickle.dumps([[part.state_dict()] if is_stateful(part) else [] for part in parts])
        except Exception as error:  # The user may never call it, so it must not fail a pass that goes well.
            return f"its state_dict() gave {type(error).__name__}: {error}", {}
        finally:
            self._plan_checkpoint(len(states or b"") + sum(map(len, rngs.values())))
        self._checkpoints += 1
        return states, rngs

    def _plan_checkpoint(self, last_bytes: int) -> None:
        samples = max(_OVERLAP_SAMPLES, min(last_bytes // _BYTES_PER_SAMPLE, _MAX_SAMPLES_BETWEEN))
        self._next_checkpoint = self._steps + max(_OVERLAP_STEPS, -(-samples // self._size))

    def _resume(self, begin: Callable[[], Iterator[Any]], step: Callable[[], Any], replay: Replay) -> None:
        assert server.current
        progress, (states, rng_states) = server.current.box.progress, replay.checkpoint
        stage = progress[STAGE]
        if replay.digests:  # Otherwise this is no more than a second try at the start, and fails as the first would.
            progress[STAGE] = REPLAY
        rngs_rewound = self._rngs.rewound(rng_states) if self._rngs else contextlib.nullcontext()
        try:
            with rngs_rewound, scalars_rewound(self._owner, replay.scalars):
                note_resume = watch_resume(None if states is None else self._dataset)
                self._begin_from(begin, states, note_resume)
                self._steps = replay.first
                self._load_again(replay)
                for digest in replay.digests:
                    progress[POSITION] = self._steps  # Each step has its own time limit in a worker.
                    self._make_again(step, digest, replay)
                    # A worker's dataset is that of the checkpoint, so what __iter__ sets first is set a second time.
                    if self._steps == replay.first + 1 and not self._rngs:
                        note_resume()
        except Exception as error:
            if not replay.digests or isinstance(error, NotResumed):
                raise
            raise NotResumed(f"it raised {type(error).__name__}: {error}") from None
        finally:
            progress[STAGE] = stage

    def _begin_from(
        self, begin: Callable[[], Iterator[Any]], states: bytes | str | None, note: Callable[[], None]
    ) -> None:
        of_dataset, of_iterator = pickle.loads(states) if isinstance(states, bytes) else ((), ())
        for state in of_dataset:
            self.has_loaded = True
            self._dataset.load_state_dict(state)
        note()
        self.iterator = begin()
        for state in of_iterator:
            self.iterator.load_state_dict(state)

    def _make_again(self, step: Callable[[], Any], digest: int, replay: Replay) -> None:
        if self._rngs:
            self._rngs.apply(replay.rng_states.get(self._steps, {}))
        try:
            made = self._digest(step())
        except Exception as error:
            if (made := self._digest(type(error))) != digest and not isinstance(error, StopIteration):
                raise
        if made != digest or made == UNKNOWN:
            raise NotResumed("it gave other samples than before")
        self._steps += 1
        self._load_again(replay)

    def _load_again(self, replay: Replay) -> None:
        for arguments, of_iterator in replay.loads.get(self._steps, ()):
            args, kwargs = pickle.loads(arguments)
            (self.iterator if of_iterator else self._dataset).load_state_dict(*args, **kwargs)
