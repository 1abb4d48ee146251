"""Lends an inherited connection or file to one fork at a time, or to the forks that one thread calls in turn."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable

from isolate._process.outcomes import Ending, SharedDescriptor
from isolate._supervise.run_log import run_log, warn_once
from isolate._transport.channel import has_data

#: How long the answer to a request of a holder that has crashed is waited for.
_ANSWER_MILLISECONDS = 1000

#: By the calling process and thread, and the inode: how many sandboxes have the loan.
_holders: dict[tuple[int, int, int], int] = {}


class Loans:
    """What one sandbox has borrowed of what it `wants`. It `takes_turns` if it works only while its caller waits."""

    def __init__(self, wants: Iterable[SharedDescriptor], takes_turns: bool) -> None:
        self._turns: dict[tuple[int, int, int], int] = {}
        for shared in wants:
            key, turn = _key(shared, takes_turns), _turn(shared)
            if not is_free(shared, takes_turns) or not (key in _holders or run_log().learn("lent", shared.inode, turn)):
                continue
            self._turns[key], _holders[key] = turn, _holders.get(key, 0) + 1
            if not shared.is_file and run_log().knows("crashed with", shared.inode, turn - 1):
                warn_once(
                    ("lent after a crash", shared.inode),
                    f"a sandbox crashed while it had {shared.description}. Nothing has come from there since, so the "
                    "next sandbox has it. Later samples are wrong if an answer was still on its way, so better open it "
                    "in setup=.",
                )
        self.inodes = [key[-1] for key in self._turns]

    def give_back(self, ending: Ending) -> None:
        """A loan whose holder was killed is never returned, since that may have been waiting for an answer."""
        for key, turn in self._turns.items():
            inode, others = key[-1], _holders.pop(key, 1) - 1
            if ending != "left":
                run_log().learn(f"{ending} with", inode, turn)
            if others:
                _holders[key] = others
            elif not run_log().knows("killed with", inode, turn):
                run_log().learn("returned", inode, turn)


def is_free(shared: SharedDescriptor, takes_turns: bool) -> bool:
    """What an earlier holder has left unread would pass for the answer to the next request."""
    turn, log = _turn(shared), run_log()
    is_lent = log.knows("lent", shared.inode, turn)
    is_ours = takes_turns and _key(shared, True) in _holders
    if is_lent and (not is_ours or log.knows("killed with", shared.inode, turn)):
        return False
    if shared.is_file or not (turn or is_lent):
        return True
    has_crashed = log.knows("crashed with", shared.inode, turn - (not is_lent))
    return not has_data(shared.number, _ANSWER_MILLISECONDS * has_crashed)


def _key(shared: SharedDescriptor, takes_turns: bool) -> tuple[int, int, int]:
    return os.getpid(), threading.get_ident() if takes_turns else 0, shared.inode


def _turn(shared: SharedDescriptor) -> int:
    return len(run_log().values_of("returned", shared.inode))
