"""Things in a dataset that forks share, or copy, in a way that its author would not expect."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

from isolate import _torch_internals
from isolate._process import flushing
from isolate._state.graph import Graph
from isolate._state.nodes import Node
from isolate._state.rngs import Rng
from isolate._state.tables import Table
from isolate._supervise.run_log import run_log, warn_once


def writable_files(graph: Graph) -> list[Any]:
    files = flushing.writable_files_in(value for _, _, value in _values(graph.nodes.values()))
    return list({id(file): file for file in files}.values())


def flush(files: list[Any]) -> None:
    """Empties their buffers before a fork, so that the sandbox can flush them without writing anything twice."""
    flushing.flush_before_fork(files)


def warn_of_copied_generators(graph: Graph, changes: dict[Any, Any]) -> None:
    """Each worker notes where the dataset's own generators stand after their first use. Two alike are copies."""
    for number, state in changes.items():
        node = graph.nodes.get(number)
        if type(number) is not int or not isinstance(node, Rng) or node.was_used:
            continue
        node.was_used = True
        worker = _torch_internals.worker_info()
        if worker is None or worker.num_workers < 2:
            continue
        place = node.path
        mark = hashlib.blake2b(state, digest_size=8).hexdigest()
        run_log().learn("drew", place, mark, worker.id)
        others = (other for other in range(worker.num_workers) if other != worker.id)
        if any(run_log().knows("drew", place, mark, other) for other in others):
            warn_once(
                ("copied", place),
                f"every worker has a copy of the generator {place} in the same state, so they all draw the same "
                "numbers. Seed it in worker_init_fn, from get_worker_info().seed.",
            )


def _values(nodes: Iterable[Node]) -> Iterator[tuple[Node, Any, Any]]:
    return ((node, *item) for node in nodes if isinstance(node, Table) for item in node.known.items())
