"""The nodes of the datasets and functions that one sandbox serves, which are the graph's roots.

The caller and the sandbox each have a Graph, and a part has the same number in both.
"""

from __future__ import annotations

import collections
import heapq
import itertools
import sys
import types
from collections.abc import Iterable
from typing import Any

from isolate import _torch_internals
from isolate._state import arrays, settings, tables, targets
from isolate._state.contents import MAX_COST, Contents
from isolate._state.nodes import Node, is_scalar
from isolate._state.origins import is_user_class, package_of
from isolate._state.walk import Function, Opaque, Tuple, Wrapper, identity, node_classes_for

#: How many parts of one dataset are watched.
MAX_NODES = 4096
#: What its checksums may cost. This is enough for an ImageFolder of ImageNet.
_MAX_COST_OF_ROOT = MAX_COST * 3 // 2
#: All of a graph's roots together get this many times those limits.
FULL_SHARES = 10
#: What a loader's worker may spend on checksums as it starts: about 3 ms.
_MAX_COST_IN_WORKER = 1 << 18

#: How the sandbox finds a new node: its number, its parent's number (None for a root), its key there, and its class.
NodeLink = tuple[int, Any, Any, type[Node]]


class Graph:
    """Without `contents` it reads no arrays, tables and large containers, and does not watch them."""

    def __init__(self, contents: bool = True) -> None:
        self.is_in_worker = _torch_internals.worker_info() is not None
        self._has_contents = contents
        #: The settings and global generators that are checked on every call, and the settings checked periodically.
        self.every_call = settings.checked_on_every_call()
        self.periodic = settings.checked_periodically()
        self.nodes: dict[Any, Node] = {**self.every_call, **self.periodic}
        for name, node in self.nodes.items():
            node.number, node.path = name, settings.NAMES.get(name, "")
        #: By a root's token: the nodes that it reaches, in the order of the walk.
        self.nodes_by_root: dict[int, list[Node]] = {}
        #: By the token of a root that has too many parts: the paths at which the walk has stopped.
        self.beyond_limit: dict[int, list[str]] = {}
        #: The id() of each object that has a node.
        self.addresses = collections.Counter(id(node.subject) for node in self.every_call.values() if node.subject)
        self._by_identity = {identity(node.subject, type(node)): node for node in self.every_call.values()}
        self._identities: dict[int, tuple[Any, ...]] = {}
        self._numbers = itertools.count()
        #: By a root's token: what its checksums cost.
        self._costs: dict[int | None, int] = {}

    def walk(self, token: int, root: Any, share: float = 1.0) -> tuple[list[NodeLink], list[int]]:
        """In the caller: finds a root's nodes anew. Returns links to the new nodes, and the dropped nodes' numbers.

        Each node splits its claim on the limits among its children, and the largest claim goes first. So one of a few
        attributes, such as a transform, comes before the parts of one of many records.
        """
        arrays.mapped_files.cache_clear()
        links: list[NodeLink] = []
        found: dict[Node, None] = {}
        order = itertools.count()
        queue: list[tuple[float, int, Node | None, Any, Any]] = [(1.0, next(order), None, token, root)]
        while queue and len(found) < max(256, MAX_NODES * share):
            splits, _, parent, key, thing = heapq.heappop(queue)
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
                    children = [child for child in node.children() if not is_scalar(child[1])]
                    for child in children:
                        heapq.heappush(queue, (splits * len(children), next(order), node, *child))
        self.beyond_limit.pop(token, None)
        if queue:
            self.beyond_limit[token] = list(itertools.islice(self._left_out(sorted(queue), found), 1))
        dropped = self._set_reach(token, list(found))
        self._measure(found, token)
        return links, dropped

    def add_and_drop(self, links: list[NodeLink], dropped: list[int], roots: dict[int, Any]) -> None:
        """In the sandbox: repeats what the caller's walk() did. A link that leads to no such object is skipped."""
        arrays.mapped_files.cache_clear()
        for number in dropped:
            if number in self.nodes:
                self._drop(self.nodes[number])
        added = []
        for number, parent, key, node_class in links:
            try:
                thing = roots[key] if parent is None else self.nodes[parent].child(key)
            except (LookupError, AttributeError):
                continue
            if node_class in node_classes_for(thing):
                added.append(self._add(number, self.nodes.get(parent), key, thing, node_class))
        self._measure(added, None)

    def forget(self, token: int) -> list[int]:
        dropped = self._set_reach(token, [])
        del self.nodes_by_root[token]
        self._costs.pop(token, None)
        return dropped

    def settings(self) -> dict[Any, Any]:
        """The global generators and the settings of the process, as deltas for a fresh interpreter."""
        return {node.number: node.delta() for node in (*self.every_call.values(), *self.periodic.values())}

    def release(self) -> None:
        for node in self.nodes.values():
            node.release()

    def _add(self, number: int, parent: Node | None, key: Any, thing: Any, node_class: type[Node]) -> Node | None:
        try:
            node = node_class(thing)
        except (TypeError, ValueError, RuntimeError):  # The object has a known type, but cannot be read.
            return None
        node.number, node.path = number, _path_of(thing, node, parent.path_to(key) if parent and parent.path else "")
        if not node.writes_back:
            node.writes_back = parent is None or _belongs_to_user(thing, parent)
        if parent and not node.writes_back and not isinstance(node, Wrapper | Function):
            node.library_path = parent.library_path or node.path
        self.nodes[number] = node
        self._identities[number] = identity(thing, node_class)
        self._by_identity[self._identities[number]] = node
        if node_class is not tables.Globals:
            self.addresses[id(thing)] += 1
        return node

    def _drop(self, node: Node) -> None:
        key = self._identities.pop(node.number)
        del self.nodes[node.number]
        self._by_identity.pop(key, None)
        self.addresses[key[0]] -= 1
        if self.addresses[key[0]] <= 0:
            del self.addresses[key[0]]
        node.release()

    def _set_reach(self, token: int, nodes: list[Node]) -> list[int]:
        before, self.nodes_by_root[token] = self.nodes_by_root.get(token, []), nodes
        for node in before:
            node.roots.discard(token)
        for node in nodes:
            node.roots.add(token)
        gone = [node for node in before if not node.roots]
        for node in gone:
            self._drop(node)
        return [node.number for node in gone]

    def _measure(self, nodes: Iterable[Node | None], token: int | None) -> None:
        """Grants checksums, to the smallest first. Each that proves too dear halves what the next may try."""
        limit = _MAX_COST_IN_WORKER if self.is_in_worker else _MAX_COST_OF_ROOT
        self._costs.pop(token, None)
        left = granted = max(limit >> 10, min(limit, FULL_SHARES * limit - sum(self._costs.values())))
        large = [node for node in nodes if isinstance(node, Contents) and self._has_contents]
        failures = 0
        for node in sorted(large, key=lambda node: node.cost):
            if not node.hints:
                was_tried = node.cost <= left
                node.watched_elsewhere = self.addresses
                node.measure(max(left, 0) >> failures)
                failures += was_tried and bool(node.hints) and not node.is_watched
            left -= node.cost * node.is_watched
        self._costs[token] = granted - left

    def _left_out(self, queue: list[Any], found: dict[Node, None]) -> Iterable[str]:
        for _, _, parent, key, thing in queue:
            for node_class in node_classes_for(thing):
                is_code = node_class in (Function, Opaque, tables.Globals, tables.ClassAttributes)
                if not is_code and self._by_identity.get(identity(thing, node_class)) not in found:
                    yield parent.path_to(key)


def _path_of(thing: Any, node: Node, from_parent: str) -> str:
    if isinstance(node, Function | tables.ClassAttributes):
        return str(thing.__name__)
    if isinstance(node, tables.Globals):
        return str(thing.variables.get("__name__")).replace("__mp_", "__")
    if isinstance(node, Wrapper | Tuple):
        return from_parent
    dataset = getattr(sys.modules.get("torch.utils.data"), "Dataset", ())
    is_dataset = id(thing) in targets.by_address or issubclass(type(thing), dataset)
    return type(thing).__name__ if is_dataset or not from_parent else from_parent


def _belongs_to_user(thing: Any, parent: Node) -> bool:
    """A library's objects show no changes in the caller, since their fields may describe native handles."""
    kind = thing if isinstance(thing, type) else type(thing)
    if kind in (tables.Namespace, types.CellType) or is_user_class(kind):
        return True
    return parent.writes_back and package_of(kind) in ("builtins", "collections", "types", "argparse", "functools")
