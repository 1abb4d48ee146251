"""What `scan` and `replay` share: getting a dataset, and loading a sample as its training run would."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from isolate._options import Options
from isolate._startup.environment import RUN
from isolate._supervise.avoid_list import IGNORE_LISTS
from isolate._supervise.subsets import unwrap

from . import CannotRun

#: glibc then guards the end of every block, so an overflow is caught when its own block is freed.
_HEAP_CHECKS = (("LD_PRELOAD", "libc_malloc_debug.so.0"), ("MALLOC_CHECK_", "3"))


def prepare_process() -> None:
    """Call it before any of the user's code is imported."""
    os.environ[IGNORE_LISTS] = "1"
    os.environ.pop("ISOLATE", None)
    os.environ.pop(RUN, None)


def build(make: Callable[[], Any], name: str) -> Any:
    try:
        return make()
    except (Exception, SystemExit) as error:
        raise CannotRun(f"{name} raised {type(error).__name__}: {error}") from error


def is_batcher(thing: Any) -> bool:
    module = sys.modules.get("isolate._loading.batcher")
    return module is not None and isinstance(thing, module.Batcher)


def processing_of(batcher: Any) -> tuple[Callable[[Any, Any], Any], Options]:
    """What stands for load_sample() in a Batcher, and its options."""
    source = sys.modules["isolate._loading.batcher"].source_of(batcher)
    if source.layout is None:
        raise CannotRun("a Batcher whose shape= is a function cannot be run by sample. Give this one a fixed shape.")
    options = dataclasses.replace(source.options, on_crash="raise", avoid=None)
    return functools.partial(source.sample_function(), layout=source.layout), options


def declared_options(target: Any, method: str = "__getitem__") -> Options | None:
    """What the target's own code has passed to `sandboxed`, less what a bad sample leads to."""
    if unwrap(target) is not target:
        found = [target._isolate_options]
    else:
        holders = [getattr(type(target), name, None) for name in (method, "__getitems__")]
        found = [getattr(holder, "options", None) for holder in (*holders, target)]
    options = next((one for one in found if isinstance(one, Options)), None)
    return options and dataclasses.replace(options, on_crash="raise", avoid=None)


def with_heap_checks(options: Options) -> Options:
    variables = dict(options.env)
    for name, value in _HEAP_CHECKS:
        earlier = variables.get(name, os.environ.get(name)) if name == "LD_PRELOAD" else None
        variables[name] = f"{earlier} {value}" if earlier else value
    return dataclasses.replace(options, start="fresh", env=tuple(variables.items()))


def load_sample(dataset: Any, index: Any) -> Any:
    many = getattr(dataset, "__getitems__", None)  # which a DataLoader prefers
    return many([index])[0] if many else dataset[index]
