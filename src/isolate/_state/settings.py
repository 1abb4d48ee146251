"""The settings of the calling process and thread that a sample may depend on."""

from __future__ import annotations

import contextlib
import logging
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from isolate import _torch_internals
from isolate._native import probes
from isolate._process.output import warning_filters
from isolate._state.nodes import Node, Polled
from isolate._state.rng_adapters import global_generators
from isolate._state.rngs import Rng
from isolate._transport.classes import is_importable


class Setting(Polled):
    def __init__(self, fingerprint: Callable[[], Any], write: Callable[[Any], object], read: Any = None) -> None:
        super().__init__(None, fingerprint, cost=0)
        self._read = read or fingerprint
        self._write = write

    def read(self) -> Any:
        return self._read()

    def write(self, state: Any) -> None:
        self._write(state)


class _EnvironmentVariables(Polled):
    """Only the variables that the caller changes are sent, so those set by `env=` and `setup=` are kept."""

    def __init__(self) -> None:
        variables = os.environ._data  # type: ignore[attr-defined]
        super().__init__(None, lambda: probes.identities(variables), cost=0)
        self._sent = dict(os.environ)

    def read(self) -> dict[str, str | None]:
        before, self._sent = self._sent, dict(os.environ)
        return {
            name: self._sent.get(name) for name in {*before, *self._sent} if before.get(name) != self._sent.get(name)
        }

    def write(self, state: dict[str, str | None]) -> None:
        for name, value in state.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def checked_on_every_call() -> dict[str, Node]:
    nodes: dict[str, Node] = {name: Rng(generator) for name, generator in global_generators().items()}
    if _torch_internals.loaded():
        nodes["modes"] = Setting(_torch_internals.mode_reader(), _torch_internals.set_modes)
    return nodes


def checked_periodically() -> dict[str, Node]:
    nodes: dict[str, Node] = {
        "folder": Setting(_folder, lambda folder: os.chdir(folder or os.curdir)),
        "variables": _EnvironmentVariables(),
        "warnings": Setting(lambda: tuple(warning_filters()), _set_filters, _filters),
        "logging": Setting(_logging_fingerprint, _set_levels, _levels),
        "floating-point errors": Setting(np.geterr, lambda actions: np.seterr(**actions)),
    }
    if torch := _torch_internals.loaded():
        nodes["threads"] = Setting(torch.get_num_threads, torch.set_num_threads)
    return nodes


def _folder() -> str | None:
    with contextlib.suppress(OSError):  # The folder may have been deleted.
        return os.getcwd()
    return None


def _filters() -> list[Any]:
    """Categories are sent by name: a fresh sandbox should not import a library only to ignore its warnings."""
    return [
        (action, message, (kind.__module__, kind.__qualname__) if is_importable(kind) else None, module, line)
        for action, message, kind, module, line in warning_filters()
    ]


def _set_filters(filters: list[Any]) -> None:
    kinds: list[type] = [Warning]
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    by_name = {(kind.__module__, kind.__qualname__): kind for kind in kinds}
    warnings.resetwarnings()
    found = warning_filters()
    found += [(action, text, by_name[name], *rest) for action, text, name, *rest in filters if name in by_name]


_LEVEL_MARKER = -7


def _logging_fingerprint() -> object:
    """Setting any logger's level empties every logger's cache of levels, and with it this marker."""
    return logging.root._cache.setdefault(_LEVEL_MARKER, _FalseMarker())  # type: ignore[attr-defined]


class _FalseMarker:
    def __bool__(self) -> bool:
        return False


def _levels() -> tuple[int, dict[str, int]]:
    loggers = list(logging.root.manager.loggerDict.items())
    levels = {name: logger.level for name, logger in loggers if isinstance(logger, logging.Logger)}
    return logging.root.manager.disable, {**levels, "": logging.root.level}


def _set_levels(state: tuple[int, dict[str, int]]) -> None:
    disabled, levels = state
    for name, level in levels.items():
        if level or name in logging.root.manager.loggerDict:
            logging.getLogger(name).level = level
    logging.disable(disabled)  # This also empties the caches.
