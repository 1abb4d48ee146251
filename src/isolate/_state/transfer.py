"""Moves a dataset or function into a fresh sandbox, with the module and class variables that its code reads.

The sandbox imports its modules anew, so whatever the caller has set in them since would be missing.
"""

from __future__ import annotations

import dis
import importlib
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from isolate._state.native_libraries import library_name
from isolate._state.nodes import UNBOUND, Node, is_scalar
from isolate._state.pickling import TransferPickler, TransferUnpickler
from isolate._state.shared_memory import Unshareable
from isolate._state.tables import ClassAttributes, Globals
from isolate._state.walk import Function
from isolate._transport.classes import is_importable
from isolate._transport.codec import Side

#: A module's name or a class; the variables that pickle; the names of the others; of those that cannot be a record of
#: whether a handle is open; and of those that may need a thread.
_Variables = tuple[Any, dict[str, Any], list[str], list[str], list[str]]


class Packed(NamedTuple):
    pickled: bytes
    #: What does not come along, in words for the log.
    losses: set[str]
    #: Those of the losses that may alter samples, which a user who asks for a fresh interpreter would not expect.
    mismatches: set[str]
    #: Whether a dataset with a recorded constructor went by plain pickle, so that `rebuilds=True` would differ.
    could_rebuild: bool
    #: Whether it has shared memory or a Manager's object to write to.
    shares_state: bool


def pack(
    side: Side,
    root: Any,
    name: str,
    nodes: Iterable[Node],
    known: dict[int, Any],
    patched_by_setup: Any,
    *,
    rebuilds: bool = False,
) -> Packed:
    """`nodes` are the root's. The last three are as for TransferPickler."""
    pickler = TransferPickler(side, known, patched_by_setup, rebuilds=rebuilds)
    nodes = list(nodes)
    functions = [node.subject for node in nodes if isinstance(node, Function) and node.names.all]
    assigned = {name for function in functions for name in _assigned_in(function.__code__)}
    variables = sys.prefix, [found for node in nodes if (found := _variables_of(node, pickler, assigned))]
    # The variables come first, since a constructor that runs again may read them.
    pickled = pickler.dumps(variables, f"a variable that {name} reads") + pickler.dumps(root, name)
    libraries = {f"the native library {one} is loaded anew, without what calls have set" for one in pickler.libraries}
    memory = pickler.memory
    losses = memory.losses | memory.mismatches | libraries
    return Packed(pickled, losses, memory.mismatches, pickler.could_rebuild, memory.may_be_written)


def unpack(pickled: bytes, find: Callable[[Any], Any]) -> Any:
    unpickler = TransferUnpickler(pickled, find)
    prefix, variables = unpickler.load()
    for holder, values, handles, settings, with_threads in variables:
        holder = importlib.import_module(holder) if isinstance(holder, str) else holder
        # If a handle stays behind, so must a variable such as `loaded = True`, which would claim that it is there.
        only_missing = any(vars(holder).get(name) is None for name in handles)
        for name, value in values.items():
            present = vars(holder).get(name, UNBOUND)
            is_pinned = prefix != sys.prefix and library_name(present)  # Another environment has its own.
            is_pinned = is_pinned or (name in with_threads and type(present) is type(value))
            if present is UNBOUND or not (
                (only_missing and name not in settings) or is_pinned or _is_same_definition(present, value)
            ):
                setattr(holder, name, value)
    return unpickler.load()


def _variables_of(node: Node, pickler: TransferPickler, assigned: set[str]) -> _Variables | None:
    """A native library in a variable that the code assigns is left for that code to load and set up again."""
    holder: Any
    if type(node) is ClassAttributes and is_importable(node.subject, pickler.side.main_names):
        holder = node.subject
        values = {name: value for name, value in node.known.items() if not hasattr(type(value), "__get__")}
    elif type(node) is Globals and (holder := node.live.get("__name__")) in sys.modules:
        if holder in ("__main__", "__mp_main__") and not pickler.side.main_names:
            return None  # Its functions go by value, and take their globals along.
        values = node.known
    else:
        return None
    values = {name: value for name, value in values.items() if value is not UNBOUND}
    handles = [name for name, value in values.items() if _is_handle(value, pickler, native=name not in assigned)]
    pickler.memory.losses.update(
        f"{node.name_of(name)} does not pickle, so it has only what importing its module gives it" for name in handles
    )
    settings = [name for name in values.keys() - assigned if is_scalar(values[name]) or library_name(values[name])]
    values = {name: value for name, value in values.items() if name not in handles}
    has_attributes = (name for name, value in values.items() if hasattr(value, "__dict__") and not callable(value))
    with_threads = [name for name in has_attributes if pickler.may_need_thread(values[name])]
    pickler.memory.losses.update(
        f"{node.name_of(name)} may need its thread, so it is as importing its module makes it" for name in with_threads
    )
    return holder, values, handles, settings, with_threads


def _is_handle(value: Any, pickler: TransferPickler, native: bool) -> bool:
    """Whether the sandbox is left with the one that its own import has made."""
    try:
        return not pickler.pickles(value, native=native)
    except Unshareable:
        return False  # Shipping it fails, with the reason.


def _assigned_in(code: types.CodeType) -> set[str]:
    inner = [_assigned_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    steps = dis.get_instructions(code)
    return {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_ATTR")}.union(*inner)


def _is_same_definition(present: Any, value: Any) -> bool:
    if present is value or isinstance(present, types.ModuleType):  # An Enum refuses even its own member.
        return present is value
    name = getattr(present, "__qualname__", None) if callable(present) else None
    return name is not None and "<" not in name and name == getattr(value, "__qualname__", None)
