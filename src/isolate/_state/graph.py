"""The nodes of the datasets that one sandbox serves. Both ends have one, with equal numbers for equal parts."""

from __future__ import annotations

import collections
import itertools
import types
from typing import Any

from isolate._state import settings, tables
from isolate._state.attributes import Attributes
from isolate._state.nodes import Node, is_scalar
from isolate._state.walk import facets_of, identity, is_users

#: How many parts of one dataset are watched, nearest first.
MAX_NODES = 4096

#: How the other end finds a new node: its number, its parent's (None for a root), its key there, and its class.
Step = tuple[int, Any, Any, type[Node]]


class Graph:
    def __init__(self) -> None:
        self.constant = settings.on_every_call()
        self.occasional = settings.now_and_then()
        self.nodes: dict[Any, Node] = {**self.constant, **self.occasional}
        for name, node in self.nodes.items():
            node.number = name
        #: The nodes of each root, nearest first, by its token.
        self.reach: dict[int, list[Node]] = {}
        #: What each node was called on the way to it, for messages.
        self.paths: dict[int, str] = {}
        self._by_identity = {identity(node.subject, type(node)): node for node in self.constant.values()}
        self._identities: dict[int, tuple[Any, ...]] = {}
        self._numbers = itertools.count()

    def walk(self, token: int, root: Any, limit: int = MAX_NODES) -> tuple[list[Step], list[int]]:
        """Finds a root's nodes anew. Returns the steps to those that are new, and the numbers of those that went."""
        steps: list[Step] = []
        found: dict[Node, None] = {}
        queue: collections.deque[tuple[Node | None, Any, Any]] = collections.deque([(None, token, root)])
        while queue and len(found) < limit:
            parent, key, thing = queue.popleft()
            for facet in facets_of(thing):
                node = self._by_identity.get(identity(thing, facet))
                if node is None:
                    node = self._add(next(self._numbers), parent, key, thing, facet)
                    if node is None:
                        continue
                    steps.append((node.number, parent and parent.number, key, facet))
                if thing is root:
                    node.let_go()
                if node not in found and isinstance(node.number, int):
                    found[node] = None
                    if len(queue) < 4 * limit:
                        queue.extend((node, *child) for child in node.children() if not is_scalar(child[1]))
        return steps, self._settle(token, list(found))

    def follow(self, steps: list[Step], dropped: list[int], roots: dict[int, Any]) -> None:
        """At the other end. A step that leads nowhere leaves its node out."""
        for number in dropped:
            if node := self.nodes.pop(number, None):
                node.release()
        for number, parent, key, facet in steps:
            try:
                thing = roots[key] if parent is None else self.nodes[parent].child(key)
            except (LookupError, AttributeError):
                continue
            if facet in facets_of(thing):
                self._add(number, self.nodes.get(parent), key, thing, facet)

    def forget(self, token: int) -> list[int]:
        dropped = self._settle(token, [])
        del self.reach[token]
        return dropped

    def release(self) -> None:
        for node in self.nodes.values():
            node.release()

    def _add(self, number: int, parent: Node | None, key: Any, thing: Any, facet: type[Node]) -> Node | None:
        try:
            node = facet(thing)
        except (TypeError, ValueError, RuntimeError):  # It only looks like something that we can watch.
            return None
        node.number = number
        if not node.returns:
            node.returns = parent is None or _is_own(thing, parent)
        step = f".{key}" if isinstance(parent, Attributes | tables.Slots) else f"[{key!r}]"
        self.paths[number] = (
            self.paths.get(parent.number, "") + step * isinstance(parent, tables.Table) if parent else ""
        )
        self.nodes[number] = node
        self._identities[number] = identity(thing, facet)
        self._by_identity[self._identities[number]] = node
        return node

    def _settle(self, token: int, nodes: list[Node]) -> list[int]:
        before, self.reach[token] = self.reach.get(token, []), nodes
        for node in before:
            node.roots.discard(token)
        for node in nodes:
            node.roots.add(token)
        gone = [node for node in before if not node.roots]
        for node in gone:
            del self.nodes[node.number], self.paths[node.number]
            self._by_identity.pop(self._identities.pop(node.number), None)
            node.release()
        return [node.number for node in gone]


def _is_own(thing: Any, parent: Node) -> bool:
    """A library's objects are left as they are in the caller: their fields may describe handles that we do not see."""
    kind = thing if isinstance(thing, type) else type(thing)
    if kind in (tables.Namespace, types.CellType) or is_users(kind):
        return True
    return parent.returns and kind.__module__ in ("builtins", "collections", "types", "argparse", "functools")
