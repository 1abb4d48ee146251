"""The sandbox's account of what its calls change, from which the caller's ChangeLog decides what a successor gets.

A report maps a node's number to its changes by key, or to a generator's state. Under PROVEN it says whether it can
vouch that nothing else has changed.
"""

from __future__ import annotations

import functools
import math
import pickle
import time
from collections.abc import Iterable
from typing import Any

from isolate._native import probes
from isolate._process import server
from isolate._state import origins
from isolate._state.attributes import Attributes
from isolate._state.carrying import (
    CARRIED,
    GENERATOR,
    LOST,
    PROVEN,
    SHOWN,
    Change,
    generator_in,
    is_plain_key,
    pickle_alone,
)
from isolate._state.checksum import checksum
from isolate._state.contents import MAX_COST, MAX_FOLLOWED, Contents
from isolate._state.graph import Graph
from isolate._state.nodes import POLL, UNBOUND, WHOLE, Node, is_scalar
from isolate._state.rng_adapters import state_of
from isolate._state.rngs import Rng
from isolate._state.schedule import LIKELY, ROUTINE, Budget, Schedule
from isolate._state.tables import Container, Dict, List, Table
from isolate._state.walk import Function, Opaque

#: What is carried is compared after every call, so each node may carry only this much, in units of Node.cost.
_MAX_CARRIED_COST = 4000
#: A larger entry of a cache gets no checksum. This is 4 MiB.
_MAX_DIGEST_COST = 1 << 15
_READS = {"read", "readline", "readinto", "next", "fromfile"}
_changed = probes.changed
_clock = time.monotonic


class _NewValue(Node):
    """The value that a call has put under a key, which only this sandbox has."""

    def __init__(self, owner: Node, key: Any, is_in_cache: bool) -> None:
        super().__init__(_NewValue)
        self.owner, self.key = owner, key
        #: A cache is expected to fill again with the same values. An entry that changes is no longer taken for one.
        self.is_in_cache = is_in_cache
        self.how = LOST
        self.digest: int | None = None
        #: By id(), the mutable objects in it.
        self.members: dict[int, Any] = {}


class _View:
    """The nodes of one function and dataset."""

    def __init__(self, nodes: list[Node], is_whole: bool) -> None:
        self.nodes = nodes
        self.schedule: Schedule | None = None
        functions = [node for node in nodes if isinstance(node, Function)]
        self.is_opaque = not is_whole or any(node.is_opaque for node in nodes)
        self.has_unwatched = any(isinstance(one, Contents) and one.may_change_unseen > one.is_watched for one in nodes)
        # An integer may then be a descriptor or an address, which the caller must not close or free.
        classes = [node.subject_class for node in nodes if isinstance(node, Attributes) and node.writes_back]
        self.may_own_handles = any(node.uses_descriptors for node in functions) or (
            self.is_opaque and any(hasattr(kind, name) for kind in classes for name in ("__del__", "close", "__exit__"))
        )
        reads = any(not _READS.isdisjoint(node.names.all) for node in functions)
        #: They are reported once, since their moves cannot be seen.
        self.cursors = [node for node in nodes if isinstance(node, Opaque) and origins.is_cursor(node.subject, reads)]
        #: Whether a report of changes has left some nodes unchecked, and they have not been checked since.
        self.is_in_doubt = False


class Reporter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._budget = Budget(graph.is_in_worker)
        self._views: dict[tuple[int, ...], _View] = {}
        self._started: set[Node] = set()
        self._settings = [node for node in graph.nodes.values() if type(node.number) is str and node.path]
        self._has_changed_settings = False
        self._made: dict[Node, dict[Any, _NewValue]] = {}
        #: Nodes that have changed: those that are now checked on every call, and those of which all is lost.
        self._active: set[Node] = set()
        self._given_up: set[Node] = set()

    def set_view(self, tokens: tuple[int, ...], numbers: list[Any], is_whole: bool) -> None:
        """Names the nodes whose changes are reported after each call of this function and dataset."""
        nodes = [self._graph.nodes[number] for number in numbers if number in self._graph.nodes]
        new = [node for node in (*self._settings, *nodes) if node not in self._started]
        self._started.update(new)
        left = MAX_COST
        for node in sorted(new, key=lambda node: node.cost):
            if not isinstance(node, Contents):
                node.start_reporting()
            elif not node.probes and node.hints and (left := left - node.cost) > 0:
                node.watch_late()
        self._views[tokens] = _View(nodes, is_whole and len(nodes) == len(numbers))

    def forget(self, token: int) -> None:
        self._views = {tokens: view for tokens, view in self._views.items() if token not in tokens}

    def overwritten(self, node: Node, is_dropped: bool = False) -> None:
        """The caller's change has been made to this node, or the node has left the graph."""
        if node in self._made:
            made = self._made[node].items()
            self._made[node] = {
                key: one
                for key, one in made
                if key is not WHOLE and isinstance(node, Table) and node.get(key) is one.subject
            }
            self._given_up.discard(node)
            self._plan_anew()
        if is_dropped:
            self._made.pop(node, None)
            self._started.discard(node)
            self._active.discard(node)

    def disown_changes(self) -> None:
        """What has changed since the last report is not reported, as each sandbox will do the same for itself."""
        for node in self._graph.nodes.values():
            if node in self._started or isinstance(node, Contents):
                node.remember()

    def report(self, tokens: tuple[int, ...], is_thorough: bool = False) -> dict[Any, Any] | None:
        if (view := self._views.get(tokens)) is None:
            return None
        schedule = view.schedule or self._plan(tokens, view)
        nodes = _changed(schedule.frequent)
        is_due = is_thorough or view.is_in_doubt or view.cursors or _clock() >= schedule.due_at
        if not (nodes or is_due):
            return None
        rngs = dict.fromkeys(node for node in nodes or () if isinstance(node, Rng))
        states = {node.number: state for node in rngs if (state := node.report()) is not None}
        changes: dict[Any, Any] = {node.number: {WHOLE: (LOST, None, True, None)} for node in view.cursors}
        view.cursors = []
        self._add_changes(changes, nodes or [], view)
        if not (changes or is_due):
            return states or None
        may_be_kept = bool(changes or view.is_in_doubt) and not (view.is_opaque or view.has_unwatched)
        is_last = may_be_kept and server.current is not None and server.current.needs_renewal()
        urgency = math.inf if is_last or is_thorough else LIKELY if may_be_kept else ROUTINE
        self._add_changes(changes, schedule.check_periodic(urgency)[0], view)
        if changes or (view.is_in_doubt and schedule.is_current):
            self._has_changed_settings |= bool(_changed(tuple(one for node in self._settings for one in node.probes)))
            could_prove = not (view.is_opaque or view.has_unwatched or self._has_changed_settings)
            changes[PROVEN] = could_prove and schedule.is_current
            view.is_in_doubt = could_prove and not schedule.is_current
        return {**states, **changes} or None

    def unchanged_while(self, tokens: tuple[int, ...]) -> tuple[tuple[Any, ...], float]:
        """Probes, and a time. Until then, and while none of them differs, there is nothing to report."""
        view = self._views.get(tokens)
        if view is None or view.schedule is None or view.is_in_doubt or view.cursors:
            return (), 0.0
        return view.schedule.frequent, view.schedule.due_at

    def _plan(self, tokens: tuple[int, ...], view: _View) -> Schedule:
        nodes = [node for node in view.nodes if node not in self._given_up]
        always = dict.fromkeys(node for node in nodes if node in self._active)
        seldom: list[Node] = []
        for owner in view.nodes:
            made = self._made.get(owner, {}).values()
            is_lost = any(one.how == LOST for one in made)
            always.update((one, None) for one in made if one.how == GENERATOR or (one.how == CARRIED and not is_lost))
            seldom += made
        view.schedule = Schedule(tokens, self._budget, always, nodes, seldom)
        return view.schedule

    def _plan_anew(self) -> None:
        for view in self._views.values():
            view.schedule = None

    def _add_changes(self, report: dict[Any, Any], nodes: Iterable[Node], view: _View) -> None:
        for node in dict.fromkeys(nodes):
            owner = node.owner if isinstance(node, _NewValue) else node
            if isinstance(node, Rng) or owner in self._given_up:
                continue
            try:
                if isinstance(node, _NewValue):
                    changes = {node.key: self._describe(node, node.subject, view)}
                else:
                    changes = self._changes_of(node, view)
            except Exception:  # An object may refuse to be looked at, as a dead weak proxy does. That fails no sample.
                changes = {WHOLE: (LOST, None, True, None)}
                self._given_up.add(owner)
                self._plan_anew()
            if changes:
                report.setdefault(owner.number, {}).update(changes)

    def _changes_of(self, node: Node, view: _View) -> dict[Any, Change]:
        changes: dict[Any, Change] = {}
        made = self._made.setdefault(node, {})
        unfollowed = []
        for key, (old, new) in node.changes().items():
            is_new = old is None or old is UNBOUND
            is_fill = is_new and (isinstance(node, Container | Contents) or not (is_scalar(new) and node.writes_back))
            if not is_plain_key(key):  # The caller could not tell which key is meant.
                unfollowed += [key] * (old is UNBOUND)
                is_pool = is_fill and not is_scalar(new) and not changes.get(WHOLE, (0, 0, False))[2]
                changes[WHOLE] = LOST, None, not is_pool, None
            elif key in made and not (made[key].how == SHOWN and not made[key].is_in_cache):
                if key is WHOLE or made[key].subject is not new:
                    changes[key] = self._describe(made[key], new, view)
            elif not is_fill and self._shows(node, key, old, new, view):
                changes[key] = SHOWN, new, True, None
            elif is_fill and key is not WHOLE and len(made) >= MAX_FOLLOWED and isinstance(node, Container | Contents):
                if self._shows(node, key, old, new, view):
                    changes[key] = SHOWN, new, False, None
                else:
                    unfollowed.append(key if old is UNBOUND else UNBOUND)
            else:
                made[key] = one = _NewValue(node, key, is_fill and key not in made)
                one.how = SHOWN if self._shows(node, key, old, new, view) else LOST
                changes[key] = self._describe(one, new, view)
        if unfollowed:
            made[WHOLE] = _NewValue(node, WHOLE, is_in_cache=True)
            changes.setdefault(WHOLE, (LOST, None, False, None))
            if isinstance(node, Dict):
                node.ignore_new_keys(unfollowed)
        is_lost = WHOLE in changes and changes[WHOLE][0] == LOST
        if is_lost and (isinstance(node, Contents) or (isinstance(node, List) and not unfollowed)):
            self._given_up.add(node)
            self._plan_anew()
        elif node not in self._active and any(change[0] != LOST for change in changes.values()):
            self._active.add(node)
            self._plan_anew()
        return changes

    @staticmethod
    def _shows(node: Node, key: Any, old: Any, new: Any, view: _View) -> bool:
        """Whether the caller's object is to show the new value."""
        if not (node.writes_back and is_scalar(new)) or isinstance(node, Contents):
            return False
        if isinstance(node, Container) and old is UNBOUND:
            return False
        if old is None or old is UNBOUND:
            return not (type(new) is int and view.may_own_handles)
        return is_scalar(old)

    def _describe(self, made: _NewValue, value: Any, view: _View) -> Change:
        owner, key = made.owner, made.key
        before, is_first = (made.how, bool(made.probes)), made.subject is _NewValue
        if made.how == GENERATOR and value is made.subject:  # It has only drawn.
            made.probes[0][3] = made.probes[0][1]()
            return GENERATOR, pickle.dumps(value), True, None
        made.subject, made.members = value, {}
        generator = generator_in(value)
        room = self._room_for(made, view)
        found = None
        if key is WHOLE:
            made.cost = owner.cost + len(getattr(owner, "known", ())) * 10
            is_small = made.cost <= room and not isinstance(owner, Dict) and not owner.is_opaque
            pickled = self._pickle(made, owner.copy) if is_small else None
            if len(made.members) > 1:  # The objects in it are not followed, and may be held elsewhere too.
                pickled, made.members = None, {}
        else:
            if generator is None and (made.is_in_cache or room):
                found = checksum(value, _MAX_DIGEST_COST if made.is_in_cache else room, self._graph.addresses)
            found = found if found and found.digest is not None and not found.is_opaque else None
            made.cost = found.cost + 10 if found else 100
            is_small = generator is not None or bool(found and made.cost <= room)
            pickled = self._pickle(made, lambda: value) if is_small else None
            if made.is_in_cache and value is not UNBOUND:
                digest = found and found.digest
                is_altered = None not in (digest, made.digest) and digest != made.digest
                # An attribute that cannot be compared may be a reader with a position. A dict of those is a pool.
                is_in_doubt = origins.is_cursor(value) if isinstance(owner, Container | Contents) else digest is None
                made.is_in_cache, made.digest = not (is_altered or is_in_doubt), digest
        if made.how == SHOWN and is_scalar(value):
            return SHOWN, value, not made.is_in_cache, made.digest
        made.how = LOST if pickled is None else CARRIED if generator is None else GENERATOR
        probe: Any = None
        if made.how == GENERATOR:
            probe = [POLL, functools.partial(state_of, generator), None, state_of(generator), made]
        elif found and not is_scalar(value) and (made.how == CARRIED or made.is_in_cache):
            probe = [POLL, functools.partial(checksum, value, found.cost, self._graph.addresses), None, found, made]
        if probe and made.probes:
            made.probes[0][:] = probe  # A Schedule holds this very list.
        else:
            made.probes = [probe] if probe else []
        if before != (made.how, bool(made.probes)) or is_first:
            self._plan_anew()
        # A library's private objects are its caches and handles.
        is_private = not owner.writes_back and str(key).startswith("_") and not is_scalar(value)
        is_named = not (made.is_in_cache or is_private) or generator is not None
        return made.how, pickled, is_named, made.digest if made.is_in_cache else None

    def _room_for(self, made: _NewValue, view: _View) -> int:
        """What this value may cost to be carried. Carrying is of no use if something else is lost."""
        owner = made.owner
        others = [one for one in self._made[owner].values() if one is not made]
        if view.is_opaque or view.has_unwatched or any(one.how == LOST for one in others):
            return 0
        if made.is_in_cache and isinstance(owner, Container | Contents) and len(owner.live) > MAX_FOLLOWED:
            return 0
        return max(0, _MAX_CARRIED_COST - sum(one.cost for one in others))

    def _pickle(self, made: _NewValue, read: Any) -> bytes | None:
        others = [one.members for made_in in self._made.values() for one in made_in.values() if one.members]
        try:
            pickled, made.members = pickle_alone(read(), [self._graph.addresses, *others])
        except Exception:
            return None
        return pickled
