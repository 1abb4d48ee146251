"""What isolate keeps on a loader from one pass to the next, and what it says of one."""

from __future__ import annotations

import logging
import os
from typing import Any

from isolate._diagnosis.text import plain
from isolate._supervise.run_log import run_log
from isolate._supervise.subsets import parts_of


class LoaderState:
    """It lies in the loader, since it refers to the dataset and to collate_fn, and they may refer to the loader."""

    def __init__(self, loader: Any) -> None:
        self.owner = os.getpid(), id(loader)
        #: The TrackedSandboxes of a loader without workers.
        self.sandboxes: list[Any] = []
        #: Whether one of those has given a batch, and whether only this process has been able to.
        self.has_delivered = self.needs_trainer = False
        #: Whether what it loads can reach a fresh interpreter. None until that matters.
        self.can_transfer: bool | None = None
        #: Whether the loader has asked torch for its iterator, and so has none of its own.
        self.has_asked_torch = False
        #: For one that has not: its dataset, and the sandboxed one that has taken that place.
        self.proxy: tuple[Any, Any] | None = None

    def __reduce__(self) -> Any:
        """A pickled loader loads without isolate."""
        return tuple, ()


def state_of(loader: Any) -> LoaderState:
    """A copy of the loader, or a fork of its process, starts with a new one."""
    state = vars(loader).get("_isolate_kept")
    if not (isinstance(state, LoaderState) and state.owner == (os.getpid(), id(loader))):
        state = vars(loader)["_isolate_kept"] = LoaderState(loader)
    return state


def name_of(loader: Any) -> str:
    parts = parts_of(loader.dataset) if hasattr(loader, "dataset") else []
    return f"the {type(loader).__name__}" + "".join(f" of {type(part).__name__}" for part in parts[:1])


def say_once(topic: str, name: str, message: str) -> None:
    """In the log and not as a warning, which a program may have made an error."""
    if run_log().learn(topic, name):
        logging.getLogger("isolate").warning("isolate: %s", plain(f"{name} {message}", 800))


def say_unprotected(name: str, reason: str) -> None:
    say_once("unprotected", name, f"is not protected: {reason}")
