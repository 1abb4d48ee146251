"""When to check which nodes, so that watching a dataset of any size takes a small share of the time."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterable
from typing import Any

from isolate._native import probes
from isolate._state.contents import Contents
from isolate._state.nodes import Node
from isolate._state.rngs import Rng

#: What may be spent on every call, in units of Node.cost: on entries, and on checksums, which have hints besides.
_COST_PER_CALL = 2000, 500
_MAX_HINTS = 64
#: The other nodes form three tiers, the cheapest first, so that a huge one does not hold back the rest.
_TIER_LIMITS = (5000, 1 << 18, math.inf)
#: Each tier's share of the time.
_SHARE = 0.003
#: A tier that is quicker than this may save up its share for many checks in a row, and a slower one for one.
_QUICK_SECONDS = 0.001
_clock = time.monotonic

#: How far a check may run ahead of its share, in bursts.
ROUTINE, LIKELY, NEW_EPOCH = range(3)


class Budget:
    """The time that all schedules of one sandbox have spent."""

    def __init__(self, is_in_worker: bool) -> None:
        self.is_in_worker = is_in_worker
        #: For each tier: the moment by which its checks so far will have been no more than its share.
        self.paid_at = [-math.inf, -math.inf, _clock() if is_in_worker else -math.inf]
        #: By a schedule's name and a tier: the nodes that a call has gone without since their last check.
        self.skipped: dict[tuple[Any, int], frozenset[Node]] = {}

    def take_dropped(self) -> set[Node]:
        """The skipped containers that a walk has dropped, since others have taken their places."""
        dropped = {
            node for nodes in self.skipped.values() for node in nodes if isinstance(node, Contents) and not node.roots
        }
        self.skipped = {key: nodes - dropped for key, nodes in self.skipped.items()}
        return dropped  # type: ignore[return-value]

    def was_skipped(self, node: Node) -> bool:
        return any(node in nodes for nodes in self.skipped.values())


class _Tier:
    def __init__(self, level: int, nodes: list[Node], is_in_worker: bool) -> None:
        self.level = level
        self.nodes = frozenset(nodes)
        self.probes = tuple(probe for node in nodes for probe in node.probes)
        self.seconds = 1e-8 * sum(node.cost for node in nodes) + 1e-7
        #: The time by which it may run ahead of its share.
        self.burst = min(2500 * self.seconds, 0.01 if is_in_worker else 0.05)


class Schedule:
    """The generators, `always` and the first of `nodes` are checked on every call, and the rest when there is time."""

    def __init__(
        self, name: Any, budget: Budget, always: Collection[Node], nodes: Iterable[Node], seldom: Iterable[Node]
    ) -> None:
        frequent = list(always)
        rest, costs = [node for node in seldom if node not in always], [0, 0]
        for node in nodes:
            if node in always:
                continue
            kind = bool(node.hints)
            is_cheap = node.probes and costs[kind] + node.cost <= _COST_PER_CALL[kind]
            if is_cheap or isinstance(node, Rng):
                costs[kind] += node.cost
                frequent.append(node)
            else:
                rest.append(node)
        self.frequent = tuple(probe for node in frequent for probe in node.probes)
        self.frequent += tuple(hint for node in rest for hint in node.hints)[:_MAX_HINTS]
        # Only its hint shows that an empty set was cleared.
        self.frequent += tuple(hint for node in frequent if isinstance(node.subject, set) for hint in node.hints)
        tiers: list[list[Node]] = [[] for _ in _TIER_LIMITS]
        spent = 0
        for node in sorted((node for node in rest if node.probes), key=lambda node: node.cost):
            spent += node.cost
            tiers[next(level for level, limit in enumerate(_TIER_LIMITS) if spent <= limit)].append(node)
        self._tiers = [_Tier(level, nodes, budget.is_in_worker) for level, nodes in enumerate(tiers) if nodes]
        self._name, self._budget = name, budget
        #: Until then, and after a pause of up to `short_pause`, `check_periodic()` would do nothing as a ROUTINE.
        self.due_at = 0.0 if self._tiers else math.inf
        self.short_pause = math.inf
        #: Whether the last `check_periodic()` has left nothing out.
        self.is_current = not self._tiers

    def has_tiers(self, beyond: Collection[Node]) -> bool:
        return any(not tier.nodes.issubset(beyond) for tier in self._tiers)

    def check_periodic(self, urgency: float, pause: float = 0.0) -> tuple[list[Node], list[Node]]:
        """Returns the nodes that have changed, and those of them that earlier calls have not checked."""
        budget = self._budget
        changed: list[Node] = []
        late: list[Node] = []
        self.due_at = self.short_pause = math.inf
        self.is_current = True
        for tier in self._tiers:
            now, level, seconds = _clock(), tier.level, tier.seconds
            saved = seconds if seconds > _QUICK_SECONDS else max(seconds, tier.burst / 4)
            paid_at = max(budget.paid_at[level], now - saved / _SHARE)
            ahead = max(urgency, LIKELY if pause > 10 * seconds else ROUTINE)
            if budget.is_in_worker and level == 2 and ahead < math.inf:
                ahead = ROUTINE
            if (now - paid_at) * _SHARE + ahead * max(seconds, tier.burst) < 0.999 * seconds:
                budget.skipped[self._name, level] = tier.nodes
                self.due_at = min(self.due_at, paid_at + seconds / _SHARE)
                self.short_pause = min(self.short_pause, 10 * seconds)
                self.is_current = False
                continue
            found = probes.changed(tier.probes) or []
            tier.seconds = min(_clock() - now, 4 * seconds)  # The thread may have been preempted.
            if not found:  # Otherwise it is part of sending a change.
                budget.paid_at[level] = paid_at + tier.seconds / _SHARE
            changed += found
            late += filter(budget.was_skipped, found)
            budget.skipped.pop((self._name, level), None)
            self.due_at = 0.0
        return changed, late
