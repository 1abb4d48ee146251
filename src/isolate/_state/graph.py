"""The nodes of the datasets and functions that one sandbox serves, which are the graph's roots.

The caller and the sandbox each have a Graph, and a part has the same number in both.
"""

from __future__ import annotations

import collections
import itertools
import types
from typing import Any

from isolate._state import settings, tables
from isolate._state.attributes import Attributes
from isolate._state.nodes import Node, Polled, is_scalar
from isolate._state.walk import identity, is_user_class, node_classes_for

#: How many parts of one dataset are watched, nearest first.
MAX_NODES = 4096

#: How the sandbox finds a new node: its number, its parent's number (None for a root), its key there, and its class.
NodeLink = tuple[int, Any, Any, type[Node]]


class Graph:
    """Without `contents` it leaves out arrays, tables and large containers, whose nodes cost a pass over their data."""

    def __init__(self, contents: bool = True) -> None:
        self._has_contents = contents
        #: The settings and global generators that are checked on every call, and the settings checked periodically.
        self.every_call = settings.checked_on_every_call()
        self.periodic = settings.checked_periodically()
        self.nodes: dict[Any, Node] = {**self.every_call, **self.periodic}
        for name, node in self.nodes.items():
            node.number = name
        #: By a root's token: the nodes that it reaches, nearest first.
        self.nodes_by_root: dict[int, list[Node]] = {}
        #: By number: the path from the root to the node, such as ".transforms[0]", for messages.
        self.paths: dict[int, str] = {}
        self._by_identity = {identity(node.subject, type(node)): node for node in self.every_call.values()}
        self._identities: dict[int, tuple[Any, ...]] = {}
        self._numbers = itertools.count()

    def walk(self, token: int, root: Any, limit: int = MAX_NODES) -> tuple[list[NodeLink], list[int]]:
        """In the caller: finds a root's nodes anew. Returns links to the new nodes, and the dropped nodes' numbers."""
        links: list[NodeLink] = []
        found: dict[Node, None] = {}
        queue: collections.deque[tuple[Node | None, Any, Any]] = collections.deque([(None, token, root)])
        while queue and len(found) < limit:
            parent, key, thing = queue.popleft()
            for node_class in node_classes_for(thing):
                node = self._by_identity.get(identity(thing, node_class))
                if node is None:
                    node = self._add(next(self._numbers), parent, key, thing, node_class)
                    if node is None:
                        continue
                    links.append((node.number, parent and parent.number, key, node_class))
                if thing is root:
                    node.drop_subject()
                if node not in found and isinstance(node.number, int):
                    found[node] = None
                    if len(queue) < 4 * limit:
                        queue.extend((node, *child) for child in node.children() if not is_scalar(child[1]))
        return links, self._set_reach(token, list(found))

    def add_and_drop(self, links: list[NodeLink], dropped: list[int], roots: dict[int, Any]) -> None:
        """In the sandbox: repeats what the caller's walk() did. A link that leads to no such object is skipped."""
        for number in dropped:
            if node := self.nodes.pop(number, None):
                node.release()
        for number, parent, key, node_class in links:
            try:
                thing = roots[key] if parent is None else self.nodes[parent].child(key)
            except (LookupError, AttributeError):
                continue
            if node_class in node_classes_for(thing):
                self._add(number, self.nodes.get(parent), key, thing, node_class)

    def forget(self, token: int) -> list[int]:
        dropped = self._set_reach(token, [])
        del self.nodes_by_root[token]
        return dropped

    def settings(self) -> dict[Any, Any]:
        """The global generators and the settings of the process, as deltas for a fresh interpreter."""
        return {node.number: node.delta() for node in (*self.every_call.values(), *self.periodic.values())}

    def release(self) -> None:
        for node in self.nodes.values():
            node.release()

    def _add(self, number: int, parent: Node | None, key: Any, thing: Any, node_class: type[Node]) -> Node | None:
        if not self._has_contents and issubclass(node_class, Polled):
            return None
        try:
            node = node_class(thing)
        except (TypeError, ValueError, RuntimeError):  # The object has a known type, but cannot be read.
            return None
        node.number = number
        if not node.writes_back:
            node.writes_back = parent is None or _belongs_to_user(thing, parent)
        step = f".{key}" if isinstance(parent, Attributes | tables.Slots) else f"[{key!r}]"
        self.paths[number] = (
            self.paths.get(parent.number, "") + step * isinstance(parent, tables.Table) if parent else ""
        )
        self.nodes[number] = node
        self._identities[number] = identity(thing, node_class)
        self._by_identity[self._identities[number]] = node
        return node

    def _set_reach(self, token: int, nodes: list[Node]) -> list[int]:
        before, self.nodes_by_root[token] = self.nodes_by_root.get(token, []), nodes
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


def _belongs_to_user(thing: Any, parent: Node) -> bool:
    """Changes to a library's objects stay in the sandbox, since their fields may describe native handles there."""
    kind = thing if isinstance(thing, type) else type(thing)
    if kind in (tables.Namespace, types.CellType) or is_user_class(kind):
        return True
    return parent.writes_back and kind.__module__ in ("builtins", "collections", "types", "argparse", "functools")
