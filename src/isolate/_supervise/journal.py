"""The caller's books on one pass over a stream: what was delivered, and where a new sandbox could start."""

from __future__ import annotations

import array
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from isolate._process.outcomes import Died
from isolate._process.protocol import STAGE
from isolate._state.nodes import is_scalar
from isolate._state.snapshot import for_resume
from isolate._supervise.recorder import MAX_REPLAY, REPLAY, Checkpoint, Load, NotResumed, Record, Replay
from isolate._supervise.retry import Attempt, is_blameless
from isolate._supervise.rewind import RngStates, own_attributes

#: The most that is kept of the states in which the caller has left generators that the stream also draws from.
_MAX_RNG_BYTES = 64 << 20


class Origin(NamedTuple):
    """A checkpoint, the number of steps before it, and a worker's Snapshot as of then."""

    checkpoint: Checkpoint
    steps: int
    snapshot: Any


class StreamPosition(NamedTuple):
    """A journal as it was after `steps`. It shares the two containers with the journal, which only adds to them."""

    steps: int
    #: The number of the step that has the first digest.
    first: int
    digests: array.array[int]
    #: The start, and the latest checkpoints.
    origins: tuple[Origin, ...]
    rng_states: dict[int, RngStates]
    no_start: str | None
    no_checkpoint: str | None

    def why_not_resumable(self) -> str | None:
        if self.no_start and self.steps and len(self.origins) < 3:
            return "; ".join(filter(None, [self.no_start, self.no_checkpoint]))
        return None


class Journal:
    """A step has `size` samples. `dataset()` is None unless the stream's changes to it show in this process."""

    def __init__(self, size: int, may_replay: bool, dataset: Callable[[], Any], snapshot: Any = None) -> None:
        self.steps = 0
        self._size = size
        self._dataset = dataset
        self._attributes_at_start = self._attributes_after_step = own_attributes(dataset())
        #: The numbers and strings that the caller had assigned since the last step, when that proved to be the last.
        self._assigned: dict[str, Any] | None = None
        self._start = Origin((None, {}), 0, snapshot)
        self._has_started = False
        self._checkpoints: list[Origin] = []
        #: Of the steps from `_first` on.
        self._first = 0
        self._digests = array.array("q")
        self._rng_states: dict[int, RngStates] = {}
        self._loads: dict[int, list[Load]] = {}
        self._rng_bytes = 0
        #: Why there is no checkpoint, why the start is out of reach, and why an origin has failed since the last step.
        self._no_checkpoint: str | None = None
        self._no_start = None if may_replay else "retries=0 forbids a replay from its start"
        self._failures: dict[int, str] = {}

    def add(self, records: Iterable[Record], snapshot: Any = None) -> None:
        """`snapshot` is the worker's, after those steps."""
        self._attributes_after_step, self._assigned = own_attributes(self._dataset()), None
        for digest, rng_states, checkpoint in records:
            if digest is not None:
                self._add_step(digest, rng_states)
            if checkpoint is None:
                continue
            if digest is None:
                self._start, self._has_started = self._start._replace(checkpoint=checkpoint), True
            elif isinstance(checkpoint[0], str):
                self._no_checkpoint = checkpoint[0]
            else:
                self._checkpoints = [*self._checkpoints[-1:], Origin(checkpoint, self.steps, snapshot)]
                if self._no_start:
                    self._forget_before(self._checkpoints[0].steps)

    def position(self) -> StreamPosition | None:
        if not self._has_started:
            return None
        origins, reasons = (self._start, *self._checkpoints), (self._no_start, self._no_checkpoint)
        return StreamPosition(self.steps, self._first, self._digests, origins, self._rng_states, *reasons)

    def go_to(self, position: StreamPosition) -> None:
        """For a new journal, whose pass was begun by an earlier job."""
        self.steps, self._first, self._digests, origins, self._rng_states, self._no_start, self._no_checkpoint = (
            position
        )
        self._start, *self._checkpoints = origins
        self._has_started = True
        self._forget_before(self._first)

    def add_load(self, load: Load) -> None:
        self._loads.setdefault(self.steps, []).append(load)

    def give_up(self, reason: str) -> None:
        """The steps so far cannot be made again."""
        self._no_start, self._checkpoints = reason, []
        self._forget_before(self.steps)

    @property
    def has_checkpoint(self) -> bool:
        """Whether the next successor would start from one, and not from the start."""
        return self._origin() not in (None, self._start)

    @property
    def snapshot(self) -> Any:
        """The one that goes with `replay()`."""
        return for_resume((self._origin() or self._start).snapshot, self._start.snapshot)

    def replay(self) -> Replay | None:
        """For the next successor. None if the pass has not begun."""
        if not (self._has_started and (origin := self._origin())):
            return None
        rng_states = {step: states for step, states in self._rng_states.items() if step >= origin.steps}
        digests = self._digests[origin.steps - self._first :]
        return Replay(origin.checkpoint, origin.steps, digests, rng_states, self._loads, self._changes_since(origin))

    def rules_out(self, attempt: Attempt) -> bool:
        """Whether the attempt shows that `replay()` does not work. The next successor then starts further back."""
        outcome, origin = attempt.outcome, self._origin()
        if isinstance(outcome, Died):
            in_replay = (
                outcome.began
                and outcome.progress[STAGE] == REPLAY
                and not (outcome.shared or is_blameless(outcome.incident))
            )
            reason = in_replay and f"it ended with {outcome.incident.signal or outcome.incident.cause}"
        else:
            reason = isinstance(outcome.error, NotResumed) and str(outcome.error)
        if not (reason and origin):
            return False
        self._failures[origin.steps] = f"from its {'start' if origin is self._start else 'state_dict()'}, {reason}"
        return True

    def why_not_resumable(self) -> str | None:
        if self._origin():
            return None
        reasons = [*self._failures.values(), self._no_start]
        if len(self._checkpoints) < 2:
            reasons.append(self._no_checkpoint)
        return f"it cannot be resumed: {'; '.join(filter(None, reasons))}"

    def _origin(self) -> Origin | None:
        origins = self._checkpoints[:-1] + [self._start] * (not (self._no_start and self.steps))
        return next((origin for origin in origins if origin.steps not in self._failures), None)

    def _changes_since(self, origin: Origin) -> dict[str, tuple[Any, Any]]:
        last = self._attributes_after_step
        if self._assigned is None:
            now = own_attributes(self._dataset()).items()
            self._assigned = {name: value for name, value in now if is_scalar(value) and last.get(name) is not value}
        before = self._attributes_at_start if origin is self._start else last
        return {
            name: (before[name], value) for name, value in self._assigned.items() if is_scalar(before.get(name, last))
        }

    def _add_step(self, digest: int, rng_states: RngStates | None) -> None:
        self._digests.append(digest)
        if rng_states:
            self._rng_states[self.steps] = rng_states
            self._rng_bytes += sum(map(len, rng_states.values()))
        self.steps += 1
        self._failures.clear()
        is_long = len(self._digests) * self._size > MAX_REPLAY
        if is_long or self._rng_bytes > _MAX_RNG_BYTES:
            lack = "" if self._checkpoints else "it has no state_dict() to go on from, and "
            why = f"over {MAX_REPLAY:,} samples" if is_long else "too many of the caller's random draws"
            self._no_start = self._no_start or f"{lack}its start is {why} back"
            self._checkpoints = [origin for origin in self._checkpoints if origin.steps > self._first]
            self._forget_before(self._checkpoints[0].steps if self._checkpoints else self.steps)

    def _forget_before(self, step: int) -> None:
        self._digests = self._digests[step - self._first :]
        self._first = step
        self._rng_states = {number: states for number, states in self._rng_states.items() if number >= step}
        self._rng_bytes = sum(len(state) for states in self._rng_states.values() for state in states.values())
