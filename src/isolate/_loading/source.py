"""A source makes batches. It is the one part in which the loaders, and their kinds of dataset, differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from isolate._loading.decorated import avoid_layers
from isolate._loading.tasks import Task
from isolate._options import Options

if TYPE_CHECKING:
    from isolate._loading.catching_loader import CatchingLoader
    from isolate._state.rngs import Rng
    from isolate._supervise.recorder import Record, Replay
    from isolate._transport.blocks import Bytes

# What a worker is in, as the STAGE counter of its progress says. In PER_SAMPLE it waits for a sandbox of its own.
SAMPLE, BATCH_OF_SAMPLES, COLLATE, PER_SAMPLE, SETUP, INIT = range(6)
# What came of a task: a batch; or none, since all its samples were left out, the iterable has ended, or the worker is
# due for renewal and leaves the task to its successor.
BATCH, EMPTY, ENDED, RETIRED = range(4)


class WorkerContext(NamedTuple):
    """What the process in which a source runs gives it to work with."""

    #: The black box's counters. They tell the trainer how far a worker had come when it died.
    progress: Any
    #: Call it before each sample.
    clear_note: Callable[[], object]
    #: Gives memory that reaches the trainer without a copy. None where there is no such.
    allocate: Callable[[int], Bytes] | None = None
    #: The random generators that the user's objects hold.
    rngs: Sequence[Rng] = ()
    #: None where the batch is sure to have no known bad sample.
    samples: CatchingLoader | None = None

    @classmethod
    def in_trainer(cls, **more: Any) -> WorkerContext:
        return cls([0] * 8, bool, **more)


class IteratorState(NamedTuple):
    """How far a worker has come in its iterable."""

    epoch: int
    has_ended: bool
    #: From a worker: what it has done since its last reply.
    records: Sequence[Record] = ()
    #: To its successor: how to get there.
    replay: Replay | None = None


class Source:
    """A fork inherits it, and a fresh interpreter gets it by pickle."""

    is_iterable = False
    #: Whether a batch depends on those before it, through random generators or attributes.
    has_state = True

    def __init__(self, dataset: Any, options: Options, population: Sequence[Any] | None, *functions: Any) -> None:
        self.dataset = dataset
        self.options = options
        #: All that the sampler may draw, if that is known.
        self.population = population
        #: The user's other objects, whose generators and variables matter as the dataset's do.
        self.functions = functions
        self.avoid_layers = avoid_layers(dataset, options)

    def start(self, worker: int, count: int, seed: int) -> None:
        """Runs once in each worker, after setup=."""

    def next(self, task: Task, context: WorkerContext) -> tuple[int, Any]:
        """Returns (BATCH, (the batch, its number of samples)), (EMPTY, None) or (ENDED, None)."""
        raise NotImplementedError

    def get_state(self) -> IteratorState | None:
        """None unless it is an iterable that has begun. Each task of the other sources says what to load."""

    def set_state(self, state: IteratorState | None) -> None:
        """The next task of that epoch goes on from there."""

    def retires_before(self, task: Task, is_due: bool) -> bool:
        """Whether the worker leaves the task to a successor. `is_due`: it has reached max_calls or max_memory."""
        return is_due

    def size_of(self, task: Task) -> int:
        """In samples."""
        return len(task.indices)

    def sample_function(self) -> Callable[..., Any]:
        """`function(dataset, index, **kwargs)` loads one sample."""
        raise NotImplementedError


def as_error(raised: BaseException) -> BaseException:
    """What the trainer gets for an exception in a batch. A StopIteration would end its loop in silence."""
    if not isinstance(raised, StopIteration):
        return raised
    error = RuntimeError("the dataset, its collate_fn or its processor raised StopIteration")
    error.__cause__ = raised
    return error
