"""The settings of the calling process and thread that a sample may depend on."""

from __future__ import annotations

import contextlib
import logging
import os
import warnings
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np

from isolate import _torch_internals
from isolate._process.output import warning_filters
from isolate._state.nodes import DICT, POLL, UNBOUND, Node
from isolate._state.rng_adapters import global_generators
from isolate._state.rngs import Rng
from isolate._transport.classes import is_importable


class Setting(Node):
    """It is sent whenever `fingerprint()` returns a new value."""

    cost = 50

    def __init__(self, fingerprint: Callable[[], Any], write: Callable[[Any], object], read: Any = None) -> None:
        super().__init__(None)
        self.probes = [[POLL, fingerprint, None, fingerprint(), self]]
        self._read = read or fingerprint
        self._write = write

    def remember(self) -> None:
        for probe in self.probes:
            probe[3] = probe[1]()

    def delta(self) -> Any:
        self.remember()
        return (self._read(),)

    def apply(self, delta: Any) -> None:
        self._write(*delta)
        self.remember()


class ContextVariable(Setting):
    """One that the dataset's code names. A sandbox has the caller's context as it was at the fork."""

    holds_objects = is_opaque = True  # What a sample sets in it is not followed.

    def __init__(self, variable: ContextVar[Any]) -> None:
        super().__init__(lambda: id(variable.get(UNBOUND)), self._set, lambda: variable.get(UNBOUND))
        self.subject = self.live = variable
        self.remember()

    def remember(self) -> None:
        super().remember()
        self._value = self._read()  # Held, so that its address is not used again.

    def children(self) -> Iterable[tuple[Any, Any]]:
        return [(None, self._value)]

    def _set(self, value: Any) -> None:
        if value is UNBOUND:
            raise LookupError("a context variable cannot be unset")  # The caller then starts a new sandbox.
        self.subject.set(value)


class _EnvironmentVariables(Node):
    """Only the variables that the caller changes are sent, so those set by `env=` and `setup=` are kept."""

    def __init__(self) -> None:
        super().__init__(None)
        self.probes = [[DICT, os.environ._data, (), (), self]]  # type: ignore[attr-defined]
        self.remember()
        self._sent = dict(os.environ)

    def remember(self) -> None:
        for probe in self.probes:
            variables = probe[1].copy()
            probe[2:4] = tuple(variables), tuple(variables.values())

    def delta(self) -> dict[str, str | None]:
        self.remember()
        before, self._sent = self._sent, dict(os.environ)
        return {
            name: self._sent.get(name) for name in {*before, *self._sent} if before.get(name) != self._sent.get(name)
        }

    def apply(self, delta: dict[str, str | None]) -> None:
        for name, value in delta.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self.remember()


#: How messages name the settings that a sample's values may depend on.
NAMES = {
    "modes": "torch's modes",
    "variables": "the environment variables",
    "folder": "the working folder",
    "floating-point errors": "NumPy's handling of floating-point errors",
    "threads": "torch's thread count",
}


def checked_on_every_call() -> dict[str, Node]:
    nodes: dict[str, Node] = {name: Rng(generator) for name, generator in global_generators().items()}
    nodes["variables"] = _EnvironmentVariables()
    if _torch_internals.loaded():
        nodes["modes"] = Setting(_torch_internals.mode_reader(), _torch_internals.set_modes)
    return nodes


def checked_periodically() -> dict[str, Node]:
    nodes: dict[str, Node] = {
        "folder": Setting(_folder, lambda folder: os.chdir(folder or os.curdir)),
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
