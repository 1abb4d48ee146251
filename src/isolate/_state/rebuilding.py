"""In a fresh interpreter: runs a dataset's constructor again, and lays the caller's state over what that made."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.util
import operator
import pickle
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from isolate._process import existing_files
from isolate._state import environment, parts
from isolate._state.construction import Construction
from isolate._state.contents import CannotTransfer
from isolate._state.nodes import UNBOUND
from isolate._state.parts import Attribute, Path
from isolate._state.resources import Resources, are_different_files
from isolate._state.rng_adapters import adapter_for, preserving_global_states, set_global_states
from isolate._state.targets import target_for


class Overlay(NamedTuple):
    """Stands for a part that is or holds a handle, and so is taken from the new constructor."""

    #: Where the constructor leaves it.
    origin: Path
    #: What is laid over it, by key: the caller's values, and further Overlays. None if it is to be left alone.
    parts: dict[Any, Any] | None = None
    #: The attributes that the caller has deleted.
    removed: tuple[str, ...] = ()


class Suspect(NamedTuple):
    """An unchanged value that may describe a resource of the caller's constructor."""

    path: Path
    origin: Path
    #: Empty for a small integer that only shares a container with a suspect.
    meanings: set[Any]
    #: The value, if it is an integer.
    number: int | None
    #: Whether it is a handle or lies beside one, so that the new constructor must have chosen the same file.
    must_match: bool


#: By id(), from `construct()` until `lay_over()`.
_resources: dict[int, Resources] = {}
#: Objects whose descriptor or folder has passed to the caller's copy. Their finalisers would close or remove it.
_displaced: list[Any] = []


def refusal(kind: type, reason: str) -> CannotTransfer:
    return CannotTransfer(f"{kind.__name__} cannot be built again in a fresh interpreter: {reason}")


def construct(
    kind: type,
    args: Any,
    kwargs: Any,
    random_states: dict[str, bytes],
    environments: tuple[environment.Environment, ...],
    written: dict[tuple[int, int], str],
    pickled: bytes | None,
) -> Any:
    """If the constructor would empty one of the files in `written`, `pickled` is the dataset to use instead."""
    restorers = [_restorer(part) for _, part in parts.walk([*args, *kwargs.values()], width=64)]
    try:
        with preserving_global_states(), environment.reverted(*environments), _guarding(kind, written):
            set_global_states(random_states)
            construction = Construction(args, kwargs)
            dataset = kind(*args, **kwargs)
    except CannotTransfer:
        if pickled is None:
            raise
        return pickle.loads(pickled)
    construction.finish(dataset)
    target = target_for(dataset)  # A worker builds it once more for its own sandbox, even if it has no decorator.
    target.construction = target.construction or construction
    for restore in filter(None, restorers):
        restore()
    _resources[id(dataset)] = construction.resources
    for _, part in parts.walk(dataset, width=64):
        _remove_on_leaving(part)
    return dataset


def lay_over(dataset: Any, state: tuple[Overlay, list[Suspect]]) -> None:
    if id(dataset) not in _resources:  # It came by pickle after all.
        return
    overlay, suspects = state
    kept = _values_to_keep(dataset, suspects, _resources.pop(id(dataset)))
    _apply(overlay, {one.origin: parts.part_at(dataset, one.origin) for one in _overlays_in(overlay)})
    for path, value in kept.items():
        parts.with_part_at(dataset, path, value)


def _remove_on_leaving(part: Any) -> None:
    """A sandbox skips Python's exit, and each would leave its own copy of a spool on the disk."""
    if type(part) is tempfile._TemporaryFileWrapper:
        multiprocessing.util.Finalize(None, part.close, exitpriority=0)
    elif type(part) is tempfile.TemporaryDirectory:  # The finaliser of one that came by pickle does nothing.
        multiprocessing.util.Finalize(None, vars(part)["_finalizer"], exitpriority=0)


def _values_to_keep(dataset: Any, suspects: list[Suspect], resources: Resources) -> dict[Path, Any]:
    """Those that describe a resource of each constructor, in its own process."""
    values = [parts.part_at(dataset, suspect.origin) for suspect in suspects]
    found = [(suspect, value, resources.meanings(value)) for suspect, value in zip(suspects, values, strict=True)]
    # In a shuffle of small numbers some look like descriptors on both sides, but the others differ too.
    shuffles = {
        suspect.path[:-1]
        for suspect, value, own in found
        if suspect.number is not None and type(suspect.path[-1]) is not Attribute and type(value) is int
        if suspect.number != value and not suspect.meanings & own
    }
    kept = {}
    for (path, origin, meanings, _, must_match), value, own in found:
        if path[:-1] in shuffles or not meanings & own:
            continue
        if not are_different_files(meanings, own):
            kept[path] = value
            _displaced.extend(parts.part_at(dataset, origin[:end]) for end in range(1, len(origin)))
        elif must_match:
            name = parts.name_of(type(dataset).__name__, path)
            raise refusal(type(dataset), f"its constructor chose another file for {name}. Sort or seed its choice.")
    return kept


def _overlays_in(overlay: Overlay) -> Iterator[Overlay]:
    yield overlay
    for part in (overlay.parts or {}).values():
        if type(part) is Overlay:
            yield from _overlays_in(part)


def _apply(overlay: Overlay, built: dict[Path, Any]) -> Any:
    thing = built[overlay.origin]
    if overlay.parts is None or not (parts.container_type(thing) or parts.attributes_of(thing) or not overlay.origin):
        return thing
    laid = {key: _apply(part, built) if type(part) is Overlay else part for key, part in overlay.parts.items()}
    present = {key: part for key, part in laid.items() if part is not UNBOUND}
    positions = [] if isinstance(thing, dict) else [key for key in present if type(key) is not Attribute]
    if positions != list(range(len(positions))):
        kind = type(built[()])
        name = parts.name_of(kind.__name__, overlay.origin)
        raise refusal(kind, f"its constructor does not make all the handles in {name}. Open them in setup=.")
    for name in overlay.removed:
        with contextlib.suppress(AttributeError):
            object.__delattr__(thing, name)
    return parts.with_parts(thing, present)


def _restorer(part: Any) -> Callable[[], object] | None:
    """An argument arrives as the first constructor left it, and must not be shuffled or drawn from twice."""
    if type(part) is list or (type(part) is np.ndarray and part.flags.writeable and part.flags.owndata):
        return functools.partial(operator.setitem, part, slice(None) if type(part) is list else ..., part.copy())
    if type(part) in (dict, set):
        saved = part.copy()
        return lambda: (part.clear(), part.update(saved))
    generator = part.bit_generator if type(part) is np.random.Generator else part
    adapter = adapter_for(generator)
    return functools.partial(adapter.put, generator, adapter.get(generator)) if adapter else None


@contextlib.contextmanager
def _guarding(kind: type, written: dict[tuple[int, int], str]) -> Iterator[None]:
    with existing_files.protecting(written, existing_files.trial_began) as refused:
        try:
            yield
        finally:
            if refused:
                raise refusal(kind, f"that would {refused[-1]}. Open it for appending, or in setup=.") from None
