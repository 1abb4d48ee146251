"""One call, as a CallSlot is asked for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from isolate._supervise.trials import Trials


class FirstItem(NamedTuple):
    """What another sandbox needs to give the first item of a stream that is open."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Whether a result is an item, and not the stream's end or error.
    is_item: Callable[[Any], object]


class Series(NamedTuple):
    """Calls of `__getitem__` that go in one round trip. The sandbox may stop after any of them."""

    tokens: list[tuple[int, ...]]
    indices: list[Any]
    request_at: Callable[[int], Request]
    #: Gets the results of all calls that were made, apart from the last.
    values: list[Any]


class Request(NamedTuple):
    action: int
    #: Of the function, and then of its dataset if it is a method.
    tokens: tuple[int, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    timeout: float | None
    name_for: Callable[[tuple[Any, ...]], str]
    trials: Trials
    #: Whether another sandbox could do it while this one lives. Items that were made again might be taken from a queue.
    may_try: bool | FirstItem
    #: The series that it is the first of.
    series: Series | None = None

    def name(self) -> str:
        return self.name_for(self.args)
