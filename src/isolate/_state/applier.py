"""The sandbox's half: carries out the StateTracker's updates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from isolate._state.graph import Graph, NodeLink
from isolate._state.reporter import Reporter
from isolate._state.rngs import Rng


class StateApplier:
    """An update names one of these methods, which raises if it cannot bring the sandbox's copy up to date."""

    def __init__(self, graph: Graph, roots: dict[int, Any], unpickle_deltas: Callable[[bytes], Any]) -> None:
        self.graph = graph
        self.roots = roots
        self._unpickle_deltas = unpickle_deltas
        self._reporter = reporter = Reporter(graph)
        self.set_view, self.report, self.disown_changes = reporter.set_view, reporter.report, reporter.disown_changes
        self.unchanged_while = reporter.unchanged_while

    def apply(self, deltas: dict[Any, Any]) -> None:
        for number, delta in deltas.items():
            # Another environment may lack the library that a setting belongs to.
            if isinstance(number, int) or number in self.graph.nodes:
                (node := self.graph.nodes[number]).apply(delta)
                self._reporter.overwritten(node)

    def apply_pickled(self, blob: bytes) -> None:
        self.apply(self._unpickle_deltas(blob))

    def update_graph(self, links: list[NodeLink], dropped: list[int]) -> None:
        for number in self.graph.nodes.keys() & dropped:
            self._reporter.overwritten(self.graph.nodes[number], is_dropped=True)
        self.graph.add_and_drop(links, dropped, self.roots)

    def check_summaries(self, summaries: dict[int, Any]) -> None:
        for number, summary in summaries.items():
            if number not in self.graph.nodes or self.graph.nodes[number].summary() != summary:
                raise LookupError("new code reads a module's or class's variable that has changed since the start")

    def forget(self, token: int) -> None:
        self.roots.pop(token, None)
        self._reporter.forget(token)

    def reseed(self, seeds: dict[Any, int]) -> None:
        for number, seed in seeds.items():
            if isinstance(node := self.graph.nodes.get(number), Rng):
                node.reseed(seed)
