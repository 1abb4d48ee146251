"""A checksum of all that may decide which record an index stands for, which is equal in every process."""

from __future__ import annotations

import ctypes
import hashlib
import io
import os
import types
from collections.abc import Container
from typing import Any

from isolate._state import handover
from isolate._state.carrying import GENERATOR, SHOWN, generator_in
from isolate._state.checksum import checksum
from isolate._state.contents import Contents
from isolate._state.graph import Graph
from isolate._state.nodes import UNBOUND, Node
from isolate._state.origins import is_library_module
from isolate._state.snapshot import Snapshot, graph_of, nodes_of
from isolate._state.tables import Globals, Table
from isolate._state.walk import Function, Opaque, Tuple

#: Beyond this, about 10 ms, trying a sample again is hardly dearer.
_MAX_COST = 1 << 20


def state_digest(dataset: Any, without: Container[int] = ()) -> int | None:
    """None if something is too large, or out of sight.

    Generators, what a worker has cached, and the contents of the containers whose id() is in `without` are left out.
    """
    graph = graph_of(dataset, contents=False)
    try:
        at_start = Snapshot.current and Snapshot.current.without_caches()
        if not (at_start and any(id(node.live) in at_start for node in nodes_of(graph)[:1])):
            at_start = {}
        nodes = [node for node in nodes_of(graph) if not at_start or id(node.live) in at_start]
        held = handover.entries_for(handover.parts_of(nodes))
        is_in_sandbox = any(entry.is_named and entry.how not in (SHOWN, GENERATOR) for entry in held)
        if graph.beyond_limit or is_in_sandbox or any(map(_hides_data, nodes)):
            return None
        nodes = [node for node in nodes if id(node.subject) not in without]
        values = [(node.path, _values_of(node, graph, at_start)) for node in sorted(nodes, key=lambda node: node.path)]
        found = checksum([pair for pair in values if pair[1]], _MAX_COST, reads_shared=True)
        return None if found.is_opaque else found.digest
    finally:
        graph.release()


def code_marks(dataset: Any) -> list[str]:
    """A checksum of each function of the user's that it reaches. Comments and line numbers do not count."""
    graph = graph_of(dataset, contents=False)
    try:
        functions = [node.subject for node in nodes_of(graph) if isinstance(node, Function) and node.subject]
        return sorted({_mark_of(one.__code__) for one in functions if not is_library_module(one.__globals__)})
    finally:
        graph.release()


def _hides_data(node: Node) -> bool:
    """What a file holds is left out, whether it is open or a sample opens it."""
    thing = node.subject
    is_code = callable(thing) or isinstance(thing, types.ModuleType | ctypes.CDLL | ctypes.LibraryLoader)
    return isinstance(node, Opaque) and not (is_code or (isinstance(thing, io.IOBase) and hasattr(thing, "name")))


def _values_of(node: Node, graph: Graph, at_start: dict[int, Any]) -> list[Any]:
    """An entry that has a node of its own counts there."""
    entries: Any = ()
    if isinstance(node, Function) and not {"environ", "getenv"}.isdisjoint(node.names.all):
        return sorted(os.environ.items())
    if (first := at_start.get(id(node.live))) is not None:  # A cache may have grown into Contents since.
        entries = (
            [(key, first[key]) for key in node.known if key in first] if isinstance(node, Globals) else first.items()
        )
    elif isinstance(node, Table | Tuple):
        entries = node.known.items() if isinstance(node, Table) else enumerate(node.subject)
    elif isinstance(node, Contents):
        return [node.subject]
    return [
        (key, _name_of(value) if id(value) in graph.addresses else value)
        for key, value in entries
        if not (value is None or value is UNBOUND or generator_in(value) is not None)
    ]


def _mark_of(thing: Any) -> str:
    if isinstance(thing, types.CodeType):
        thing = thing.co_code, thing.co_names, getattr(thing, "co_exceptiontable", b""), *map(_mark_of, thing.co_consts)
    elif isinstance(thing, frozenset):
        thing = sorted(map(ascii, thing))
    return hashlib.blake2b(ascii(thing).encode(), digest_size=4).hexdigest()


def _name_of(value: Any) -> str:
    return (value if isinstance(value, type | types.FunctionType) else type(value)).__qualname__
