"""The caller's half: finds the caller's changes before each call, and applies the sandbox's changes after it."""

from __future__ import annotations

import itertools
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

from isolate import _atfork
from isolate._native import probes
from isolate._state.graph import MAX_NODES, Graph, NodeLink
from isolate._state.nodes import Node, is_scalar
from isolate._state.rngs import Rng
from isolate._state.tables import ClassAttributes, Globals, Table

#: An instruction for the sandbox's StateApplier: the name of its method, and the arguments.
Update = tuple[Any, ...]

#: What may be spent on every call, in units of Node.cost. The nodes beyond this budget are checked periodically.
_COST_PER_CALL = 400
#: How many periodic checks may run in a row before they are held to their share of the time.
_MAX_CREDIT = 32
_MAX_NODES_OF_ALL_ROOTS = 10 * MAX_NODES
_changed = probes.changed
_clock = time.monotonic


class View:
    """The nodes that one function of one dataset depends on, and when to check them.

    The random generators and the nearest nodes are checked on every call, and the other nodes periodically.
    """

    def __init__(self, graph: Graph, tokens: tuple[int, ...]) -> None:
        frequent: list[Node] = list(graph.every_call.values())
        periodic: list[Node] = []
        spent = 0
        layers = itertools.zip_longest(*(graph.nodes_by_root.get(token, ()) for token in tokens))
        for node in dict.fromkeys(node for layer in layers for node in layer if node and node.probes):
            if isinstance(node, Rng) or spent + node.cost <= _COST_PER_CALL:
                spent += node.cost
                frequent.append(node)
            else:
                periodic.append(node)
        self.frequent = tuple(probe for node in frequent for probe in node.probes)
        self.periodic = tuple(probe for node in (*periodic, *graph.periodic.values()) for probe in node.probes)
        cheap = frequent + [node for node in periodic if node.cost <= _COST_PER_CALL]
        #: The nodes whose changes the sandbox reports.
        self.reporting_numbers = [node.number for node in cheap if node.writes_back and node.has_reports]
        self.rngs = {id(node.subject): node for node in frequent if isinstance(node, Rng)}
        #: None until a call has shown whether it draws random numbers.
        self.uses_rngs: bool | None = None
        #: Whether the sandbox has been told of this view.
        self.is_sent = False
        self.last_call = 0.0
        self._seen_indices: set[Any] | None = set() if periodic else None
        self._checked_at = 0.0
        self._check_seconds = 0.0
        self._credit = float(_MAX_CREDIT)
        self._due_at = 0.0

    def changed(self, index: Any) -> list[Node] | None:
        """The nodes that have changed. Periodic nodes are checked after a pause between calls, when an index repeats
        (a new epoch), when another node has changed, once a second, and whenever that takes under 1% of the time.
        """
        nodes: list[Node] | None = _changed(self.frequent)
        now = _clock()
        due = now >= self._due_at or now - self.last_call > 10 * self._check_seconds
        seen = self._seen_indices
        if seen is not None and type(index) is int:
            if index in seen:
                seen.clear()
                due = due or self._credit > -_MAX_CREDIT
            if len(seen) < 16384:
                seen.add(index)
        if due or (nodes and not all(isinstance(node, Rng) for node in nodes)):
            if periodic := _changed(self.periodic):
                nodes = (nodes or []) + periodic
            self._plan_next_check(began=now)
        return nodes

    def _plan_next_check(self, began: float) -> None:
        since, self._checked_at = began - self._checked_at, _clock()
        cost = min(self._checked_at - began, 2 * self._check_seconds or 1)  # The thread may have been preempted.
        self._check_seconds = cost
        self._credit = max(min(self._credit + since / (100 * cost + 1e-9), _MAX_CREDIT) - 1, -_MAX_CREDIT)
        self._due_at = self._checked_at + (0 if self._credit >= 1 else min(100 * cost, 1))


class StateTracker:
    """Collects the updates for one sandbox. `pickle_deltas(deltas, known_objects)` pickles deltas that hold objects."""

    def __init__(self, find_root: Callable[[int], Any], pickle_deltas: Callable[[Any, dict[int, Any]], bytes]) -> None:
        self.graph = Graph()
        self.views: dict[tuple[int, ...], View] = {}
        #: The updates that go to the sandbox with the next call.
        self.updates: list[Update] = []
        self._find_root = find_root
        self._pickle_deltas = pickle_deltas
        self._limit = MAX_NODES
        self._any_own_stream = False
        #: Whether the call in flight is of a function that has run before and has never drawn a random number.
        self.expects_no_draws = False
        _threads.add(threading.get_ident())

    def add(self, tokens: list[int]) -> None:
        self._limit = max(64, min(MAX_NODES, _MAX_NODES_OF_ALL_ROOTS // len(tokens)))
        self._walk(tokens)

    def adopt(self, token: int, pack: Callable[[list[Node], dict[int, Any]], bytes]) -> None:
        """Has a fresh sandbox take in a root that it lacks. `pack(its new nodes, known_objects())` pickles the root."""
        if token not in self.graph.nodes_by_root:
            place, earlier, known = len(self.updates), set(self.graph.nodes), self.known_objects()
            self.add([token])
            nodes = [node for node in self.graph.nodes_by_root[token] if node.number not in earlier]
            self.updates.insert(place, ("adopt", token, pack(nodes, known)))

    def last_call(self) -> float:
        return max((view.last_call for view in self.views.values()), default=0.0)

    def self_changing(self, token: int) -> set[str]:
        """The attributes of a dataset that its calls have changed, in themselves or further in."""
        names = set()
        for node in self.graph.nodes_by_root.get(token, ()):
            path, written = self.graph.paths[node.number], getattr(node, "written", ())
            if written or getattr(node, "was_used", False):
                names |= {re.split(r"[.\[]", path)[1]} if path else set(written)
        return names

    def forget(self, token: int) -> None:
        if token in self.graph.nodes_by_root:
            self.updates += [("update_graph", [], self.graph.forget(token)), ("forget", token)]
            self._drop_views({token})

    def known_objects(self) -> dict[int, tuple[bool, Any]]:
        """By id(), how to name each object that the sandbox has: whether it is a root, and its token or number."""
        graph = self.graph
        known = {id(node.subject): (False, number) for number, node in graph.nodes.items() if node.subject is not None}
        known.update(
            {id(root): (True, token) for token in graph.nodes_by_root if (root := self._find_root(token)) is not None}
        )
        return known

    def before_fork(self) -> None:
        """A fork inherits the present state, so every node remembers that state, and no update is left to send."""
        for node in self.graph.nodes.values():
            if isinstance(node, Rng):
                node.has_own_stream = False
        all_probes = tuple(probe for node in self.graph.nodes.values() for probe in node.probes)
        changed = _changed(all_probes) or []
        for node in changed:
            node.delta()
        self._walk({token for node in changed if node.holds_objects for token in node.roots})
        self.updates.clear()
        for view in self.views.values():
            view.is_sent = False

    def send_settings(self) -> None:
        """A fresh interpreter inherits neither the caller's settings nor the states of its global generators."""
        self.updates.append(("apply", self.graph.settings()))

    def begin(self, tokens: tuple[int, ...], index: Any, only_generators: bool) -> View:
        """Adds the updates for a call. It must be followed by `end()`."""
        view = self.views.get(tokens) or self._new_view(tokens)
        # The generators are claimed before their states are read, or another thread's draw could land in between.
        contested = self._claim_rngs(view) if view.uses_rngs is not False or len(_threads) > 1 else ()
        nodes = view.changed(index)
        if nodes or self._any_own_stream:
            self._send_rngs(view, nodes or [], contested)
        if nodes and not only_generators:
            self._send_deltas([node for node in nodes if not isinstance(node, Rng)])
            # A new walk drops the view. The dataset may now reach nodes that were last checked for another dataset.
            while tokens not in self.views:
                view = self._new_view(tokens)
                nodes = _changed(view.frequent + view.periodic) or []
                self._send_rngs(view, nodes, self._claim_rngs(view))
                self._send_deltas([node for node in nodes if not isinstance(node, Rng)])
        if not view.is_sent:
            view.is_sent = True
            self.updates.append(("set_view", tokens, view.reporting_numbers))
        return view

    def end(self, view: View | None, reports: dict[Any, Any] | None) -> None:
        try:
            if view:
                if reports:
                    for number, report in reports.items():
                        if node := self.graph.nodes.get(number):
                            node.apply_report(report)
                            view.uses_rngs = view.uses_rngs or isinstance(node, Rng)
                view.uses_rngs = view.uses_rngs or False
                view.last_call = _clock()
        finally:
            _claims.pop(self, None)

    def _new_view(self, tokens: tuple[int, ...]) -> View:
        view = self.views[tokens] = View(self.graph, tokens)
        return view

    def _send_deltas(self, nodes: list[Node]) -> None:
        plain, with_objects, roots_to_walk = {}, {}, set()
        for node in dict.fromkeys(nodes):
            before = node.known if isinstance(node, Table) else {}
            if (delta := node.delta()) is None:
                continue
            if not node.holds_objects or (isinstance(node, Table) and _only_scalars_changed(before, node.known)):
                plain[node.number] = delta
            else:
                with_objects[node.number] = delta
                roots_to_walk |= node.roots
        if plain:
            self.updates.append(("apply", plain))
        if with_objects:
            try:
                self.updates.append(("apply_pickled", self._pickle_deltas(with_objects, self.known_objects())))
            finally:
                self._compare_variables(self._walk(roots_to_walk))

    def _walk(self, tokens: Iterable[int]) -> list[NodeLink]:
        tokens, found = set(tokens), []
        for token in sorted(tokens):
            if (root := self._find_root(token)) is not None:
                links, dropped = self.graph.walk(token, root, self._limit)
                self.updates.append(("update_graph", links, dropped))
                found += links
        self._drop_views(tokens)
        return found

    def _compare_variables(self, links: list[NodeLink]) -> None:
        """A new transform arrives by pickle, but reads the sandbox's copy of its module's and class's variables. Those
        were not watched until now, so the sandbox compares them with the caller's, and is replaced if they differ.
        """
        summaries: dict[int, Any] = {}
        for number, parent, _, node_class in links:
            if node_class in (Globals, ClassAttributes) or parent in summaries:
                summaries[number] = self.graph.nodes[number].summary()
        if summaries := {number: summary for number, summary in summaries.items() if summary}:
            self.updates.append(("check_summaries", summaries))

    def _drop_views(self, tokens: set[int]) -> None:
        self.views = {key: view for key, view in self.views.items() if tokens.isdisjoint(key)}

    def _claim_rngs(self, view: View) -> Collection[Rng]:
        """Returns the generators that this call may not use, since calls that run at once must not draw equal numbers.

        One call keeps a generator's sequence, and the sandboxes of the others are seeded with streams of their own.
        A call that expects no draws never takes a generator from another call. Its claim must not cost a drawing
        thread the sequence either, so the claim counts only against sandboxes that have their own stream already.
        """
        self.expects_no_draws = view.uses_rngs is False
        _claims[self] = view.rngs
        if len(_claims) == 1 and not (self.expects_no_draws and self._any_own_stream):
            return ()
        with _claims_lock:
            others = [(other.expects_no_draws, held) for other, held in list(_claims.items()) if other is not self]
            taken = {
                key
                for key, node in view.rngs.items()
                if (self.expects_no_draws and node.has_own_stream)
                or any(
                    key in held and (self.expects_no_draws or node.has_own_stream or not no_draws)
                    for no_draws, held in others
                )
            }
            _claims[self] = {key: node for key, node in view.rngs.items() if key not in taken}
        contested = {node for key, node in view.rngs.items() if key in taken}
        if seeds := {node.number: node.seed_for(next(_salts)) for node in contested if not node.has_own_stream}:
            self.updates.append(("reseed", seeds))
        for node in contested:
            node.has_own_stream = self._any_own_stream = True
        return contested

    def _send_rngs(self, view: View, changed: list[Node], contested: Collection[Rng]) -> None:
        nodes = [
            node for node in view.rngs.values() if (node.has_own_stream or node in changed) and node not in contested
        ]
        if nodes:
            self.updates.append(("apply", {node.number: node.delta() for node in nodes}))


def _only_scalars_changed(before: dict[Any, Any], now: dict[Any, Any]) -> bool:
    return before.keys() == now.keys() and all(
        value is now[key] or (is_scalar(key) and is_scalar(value) and is_scalar(now[key]))
        for key, value in before.items()
    )


#: The generators that each call in flight may draw from.
_claims: dict[StateTracker, dict[int, Rng]] = {}
_claims_lock = threading.Lock()
_salts = itertools.count()
#: The ids of the threads that have had a sandbox. With only one, a call that expects no draws need claim nothing.
_threads: set[int] = set()


def _after_fork_in_child() -> None:
    global _claims_lock
    _claims_lock = threading.Lock()
    _claims.clear()
    _threads.clear()


_atfork.register("tracker", after_in_child=_after_fork_in_child)
