"""Pickles a dataset, or a change to one, for a sandbox that does not have it.

An object that the sandbox has already is pickled as a reference. A dataset that holds handles is built again in the
sandbox from its recorded constructor, and is then given those of its attributes that do pickle.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from isolate._state import targets
from isolate._state.contents import CannotTransfer
from isolate._state.nodes import is_scalar
from isolate._state.origins import is_user_class
from isolate._state.rng_adapters import preserving_global_states, set_global_states
from isolate._state.shared_memory import SharedMemory, Unshareable
from isolate._state.tables import slot_names
from isolate._transport.arrays import Reduction
from isolate._transport.codec import Encoder, Side, explain

_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_ADVICE = (
    "Open it in setup=, which runs in each sandbox; or put isolate.sandboxed on the class or its __getitem__ before "
    "the dataset is built, so that its constructor can run again there."
)


class _Overlay(NamedTuple):
    """The parts of an object that pickle, to be laid over one that was built again."""

    values: dict[Any, Any]
    inner: dict[Any, _Overlay]
    removed: list[str]


class TransferPickler(Encoder):
    """`known` gives, by id(), the reference for each object that the sandbox has. `patched_by_setup` is a dataset whose
    handles may be left out, since setup= opens them. With `rebuilds`, a recorded constructor runs again even if its
    dataset pickles. The other keywords are for the picklers of `_trial_pickler()`.
    """

    def __init__(
        self,
        side: Side,
        known: dict[int, Any],
        patched_by_setup: Any = None,
        *,
        rebuilds: bool = False,
        memory: SharedMemory | None = None,
        reductions: dict[int, Reduction] | None = None,
        unreduced: Collection[int] = (),
    ) -> None:
        super().__init__(side)
        self.memory = memory or SharedMemory(side.forked)
        self.could_rebuild = False
        self._rebuilds = rebuilds
        self._known = known
        self._patched_by_setup = patched_by_setup
        #: By id(): how each dataset is pickled, and the datasets that must be tried without their constructors.
        self._reductions = {} if reductions is None else reductions
        self._unreduced = unreduced

    def persistent_id(self, thing: Any) -> Any:
        return self._known.get(id(thing))

    def reducer_override(self, thing: Any) -> Reduction:
        if (shared := self.memory.reduce(thing)) is not NotImplemented:
            return shared
        if not self.side.forked:  # If a change does not pickle for a fork, the caller simply forks again.
            if type(thing) in _LOCKS:
                return _new_lock, (type(thing) is not type(threading.Lock()),)
            target = targets.by_address.get(id(thing))
            construction = target.construction if target else None
            if (construction or thing is self._patched_by_setup) and id(thing) not in self._unreduced:
                if id(thing) not in self._reductions:
                    self._reductions[id(thing)] = self._reduce_dataset(thing, construction)
                if construction and not self._rebuilds and self._reductions[id(thing)] is NotImplemented:
                    self.could_rebuild = True
                return self._reductions[id(thing)]
        return super().reducer_override(thing)

    def dumps(self, value: Any, name: str) -> bytes:
        """Values from one pickler share their objects, if one unpickler loads them in order."""
        try:
            self.dump(value)
            return b"".join(pickle.PickleBuffer(chunk).raw() for chunk in self.chunks)
        except CannotTransfer:
            raise
        except Exception as error:
            reason = explain(value, name, error, lambda part: self._trial_pickler().encode(part))
            advice = 'Use start="fork", or replace it in setup=.' if isinstance(error, Unshareable) else _ADVICE
            raise CannotTransfer(f"{name} cannot be sent to a fresh interpreter: {reason}. {advice}") from None
        finally:
            self.chunks.clear()

    def pickles(self, value: Any, *, given: Any = None, whole: Any = None) -> bool:
        """`given` is assumed to pickle, and `whole` is tried without its recorded constructor.

        Raises Unshareable, unless setup= can replace the shared object.
        """
        if is_scalar(value):
            return not self.memory.is_pointer(value)
        trial = self._trial_pickler(given, whole)
        try:
            trial.dump(value)
        except Exception as error:
            if isinstance(error, Unshareable) and self._patched_by_setup is None:
                raise
            return False
        finally:
            trial.reset()
        return True

    def _trial_pickler(self, given: Any = None, whole: Any = None) -> TransferPickler:
        known = self._known if given is None else {**self._known, id(given): 0}
        unreduced = {*self._unreduced, id(whole)}
        shared: dict[str, Any] = {"rebuilds": self._rebuilds, "memory": self.memory, "reductions": self._reductions}
        return TransferPickler(self.side, known, unreduced=unreduced, **shared)

    def _reduce_dataset(self, dataset: Any, construction: targets.Construction | None) -> Reduction:
        attributes = targets.attributes_of(dataset)
        if self.pickles(dataset, whole=dataset) and not any(map(self.memory.is_pointer, attributes.values())):
            if self._rebuilds and construction:
                with contextlib.suppress(CannotTransfer):
                    return self._rebuild(dataset, construction)
            return NotImplemented
        return self._rebuild(dataset, construction)

    def _rebuild(self, dataset: Any, construction: targets.Construction | None) -> Reduction:
        kind, attributes = type(dataset), targets.attributes_of(dataset)
        overlay = self._overlay(dataset, dataset, depth=4)
        handles = [name for name in attributes if name not in overlay.values]
        if dataset is self._patched_by_setup and not construction:
            overlay = _Overlay({**overlay.values, **dict.fromkeys(handles)}, {}, [])
            return kind.__new__, (kind,), overlay, None, None, _apply_overlay
        assert construction
        built = construction.attributes
        for name in handles:
            if isinstance(file := attributes[name], io.IOBase) and {"w", "x"} & set(str(getattr(file, "mode", ""))):
                if dataset is self._patched_by_setup:
                    return self._reduce_dataset(dataset, None)
                raise CannotTransfer(
                    f"{kind.__name__} cannot be built again in a fresh interpreter: that would empty the file that its "
                    f"attribute {name!r} writes to. Open it for appending, or in setup=."
                )
            if built and built.get(name) != id(attributes[name]) and dataset is not self._patched_by_setup:
                raise CannotTransfer(
                    f"{kind.__name__} cannot be built again in a fresh interpreter: its attribute {name!r} does not "
                    "pickle, and was set after the constructor had run. Set it in the constructor, or in setup=."
                )
        for label, argument in [*enumerate(construction.args, 1), *construction.kwargs.items()]:
            if not self.pickles(argument, given=dataset):
                if dataset is self._patched_by_setup:
                    return self._reduce_dataset(dataset, None)
                raise CannotTransfer(
                    f"{kind.__name__} cannot be built again in a fresh interpreter: neither its attribute "
                    f"{', '.join(map(repr, handles))} nor its constructor's argument {label!r} pickles. "
                    "Pass what it is made from, such as a path, or open it in setup=."
                )
        overlay.removed.extend(name for name in built if name not in attributes)
        return _construct, (kind, *construction[:3]), overlay, None, None, _apply_overlay

    def _overlay(self, thing: Any, root: Any, depth: int) -> _Overlay:
        parts: dict[Any, Any]
        if isinstance(thing, dict | list | tuple):
            parts = dict(thing) if isinstance(thing, dict) else dict(enumerate(thing))
        else:
            parts = targets.attributes_of(thing)
            # A library's private fields may describe its handles, which the sandbox has opened anew.
            if thing is not root and not is_user_class(type(thing)):
                parts = {name: part for name, part in parts.items() if not name.startswith("_")}
        overlay = _Overlay({}, {}, [])
        for key, part in parts.items():
            if self.pickles(part, given=root):
                overlay.values[key] = part
            elif depth:
                overlay.inner[key] = self._overlay(part, root, depth - 1)
        return overlay


class TransferUnpickler(pickle.Unpickler):
    def __init__(self, blob: bytes, find: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(blob))
        self._find = find

    def persistent_load(self, reference: Any) -> Any:
        return self._find(reference)


def _new_lock(reentrant: bool) -> Any:
    return threading.RLock() if reentrant else threading.Lock()


def _construct(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any], random_states: dict[str, bytes]) -> Any:
    with preserving_global_states():
        set_global_states(random_states)
        return kind(*args, **kwargs)


def _apply_overlay(thing: Any, overlay: _Overlay) -> None:
    parts: Any = thing if isinstance(thing, dict | list | tuple) else getattr(thing, "__dict__", {})
    slots = slot_names(type(thing))
    for key, value in overlay.values.items():
        if key in slots:
            object.__setattr__(thing, key, value)
        elif isinstance(thing, list) and key >= len(thing):
            thing.append(value)
        elif not isinstance(thing, tuple):
            parts[key] = value
    for key, inner in overlay.inner.items():
        with contextlib.suppress(LookupError, AttributeError):
            _apply_overlay(getattr(thing, key) if key in slots else parts[key], inner)
    for name in overlay.removed:
        parts.pop(name, None)
