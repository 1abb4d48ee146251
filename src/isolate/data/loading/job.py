"""What a worker does: the part in which the two loaders differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from isolate.data.loading.samples import Mishap, Samples
from isolate.data.options import Options
from isolate.data.state.generators import Generator
from isolate.data.state.walk import look_through
from isolate.transport.blocks import Bytes

# What a worker is in, as the STAGE slot of its progress says.
SAMPLE, BATCH_OF_SAMPLES, COLLATE, SUPERVISING, SETUP, INIT = range(6)

# What came of a task: a batch; none, since all its samples were left out; or none, since the iterable has ended.
BATCH, EMPTY, ENDED = range(3)


class Task(NamedTuple):
    epoch: int
    number: int
    #: The batch's indices; for an iterable, the seed that its data pipes share.
    indices: Any
    #: Indices that the sampler has given lately, which may replace a bad one.
    spares: Sequence[Any] = ()
    #: Each sample is loaded in a further sandbox, since a worker has died in this batch.
    careful: bool = False
    mishap: Mishap | None = None


class Desk(NamedTuple):
    """What a worker gives a job to work with."""

    samples: Samples
    #: The black box's slots.
    progress: Any
    #: Memory that reaches the trainer without a copy.
    allocate: Callable[[int], Bytes]
    #: Call it before each sample.
    clear_note: Callable[[], None]
    #: The random generators that the user's objects hold.
    generators: list[Generator]


class Job:
    """It is inherited by a fork, and pickled for a fresh interpreter."""

    is_iterable = False
    #: Whether a batch depends on those before it through random generators or attributes.
    has_state = True

    def __init__(self, dataset: Any, options: Options, population: Sequence[Any] | None, *functions: Any) -> None:
        self.dataset = dataset
        self.options = options
        self.population = population
        #: The user's other objects, whose generators and variables matter as the dataset's do.
        self.functions = functions

    def sample_function(self) -> Callable[..., Any]:
        """For Samples."""
        raise NotImplementedError

    def start(self, worker: int, count: int, seed: int) -> None:
        """Runs once in each worker, after setup=."""

    def load(self, task: Task, desk: Desk) -> tuple[int, Any]:
        raise NotImplementedError

    def position(self) -> Any:
        """How far an iterable has come, if it can say."""

    def resume(self, position: Any) -> None:
        """The next iteration starts from there."""


look_through(Job, "dataset", "functions")
