"""The caller's record of what each sandbox has changed, and the rule for what any other process starts from.

A number that a sandbox sets, such as `shard` or `position`, may describe a buffer or a native reader that only that
sandbox has. The caller's dataset shows the number all the same. So before another sandbox, a fork or a copy takes the
dataset, its entries are *settled*: if every change was seen and can be copied, the dataset gets them all, and otherwise
it goes back to the caller's own values. Random generators are kept either way.
"""

from __future__ import annotations

import contextlib
import pickle
import threading
import weakref
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from isolate import _atfork
from isolate._state import notices, targets
from isolate._state.attributes import AssignmentHook, Attributes, CopyHook
from isolate._state.carrying import CARRIED, GENERATOR, LOST, SHOWN, Change
from isolate._state.checksum import checksum
from isolate._state.nodes import UNBOUND, WHOLE, Node, is_scalar
from isolate._state.tables import Dict, Table

#: Books whose sandbox has ended hold on to parts of their datasets, so only this many are kept.
_MAX_ENDED = 8
_MAX_MARKS = 4096
_MARK_OF_ONE = checksum(1, 1).digest

#: The id() of what holds an entry, and its key.
Place = tuple[int, Any]


def _known(node: Node, key: Any) -> Any:
    return node.known.get(key, UNBOUND) if isinstance(node, Table) else None


class Entry:
    """One key that a sandbox has changed."""

    def __init__(self, node: Node, key: Any, token: int) -> None:
        self.node, self.key, self.token = node, key, token
        #: All that have reported it. Each function has its own node for the globals that it names.
        self.nodes = {node}
        self.part = node.part(key)
        #: The caller's own value, and what its object holds now unless the caller has changed that.
        self.own = self.expected = _known(node, key)
        self.change: Change = LOST, None, False, None
        #: Its last change, if that was taken back for a resumed pass to make again.
        self.rewound: Change | None = None

    @property
    def name(self) -> str:
        return self.node.name_of(self.key)

    @property
    def tokens(self) -> set[int]:
        return self.node.roots | {self.token}

    @property
    def was_overwritten(self) -> bool:
        return self.node.was_overwritten(self.key, self.expected)

    def has_come_back(self, book: Book | None) -> bool:
        if self.rewound is None or book is None:
            return False
        again = book.entries.get((id(self.node.live), self.key))
        return again is not None and (self.rewound[0] != SHOWN or repr(again.change[1]) == repr(self.rewound[1]))

    def show(self, value: Any) -> None:
        self.expected = value
        for node in self.nodes:
            node.show(self.key, value)  # type: ignore[attr-defined]


class _Mark(NamedTuple):
    """The checksum of what a cache had under a key."""

    digest: int
    token: int
    node: Node
    clear_count: bytes


class Book:
    """Of one slot, whose sandboxes follow each other."""

    def __init__(self) -> None:
        #: Whether its sandbox is running.
        self.is_open = False
        #: The token of the dataset whose call is under way.
        self.in_flight: int | None = None
        #: The parts that have taken on another sandbox's changes, which this sandbox must be sent.
        self.adopted: set[Any] = set()
        self.entries: dict[Place, Entry] = {}
        #: The tokens of the datasets that may have changed in unseen ways, or in calls that ran at once.
        self._unproven: set[int] = set()
        self._overlapped: set[int] = set()
        self._unsettled: set[Any] = set()
        self.has_taken_back = False
        #: Entries that have been taken back: those that no warning has named yet, and those of caches.
        self._unnamed: dict[Place, Entry] = {}
        self._marked: dict[Place, _Mark] = {}
        _all.add(self)

    def settle_all(self) -> None:
        """Call it before each new sandbox starts."""
        with lock:
            self._settle(list(self.entries.values()))
            self._unproven.clear()
            self._overlapped.clear()
            oldest = [book for book in _kept if not book.is_open and book is not self][:-_MAX_ENDED]
            for book in oldest:
                book._settle(list(book.entries.values()))
                _kept.pop(book, None)
                pending.discard(book)
        notices.warn(notices.RESET, {entry.name for book in oldest for entry in book._unnamed.values()})

    def close(self) -> None:
        """The dataset goes on showing what the sandbox has set, until something else needs it."""
        self.is_open = False

    def may_be_behind(self) -> bool:
        """Given that only one book is pending: whether a call of this sandbox must attend to it."""
        return self not in pending or bool(self._unnamed)

    def note_overlap(self) -> None:
        for other in list(_all):
            if other is not self and other.in_flight == self.in_flight is not None:
                self._overlapped.add(self.in_flight)
                other._overlapped.add(self.in_flight)

    def record(self, changes: dict[Node, dict[Any, Change]], token: int, root: type | None, is_proven: bool) -> None:
        """`root` is the dataset's class, or None if the entries will be settled at once."""
        with lock:
            self._unproven.add(token)  # Another thread may fork half way through.
            for node, by_key in changes.items():
                for key, change in by_key.items():
                    is_proven &= self._record(node, key, change, token, root)
            if is_proven:
                self._unproven.discard(token)
            if self._unsettled:
                pending.add(self)
                _kept[self] = None
        check_caches(changes)

    def expect_refill(self, node: Node, key: Any, digest: int, token: int) -> None:
        if len(self._marked) < _MAX_MARKS:
            self._marked[id(node.live), key] = _Mark(digest, token, node, node.clear_count())
            _kept[self] = None

    def drop_overwritten(self, nodes: Collection[Node]) -> list[str]:
        """Call it before the caller's changes to these nodes are sent. Returns the names of what that spoils."""
        for place, mark in list(self._marked.items()):
            if mark.node in nodes and mark.node.was_overwritten(place[1], _known(mark.node, place[1])):
                del self._marked[place]
        return self._drop_overwritten([entry for entry in self.entries.values() if entry.node in nodes])

    def drop_unreachable(self) -> None:
        with lock:
            for place, entry in list(self.entries.items()):
                if not entry.node.roots:
                    self._take_back(self.entries.pop(place), is_quiet=True)

    def settle(self, parts: Collection[Any], token: int | None = None) -> None:
        if token or not self._unsettled.isdisjoint(parts):
            entries = [entry for entry in self.entries.values() if entry.part in self._unsettled]
            self._settle([entry for entry in entries if entry.part in parts or token in entry.tokens])

    def begin_pass(self) -> None:
        """The dataset takes on what it can, so that the caller's own values are those that the pass starts from."""
        with lock:
            self._settle(list(self.entries.values()), takes_back=False)

    def rewind(self) -> None:
        """For a pass that is resumed, which makes its changes again."""
        with lock:
            for entry in list(self.entries.values()):
                if entry.key is WHOLE or not entry.was_overwritten:
                    entry.rewound = entry.change
                    self._take_back(entry, is_quiet=False)
            self.entries.clear()
            self._settle([])

    def renew(self, token: int | None) -> None:
        """For `refresh()`, which promises new sandboxes and so empty caches. None stands for every dataset."""
        with lock:
            self._settle([one for one in self.entries.values() if token in (None, *one.tokens)], is_refresh=True)
            self._forget_taken_back(token)

    def forget(self, token: int) -> None:
        """The dataset is gone, though others may share its parts."""
        with lock:
            self._settle([entry for entry in list(self.entries.values()) if entry.token == token])
            self.entries = {place: one for place, one in self.entries.items() if one.tokens != {token}}
            self._forget_taken_back(token)

    def _record(self, node: Node, key: Any, change: Change, token: int, root: type | None) -> bool:
        place = id(node.live), key
        entry = self.entries.get(place) or Entry(node, key, token)
        if isinstance(node, Table) and key is not WHOLE and entry.was_overwritten:
            return False  # Another thread has changed it during the call. That change wins, and goes to the sandbox.
        if root and (place not in self.entries or entry.change[0] != change[0]):
            CopyHook.install(root)
            if isinstance(node, Attributes):
                CopyHook.install(node.subject_class)
                AssignmentHook.install(node.subject_class)
        self.entries[place], entry.change = entry, change
        entry.nodes.add(node)
        self._unsettled.add(entry.part)
        if change[0] == SHOWN:
            entry.show(change[1])
        return True

    def _drop_overwritten(self, entries: list[Entry]) -> list[str]:
        spoiled = []
        for entry in entries:
            if not entry.was_overwritten:
                continue
            is_emptied = hasattr(entry.node.live, "clear") and not len(entry.node.live)
            if entry.key is WHOLE and not is_emptied:
                spoiled += [entry.name] * entry.change[2]
                entry.change = LOST, None, False, None
            else:
                self.entries.pop((id(entry.node.live), entry.key), None)
        return spoiled

    def _settle(self, first: list[Entry], is_refresh: bool = False, takes_back: bool = True) -> None:
        """Settles these entries, and all that may depend on them: those of the same datasets."""
        rest = dict.fromkeys(self.entries.values())
        for start in first:
            tokens = start.tokens
            group: list[Entry] = []
            while start in rest or (group and any(not tokens.isdisjoint(entry.tokens) for entry in rest)):
                for entry in [entry for entry in rest if not tokens.isdisjoint(entry.tokens)]:
                    del rest[entry]
                    group.append(entry)
                    tokens |= entry.tokens
            if group:
                self._settle_together(
                    group, tokens.isdisjoint(self._unproven | self._overlapped), is_refresh, takes_back
                )
        self._unsettled &= {entry.part for entry in (rest if takes_back else self.entries.values())}
        if not (self._unsettled or self._unnamed):
            pending.discard(self)

    def _settle_together(self, group: list[Entry], is_proven: bool, is_refresh: bool, takes_back: bool) -> None:
        # Tallies that all stand at 1 would pass for a cache, and fill again with the same values.
        tallies = {entry.node for entry in group if isinstance(entry.node, Dict)}
        tallies -= {entry.node for entry in group if entry.change[3] not in (None, _MARK_OF_ONE)}
        named = {one: one.change[2] or (one.change[3] == _MARK_OF_ONE and one.node in tallies) for one in group}
        self._drop_overwritten(group)
        group = [entry for entry in group if self.entries.get((id(entry.node.live), entry.key)) is entry]
        ways = {entry.change[0] for entry in group}
        is_complete = is_proven and LOST not in ways and not (is_refresh and CARRIED in ways)
        values = {}
        for entry in group:
            if entry.change[0] == GENERATOR or (entry.change[0] == CARRIED and is_complete):
                try:
                    values[entry] = pickle.loads(entry.change[1])
                except Exception:  # A fresh sandbox may have a class that the caller lacks.
                    is_complete = False
        for entry in group:
            is_adopted = is_complete or (entry in values and entry.change[0] == GENERATOR)
            if not (is_adopted or takes_back):
                continue
            if not is_adopted:
                entry.change = (*entry.change[:2], named[entry], entry.change[3])
                self._take_back(entry, is_quiet=is_refresh)
            else:
                if entry in values:
                    entry.node.put(entry.key, values[entry])
                    if entry.key is WHOLE and self.is_open:
                        entry.node.remember()
                for book in list(_all):
                    book.adopted.add(entry.part)
            if is_adopted or not self.is_open:
                self.entries.pop((id(entry.node.live), entry.key), None)

    def _take_back(self, entry: Entry, is_quiet: bool) -> None:
        if entry.expected is not entry.own and not entry.was_overwritten:
            entry.show(entry.own)
        _, _, is_named, mark = entry.change
        entry.change = LOST, None, is_named and not is_quiet, mark
        self.has_taken_back = True
        if not is_quiet and is_named:
            self._unnamed[id(entry.node.live), entry.key] = entry
            pending.add(self)
        elif not is_quiet and mark is not None:
            self.expect_refill(entry.node, entry.key, mark, entry.token)

    def _forget_taken_back(self, token: int | None) -> None:
        tables: list[dict[Place, Any]] = [self._unnamed, self._marked]
        for entries in tables:
            for place, entry in list(entries.items()):
                if token is None or entry.token == token:
                    entries.pop(place, None)
        if not (self.entries or self._unnamed or self._marked):
            pending.discard(self)
            _kept.pop(self, None)


lock = threading.RLock()
#: The books that have something to settle or to name.
pending: set[Book] = set()
#: Those that have entries of any kind, oldest first. They outlast their slots.
_kept: dict[Book, None] = {}
_all: weakref.WeakSet[Book] = weakref.WeakSet()
#: The paths of the containers that samples fill as caches.
caches: set[str] = set()


def settle(parts: Collection[Any], user: Book | None = None, token: int | None = None) -> None:
    """Readies these parts, and the dataset with this token, for another sandbox than the one that has changed them."""
    with lock:
        for book in list(pending):
            if not (book is user and book.is_open):
                book.settle(parts, token)


def take_resets(parts: Collection[Any], user: Book | None = None, token: int | None = None) -> set[str]:
    """The names of what has been taken back in these parts, for a warning from whoever now uses them."""
    names = set()
    with lock:
        for book in list(pending):
            for place, entry in list(book._unnamed.items()):
                is_own = book is user and book.entries.get(place) is entry
                if not is_own and (entry.part in parts or token in entry.tokens):
                    del book._unnamed[place]
                    names.update([] if entry.has_come_back(user) else [entry.name])
            if not (book._unsettled or book._unnamed):
                pending.discard(book)
    return names


def hand_over(parts: Collection[Any], token: int | None = None, only_ended: bool = False) -> None:
    """For a worker or a copy, which starts from the dataset as it is after this."""
    with lock:
        for book in list(pending):
            if not (only_ended and book.is_open):
                book.settle(parts, token)
    notices.warn(notices.RESET, take_resets(parts, None, token))


def accept_overwritten() -> None:
    """After load_state_dict(), which is meant to replace what the samples have changed."""
    with lock:
        for book in list(_kept):
            book.entries = {place: entry for place, entry in book.entries.items() if not entry.was_overwritten}


def parts_of(nodes: Iterable[Node]) -> set[Any]:
    return {part for node in nodes for part in node.parts()}


def entries_for(parts: Collection[Any]) -> list[Entry]:
    """What sandboxes have changed in these parts, and still hold."""
    return [entry for book in list(_kept) for entry in list(book.entries.values()) if entry.part in parts]


def check_caches(changes: dict[Node, dict[Any, Change]]) -> None:
    """A cache is dropped without a warning, so it must be seen to fill again with what it had."""
    for node, by_key in changes.items():
        for key, (_, _, is_named, mark) in by_key.items():
            if is_named:
                continue
            caches.add(node.name_of(key))
            for book in list(_kept) if mark is not None else ():
                had = book._marked.get((id(node.live), key))
                if had and had.digest != mark and had.clear_count == node.clear_count():
                    notices.warn(notices.REFILLED, [node.name_of(key)])


def _after_assignment(instance: Any, name: str, value: Any) -> None:
    place = id(getattr(instance, "__dict__", None)), name
    for book in list(_kept):
        book._unnamed.pop(place, None)
        if is_scalar(value):  # An object may be the very refill that is to be checked.
            book._marked.pop(place, None)
        if entry := book.entries.pop(place, None):
            entry.node.mark_assigned(name)  # type: ignore[attr-defined]


def _before_copy(instance: Any) -> None:
    if pending:
        target = targets.by_address.get(id(instance))
        hand_over([id(getattr(instance, "__dict__", instance))], target.token if target else None)


def _after_fork_in_child() -> None:
    """The child has none of the sandboxes. It may never use the datasets, so the warnings wait until it does."""
    global lock
    lock = threading.RLock()
    for book in list(_all):
        book.is_open, book.in_flight = False, None
    for book in list(_kept):
        with contextlib.suppress(Exception):
            book._settle(list(book.entries.values()))


AssignmentHook.listeners.append(_after_assignment)
CopyHook.listeners.append(_before_copy)
_atfork.register("books", after_in_child=_after_fork_in_child)
