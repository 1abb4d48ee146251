"""Who serves whom: each calling thread has its own seats, and targets with like options share one."""

from __future__ import annotations

import threading
from typing import Any

from isolate import _atfork
from isolate._options import Options
from isolate._state import targets
from isolate._state.targets import Target
from isolate._supervise.slot import SandboxSlot

#: A thread keeps this many sandboxes. Beyond that, the one that has waited longest for a call is stopped.
MAX_SANDBOXES = 8


class _Seating:
    """One thread's. It goes when the thread ends, and takes the sandboxes along."""

    def __init__(self) -> None:
        self.seats: list[SandboxSlot] = []

    def __del__(self) -> None:
        for seat in self.seats:
            seat.close()


class _Here(threading.local):
    def __init__(self) -> None:
        self.seating = _Seating()
        #: This thread's routes, by their tokens.
        self.routes: dict[tuple[int, ...], Any] = {}


here = _Here()


def seat_for(options: Options, is_fresh: bool, needed: list[Target]) -> SandboxSlot:
    seats = here.seating.seats
    seats[:] = [seat for seat in seats if seat.has_users()]
    for seat in seats:
        if (seat.kind, seat.is_fresh) == (options.kind, is_fresh):
            if is_fresh:
                seat.admit(needed)
            if all(target.token in seat.residents for target in needed):
                return seat
    others = [] if is_fresh else targets.of_kind(options.kind)
    if needed[-1].is_being_built:  # It may be one of a thousand, and each would walk all those before it.
        others = [other for other in others if not other.construction]
    seats.append(SandboxSlot(options, is_fresh, [*others, *needed]))
    return seats[-1]


def make_room(wanted: SandboxSlot) -> None:
    """Before a seat starts its sandbox."""
    running = [seat for seat in here.seating.seats if seat.sandbox and seat is not wanted and not seat.busy.locked()]
    if len(running) >= MAX_SANDBOXES:
        oldest = min(running, key=SandboxSlot.last_call)
        oldest.close()
        # Its targets move to a newer seat, or they would take turns in forking.
        here.seating.seats.remove(oldest)
        for tokens in [tokens for tokens, route in here.routes.items() if route.seat is oldest]:
            del here.routes[tokens]


def _forget_in_child() -> None:
    """A child starts its own sandboxes. The parent's seats are kept from being freed, which would copy their pages."""
    _parents.append((here.seating, here.routes))
    here.__init__()  # type: ignore[misc]


_parents: list[Any] = []
_atfork.register("thread_slots", after_in_child=_forget_in_child)
