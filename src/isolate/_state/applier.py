"""The sandbox's half: carries out the StateTracker's updates, and reports what each call has changed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from isolate._native import probes
from isolate._state.graph import Graph, NodeLink
from isolate._state.nodes import Node
from isolate._state.rngs import Rng


class StateApplier:
    """An update names one of these methods, which raises if it cannot bring the sandbox's copy up to date."""

    def __init__(self, graph: Graph, roots: dict[int, Any], unpickle_deltas: Callable[[bytes], Any]) -> None:
        self.graph = graph
        self.roots = roots
        self._unpickle_deltas = unpickle_deltas
        self._probes_by_view: dict[tuple[int, ...], tuple[Any, ...]] = {}
        self._reporting: set[Node] = set()

    def apply(self, deltas: dict[Any, Any]) -> None:
        for number, delta in deltas.items():
            # Another environment may lack the library that a setting belongs to.
            if isinstance(number, int) or number in self.graph.nodes:
                self.graph.nodes[number].apply(delta)

    def apply_pickled(self, blob: bytes) -> None:
        self.apply(self._unpickle_deltas(blob))

    def update_graph(self, links: list[NodeLink], dropped: list[int]) -> None:
        self._reporting.difference_update(self.graph.nodes.get(number) for number in dropped)
        self.graph.add_and_drop(links, dropped, self.roots)

    def check_summaries(self, summaries: dict[int, Any]) -> None:
        for number, summary in summaries.items():
            if number not in self.graph.nodes or self.graph.nodes[number].summary() != summary:
                raise LookupError("new code reads a module's or class's variable that has changed since the start")

    def forget(self, token: int) -> None:
        self.roots.pop(token, None)
        self._probes_by_view = {tokens: view for tokens, view in self._probes_by_view.items() if token not in tokens}

    def reseed(self, seeds: dict[Any, int]) -> None:
        for number, seed in seeds.items():
            if isinstance(node := self.graph.nodes.get(number), Rng):
                node.reseed(seed)

    def set_view(self, tokens: tuple[int, ...], numbers: list[Any]) -> None:
        """Names the nodes whose changes are reported after each call of this function and dataset."""
        nodes = [self.graph.nodes[number] for number in numbers if number in self.graph.nodes]
        for node in nodes:
            if node not in self._reporting:
                self._reporting.add(node)
                node.start_reporting()
        self._probes_by_view[tokens] = tuple(probe for node in nodes for probe in node.probes)

    def disown_changes(self) -> None:
        """What has changed since the last report stays in this sandbox, and is not reported."""
        for node in self._reporting:
            node.remember()

    def report(self, tokens: tuple[int, ...]) -> dict[Any, Any] | None:
        nodes = probes.changed(self._probes_by_view.get(tokens, ()))
        if not nodes:
            return None
        return {node.number: report for node in dict.fromkeys(nodes) if (report := node.report()) is not None}
