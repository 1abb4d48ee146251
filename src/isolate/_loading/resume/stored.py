"""The head of a loader's state: its format, and what the loader must be like to take it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

FORMAT = "isolate-loader-state"
VERSION = 1

UNTRACKED = "under ISOLATE=off, or with an iterator of its own, a DataLoader does not keep its position"
_KEYS = {"is_in_pass", "batches", "first_undone", "done_early", "turn", "sampler", "bad_samples"}
#: The keys that say how the loader was built, and the way out for a state that differs in one.
_SETTINGS = {
    "num_workers": "Each worker has its own random draws, so build the loader with num_workers={}. isolate.Batcher "
    "resumes with any number.",
    "persistent_workers": "Build the loader with persistent_workers={}.",
    "batch_size": "The position counts batches, so build the loader with batch_size={}.",
    "world_size": "Each rank has its own share of the samples, so start the job with {} ranks.",
}


class StateDoesNotFit(ValueError):
    """The state is sound, but is that of another dataset or of a loader that was built otherwise."""


def untracked_state() -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "is_untracked": True}


def warn_not_applied(reason: object) -> None:
    message = f"isolate: the loader's state is not applied, so the pass starts from its beginning: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def check_format(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict() takes what state_dict() has returned, not a {type(state).__name__}")
    if state.get("format") != FORMAT or type(state.get("version")) is not int:
        keys = ", ".join(map(repr, list(state)[:6]))
        raise ValueError(f"this is not the state_dict() of an isolate loader. Its keys are {keys:.300}")
    if state["version"] > VERSION:
        newer = f"has version {state['version']}, and this isolate reads up to {VERSION}"
        raise ValueError(f"the loader's state {newer}. Upgrade isolate-native.")


def check_fits(state: Mapping[str, Any], head: Mapping[str, Any]) -> None:
    """`head` is that of the loader's own state. Ranks may each have a dataset of their own."""
    if missing := sorted((_KEYS | head.keys()) - {"dataset", *state}):
        raise ValueError(f"the loader's state is damaged: it lacks {', '.join(missing)}")
    if state["loader"] != head["loader"]:
        raise StateDoesNotFit(f"the state is that of an isolate.{state['loader']}, and this is a {head['loader']}")
    for name, way_out in _SETTINGS.items():
        if state[name] != head[name]:
            difference = f"the state was saved with {name}={state[name]}, and now there is {name}={head[name]}"
            raise StateDoesNotFit(f"{difference}. {way_out.format(state[name])}")
    if state["rank"] != head["rank"] or state.get("dataset", head["dataset"]) == head["dataset"]:
        return
    then, now = state["dataset"], head["dataset"]
    if (then["name"], then["length"]) != (now["name"], now["length"]):
        difference = f"it is for {_named(then)}, and this is {_named(now)}"
    else:
        difference = f"{_named(now)} lists other records than it did, or lists them in another order"
    raise StateDoesNotFit(
        f'the state belongs to another dataset: {difference}. To load it all the same, first `del state["dataset"]`.'
    )


def _named(identity: Mapping[str, Any]) -> str:
    return f"a {identity['name']}" + ("" if identity["length"] is None else f" with {identity['length']} samples")
