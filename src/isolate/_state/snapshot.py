"""What a loader's worker has changed, kept by the trainer, so that a successor gives the batches that it would have.

The successor follows the same rule as a new sandbox does, in change_log.py.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

from isolate._state import change_log, handover
from isolate._state.carrying import GENERATOR, LOST, PROVEN
from isolate._state.contents import MAX_FOLLOWED
from isolate._state.graph import Graph
from isolate._state.nodes import Node
from isolate._state.reporter import Reporter
from isolate._state.rng_adapters import adapter_for
from isolate._state.rngs import Rng
from isolate._state.tables import Table

_TOKEN = -1  # No target has this token.
#: The state's key for the checksums of what earlier workers had cached.
_DIGESTS = "digests"


def rngs_of(root: Any) -> list[Rng]:
    """The random generators that the user's objects hold."""
    return [node for node in graph_of(root, contents=False).nodes_by_root[_TOKEN] if isinstance(node, Rng)]


def named_rngs(known: Mapping[str, Any], root: Any = None) -> dict[str, Rng]:
    """Those of the `known` objects that are generators, and those that `root` holds. Each has one name."""
    found = [(name, Rng(one)) for name, one in known.items() if adapter_for(one)]
    nodes = {} if root is None else named_nodes(root)
    found += [(name, node) for name, node in nodes.items() if isinstance(node, Rng) and isinstance(node.number, int)]
    return dict({id(rng.subject): (name, rng) for name, rng in reversed(found)}.values())


def named_nodes(root: Any) -> dict[str, Node]:
    """By names that are the same in every process."""
    graph = graph_of(root, contents=False)
    return {name: graph.nodes[number] for number, name in _names_in(graph).items()}


def apply_state(nodes: dict[str, Node], state: dict[Any, Any]) -> change_log.ChangeLog:
    """Gives the nodes the generators' states, and all of the other changes or none."""
    changes: dict[Node, Any] = {}
    for name, saved in state.items():
        if isinstance(saved, bytes) and name in nodes:
            nodes[name].apply(saved)
        elif name in nodes:
            changes[nodes[name]] = saved
    log = change_log.ChangeLog()
    is_proven = state.get(PROVEN, True) and state.keys() - nodes.keys() <= {PROVEN, _DIGESTS}
    log.record(changes, _TOKEN, None, is_proven)
    log.settle_all()
    return log


def graph_of(root: Any, contents: bool) -> Graph:
    graph = Graph(contents)
    graph.walk(_TOKEN, root)
    return graph


def nodes_of(graph: Graph) -> list[Node]:
    return graph.nodes_by_root[_TOKEN]


def hand_over_root(root: Any) -> None:
    """Call it before a worker, or its pickle, takes the dataset from a process whose sandboxes may have changed it."""
    if change_log.pending:
        graph = graph_of(root, contents=False)
        handover.hand_over(handover.parts_of(nodes_of(graph)))
        graph.release()


def for_resume(state: dict[Any, Any] | None, at_start: dict[Any, Any] | None) -> dict[Any, Any] | None:
    """For a successor that loads a state_dict() next. That answers for what has changed since the start of the pass."""

    def quiet(name: Any, saved: Any) -> Any:
        if name == _DIGESTS or not isinstance(saved, dict):
            return saved
        earlier = (at_start or {}).get(name, {})
        return {key: change if key in earlier else (*change[:2], False, None) for key, change in saved.items()}

    return state and {name: quiet(name, saved) for name, saved in state.items()}


class Snapshot:
    """Kept up to date in a worker, and restored in its successor."""

    current: Snapshot | None = None

    def __init__(self, root: Any) -> None:
        hand_over_root(root)
        self._root = root
        self._graph = graph = graph_of(root, contents=True)
        #: As from rngs_of().
        self.rngs = [node for node in nodes_of(graph) if isinstance(node, Rng)]
        self._names = _names_in(graph)
        self._parts = handover.parts_of(nodes_of(graph))
        self._reporter = Reporter(graph)
        self._reporter.set_view((), list(self._names), _TOKEN not in graph.beyond_limit)
        self._state: dict[Any, Any] = {}
        self._is_restored = False
        self._at_start: dict[int, Any] = {id(node.live): None for node in nodes_of(graph)}
        for table in [node for node in nodes_of(graph) if isinstance(node, Table)]:
            self._at_start[id(table.live)] = (self._at_start[id(table.live)] or {}) | table.known
        Snapshot.current = self

    def without_caches(self) -> dict[int, Any] | None:
        """By the id() of each part that the worker began with: a table's entries then. None if more has changed."""
        changes = (
            change
            for name, saved in self._state.items()
            if name != _DIGESTS and isinstance(saved, dict)
            for change in saved.values()
        )
        return None if any(is_named and how != GENERATOR for how, _, is_named, _ in changes) else self._at_start

    def restore(self, state: dict[Any, Any]) -> None:
        if not state:
            return
        # The restored values count as this worker's changes, so they are written through nodes of their own.
        nodes = named_nodes(self._root)
        log = apply_state(nodes, state)
        handover.hand_over(self._parts)
        digests = dict(state.get(_DIGESTS, {}))
        for name in state.keys() & nodes.keys() if log.has_taken_back else ():
            if isinstance(state[name], dict):
                new = {key: change[3] for key, change in state[name].items() if change[3] is not None}
                digests[name] = dict([*digests.get(name, {}).items(), *new.items()][:MAX_FOLLOWED])
        for name in digests.keys() & nodes.keys():
            for key, digest in digests[name].items():
                log.expect_refill(nodes[name], key, digest, _TOKEN)
        self._state = {name: saved for name, saved in state.items() if isinstance(saved, bytes)} | {_DIGESTS: digests}
        self._is_restored = True

    def update(self) -> dict[Any, Any] | None:
        """The whole state, or None if it has not changed since the last call. A state is never altered afterwards."""
        inner = self._take_in_sandboxes() if change_log.pending else {}
        report = self._reporter.report((), is_thorough=self._is_restored)
        self._is_restored = False
        if not (report or inner):
            return None
        state = self._state = dict(self._state)
        for number, news in (report or {}).items():
            name = self._names.get(number, number)
            if isinstance(news, dict):
                handover.check_caches({self._graph.nodes[number]: news})
                news = {**state.get(name, {}), **news}
            if news is not None:
                state[name] = news
        for name, changes in inner.items():
            state[name], state[PROVEN] = {**state.get(name, {}), **changes}, False
        return state

    def _take_in_sandboxes(self) -> dict[str, Any]:
        """The worker goes on from what its ended sandboxes have left. What the others hold would die with it."""
        handover.hand_over(self._parts, only_ended=True)
        if not (entries := handover.entries_for(self._parts)):
            return {}
        names = {id(self._graph.nodes[number].live): name for number, name in self._names.items()}
        held: dict[str, Any] = collections.defaultdict(dict)
        for entry in entries:
            how, value = (GENERATOR, entry.value) if entry.how == GENERATOR else (LOST, None)
            held[names.get(id(entry.node.live), "")][entry.key] = how, value, entry.is_named, entry.digest
        return held


def _names_in(graph: Graph) -> dict[Any, str]:
    """A successor numbers its nodes anew, so they go by their paths."""
    seen: collections.Counter[str] = collections.Counter()
    names = {}
    for node in (*(node for node in graph.every_call.values() if isinstance(node, Rng)), *nodes_of(graph)):
        path = f"{type(node).__name__} {node.number if isinstance(node.number, str) else node.path}"
        seen[path] += 1
        names[node.number] = f"{path} {seen[path]}"
    return names
