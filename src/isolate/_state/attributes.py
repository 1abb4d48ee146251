"""The node for an instance's __dict__."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from isolate._state import origins
from isolate._state.hooks import AssignmentHook
from isolate._state.nodes import DICT, UNBOUND
from isolate._state.tables import Table

#: Is identical to no attribute's value, so an attribute that is remembered as this counts as changed.
_STALE = float("nan")


class Attributes(Table):
    kind = DICT

    def __init__(self, subject: Any) -> None:
        self._assigned: set[str] = set()
        self.subject_class: type = type(subject)
        self.is_opaque = origins.is_opaque(subject)
        super().__init__(subject, vars(subject))
        # A dataset from a pickle of format 1 lists the values that only described a sandbox of that time.
        for name, (own, shown) in self.live.get(_LIST_IN_FORMAT_1, {}).items():
            if repr(self.get(name)) == repr(shown):
                self.show(name, own)
        if _LIST_IN_FORMAT_1 in self.known:
            self.show(_LIST_IN_FORMAT_1, UNBOUND)

    def drop_subject(self) -> None:
        self.subject = None

    def read(self) -> dict[Any, Any]:
        return self.live.copy()  # type: ignore[no-any-return]

    def children(self) -> Iterable[tuple[Any, Any]]:
        named = list(super().children())
        if not self.writes_back:  # such as the dozen empty lists of hooks in each torch.nn.Module
            named = [(name, value) for name, value in named if not (str(name)[:1] == "_" and _is_empty(value))]
        return [*named, (type, self.subject_class)]

    def child(self, key: Any) -> Any:
        return self.subject_class if key is type else self.live[key]

    def mark_assigned(self, name: str) -> None:
        """The next delta will hold this attribute even if its value is unchanged. Any thread may call this."""
        self._assigned.add(name)
        self._force_mismatch()

    def delta(self) -> Any:
        assigned = [self._assigned.pop() for _ in range(len(self._assigned))]
        self.known.update(dict.fromkeys(assigned, _STALE))
        return super().delta()

    def _set_known(self, known: dict[Any, Any]) -> None:
        super()._set_known(known)
        if self._assigned:
            self._force_mismatch()

    def _force_mismatch(self) -> None:
        for probe in self.probes:
            probe[2] = ()


_Trap = AssignmentHook  # Stored pickles name it so.
_LIST_IN_FORMAT_1 = "__isolate_borrowed__"


def _is_empty(value: Any) -> bool:
    return isinstance(value, dict | list | set) and not value
