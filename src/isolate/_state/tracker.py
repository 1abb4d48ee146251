"""The caller's half: finds the caller's changes before each call, and applies the sandbox's changes after it."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from isolate import _atfork
from isolate._native import probes
from isolate._state import change_log, handover, notices
from isolate._state.carrying import PROVEN
from isolate._state.contents import Contents
from isolate._state.graph import FULL_SHARES, Graph, NodeLink
from isolate._state.nodes import WHOLE, Node, is_scalar, same_size
from isolate._state.rngs import Rng
from isolate._state.schedule import LIKELY, NEW_EPOCH, ROUTINE, Budget, Schedule
from isolate._state.tables import ClassAttributes, Globals, Table
from isolate._state.walk import Opaque

#: An instruction for the sandbox's StateApplier: the name of its method, and the arguments.
Update = tuple[Any, ...]

_changed = probes.changed
_clock = time.monotonic


class View:
    """The nodes that one function of one dataset depends on."""

    def __init__(self, graph: Graph, tokens: tuple[int, ...], budget: Budget) -> None:
        self.token, self._budget = tokens[-1], budget
        layers = itertools.zip_longest(*(graph.nodes_by_root.get(token, ()) for token in tokens))
        self.nodes = list(dict.fromkeys(node for layer in layers for node in layer if node))
        self.parts = handover.parts_of(self.nodes)
        always = dict.fromkeys(graph.every_call.values())
        self._schedule = Schedule(tokens, budget, always, self.nodes, graph.periodic.values())
        self.frequent = self._schedule.frequent
        self.rngs = {id(node.subject): node for node in (*always, *self.nodes) if isinstance(node, Rng)}
        #: None until a call has shown whether it draws random numbers.
        self.uses_rngs: bool | None = None
        #: Whether the sandbox has been told of this view.
        self.is_sent = False
        self.last_call = 0.0
        #: The nodes whose changes, as found by the last `changed()`, may have been made before earlier calls.
        self.late: list[Node] = []
        self._seen_indices: set[Any] | None = (
            set() if self._schedule.has_tiers(beyond=graph.periodic.values()) else None
        )

    def restart(self) -> None:
        """For a new sandbox. Its first call that goes without a check must be noted again."""
        self.is_sent, self._schedule.due_at = False, 0.0

    def follow(self, before: View) -> None:
        if self._seen_indices is not None and before._seen_indices:
            self._seen_indices = before._seen_indices

    def needs_only_probes(self, args: tuple[Any, ...], now: float) -> bool:
        """Whether `changed()` would look at no more than the frequent probes."""
        if self._seen_indices and args and type(args[0]) is int and args[0] in self._seen_indices:
            return False
        return now < self._schedule.due_at and now - self.last_call <= self._schedule.short_pause

    def note_indices(self, indices: Sequence[Any]) -> bool:
        """Returns whether one has come before."""
        if (seen := self._seen_indices) is None:
            return False
        if repeats := not seen.isdisjoint(indices := [index for index in indices if type(index) is int]):
            seen.clear()
        if len(seen) < 16384:
            seen.update(indices)
        return repeats

    def changed(self, indices: Sequence[Any], is_new: bool) -> list[Node] | None:
        """The periodic checks may run ahead of their share of the time when an index repeats, which is a new epoch,
        after a pause between calls, and when another node has changed.
        """
        nodes: list[Node] | None = _changed(self.frequent)
        now, schedule = _clock(), self._schedule
        urgency = NEW_EPOCH if self.note_indices(indices) else ROUTINE
        if nodes and not all(isinstance(node, Rng) for node in nodes):
            urgency = urgency or LIKELY
            self.late = _maybe_late(nodes, self._budget)
        # Everything was compared as the sandbox started.
        if (urgency or now >= schedule.due_at or now - self.last_call > schedule.short_pause) and not is_new:
            periodic, late = schedule.check_periodic(urgency, now - self.last_call)
            if periodic:
                self.late += [node for node in late if node not in (nodes or ())]
                return (nodes or []) + periodic
        return nodes


class StateTracker:
    """Collects the updates for one sandbox. `pickle_deltas(deltas, known_objects)` pickles deltas that hold objects."""

    #: Counts the walks of all trackers, after each of which a dataset may have other parts.
    walks = 0

    def __init__(
        self,
        log: change_log.ChangeLog,
        find_root: Callable[[int], Any],
        pickle_deltas: Callable[[Any, dict[int, Any]], bytes],
    ) -> None:
        self.graph = Graph()
        self.views: dict[tuple[int, ...], View] = {}
        #: The updates that go to the sandbox with the next call.
        self.updates: list[Update] = []
        self._log = log
        self._budget = Budget(self.graph.is_in_worker)
        self._find_root = find_root
        self._pickle_deltas = pickle_deltas
        self._share = 1.0
        self._is_just_walked = False
        self._any_own_stream = False
        #: Whether the call in flight is of a function that has run before and has never drawn a random number.
        self.expects_no_draws = False
        self.may_owe_warnings = False
        #: Set at a fork. Any change that is more than a generator's state clears it.
        self.has_only_drawn = False
        self._paused_by: int | None = None
        self._thread = _thread_marks.setdefault(threading.get_ident(), set())

    def add(self, tokens: list[int]) -> None:
        self._share = min(1.0, FULL_SHARES / len(tokens))
        self._is_just_walked = not self.graph.nodes_by_root
        self._walk(tokens)

    def adopt(self, token: int, pack: Callable[[list[Node], dict[int, Any]], bytes]) -> None:
        """Has a fresh sandbox take in a root that it lacks. `pack(its new nodes, known_objects())` pickles the root."""
        if token not in self.graph.nodes_by_root:
            handover.settle((), self._log, token)
            place, earlier, known = len(self.updates), set(self.graph.nodes), self.known_objects()
            self.add([token])
            nodes = [node for node in self.graph.nodes_by_root[token] if node.number not in earlier]
            self.updates.insert(place, ("adopt", token, pack(nodes, known)))

    def last_call(self) -> float:
        return max((view.last_call for view in self.views.values()), default=0.0)

    def self_changing(self, token: int) -> set[str]:
        """The attributes of a dataset to which its calls have given numbers or strings."""
        return {
            key
            for node in self.graph.nodes_by_root.get(token, ())[:2]
            if node.subject is None
            for key in getattr(node, "written", ())
        }

    def forget(self, token: int) -> None:
        if token in self.graph.nodes_by_root:
            self.updates += [("update_graph", [], self.graph.forget(token)), ("forget", token)]
            self._drop_views({token})
            self.has_only_drawn = False
            self._budget.take_dropped()

    def known_objects(self) -> dict[int, tuple[bool, Any]]:
        """By id(), how to name each object that the sandbox has: whether it is a root, and its token or number."""
        graph = self.graph
        nodes = (node for node in graph.nodes.values() if node.subject is not None and type(node) is not Opaque)
        known = {id(node.subject): (False, node.number) for node in nodes}
        known.update(
            {id(root): (True, token) for token in graph.nodes_by_root if (root := self._find_root(token)) is not None}
        )
        return known

    def before_fork(self) -> None:
        """A fork inherits the present state, so every node remembers that state, and no update is left to send."""
        for node in self.graph.nodes.values():
            if isinstance(node, Rng):
                node.has_own_stream = False
        with change_log.lock:
            handover.settle(handover.parts_of(self.graph.nodes.values()) if change_log.pending else (), self._log)
            # A new graph's checksums, which are dear, were taken a moment ago.
            is_new = self._is_just_walked and not self._log.adopted
            changed = _changes_in(node for node in self.graph.nodes.values() if not is_new or node.cost < 1000)
            late = _names_of_changes(_maybe_late(changed, self._budget))
            self._log.drop_overwritten(changed)
            for node in changed:
                if isinstance(node, Contents):
                    node.remember()
                    self.has_only_drawn = False
                else:
                    self._note_change(node, node.delta())
            self._log.adopted.clear()
        self._is_just_walked = False
        self._budget.skipped.clear()
        self._walk({token for node in changed if node.holds_objects for token in node.roots})
        self.updates.clear()
        for view in self.views.values():
            view.restart()
        notices.warn(notices.LATE, late)

    def check_last_calls(self) -> None:
        """When the sandbox ends: warns of changes that its last calls did not check for, and may have missed."""
        skipped = {node for nodes in self._budget.skipped.values() for node in nodes if isinstance(node.number, int)}
        names = _names_of_changes(_maybe_late(_changes_in(skipped), self._budget))
        self._budget.skipped.clear()
        notices.warn(notices.LATE, names)

    def send_settings(self) -> None:
        """A fresh interpreter inherits neither the caller's settings nor the states of its global generators."""
        self.updates.append(("apply", self.graph.settings()))

    def send_changed_settings(self) -> None:
        """For a constructor or setup=, which run before the updates of their dataset's first call."""
        settings = (*self.graph.every_call.values(), *self.graph.periodic.values())
        with change_log.lock:
            nodes = _changes_in(node for node in settings if not isinstance(node, Rng))
            taken = self._take_deltas(nodes, _maybe_late(nodes, self._budget))
        if taken:
            self._send_deltas(*taken)

    def send_generators(self) -> None:
        """To a fork that was made earlier."""
        rngs = [node for node in self.graph.nodes.values() if isinstance(node, Rng)]
        self.updates.append(("apply", {node.number: node.delta() for node in rngs}))

    def begin(self, tokens: tuple[int, ...], indices: Sequence[Any], is_new: bool) -> View:
        """Adds the updates for a call, or for one with each of the indices. It must be followed by `end()`."""
        view = self.views.get(tokens) or self._new_view(tokens)
        # The generators are claimed before their states are read, or another thread's draw could land in between.
        contested = self._claim_rngs(view) if view.uses_rngs is not False or len(_threads) > 1 else ()
        log = self._log
        with change_log.lock:
            log.in_flight += (view.token,)
            if len(_threads) > 1:
                log.note_overlap()
            self.may_owe_warnings = bool(change_log.pending) and (change_log.pending != {log} or log.has_resets)
            if self.may_owe_warnings:
                handover.settle(view.parts, log)
            nodes = view.changed(indices, is_new)
            if log.adopted:
                nodes = self._with_adopted(nodes, view)
            taken = self._take_deltas(nodes, view.late) if nodes else None
        if nodes or self._any_own_stream:
            self._send_rngs(view, nodes or [], contested)
        if taken:
            self._send_deltas(*taken)
            # A new walk drops the view. The dataset may now reach nodes that were last checked for another dataset.
            while tokens not in self.views:
                before, view = view, self._new_view(tokens)
                view.follow(before)
                with change_log.lock:
                    handover.settle(view.parts, log)
                    nodes = self._with_adopted(_changes_in(set(view.nodes).difference(before.nodes)), view)
                    taken = self._take_deltas(nodes, view.late)
                self._send_rngs(view, nodes, self._claim_rngs(view))
                if taken:
                    self._send_deltas(*taken)
        if not view.is_sent:
            view.is_sent = True
            numbers = [node.number for node in (*view.rngs.values(), *view.nodes)]
            is_whole = self.graph.beyond_limit.keys().isdisjoint(tokens)
            self.updates.append(("set_view", tokens, list(dict.fromkeys(numbers)), is_whole))
            self._warn_of_unwatched(view, tokens)
        return view

    def begin_series(self, tokens: list[tuple[int, ...]], indices: list[Any]) -> dict[tuple[int, ...], View]:
        """As `begin`, for calls that follow each other. They may be of several datasets, if `is_only_thread()`."""
        if tokens.count(tokens[0]) == len(tokens):
            return {tokens[0]: self.begin(tokens[0], indices, False)}
        groups: dict[tuple[int, ...], list[Any]] = {}
        for one, index in zip(tokens, indices, strict=True):
            groups.setdefault(one, []).append(index)
        views: dict[tuple[int, ...], View] = {}
        owes_warnings = False
        # A change to one dataset may drop the view of another.
        while stale := [one for one in groups if one not in views or views[one] is not self.views.get(one)]:
            for one in stale:
                views[one] = self.begin(one, groups[one], False)
                owes_warnings |= self.may_owe_warnings
        self.may_owe_warnings = owes_warnings
        if drawing := [view for view in views.values() if view.uses_rngs is not False]:
            _claims[self] = {key: node for view in drawing for key, node in view.rngs.items()}
            self.expects_no_draws = False
        return views

    def guards_for(self, view: View) -> list[Any] | None:
        """Probes under which `begin()` does nothing but `view.changed()`. None if it must do more as things are."""
        empty = change_log.pending, self._log.adopted
        if view.uses_rngs is not False or self._any_own_stream or any(empty) or len(_threads) > 1:
            return None
        return [same_size(_threads, 1), *(same_size(one, 0) for one in empty)]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """While this thread makes the call in flight in another sandbox, which then draws the same numbers."""
        in_flight, self._log.in_flight, self._paused_by = self._log.in_flight, (), threading.get_ident()
        try:
            yield
        finally:
            self._log.in_flight, self._paused_by = in_flight, None

    def warn_of_resets(self, view: View) -> None:
        """After a call, by when a resumed stream has made its changes again."""
        handover.warn_of_resets(view.parts, self._log)

    def end(self, view: View | None, reports: dict[Any, Any] | None) -> None:
        try:
            if view:
                self.take_on(view, reports)
        finally:
            self._log.in_flight = ()
            _claims.pop(self, None)

    def take_on(self, view: View, reports: dict[Any, Any] | None) -> None:
        """What one call has changed."""
        if reports:
            self._apply_reports(view, reports)
        view.uses_rngs = view.uses_rngs or False
        view.last_call = _clock()

    def drop_superseded(self, reports: list[tuple[tuple[int, ...], dict[Any, Any]]]) -> None:
        """Of the states that a generator has gone through in a series, the caller needs only the last."""
        later = set()
        for tokens, report in reversed(reports):
            for number in [number for number in report if isinstance(self.graph.nodes.get(number), Rng)]:
                if (tokens, number) in later and Rng.is_only_state(report[number]):
                    del report[number]
                later.add((tokens, number))

    def _apply_reports(self, view: View, reports: dict[Any, Any]) -> None:
        changes = {}
        for number, report in reports.items():
            self._note_change(node := self.graph.nodes.get(number), report)
            if isinstance(node, Rng):
                node.apply_report(report)
                view.uses_rngs = True
            elif node:
                changes[node] = report
        if PROVEN in reports:
            self._log.record(changes, view.token, type(self._find_root(view.token)), reports[PROVEN])
            handover.check_caches(changes)

    def _note_change(self, node: Node | None, change: Any) -> Any:
        self.has_only_drawn &= isinstance(node, Rng) and Rng.is_only_state(change)
        return change

    def _new_view(self, tokens: tuple[int, ...]) -> View:
        view = self.views[tokens] = View(self.graph, tokens, self._budget)
        return view

    def _with_adopted(self, nodes: list[Node] | None, view: View) -> list[Node]:
        """What another sandbox has left to the dataset is sent at once, however seldom its node is checked."""
        adopted, self._log.adopted = self._log.adopted, set()
        more = _changes_in(node for node in self.graph.nodes.values() if not adopted.isdisjoint(node.parts()))
        view.late = [node for node in view.late if node not in more]
        return (nodes or []) + [node for node in more if not isinstance(node, Rng)]

    def _take_deltas(self, nodes: list[Node], late_nodes: list[Node]) -> tuple[Any, ...] | None:
        """The arguments for `_send_deltas`, which runs the user's code and so must not hold the logs' lock."""
        changed = dict.fromkeys(node for node in nodes if not isinstance(node, Rng))
        if not changed:
            return None
        self.has_only_drawn = False
        late = _names_of_changes(late_nodes)
        late_nodes.clear()
        spoiled = self._log.drop_overwritten(changed)
        plain, with_objects = {}, {}
        for node in changed:
            before = node.known if isinstance(node, Table) else {}
            if (delta := node.delta()) is None:
                continue
            if not node.holds_objects or (isinstance(node, Table) and _only_scalars_changed(before, node.known)):
                plain[node.number] = delta
            else:
                with_objects[node.number] = delta
        return plain, with_objects, late, spoiled

    def _warn_of_unwatched(self, view: View, tokens: tuple[int, ...]) -> None:
        if not self.graph.is_in_worker:  # Nothing changes a worker's dataset from outside.
            large = [
                one.path for one in view.nodes if isinstance(one, Contents) and one.may_change_unseen > one.is_watched
            ]
            deep = [path for token in tokens for path in self.graph.beyond_limit.get(token, ())]
            notices.warn(notices.UNWATCHED, {*large, *deep})

    def _send_deltas(self, plain: dict[Any, Any], with_objects: dict[Any, Any], late: Any, spoiled: Any) -> None:
        if plain:
            self.updates.append(("apply", plain))
        if with_objects:
            roots_to_walk = {token for number in with_objects for token in self.graph.nodes[number].roots}
            try:
                self.updates.append(("apply_pickled", self._pickle_deltas(with_objects, self.known_objects())))
            finally:
                self._compare_variables(self._walk(roots_to_walk))
            edited = [node for node in self._budget.take_dropped() if node.was_overwritten(WHOLE, None)]
            late |= {node.path for node in edited if not node.was_shuffled()}
        notices.warn(notices.LATE, late)
        notices.warn(notices.OVERWRITTEN, spoiled)

    def _walk(self, tokens: Iterable[int]) -> list[NodeLink]:
        tokens, found = set(tokens), []
        StateTracker.walks += 1
        for token in sorted(tokens):
            if (root := self._find_root(token)) is not None:
                links, dropped = self.graph.walk(token, root, self._share)
                self.updates.append(("update_graph", links, dropped))
                found += links
        self._drop_views(tokens)
        self._log.drop_unreachable(self.graph.addresses)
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
            others = [
                (other.expects_no_draws, held)
                for other, held in list(_claims.items())
                if other is not self and other._paused_by != threading.get_ident()
            ]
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
            self.updates.append(("apply", {node.number: self._note_change(node, node.delta()) for node in nodes}))


def is_only_thread() -> bool:
    """Whether no other thread has a sandbox."""
    return len(_threads) <= 1


def _changes_in(nodes: Iterable[Node]) -> list[Node]:
    return list(dict.fromkeys(_changed(tuple(probe for node in nodes for probe in node.probes + node.hints)) or ()))


def _maybe_late(changed: Iterable[Node], budget: Budget) -> list[Node]:
    """Even a change that a hint shows at once may have an older one behind it. Only a shuffle is taken to be alone."""
    skipped = [node for node in changed if budget.was_skipped(node) and not node.was_shuffled()]
    # A small tensor's hint counts all of torch's writes to it.
    return [node for node in skipped if not (node.cost < 1000 and _changed(tuple(node.hints)))]


def _names_of_changes(nodes: Iterable[Node]) -> set[str]:
    keys = {node: node.changed_keys() if isinstance(node, Table) else [WHOLE] for node in nodes if node.path}
    return {node.name_of(key) for node in keys for key in keys[node]}


def _only_scalars_changed(before: dict[Any, Any], now: dict[Any, Any]) -> bool:
    return before.keys() == now.keys() and all(
        value is now[key] or (is_scalar(key) and is_scalar(value) and is_scalar(now[key]))
        for key, value in before.items()
    )


#: The generators that each call in flight may draw from.
_claims: dict[StateTracker, dict[int, Rng]] = {}
_claims_lock = threading.Lock()
_salts = itertools.count()
#: The ids of the threads that have a tracker, which holds the mark. With only one thread, a call that expects no draws
#: need claim nothing. The plain dict is quicker to measure.
_thread_marks: weakref.WeakValueDictionary[int, set[None]] = weakref.WeakValueDictionary()
_threads: dict[int, Any] = _thread_marks.data  # type: ignore[attr-defined]


def _after_fork_in_child() -> None:
    global _claims_lock
    _claims_lock = threading.Lock()
    _claims.clear()
    _thread_marks.clear()


_atfork.register("tracker", after_in_child=_after_fork_in_child)
