"""A dataset that a sandboxed one has derived from itself: whether it is a mere view, and its options."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from isolate._calls.datasets import is_like, methods_to_sandbox
from isolate._options import Options, takes_dataset
from isolate._state.nodes import is_scalar
from isolate._state.parts import attributes_of
from isolate._supervise.run_log import warn_once


def is_view(thing: Any, parent: Any) -> bool:
    """Whether it holds `parent`, or is like it and holds one of its parts. A copy would be large and grow stale."""
    shared = [parent, *(attributes_of(parent).values() if is_like(thing, parent) else ())]
    addresses = {id(part) for part in shared if not is_scalar(part)}
    return any(id(part) in addresses for part in attributes_of(thing).values())


def options_for_derived(dataset: Any, parent: Any, options: Options) -> Options:
    """The parent's, except for those that cannot mean the same. Each loss of protection is told once."""
    changes: dict[str, Any] = {}
    names = type(parent).__name__, type(dataset).__name__
    subject = "a sandboxed {} has given a new {}, which is sandboxed too".format(*names)
    if options.avoid:
        changes["avoid"] = None
        warn_once(
            ("derived without avoid", *names),
            f"{subject}, but without avoid=: its indices may stand for other records. The listed samples will be "
            "loaded again. To avoid them, give the new dataset a list of its own with isolate.sandboxed.",
        )
    if (options.on_crash != "raise" or options.catch) and methods_to_sandbox(type(dataset)) == ["__iter__"]:
        changes.update(on_crash="raise", catch=())
        warn_once(
            ("derived without on_crash", *names),
            f'{subject}, but with on_crash="raise": an iterable cannot go on past a sample that keeps crashing.',
        )
    if not is_like(dataset, parent):  # These two were written for another class.
        changes["describe"] = None
        if options.setup and takes_dataset(options.setup):
            changes["setup"] = functools.partial(options.setup, parent)
    return dataclasses.replace(options, **changes) if changes else options
