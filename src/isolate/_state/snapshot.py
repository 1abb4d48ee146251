"""What a worker's successor needs to give the batches that it would have: its generators, and the dataset's scalars."""

from __future__ import annotations

import collections
from typing import Any

from isolate._native import probes
from isolate._state.graph import Graph
from isolate._state.rngs import Rng


def rngs_of(root: Any) -> list[Rng]:
    """The random generators that the user's objects hold."""
    graph = Graph(contents=False)
    graph.walk(0, root)
    return [node for node in graph.nodes_by_root[0] if isinstance(node, Rng)]


class Snapshot:
    """Kept up to date in a worker, and restored in its successor."""

    def __init__(self, root: Any) -> None:
        graph = Graph(contents=False)
        graph.walk(0, root)
        nodes = [
            node for node in (*graph.every_call.values(), *graph.nodes_by_root[0]) if node.writes_back and node.probes
        ]
        #: As from rngs_of().
        self.rngs = [node for node in graph.nodes_by_root[0] if isinstance(node, Rng)]
        # A successor numbers its nodes anew, so they go by their paths.
        seen: collections.Counter[str] = collections.Counter()
        self._names = {}
        for node in nodes:
            path = f"{type(node).__name__} {graph.paths.get(node.number, node.number)}"
            seen[path] += 1
            self._names[node] = f"{path} {seen[path]}"
            node.start_reporting()
        self._probes = tuple(probe for node in nodes for probe in node.probes)
        self._state: dict[str, Any] = {}

    def restore(self, state: dict[str, Any]) -> None:
        self._state = state
        for node, name in self._names.items():
            if isinstance(saved := state.get(name), dict):
                for key in saved.keys() & node.known.keys():  # type: ignore[attr-defined]
                    node.put(key, saved[key])  # type: ignore[attr-defined]
                node.remember()
            elif saved is not None:
                node.apply(saved)

    def update(self) -> dict[str, Any] | None:
        """The whole state, or None if it has not changed since the last call."""
        changed = probes.changed(self._probes)
        for node in dict.fromkeys(changed or ()):
            report = node.report()
            if isinstance(report, tuple):  # Scalars that changed along with a handle would mislead a worker without it.
                report = None if report[1] else report[0]
            if isinstance(report, dict):
                self._state.setdefault(self._names[node], {}).update(report)
            elif report is not None:
                self._state[self._names[node]] = report
        return self._state if changed else None
