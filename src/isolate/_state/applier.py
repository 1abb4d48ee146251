"""The sandbox's half: carries out the StateTracker's updates, and reports what each call has changed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from isolate._native import probes
from isolate._state.graph import Graph, Step
from isolate._state.nodes import Node
from isolate._state.rngs import Rng


class StateApplier:
    """`unship(blob)` undoes the StateTracker's `ship`. An order that cannot be carried out raises."""

    def __init__(self, graph: Graph, roots: dict[int, Any], unship: Callable[[bytes], Any]) -> None:
        self.graph = graph
        self.roots = roots
        self._unship = unship
        self._views: dict[tuple[int, ...], tuple[Any, ...]] = {}
        self._reporting: set[Node] = set()

    def apply(self, deltas: dict[Any, Any]) -> None:
        for number, delta in deltas.items():
            # Another environment may lack the library that a setting belongs to.
            if isinstance(number, int) or number in self.graph.nodes:
                self.graph.nodes[number].apply(delta)

    def apply_shipped(self, blob: bytes) -> None:
        self.apply(self._unship(blob))

    def follow(self, steps: list[Step], dropped: list[int]) -> None:
        self._reporting.difference_update(self.graph.nodes.get(number) for number in dropped)
        self.graph.follow(steps, dropped, self.roots)

    def compare(self, outlines: dict[int, Any]) -> None:
        for number, outline in outlines.items():
            if number not in self.graph.nodes or self.graph.nodes[number].outline() != outline:
                raise LookupError("new code reads a module's or class's variable that has changed since the start")

    def forget(self, token: int) -> None:
        self.roots.pop(token, None)
        self._views = {tokens: view for tokens, view in self._views.items() if token not in tokens}

    def reseed(self, seeds: dict[Any, int]) -> None:
        for number, seed in seeds.items():
            if isinstance(node := self.graph.nodes.get(number), Rng):
                node.reseed(seed)

    def view(self, tokens: tuple[int, ...], numbers: list[Any]) -> None:
        nodes = [self.graph.nodes[number] for number in numbers if number in self.graph.nodes]
        for node in nodes:
            if node not in self._reporting:
                self._reporting.add(node)
                node.start_reporting()
        self._views[tokens] = tuple(probe for node in nodes for probe in node.probes)

    def report(self, tokens: tuple[int, ...]) -> dict[Any, Any] | None:
        nodes = probes.changed(self._views.get(tokens, ()))
        if not nodes:
            return None
        return {node.number: report for node in dict.fromkeys(nodes) if (report := node.report()) is not None}
