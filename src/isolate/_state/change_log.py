"""The caller's log of what one slot's sandbox has changed, and the rule for what any other process starts from.

A number that a sandbox sets, such as `shard` or `position`, may describe a buffer or a native reader that only that
sandbox has. The caller's dataset shows the number all the same. So before another sandbox, a fork or a copy takes the
dataset, its entries are *settled*: if every change was seen and can be copied, the dataset gets them all, and otherwise
it goes back to the caller's own values. Random generators are kept either way.
"""

from __future__ import annotations

import os
import pickle
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Container, Iterator
from typing import Any, NamedTuple

from isolate._state import notices
from isolate._state.attributes import Attributes
from isolate._state.carrying import CARRIED, GENERATOR, LOST, SHOWN, Change
from isolate._state.checksum import checksum
from isolate._state.hooks import AssignmentHook, CopyHook
from isolate._state.nodes import UNBOUND, WHOLE, Node, is_scalar
from isolate._state.origins import is_user_class
from isolate._state.tables import Dict, Table

#: A log whose sandbox has ended holds on to parts of its datasets, so only this many are kept.
_MAX_ENDED = 8
_MAX_DIGESTS = 4096
_DIGEST_OF_ONE = checksum(1, 1).digest

#: The id() of what holds an entry, and its key.
Place = tuple[int, Any]

#: Guards all logs, and the values that they show.
lock = threading.RLock()
_lock_made_by = os.getpid()
all_logs: weakref.WeakSet[ChangeLog] = weakref.WeakSet()
#: The logs that hold anything, oldest first. They outlast their slots.
kept: dict[ChangeLog, None] = {}
#: Those of them that have something to settle or to warn of.
pending: set[ChangeLog] = set()


class Entry:
    """One key that a sandbox has changed."""

    def __init__(self, node: Node, key: Any, token: int) -> None:
        self.node, self.key, self.token = node, key, token
        self.place, self.part = (id(node.live), key), node.part(key)
        #: All that have reported it. Each function has its own node for the globals that it names.
        self.nodes = {node}
        #: The caller's own value, and what its object holds now unless the caller has changed that.
        self.own = self.expected = _known(node, key)
        self.how, self.value, self.is_named, self.digest = LOST, None, False, None
        #: Its last `how` and `value`, if they were taken back for a resumed pass to make again.
        self.rewound: tuple[int, Any] | None = None

    @property
    def name(self) -> str:
        return self.node.library_path or self.node.name_of(self.key)

    @property
    def tokens(self) -> set[int]:
        return self.node.roots | {self.token}

    @property
    def was_overwritten(self) -> bool:
        return self.node.was_overwritten(self.key, self.expected)

    def show(self, value: Any) -> None:
        self.expected = value
        for node in self.nodes:
            node.show(self.key, value)  # type: ignore[attr-defined]

    def has_come_back_as(self, again: Entry | None) -> bool:
        if self.rewound is None or again is None:
            return False
        return self.rewound[0] != SHOWN or repr(again.value) == repr(self.rewound[1])


class _Cached(NamedTuple):
    """What a cache had under a key, before it was dropped."""

    digest: int
    token: int
    node: Node
    clear_count: bytes


class ChangeLog:
    def __init__(self) -> None:
        #: Whether the sandbox that made the entries is running.
        self.is_open = False
        #: The tokens of the datasets whose calls are under way.
        self.in_flight: tuple[int, ...] = ()
        #: The parts that have taken on a sandbox's changes, which this log's sandbox must be sent.
        self.adopted: set[Any] = set()
        self.entries: dict[Place, Entry] = {}
        #: By a dataset's token: its own and those of the datasets in it, as in a Subset, that are still alive.
        self.inner_tokens: dict[int, set[int]] = {}
        self.has_taken_back = False
        #: The tokens of the datasets that may have changed in unseen ways, or in calls that ran at once.
        self._unproven: set[int] = set()
        self._overlapped: set[int] = set()
        self._unsettled: set[Any] = set()
        #: What has been taken back: the entries that no warning has named yet, and those of caches.
        self._resets: dict[Place, Entry] = {}
        self._cached: dict[Place, _Cached] = {}
        all_logs.add(self)

    @property
    def has_resets(self) -> bool:
        return bool(self._resets)

    def has_seen_all(self, token: int) -> bool:
        """Whether the entries are all that has changed in that dataset."""
        return token not in self._unproven and token not in self._overlapped

    def note_overlap(self) -> None:
        for other in list(all_logs):
            if other is not self and (shared := set(self.in_flight).intersection(other.in_flight)):
                self._overlapped |= shared
                other._overlapped |= shared

    def record(self, changes: dict[Node, dict[Any, Change]], token: int, root: type | None, is_proven: bool) -> None:
        """`root` is the dataset's class, or None if the entries will be settled at once."""
        with lock:
            self._unproven.add(token)  # Another thread may fork half way through.
            kept[self] = None
            for node, by_key in changes.items():
                for key, change in by_key.items():
                    is_proven &= self._record(node, key, change, token, root)
            if is_proven:
                self._unproven.discard(token)
            self._update_registries()

    def settle(self, parts: Collection[Any], token: int | None = None) -> None:
        """Readies these parts, and the dataset with this token, for another process."""
        if token or not self._unsettled.isdisjoint(parts):
            entries = [entry for entry in list(self.entries.values()) if entry.part in self._unsettled]
            self._settle([entry for entry in entries if entry.part in parts or token in entry.tokens])

    def settle_all(self) -> None:
        """For a sandbox that has ended."""
        with lock:
            self.is_open, self.in_flight = False, ()
            self._settle(list(self.entries.values()))
            self._unproven.clear()
            self._overlapped.clear()

    def begin_pass(self) -> None:
        """The dataset takes on what it can, so that the caller's own values are those that a stream starts from."""
        with lock:
            for group, is_proven in self._groups(list(self.entries.values())):
                self._adopt(group, is_proven)

    def rewind(self) -> Callable[[], None]:
        """For a pass that is resumed, which makes its changes again. Returns a function that undoes this."""
        with lock:
            before = [
                (entry, (entry.how, entry.value, entry.is_named, entry.digest)) for entry in self.entries.values()
            ]
            for entry in list(self.entries.values()):
                if entry.key is WHOLE or not entry.was_overwritten:
                    entry.rewound = entry.how, entry.value
                    self._take_back(entry)
            self.entries.clear()
            self._settle([])

        def undo() -> None:
            with lock:
                for entry, change in before:
                    self._resets.pop(entry.place, None)
                    self._record(entry.node, entry.key, change, entry.token, None)
                    kept[self] = None
                self._update_registries()

        return undo

    def renew(self, token: int | None) -> None:
        """For `refresh()`, which promises empty caches and so earns no warning. None stands for every dataset."""
        with lock:
            entries = [entry for entry in list(self.entries.values()) if token in (None, *entry.tokens)]
            for entry in entries:
                entry.how = LOST if entry.how == CARRIED else entry.how
            self._settle(entries)
            for entry in entries:
                entry.is_named, entry.digest = False, None
            self._forget_taken_back(token)

    def forget(self, token: int) -> None:
        """The dataset is gone. Its entries go too, once no dataset in it is left."""
        renew_lock_after_fork()  # A fork frees the other threads' objects before its hooks have run.
        with lock:
            self.inner_tokens.setdefault(token, set())
            for outer, alive in list(self.inner_tokens.items()):
                alive.discard(token)
                if not alive and self.inner_tokens.pop(outer, None) is not None:
                    self._forget(outer)

    def _forget(self, token: int) -> None:
        """Other datasets may share some of its parts."""
        with lock:
            self._settle([entry for entry in list(self.entries.values()) if entry.token == token])
            self.entries = {place: one for place, one in list(self.entries.items()) if one.tokens != {token}}
            self._forget_taken_back(token)

    def drop_overwritten(self, nodes: Collection[Node]) -> set[str]:
        """Call it before the caller's changes to these nodes are sent. Returns the names of what that spoils."""
        for (address, key), cached in list(self._cached.items()):
            if cached.node in nodes and cached.node.was_overwritten(key, _known(cached.node, key)):
                del self._cached[address, key]
        spoiled = self._drop_overwritten([entry for entry in list(self.entries.values()) if entry.node in nodes])
        names = {entry.name for entry in spoiled if entry.is_named}
        for entry in spoiled:
            entry.is_named = False
        return names

    def drop_unreachable(self, watched: Container[int]) -> None:
        """After a walk. A container that has grown is still `watched`, by a node that knows nothing of its changes."""
        with lock:
            for entry in [entry for entry in list(self.entries.values()) if not entry.node.roots]:
                if id(entry.node.live) in watched:
                    entry.how = LOST
                else:
                    entry.is_named, entry.digest = False, None
                    self._take_back(self.entries.pop(entry.place))

    def note_assignment(self, place: Place, value: Any) -> None:
        self._resets.pop(place, None)
        if is_scalar(value):  # An object may be the very refill that is to be checked.
            self._cached.pop(place, None)
        if entry := self.entries.pop(place, None):
            entry.node.mark_assigned(place[1])  # type: ignore[attr-defined]

    def take_resets(self, parts: Collection[Any], token: int | None, user: ChangeLog | None) -> Iterator[str]:
        """The names of what has been taken back in these parts, for a warning from the `user` that now has them."""
        for place, entry in list(self._resets.items()):
            again = user.entries.get(place) if user else None
            if again is not entry and (entry.part in parts or token in entry.tokens):
                self._resets.pop(place, None)
                if not entry.has_come_back_as(again):
                    yield entry.name
        self._update_registries()

    def expect_refill(self, node: Node, key: Any, digest: int, token: int) -> None:
        if len(self._cached) < _MAX_DIGESTS:
            self._cached[id(node.live), key] = _Cached(digest, token, node, node.clear_count())
            kept[self] = None

    def had_cached_otherwise(self, node: Node, key: Any, digest: int) -> bool:
        had = self._cached.get((id(node.live), key))
        return had is not None and had.digest != digest and had.clear_count == node.clear_count()

    def _record(self, node: Node, key: Any, change: Change, token: int, root: type | None) -> bool:
        entry = known = self.entries.get((id(node.live), key))
        entry = entry or Entry(node, key, token)
        if isinstance(node, Table) and key is not WHOLE and entry.was_overwritten:
            return False  # Another thread has changed it during the call. That change wins, and goes to the sandbox.
        if root and (known is None or entry.how != change[0]):
            CopyHook.install(root)
            if isinstance(node, Attributes) and (node.subject_class is root or is_user_class(node.subject_class)):
                CopyHook.install(node.subject_class)
                AssignmentHook.install(node.subject_class)
        entry.how, entry.value, entry.is_named, entry.digest = change  # type: ignore[assignment]
        self.entries[entry.place] = entry
        entry.nodes.add(node)
        self._unsettled.add(entry.part)
        if entry.how == SHOWN:
            entry.show(entry.value)
        return True

    def _drop_overwritten(self, entries: list[Entry]) -> list[Entry]:
        """The caller's change to a key replaces the sandbox's. Returns the containers that both have edited."""
        spoiled = []
        for entry in [entry for entry in entries if entry.was_overwritten]:
            is_emptied = isinstance(entry.node.live, list | dict | set | deque) and not entry.node.live
            if entry.key is WHOLE and not is_emptied:
                entry.how = LOST
                spoiled.append(entry)
            else:
                self.entries.pop(entry.place, None)
        return spoiled

    def _groups(self, first: list[Entry]) -> Iterator[tuple[list[Entry], bool]]:
        """These entries with all that may depend on them, which are those of the same datasets, and whether nothing
        else has changed in those datasets.
        """
        rest = dict.fromkeys(list(self.entries.values()))
        for start in filter(rest.__contains__, first):
            group: list[Entry] = []
            tokens = start.tokens
            while more := [entry for entry in rest if not tokens.isdisjoint(entry.tokens)]:
                for entry in more:
                    del rest[entry]
                    tokens |= entry.tokens
                group += more
            self._drop_overwritten(group)
            is_proven = tokens.isdisjoint(self._unproven | self._overlapped)
            yield [entry for entry in group if entry.place in self.entries], is_proven

    def _settle(self, first: list[Entry]) -> None:
        for group, is_proven in self._groups(first):
            # Tallies that all stand at 1 would pass for a cache, and fill again with the same values.
            caches = {entry.node for entry in group if entry.digest not in (None, _DIGEST_OF_ONE)}
            for entry in self._adopt(group, is_proven):
                entry.is_named |= entry.digest is not None and isinstance(entry.node, Dict) and entry.node not in caches
                self._take_back(entry)
                if not self.is_open:
                    self.entries.pop(entry.place, None)
            self._unsettled -= {entry.part for entry in group}
        self._unsettled &= {entry.part for entry in list(self.entries.values())}
        self._update_registries()

    def _adopt(self, group: list[Entry], is_proven: bool) -> list[Entry]:
        """Makes all of them the caller's own, or else only the generators. Returns the rest."""
        is_complete = is_proven and all(entry.how != LOST for entry in group)
        values = {}
        for entry in group:
            if entry.how == GENERATOR or (entry.how == CARRIED and is_complete):
                try:
                    values[entry] = pickle.loads(entry.value)  # type: ignore[arg-type]
                except Exception:  # A fresh sandbox may have a class that the caller lacks.
                    is_complete = False
        adopted = group if is_complete else [entry for entry in values if entry.how == GENERATOR]
        for entry in adopted:
            if entry in values:
                entry.node.put(entry.key, values[entry])
                if entry.key is WHOLE and self.is_open:
                    entry.node.remember()
            self.entries.pop(entry.place, None)
        for log in list(all_logs) if adopted else ():
            log.adopted.update(entry.part for entry in adopted)
        return [entry for entry in group if entry.place in self.entries]

    def _take_back(self, entry: Entry) -> None:
        if entry.expected is not entry.own and not entry.was_overwritten:
            entry.show(entry.own)
        entry.how, entry.value = LOST, None
        self.has_taken_back = True
        if entry.is_named:
            self._resets[entry.place] = entry
        elif entry.digest is not None:
            self.expect_refill(entry.node, entry.key, entry.digest, entry.token)

    def _forget_taken_back(self, token: int | None) -> None:
        self._resets = {place: one for place, one in list(self._resets.items()) if token not in (None, one.token)}
        self._cached = {place: one for place, one in list(self._cached.items()) if token not in (None, one.token)}
        self._update_registries()

    def _update_registries(self) -> None:
        (pending.add if self._unsettled or self._resets else pending.discard)(self)
        if not (self.entries or self._resets or self._cached):
            kept.pop(self, None)


def renew_lock_after_fork() -> None:
    global lock, _lock_made_by
    if _lock_made_by != os.getpid():
        lock, _lock_made_by = threading.RLock(), os.getpid()


def forget_oldest() -> None:
    with lock:
        names: set[str] = set()
        for log in [log for log in list(kept) if not log.is_open][:-_MAX_ENDED]:
            log.settle_all()
            names.update(entry.name for entry in log._resets.values())
            log._forget_taken_back(None)
    notices.warn(notices.RESET, names)


def _known(node: Node, key: Any) -> Any:
    return node.known.get(key, UNBOUND) if isinstance(node, Table) else None
