"""Has all of a process's change logs settled when another sandbox, a worker, a fork or a copy takes a dataset."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable
from typing import Any

from isolate import _atfork
from isolate._process import server
from isolate._state import change_log, notices, targets
from isolate._state.carrying import Change
from isolate._state.change_log import ChangeLog, Entry, all_logs, kept, pending
from isolate._state.hooks import AssignmentHook, CopyHook, SampleHook
from isolate._state.nodes import Node

#: By the id() of a dataset whose own methods are not sandboxed: the tokens under which sandboxes have changed it.
_changed_under: dict[int, set[int]] = {}


def parts_of(nodes: Iterable[Node]) -> set[Any]:
    return {part for node in nodes for part in node.parts()}


def settle(parts: Collection[Any], user: ChangeLog | None = None, token: int | None = None) -> None:
    """Readies these parts, and the dataset with this token, for the sandbox whose log is `user`."""
    with change_log.lock:
        for log in list(pending):
            if not (log is user and log.is_open):
                log.settle(parts, token)


def warn_of_resets(parts: Collection[Any], user: ChangeLog | None = None, token: int | None = None) -> None:
    with change_log.lock:
        names = {name for log in list(pending) for name in log.take_resets(parts, token, user)}
    notices.warn(notices.RESET, names)


def hand_over(parts: Collection[Any], token: int | None = None, only_ended: bool = False) -> None:
    """For a worker or a copy, which starts from the dataset as it is after this."""
    with change_log.lock:
        for log in list(pending):
            if not (only_ended and log.is_open):
                log.settle(parts, token)
    warn_of_resets(parts, None, token)


def before_direct_use(datasets: list[Any], log: ChangeLog, token: int) -> None:
    """Has each dataset handed over to the caller itself, if that ever asks it for a sample."""
    for dataset in () if server.current else datasets:
        if token not in _changed_under.get(id(dataset), ()) or token not in log.inner_tokens:
            _changed_under.setdefault(id(dataset), set()).add(token)
            SampleHook.install_each(type(dataset))
            (target := targets.target_for(dataset)).add_slot(log)
            log.inner_tokens.setdefault(token, {token}).add(target.token)


def entries_for(parts: Collection[Any]) -> list[Entry]:
    """What sandboxes have changed in these parts, and still hold."""
    return [entry for log in list(kept) for entry in list(log.entries.values()) if entry.part in parts]


def accept_overwritten(token: int) -> None:
    """After load_state_dict(), which is meant to replace what the samples have changed."""
    with change_log.lock:
        for log in list(kept):
            for entry in [entry for entry in log.entries.values() if token in entry.tokens and entry.was_overwritten]:
                del log.entries[entry.place]


def check_caches(changes: dict[Node, dict[Any, Change]]) -> None:
    """A cache is dropped without a warning, so it must be seen to fill again with what it had."""
    for node, by_key in changes.items():
        for key, (_, _, is_named, digest) in by_key.items():
            is_cached = digest is not None and not is_named
            if is_cached and any(log.had_cached_otherwise(node, key, digest) for log in list(kept)):  # type: ignore[arg-type]
                notices.warn(notices.REFILLED, [node.name_of(key)])


def _after_assignment(instance: Any, name: str, value: Any) -> None:
    with change_log.lock:
        for log in list(kept):
            log.note_assignment((id(getattr(instance, "__dict__", None)), name), value)


def _before_copy(instance: Any) -> None:
    if pending:
        target = targets.by_address.get(id(instance))
        hand_over([id(getattr(instance, "__dict__", instance))], target.token if target else None)


def _before_sample(instance: Any) -> None:
    for token in _changed_under.pop(id(instance), ()) if not server.current else ():
        hand_over((), token)


def _after_fork_in_child() -> None:
    """The child has none of the sandboxes. It may never use the datasets, so the warnings wait until it does."""
    change_log.renew_lock_after_fork()
    for log in list(all_logs):
        with contextlib.suppress(Exception):
            log.settle_all()


AssignmentHook.listeners.append(_after_assignment)
CopyHook.listeners.append(_before_copy)
SampleHook.listeners.append(_before_sample)
_atfork.register("change_logs", after_in_child=_after_fork_in_child)
