"""A checksum of all that may decide which record an index stands for, which is equal in every process."""

from __future__ import annotations

import ctypes
import io
import re
import types
from collections.abc import Collection
from typing import Any

from isolate._state import handover
from isolate._state.carrying import GENERATOR, SHOWN, generator_in
from isolate._state.checksum import checksum
from isolate._state.contents import Contents
from isolate._state.graph import Graph
from isolate._state.nodes import UNBOUND, Node
from isolate._state.snapshot import graph_of, nodes_of
from isolate._state.tables import Table
from isolate._state.walk import Opaque, Tuple

#: Beyond this, about 10 ms, trying a sample again is hardly dearer.
_MAX_COST = 1 << 20


def state_mark(dataset: Any, caches: Collection[str]) -> int | None:
    """None if something is too large, or out of sight. Generators, and the caches with these paths, are left out."""
    graph = graph_of(dataset, contents=False)
    try:
        in_cache = re.compile("|".join(rf"{re.escape(path)}(?!\w)" for path in caches) or "$.").match
        nodes = [node for node in nodes_of(graph) if not in_cache(node.path)]
        held = handover.entries_for(handover.parts_of(nodes))
        is_in_sandbox = any(entry.is_named and entry.how not in (SHOWN, GENERATOR) for entry in held)
        if graph.beyond_limit or is_in_sandbox or any(map(_hides_data, nodes)):
            return None
        values = [(node.path, _values_of(node, graph, in_cache)) for node in sorted(nodes, key=lambda node: node.path)]
        found = checksum([pair for pair in values if pair[1] is not None], _MAX_COST, reads_shared=True)
        return None if found.is_opaque else found.digest
    finally:
        graph.release()


def _hides_data(node: Node) -> bool:
    """What a file holds is left out, whether it is open or a sample opens it."""
    thing = node.subject
    is_code = callable(thing) or isinstance(thing, types.ModuleType | ctypes.CDLL | ctypes.LibraryLoader)
    return isinstance(node, Opaque) and not (is_code or (isinstance(thing, io.IOBase) and hasattr(thing, "name")))


def _values_of(node: Node, graph: Graph, in_cache: Any) -> Any:
    """An entry that has a node of its own counts there."""
    if isinstance(node, Contents):
        return node.subject
    if not isinstance(node, Table | Tuple):
        return None
    entries = node.known.items() if isinstance(node, Table) else enumerate(node.subject)
    return [
        (
            key,
            getattr(value, "__qualname__", "")
            if isinstance(value, type | types.FunctionType)
            else type(value).__name__,
        )
        if id(value) in graph.addresses
        else (key, value)
        for key, value in entries
        if not (value is None or value is UNBOUND or generator_in(value) is not None or in_cache(node.name_of(key)))
    ]
