"""What Lightning's checkpoints need beyond a loader's own position. Lightning is never imported here.

It saves only rank 0's states, may hold a batch that it has not trained on, and leaves a pass without running it to its
end. It tells the loader none of this, so its loop is read from the stack.
"""

from __future__ import annotations

import contextlib
import datetime
import math
import pickle
import sys
import weakref
import zlib
from types import FrameType
from typing import Any, ClassVar, NamedTuple

from isolate import _torch_internals

#: How long rank 0 waits for the states of the others. After an exception on one rank, they never come.
_GATHER_SECONDS = 20
#: A TCPStore refuses values of over 8 MB.
_CHUNK = 4 << 20
_MAX_DEPTH = 12


class Saving(NamedTuple):
    #: Batches that Lightning has taken, and will ask for again after a resume.
    held: int = 0
    #: Whether it will begin a new pass after a resume.
    has_left_pass: bool = False
    #: Whether it goes on after a loader has ended, without starting that again.
    outlasts_loaders: bool = False
    #: Names this state on every rank, if all ranks are saving.
    key: str | None = None


def saving(loader: Any) -> Saving:
    frame = _frame_of("on_save_checkpoint")
    if frame is None:
        return Saving()
    loop = frame.f_locals["self"]
    try:
        progress, fetcher = loop.epoch_loop.batch_progress, loop._data_fetcher
        in_step = progress.current.ready - progress.current.processed
        is_last = progress.is_last_batch or progress.current.ready >= loop.max_batches
        ahead = len(getattr(fetcher, "batches", ())) if fetcher else int(loop.max_batches == math.inf and not is_last)
        outlasts = loop._combined_loader._mode == "max_size"
        place = [one is loader for one in loop._combined_loader.flattened].index(True)
    except (AttributeError, ValueError):  # another version of Lightning, or a loader inside a wrapper
        return Saving()
    while frame and frame.f_code.co_name != "save_checkpoint":  # It ends in a barrier, so every rank calls it.
        frame = frame.f_back
    key = frame and f"isolate/{loop.epoch_progress.total.ready}/{progress.total.ready}/{place}"
    return Saving(in_step + ahead, is_last and not in_step, outlasts, key)


def is_loading() -> bool:
    return _frame_of("setup_data") is not None


def fill_in_missing_states() -> None:
    """Lightning refuses a checkpoint that has states for some loaders and not for others, as one from an isolate whose
    loaders had none may. It asks each loader for its length just before that.
    """
    if frame := _frame_of("setup_data"):
        with contextlib.suppress(AttributeError):
            loop = frame.f_locals["self"]
            given = list(loop._combined_loader_states_to_load)
            ours = [_is_ours(one) for one in loop._combined_loader.flattened if hasattr(one, "load_state_dict")]
            if given and len(given) == ours.count(False):
                loop._combined_loader_states_to_load = [{} if is_ours else given.pop(0) for is_ours in ours]


def _is_ours(loader: Any) -> bool:
    return str(loader.load_state_dict.__module__).startswith("isolate.")


class DeferredPass:
    """Lightning asks for an iterator before it has set the sampler's epoch, and may then drop it unused.

    The passes of all its loaders begin together, since they draw their seeds in that order.
    """

    _waiting: ClassVar[list[weakref.ref[DeferredPass]]] = []

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._batches: Any = None
        self._waiting.append(weakref.ref(self))

    def __iter__(self) -> DeferredPass:
        return self

    def __next__(self) -> Any:
        while self._waiting:
            if waiting := self._waiting.pop(0)():
                waiting._batches = iter(waiting._loader)
        if self._batches is None:  # An earlier try has raised.
            self._batches = iter(self._loader)
        return next(self._batches)


def state_left_unloaded(loader: Any) -> Any:
    """Lightning loads no state from a checkpoint at an epoch's end, though samplers and persistent workers have one."""
    frame = _frame_of("setup_data")
    try:
        loop = frame and frame.f_locals["self"]
        if not (loop and loop._loaded_from_state_dict) or loop.trainer.reload_dataloaders_every_n_epochs:
            return None
        stateful = [one for one in loop._combined_loader.flattened if hasattr(one, "load_state_dict")]
        pairs = list(zip(stateful, loop._combined_loader_states_to_load, strict=True))
    except (AttributeError, ValueError):
        return None
    return next((state for one, state in pairs if one is loader and state.get("is_in_pass") is False), None)


def states_of_other_ranks(state: dict[str, Any], key: str) -> tuple[dict[str, Any], ...]:
    """On rank 0; empty on the others. They go through the job's store, since a collective could hang."""
    size, rank = _torch_internals.world()
    store = _torch_internals.default_store()
    if rank:
        data = zlib.compress(pickle.dumps(state), 1)
        for start in range(0, len(data), _CHUNK):
            store.set(f"{key}/{rank}/{start}", data[start : start + _CHUNK])
        store.set(f"{key}/{rank}", str(len(data)))
        return ()
    heads = [f"{key}/{other}" for other in range(1, size)]
    try:
        store.wait(heads, datetime.timedelta(seconds=_GATHER_SECONDS))
    except RuntimeError:
        return ()
    return tuple(pickle.loads(zlib.decompress(_take(store, head))) for head in heads)


def _take(store: Any, head: str) -> bytes:
    keys = [f"{head}/{start}" for start in range(0, int(store.get(head)), _CHUNK)]
    data = b"".join(map(store.get, keys))
    for key in (head, *keys):
        store.delete_key(key)
    return data


def _frame_of(method: str) -> FrameType | None:
    """Of that method of Lightning's fit loop, if it is among the nearest callers."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_MAX_DEPTH):
        if frame is None:
            break
        if frame.f_code.co_name == method and str(frame.f_globals.get("__name__")).endswith(".loops.fit_loop"):
            return frame
        frame = frame.f_back
    return None
