"""The caller's half: notices what has changed before each call, and takes back what the sandbox changed."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

from isolate import _atfork
from isolate._native import probes
from isolate._state.graph import MAX_NODES, Graph, Step
from isolate._state.nodes import Node, is_scalar
from isolate._state.rngs import Rng
from isolate._state.tables import ClassAttributes, Globals, Table

#: An instruction for the sandbox's StateApplier: the name of its method, and the arguments.
Update = tuple[Any, ...]

#: What may be spent on every call, in units of Node.cost. Nodes beyond it are compared now and then.
_BUDGET = 400
_BURST = 32
_ALL_NODES = 10 * MAX_NODES
_changed = probes.changed
_clock = time.monotonic


class View:
    """The nodes that one function of one dataset depends on."""

    def __init__(self, graph: Graph, tokens: tuple[int, ...]) -> None:
        self.tokens = tokens
        near: list[Node] = list(graph.constant.values())
        far: list[Node] = []
        spent = 0
        layers = itertools.zip_longest(*(graph.reach.get(token, ()) for token in tokens))
        for node in dict.fromkeys(node for layer in layers for node in layer if node and node.probes):
            if isinstance(node, Rng) or spent + node.cost <= _BUDGET:
                spent += node.cost
                near.append(node)
            else:
                far.append(node)
        self.near = tuple(probe for node in near for probe in node.probes)
        self.far = tuple(probe for node in (*far, *graph.occasional.values()) for probe in node.probes)
        cheap = near + [node for node in far if node.cost <= _BUDGET]
        self.returning = [node.number for node in cheap if node.returns and node.reports]
        self.generators = {id(node.subject): node for node in near if isinstance(node, Rng)}
        #: None until a call has shown whether it draws random numbers.
        self.draws: bool | None = None
        self.is_known = False
        self.last_call = 0.0
        self._served: set[Any] | None = set() if far else None
        self._far_checked = 0.0
        self._far_seconds = 0.0
        self._credit = float(_BURST)
        self._due_at = 0.0

    def changed(self, index: Any) -> list[Node] | None:
        """Far nodes are compared after a pause, when a pass begins, when anything else has changed, once a second,
        and whenever that keeps within 1% of the time.
        """
        nodes: list[Node] | None = _changed(self.near)
        now = _clock()
        due = now >= self._due_at or now - self.last_call > 10 * self._far_seconds
        served = self._served
        if served is not None and type(index) is int:
            if index in served:
                served.clear()
                due = due or self._credit > -_BURST
            if len(served) < 16384:
                served.add(index)
        if due or (nodes and not all(isinstance(node, Rng) for node in nodes)):
            if far := _changed(self.far):
                nodes = (nodes or []) + far
            self._plan_next_check(began=now)
        return nodes

    def _plan_next_check(self, began: float) -> None:
        since, self._far_checked = began - self._far_checked, _clock()
        cost = min(self._far_checked - began, 2 * self._far_seconds or 1)  # The thread may have been preempted.
        self._far_seconds = cost
        self._credit = max(min(self._credit + since / (100 * cost + 1e-9), _BURST) - 1, -_BURST)
        self._due_at = self._far_checked + (0 if self._credit >= 1 else min(100 * cost, 1))


class StateTracker:
    """`find(token)` gives a root. `ship(deltas, known_objects)` pickles deltas that hold objects."""

    def __init__(self, find: Callable[[int], Any], ship: Callable[[Any, dict[int, Any]], bytes]) -> None:
        self.graph = Graph()
        self.views: dict[tuple[int, ...], View] = {}
        #: What the sandbox has yet to be told.
        self.updates: list[Update] = []
        self._find = find
        self._ship = ship
        self._limit = MAX_NODES
        self._diverged = False
        self._is_quiet = False
        _threads.add(threading.get_ident())

    def add(self, tokens: list[int]) -> None:
        self._limit = max(64, min(MAX_NODES, _ALL_NODES // len(tokens)))
        self._walk(tokens)

    def forget(self, token: int) -> None:
        if token in self.graph.reach:
            self.updates += [("follow", [], self.graph.forget(token)), ("forget", token)]
            self._drop_views({token})

    def known_objects(self) -> dict[int, tuple[bool, Any]]:
        """By id(), how to name each object that the sandbox has: whether it is a root, and its token or number."""
        graph = self.graph
        known = {id(node.subject): (False, number) for number, node in graph.nodes.items() if node.subject is not None}
        known.update({id(root): (True, token) for token in graph.reach if (root := self._find(token)) is not None})
        return known

    def before_fork(self) -> None:
        """The child will have everything as it is now."""
        for node in self.graph.nodes.values():
            if isinstance(node, Rng):
                node.diverged = False
        every = tuple(probe for node in self.graph.nodes.values() for probe in node.probes)
        changed = _changed(every) or []
        for node in changed:
            node.delta()
        self._walk({token for node in changed if node.holds_objects for token in node.roots})
        self.updates.clear()
        for view in self.views.values():
            view.is_known = False

    def send_settings(self) -> None:
        """For a fresh sandbox, which has none of them."""
        nodes = [*self.graph.constant.values(), *self.graph.occasional.values()]
        self.updates.append(("apply", {node.number: node.delta() for node in nodes}))

    def begin(self, tokens: tuple[int, ...], index: Any, only_generators: bool) -> View:
        """Adds the updates for a call. It must be followed by `end()`."""
        view = self.views.get(tokens) or self._view(tokens)
        # The generators are claimed before they are looked at, or another thread's draw could land in between.
        contested = self._claim(view) if view.draws is not False or len(_threads) > 1 else ()
        nodes = view.changed(index)
        if nodes or self._diverged:
            self._send_generators(view, nodes or [], contested)
        if nodes and not only_generators:
            self._send([node for node in nodes if not isinstance(node, Rng)])
            while tokens not in self.views:  # It may now reach parts that were last compared for another dataset.
                view = self._view(tokens)
                nodes = _changed(view.near + view.far) or []
                self._send_generators(view, nodes, self._claim(view))
                self._send([node for node in nodes if not isinstance(node, Rng)])
        if not view.is_known:
            view.is_known = True
            self.updates.append(("view", tokens, view.returning))
        return view

    def end(self, view: View | None, reports: dict[Any, Any] | None) -> None:
        try:
            if view:
                if reports:
                    for number, report in reports.items():
                        if node := self.graph.nodes.get(number):
                            node.take(report)
                            view.draws = view.draws or isinstance(node, Rng)
                view.draws = view.draws or False
                view.last_call = _clock()
        finally:
            _drawing.pop(self, None)

    def _view(self, tokens: tuple[int, ...]) -> View:
        view = self.views[tokens] = View(self.graph, tokens)
        return view

    def _send(self, nodes: list[Node]) -> None:
        plain, shipped, regrown = {}, {}, set()
        for node in dict.fromkeys(nodes):
            before = node.known if isinstance(node, Table) else {}
            if (delta := node.delta()) is None:
                continue
            if not node.holds_objects or (isinstance(node, Table) and _only_scalars_changed(before, node.known)):
                plain[node.number] = delta
            else:
                shipped[node.number] = delta
                regrown |= node.roots
        if plain:
            self.updates.append(("apply", plain))
        if shipped:
            try:
                self.updates.append(("apply_shipped", self._ship(shipped, self.known_objects())))
            finally:
                self._compare_variables(self._walk(regrown))

    def _walk(self, tokens: Iterable[int]) -> list[Step]:
        tokens, found = set(tokens), []
        for token in sorted(tokens):
            if (root := self._find(token)) is not None:
                steps, dropped = self.graph.walk(token, root, self._limit)
                self.updates.append(("follow", steps, dropped))
                found += steps
        self._drop_views(tokens)
        return found

    def _compare_variables(self, steps: list[Step]) -> None:
        """A new transform arrives by pickle, but finds its module and class as the sandbox has them. Nobody has watched
        those so far, so if they differ it takes a new sandbox.
        """
        outlines: dict[int, Any] = {}
        for number, parent, _, facet in steps:
            if facet in (Globals, ClassAttributes) or parent in outlines:
                outlines[number] = self.graph.nodes[number].outline()
        if outlines := {number: outline for number, outline in outlines.items() if outline}:
            self.updates.append(("compare", outlines))

    def _drop_views(self, tokens: set[int]) -> None:
        self.views = {key: view for key, view in self.views.items() if tokens.isdisjoint(key)}

    def _claim(self, view: View) -> Collection[Rng]:
        """Calls that run at once must not start from one state. One keeps the generator; the others get new streams.

        A quiet call, of a function that has not drawn yet, gives way to all. It must not cost a thread that draws its
        own sequence, so only those that have lost theirs already give way to it.
        """
        self._is_quiet = view.draws is False
        _drawing[self] = view.generators
        if len(_drawing) == 1 and not (self._is_quiet and self._diverged):
            return ()
        with _turn:
            others = [(other._is_quiet, held) for other, held in list(_drawing.items()) if other is not self]
            taken = {
                key
                for key, node in view.generators.items()
                if (self._is_quiet and node.diverged)
                or any(key in held and (self._is_quiet or node.diverged or not quiet) for quiet, held in others)
            }
            _drawing[self] = {key: node for key, node in view.generators.items() if key not in taken}
        contested = {node for key, node in view.generators.items() if key in taken}
        if seeds := {node.number: node.seed_for(next(_salts)) for node in contested if not node.diverged}:
            self.updates.append(("reseed", seeds))
        for node in contested:
            node.diverged = self._diverged = True
        return contested

    def _send_generators(self, view: View, moved: list[Node], contested: Collection[Rng]) -> None:
        nodes = [
            node for node in view.generators.values() if (node.diverged or node in moved) and node not in contested
        ]
        if nodes:
            self.updates.append(("apply", {node.number: node.delta() for node in nodes}))


def _only_scalars_changed(before: dict[Any, Any], now: dict[Any, Any]) -> bool:
    return before.keys() == now.keys() and all(
        value is now[key] or (is_scalar(key) and is_scalar(value) and is_scalar(now[key]))
        for key, value in before.items()
    )


#: The generators that each call in flight may draw from.
_drawing: dict[StateTracker, dict[int, Rng]] = {}
_turn = threading.Lock()
_salts = itertools.count()
#: Those that have had a sandbox.
_threads: set[int] = set()


def _after_fork_in_child() -> None:
    global _turn
    _turn = threading.Lock()
    _drawing.clear()
    _threads.clear()


_atfork.register("tracker", after_in_child=_after_fork_in_child)
