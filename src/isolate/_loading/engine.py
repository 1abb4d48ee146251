"""Puts a loader's source on a pool of sandboxes. `make_iterator` does that for any of torch's DataLoaders."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils import data

from isolate import _torch_internals
from isolate._calls import function
from isolate._errors import SandboxError
from isolate._loading.delivery import Delivery
from isolate._loading.iterators import WithoutWorkers, WithWorkers
from isolate._loading.pinning_pool import PinningPool
from isolate._loading.pool import Pool
from isolate._loading.resume.progress import Progress
from isolate._loading.source import Source
from isolate._loading.tasks import Tasks
from isolate._loading.worker_processes import WorkerProcesses
from isolate._options import Options
from isolate._process.script import importable_script
from isolate._state import transfer
from isolate._state.snapshot import graph_of, nodes_of, rngs_of
from isolate._state.targets import target_for
from isolate._supervise.subsets import parts_of
from isolate._transport.codec import Side

__all__ = ["batcher_pass", "can_transfer", "declare", "make_iterator", "rngs_of"]


def declare(dataset: Any) -> None:
    """What must be in place before a dataset's workers are started."""
    for part in parts_of(dataset):
        target_for(part).give_name()
    function.declare()


def make_iterator(loader: data.DataLoader[Any], options: Options, is_stock: bool) -> Iterator[Any]:
    """What torch's `_get_iterator()` gives, with the batches loaded in sandboxes.

    `is_stock`: whether the program has asked for torch's loader, and so may rely on what isolate's own would refuse.
    """
    declare(loader.dataset)
    _warn_if_ranks_may_drift(options)
    return (WithWorkers if loader.num_workers else WithoutWorkers)(loader, options, is_stock)


def can_transfer(loader: data.DataLoader[Any]) -> bool:
    """Whether a fresh worker could be sent what the loader needs."""
    needed = loader.dataset, loader.collate_fn, loader.worker_init_fn
    graph, side = graph_of(needed, contents=False), Side(True, forked=False, main_names=importable_script().names)
    try:
        return bool(transfer.pack(side, needed, "loader", nodes_of(graph), {}, None))
    except SandboxError:
        return False
    finally:
        graph.release()


def batcher_pass(
    source: Source,
    tasks: Tasks,
    progress: Progress,
    workers: int,
    prefetch: int,
    seed: int,
    pin: Callable[[Any], Any] | None,
) -> Delivery:
    """`pin` is applied to each batch, ahead and in a thread."""
    _warn_if_ranks_may_drift(source.options)
    processes = WorkerProcesses(source, workers, seed)
    pool = PinningPool(source, processes, pin) if pin else Pool(source, processes)
    return Delivery(pool, tasks, prefetch, closes_pool=True, progress=progress)


def _warn_if_ranks_may_drift(options: Options) -> None:
    if options.on_crash == "drop" and _torch_internals.world()[0] > 1:
        warnings.warn(
            'isolate: on_crash="drop" skips a batch whose samples are all bad, which leaves this rank a step behind '
            'and the others waiting. on_crash="replace" keeps the count.',
            RuntimeWarning,
            stacklevel=4,
        )
