"""What a worker does: the part in which the loaders differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from isolate._loading.parts import listers_of
from isolate._loading.tasks import Task
from isolate._options import Options
from isolate._state.rngs import Rng
from isolate._state.walk import declare_holder
from isolate._transport.blocks import Bytes

if TYPE_CHECKING:
    from isolate._loading.sample_loader import Samples

# What a worker is in, as the STAGE slot of its progress says.
SAMPLE, BATCH_OF_SAMPLES, COLLATE, SUPERVISING, SETUP, INIT = range(6)

# What came of a task: a batch; or none, since all its samples were left out, the iterable has ended, or the worker is
# worn out and leaves the task to its successor.
BATCH, EMPTY, ENDED, RETIRED = range(4)


class WorkerContext(NamedTuple):
    """What a worker gives a job to work with."""

    samples: Samples
    #: The black box's slots.
    progress: Any
    #: Memory that reaches the trainer without a copy.
    allocate: Callable[[int], Bytes]
    #: Call it before each sample.
    clear_note: Callable[[], None]
    #: The random generators that the user's objects hold.
    generators: list[Rng]


class IteratorState(NamedTuple):
    """How far a worker has come in its iterable."""

    epoch: int
    batches: int
    has_ended: bool
    #: Its pickled state_dict(), or else why there is none.
    state: bytes | str


def why_not_resumable(place: IteratorState | None, epoch: int) -> str | None:
    """Why a successor could not go on from there in that epoch. None if it could."""
    if place is None or place.epoch != epoch or place.has_ended or isinstance(place.state, bytes):
        return None
    return f"it had given {place.batches} batch{'es' * (place.batches != 1)} and cannot be resumed: {place.state}"


class Job:
    """It is inherited by a fork, and pickled for a fresh interpreter."""

    is_iterable = False
    #: Whether a batch depends on those before it through random generators or attributes.
    has_state = True

    def __init__(self, dataset: Any, options: Options, population: Sequence[Any] | None, *functions: Any) -> None:
        self.dataset = dataset
        self.options = options
        #: All that the sampler may draw, if that is known.
        self.population = population
        #: The user's other objects, whose generators and variables matter as the dataset's do.
        self.functions = functions
        self.listers = listers_of(dataset, options)

    def sample_function(self) -> Callable[..., Any]:
        """`function(dataset, index, **kwargs)` loads one sample."""
        raise NotImplementedError

    def start(self, worker: int, count: int, seed: int) -> None:
        """Runs once in each worker, after setup=."""

    def size_of(self, task: Task) -> int:
        """In samples."""
        return len(task.indices)

    def load(self, task: Task, desk: WorkerContext) -> tuple[int, Any]:
        raise NotImplementedError

    def place(self) -> IteratorState | None:
        """For an iterable that has begun."""

    def resume(self, place: IteratorState | None) -> None:
        """The next task of that epoch goes on from there."""


declare_holder(Job, "dataset", "functions")
