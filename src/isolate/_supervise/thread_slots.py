"""Each calling thread has its own slots, and the targets with like options share one of them."""

from __future__ import annotations

import threading
from typing import Any

from isolate import _atfork
from isolate._options import Options
from isolate._process.exiting import StoppedWhenFreed
from isolate._state.targets import Target, served_with
from isolate._supervise.call_slot import CallSlot

#: A thread keeps this many sandboxes. Beyond that, the one that has waited longest for a call is stopped.
MAX_SANDBOXES = 8


class ThreadSlots(StoppedWhenFreed):
    """It goes when its thread ends, and takes the sandboxes along."""

    def __init__(self) -> None:
        self._slots: list[CallSlot] = []

    def close(self) -> None:
        for slot in self._slots:
            slot.close()

    def add(self, slot: CallSlot) -> None:
        """For a fresh one that has passed its trial."""
        self._slots.insert(0, slot)

    def slot_for(self, options: Options, is_fresh: bool, needed: list[Target]) -> CallSlot:
        """The slot is about to be called, so room is made for its sandbox."""
        self._slots = [slot for slot in self._slots if slot.has_users()]
        slot = next((slot for slot in self._slots if slot.takes(options, is_fresh, needed)), None)
        if slot is None:
            others = [] if is_fresh else served_with(options.kind)
            if needed[-1].is_being_built:  # It may be one of a thousand, and each would walk all those before it.
                others = [other for other in others if not other.construction]
            self._slots.append(slot := CallSlot(options, is_fresh, [*others, *needed]))
        idle = [other for other in self._slots if other.is_running and not other.busy.locked()]
        if not slot.is_running and len(idle) >= MAX_SANDBOXES:
            oldest = min(idle, key=CallSlot.last_call)
            oldest.close()
            self._slots.remove(oldest)  # Its targets move to a newer slot, or the slots would take turns in forking.
        return slot


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.slots = ThreadSlots()
        #: The BoundCall for each tuple of tokens.
        self.calls: dict[tuple[int, ...], Any] = {}


this_thread = _ThisThread()


def _forget_in_child() -> None:
    """A child starts its own sandboxes. The parent's slots are kept from being freed, which would copy their pages."""
    _parents.append((this_thread.slots, this_thread.calls))
    this_thread.__init__()  # type: ignore[misc]


_parents: list[Any] = []
_atfork.register("thread_slots", after_in_child=_forget_in_child)
