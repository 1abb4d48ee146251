"""How the two ends name a class that cannot be imported, so that a result is an instance of the caller's own class.

Both use the class's address in the caller. A fork has its classes at the same addresses; a fresh interpreter gets them
by value, and notes the address that each came with.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

from isolate._transport.arrays import Reduction

_by_address: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_caller_addresses: dict[type, int] = {}
_inherited: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def is_importable(thing: Any, main_names: frozenset[str] = frozenset()) -> bool:
    """Whether another process can find a class or function by name.

    `main_names` are the names that the other process has in its own __main__.
    """
    module, path = getattr(thing, "__module__", None), thing.__qualname__.split(".")
    if module in ("__main__", "__mp_main__") and path[0] not in main_names:
        return False
    found: Any = sys.modules.get(module or "")
    for name in path:
        found = getattr(found, name, None)
    return found is thing


def by_address(kind: type) -> Reduction:
    return _class_at, (_caller_addresses.get(kind, id(kind)), kind.__qualname__)


def by_value(kind: type, reduction: Reduction) -> Reduction:
    """Wraps cloudpickle's reduction, so that the other end can name the class when it sends an instance back."""
    make, arguments, *rest = reduction
    return _make_class, (id(kind), kind.__qualname__, make, arguments), *rest


def came_from_caller(kind: type, forked: bool) -> bool:
    if not forked:
        return kind in _caller_addresses
    if kind not in _inherited:
        # A forked sandbox has frozen all that it inherited, and the collector lists only the rest.
        _inherited[kind] = not any(thing is kind for thing in gc.get_objects())
    return _inherited[kind]


def forget_caller() -> None:
    """Call it in a newly forked sandbox: what its parent knew about its own caller does not apply there."""
    _caller_addresses.clear()
    _inherited.clear()


def _make_class(address: int, name: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    kind = make(*arguments)
    kind.__qualname__ = name  # cloudpickle drops the qualified name.
    _caller_addresses[kind] = address
    return kind


def _class_at(address: int, name: str) -> type:
    kind = _by_address.get(address)
    if kind is None:
        kind = next((one for one in _all_classes() if id(one) == address), None)
    if kind is None or kind.__qualname__ != name:
        raise LookupError(f"the class {name} does not exist in this process")
    _by_address[address] = kind
    return kind


def _all_classes() -> list[type]:
    found: list[type] = [object]
    seen = set()
    for kind in found:
        subclasses: list[type] = type.__subclasses__(kind)
        for subclass in subclasses:
            if id(subclass) not in seen:
                seen.add(id(subclass))
                found.append(subclass)
    return found
