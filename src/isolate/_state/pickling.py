"""Pickles a dataset, or a change to one, for a sandbox that does not have it.

An object that the sandbox has already is pickled as a reference. A dataset that holds handles is built again in the
sandbox from its recorded constructor, and is then given those of its attributes that do pickle.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
import tempfile
import threading
from collections.abc import Callable, Collection
from typing import Any

from isolate._process.existing_files import identity
from isolate._state import environment, native_libraries, parts, rebuilding, targets
from isolate._state.construction import Construction
from isolate._state.contents import CannotTransfer
from isolate._state.nodes import is_scalar
from isolate._state.overlays import Division
from isolate._state.shared_memory import SharedMemory, Unshareable
from isolate._transport.arrays import Reduction
from isolate._transport.codec import Encoder, Side, explain

_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_ADVICE = (
    "Open it in setup=, which runs in each sandbox; or put isolate.sandboxed on the class or its __getitem__ before "
    "the dataset is built, so that its constructor can run again there. Calling isolate.install() first does the same."
)


#: A persistent id that does not pickle, for an object that a trial must not meet.
_FORBIDDEN = memoryview(b"")


class TransferPickler(Encoder):
    """`known` gives, by id(), the reference for each object that the sandbox has. `patched_by_setup` is a dataset whose
    handles may be left out, since setup= opens them. With `rebuilds`, a recorded constructor runs again even if its
    dataset pickles. The other keywords are for the picklers of `_trial_pickler()`.
    """

    _takes_registered = False  # It pickles parts on trial, and those reducers may lend or move what they are given.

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
        #: The names of the native libraries that it has met.
        self.libraries: set[str] = set()
        #: Counts the queues and events that it has met. The threads at their other ends do not come along.
        self.conditions = 0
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
            self.conditions += type(thing) is threading.Condition
            self.memory.may_be_written |= isinstance(
                thing, getattr(sys.modules.get("multiprocessing.managers"), "BaseProxy", ())
            )
            if type(thing) in _LOCKS:
                return _new_lock, (type(thing) is not type(threading.Lock()),)
            if type(thing) is tempfile._TemporaryFileWrapper:  # In text mode it would pickle, but not load.
                raise pickle.PicklingError("it is an open file")
            if (native := native_libraries.reduce(thing, self.side.main_names)) is not NotImplemented:
                self.libraries.update(filter(None, [native_libraries.library_name(thing)]))
                return native
            construction = _construction_of(thing)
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

    def pickles(
        self, value: Any, *, known: dict[int, Any] | None = None, whole: Collection[int] = (), native: bool = True
    ) -> bool:
        """`known` adds references. The datasets in `whole` are tried without their recorded constructors. Without
        `native`, a native library counts as a handle.

        Raises Unshareable, unless setup= can replace the shared object.
        """
        if is_scalar(value):
            return not self.memory.is_pointer(value)
        trial = self._trial_pickler(known, whole)
        try:
            trial.dump(value)
        except Exception as error:
            if isinstance(error, Unshareable) and self._patched_by_setup is None:
                raise
            return False
        finally:
            trial.reset()
        return native or not trial.libraries

    def may_need_thread(self, value: Any, whole: Collection[int] = ()) -> bool:
        trial = self._trial_pickler(None, whole)
        with contextlib.suppress(Exception):
            trial.dump(value)
        trial.reset()
        return bool(trial.conditions)

    def _trial_pickler(self, known: dict[int, Any] | None = None, whole: Collection[int] = ()) -> TransferPickler:
        known = {**self._known, **known} if known else self._known
        shared: dict[str, Any] = {"rebuilds": self._rebuilds, "memory": self.memory, "reductions": self._reductions}
        return TransferPickler(self.side, known, unreduced={*self._unreduced, *whole}, **shared)

    def _reduce_dataset(self, dataset: Any, construction: Construction | None) -> Reduction:
        attributes, whole = parts.attributes_of(dataset), [id(dataset)]
        is_plain = self.pickles(dataset, whole=whole, native=False)
        can_pickle = is_plain or self.pickles(dataset, whole=whole)
        can_pickle = can_pickle and not any(map(self.memory.is_pointer, attributes.values()))
        # The constructor may have set up a native library, or kept a handle as a number.
        is_wanted = self._rebuilds or not (is_plain and can_pickle)
        if construction and construction.resources.has_threads:
            is_wanted = is_wanted or self.may_need_thread(dataset, whole)
        if construction and (is_wanted or self._has_number(dataset, construction)):
            try:
                return self._rebuild(dataset, construction, can_pickle)
            except CannotTransfer:
                if not can_pickle and dataset is not self._patched_by_setup:
                    raise
        if can_pickle:
            return NotImplemented
        known = {id(dataset): 0}
        state = {name: value if self.pickles(value, known=known) else None for name, value in attributes.items()}
        entries = {key: part for key, part in parts.parts_of(dataset).items() if type(key) is not parts.Attribute}
        entries.update({parts.Attribute(name): value for name, value in state.items()})
        return type(dataset).__new__, (type(dataset),), entries, None, None, parts.with_parts

    def _has_number(self, dataset: Any, construction: Construction) -> bool:
        """Whether an integer may be a handle. If it is not, the sandbox finds that out, and takes the caller's."""
        return any(
            part in construction.resources.opened or self.memory.is_pointer(part)
            for path, part in construction.walk(dataset)
            if type(part) is int and construction.is_same(path, part) and not _is_in_dataset(dataset, path)
        )

    def _rebuild(self, dataset: Any, built: Construction, can_pickle: bool) -> Reduction:
        kind, has_setup = type(dataset), dataset is self._patched_by_setup
        # The datasets that this constructor builds are not built once more by their own.
        whole = {id(target.get()) for target in built.inner}
        known = {id(dataset): 0}
        division = Division(
            dataset, built, lambda part: self.pickles(part, known=known, whole=whole), self.memory.is_pointer
        )
        if has_setup and not can_pickle and division.has_emptied_file():
            raise rebuilding.refusal(kind, "that may empty a file.")
        for path in division.late if built.attributes and (can_pickle or not has_setup) else ():
            if len(path) == 1 or can_pickle:
                raise rebuilding.refusal(
                    kind,
                    f"its attribute {str(path[0])!r} does not pickle, and was set after the constructor had run. "
                    "Set it in the constructor, or in setup=.",
                )
        for label, argument in [*enumerate(built.args, 1), *built.kwargs.items()]:
            if not self.pickles(argument, known={id(dataset): _FORBIDDEN}):
                handles = ", ".join(dict.fromkeys(repr(str(path[0])) for path in division.handles))
                raise rebuilding.refusal(
                    kind,
                    f"neither its attribute {handles} nor its constructor's argument {label!r} pickles. "
                    "Pass what it is made from, such as a path, or open it in setup=.",
                )
        suspects = division.suspects()
        self.memory.mismatches |= division.losses(suspects)
        written, pickled = division.written_files(), None
        if can_pickle and any(identity(status) in written for status in built.resources.opened.values()):
            pickled = TransferPickler(self.side, {}, memory=self.memory, unreduced=[id(dataset)]).encode(dataset)
        environments = *built.environments, environment.present()
        recipe = kind, built.args, built.kwargs, built.random_states, environments, written, pickled
        return rebuilding.construct, recipe, (division.overlay, suspects), None, None, rebuilding.lay_over


class TransferUnpickler(pickle.Unpickler):
    def __init__(self, blob: bytes, find: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(blob))
        self._find = find

    def persistent_load(self, reference: Any) -> Any:
        return self._find(reference)


def _new_lock(reentrant: bool) -> Any:
    return threading.RLock() if reentrant else threading.Lock()


def _construction_of(thing: Any) -> Construction | None:
    target = targets.by_address.get(id(thing))
    return target.construction if target else None


def _is_in_dataset(root: Any, path: parts.Path) -> bool:
    """Whether a part belongs to an inner dataset, which has a constructor of its own."""
    return any(_construction_of(parts.part_at(root, path[:end])) for end in range(1, len(path)))
