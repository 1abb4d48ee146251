"""Keeps the pickles of earlier releases loading: they name classes and functions by modules that have since moved.

This folder is on `isolate.__path__`, so `import isolate.data` finds data.py here, which provides the modules under it.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
import types
from typing import Any

#: By the name in a pickle of format 1, where the thing is now. Both are relative to the package.
MOVED = {
    "data.decorator:_apply": "_calls.decorator:_apply",
    "data.decorator:note": "_calls.decorator:note",
    "data.decorator:refresh": "_calls.decorator:refresh",
    "data.decorator:sandboxed": "_calls.decorator:sandboxed",
    "data.function:Sandboxed": "_calls.function:Sandboxed",
    "data.ledger:failures": "_supervise.run_log:failures",
    "data.loading.batcher:Batcher": "_loading.batcher:Batcher",
    "data.loading.batches:Batch": "_loading.batches:Batch",
    "data.loading.dataloader:DataLoader": "_loading.dataloader:DataLoader",
    "data.loading.processing:ProcessorJob": "_loading.batcher_source:BatcherSource",
    "data.loading.samplers:NamedSampler": "_loading.samplers:NamedSampler",
    "data.options:Options": "_options:Options",
    "data.quarantine:Quarantine": "_supervise.avoid_list:AvoidList",
    "data.residents:_NewHook": "_state.targets:_NewHook",
    "data.residents:record": "_state.targets:record",
    "data.state.attributes:_Trap": "_state.attributes:_Trap",
    "data.wrappers:_make_instance": "_calls.proxy:_make_instance",
    "data.wrappers:proxy_for": "_calls.proxy:proxy_for",
    "diagnosis.failure:Failure": "_diagnosis.failure:Failure",
    "diagnosis.failure:Thread": "_diagnosis.facts:Thread",
    "diagnosis.values:Unrestored": "_diagnosis.values:Unrestored",
    "transport.classes:is_importable": "_transport.classes:is_importable",
}


def provide_modules_under(package: str) -> None:
    """Each is empty, and imports a name's present home only when a pickle asks for the name."""
    for old in MOVED:
        name = f"isolate.{old.partition(':')[0]}"
        while name.startswith(f"{package}.") and name not in sys.modules:
            module = sys.modules[name] = types.ModuleType(name)
            vars(module)["__getattr__"] = functools.partial(_find, name.removeprefix("isolate."))
            name = name.rpartition(".")[0]


def _find(module: str, name: str) -> Any:
    if (home := MOVED.get(f"{module}:{name}")) is None:
        raise AttributeError(f"module 'isolate.{module}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"isolate.{home}")
