"""What `scan` and `replay` share: getting a dataset, and loading a sample as its training run would."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from isolate._calls.function import unwrap
from isolate._options import Options
from isolate._supervise.avoid_list import IGNORE_LISTS

from . import CannotRun

#: glibc then guards the end of every block, so an overflow is caught when its own block is freed.
_HEAP_CHECKS = (("LD_PRELOAD", "libc_malloc_debug.so.0"), ("MALLOC_CHECK_", "3"))


def prepare_process() -> None:
    """Call it before any of the user's code is imported."""
    os.environ[IGNORE_LISTS] = "1"
    os.environ.pop("ISOLATE", None)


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
    job = batcher._job
    if job._layout is None:
        raise CannotRun("a Batcher whose shape= is a function cannot be run by sample. Give this one a fixed shape.")
    options = dataclasses.replace(job.options, on_crash="raise", avoid=None)
    return functools.partial(job.sample_function(), layout=job._layout), options


def parts_of(dataset: Any) -> Iterator[Any]:
    """The dataset, and then those inside it if it is a Subset or a ConcatDataset."""
    yield dataset
    data, original = sys.modules.get("torch.utils.data"), unwrap(dataset)
    if data and isinstance(original, data.Subset | data.ConcatDataset):
        for part in original.datasets if isinstance(original, data.ConcatDataset) else [original.dataset]:
            yield from parts_of(part)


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
