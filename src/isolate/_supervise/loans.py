"""Lends an inherited connection or file to one fork at a time, where no fresh interpreter can open its own."""

from __future__ import annotations

import select
from collections.abc import Callable, Iterable

from isolate._process.outcomes import SharedDescriptor
from isolate._supervise.run_log import run_log


def is_free(shared: SharedDescriptor) -> bool:
    """What an earlier holder has left unread would pass for the answer to the next request."""
    turn = _turn(shared)
    if run_log().knows("lent", shared.inode, turn):
        return False
    poller = select.poll()
    poller.register(shared.number, select.POLLIN)
    return not turn or shared.is_file or not poller.poll(0)


def take(wanted: Iterable[SharedDescriptor]) -> tuple[list[int], Callable[[bool], None]]:
    """Returns the inodes that were free, and a function to be told whether their holder has ended in good order."""
    turns = {shared.inode: _turn(shared) for shared in wanted if is_free(shared)}
    turns = {inode: turn for inode, turn in turns.items() if run_log().learn("lent", inode, turn)}

    def give_back(is_orderly: bool) -> None:
        for inode, turn in turns.items() if is_orderly else ():
            run_log().learn("returned", inode, turn)

    return list(turns), give_back


def _turn(shared: SharedDescriptor) -> int:
    return len(run_log().values_of("returned", shared.inode))
