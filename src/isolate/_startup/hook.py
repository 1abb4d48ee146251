"""Runs before the script, in each interpreter that `run` reaches."""

from __future__ import annotations

import faulthandler
import importlib
import os
import sys

import isolate
from isolate._imports import when_imported
from isolate._startup import command
from isolate._startup.environment import RERUN, RUN, run_options

# The working folder may not be on sys.path, where a file could hide a standard module.
_REPORTER = (
    "import sys; sys.path[:] = filter(None, sys.path + sys.argv[2:]); "
    "from isolate._diagnosis.trainer_report import main; main(sys.argv[1])"
)
_has_installed = False


def start() -> None:
    if RERUN in os.environ:
        importlib.import_module("isolate._cli.replay.intercept").start()
    if '"lock"' in os.environ[RUN]:  # Otherwise json is not imported before the script.
        for name in (run_options() or {}).get("lock", ()):
            importlib.import_module("isolate._locked_modules").lock_when_imported(name)
    if os.environ.get("ISOLATE") != "off":
        when_imported("torch", _install)
        # Sooner if the script uses isolate's loaders: its own `install` must come after ours, so that it wins.
        when_imported("isolate._loading", _install)
        when_imported("numpy", _install_early)
        _report_crashes()


def _install() -> None:
    global _has_installed
    if not _has_installed and (options := run_options()) is not None:
        _has_installed = True
        options.pop("lock", None)
        if "catch" in options:
            options["catch"] = tuple(map(importlib.import_module("isolate._options").ExceptionName, options["catch"]))
        isolate.install(**options)


def _install_early() -> None:
    """So that a dataset which is built before torch's import has its constructor recorded. `install` needs numpy."""
    global _has_installed
    ours = [module for name, module in list(sys.modules.items()) if name.startswith("isolate.")]
    if "torch" not in sys.modules and not any(getattr(module.__spec__, "_initializing", False) for module in ours):
        try:
            _install()
        except Exception:  # A script that never uses torch may have files that hide standard modules.
            _has_installed = False


def _report_crashes() -> None:
    """native/trainer_crash.c says how."""
    from isolate._native import checked, lib

    folders = [os.path.dirname(isolate.__path__[0]), os.path.dirname(sys.modules["_cffi_backend"].__file__ or "")]
    name = command.program_name(command.split_flags(sys.orig_argv[1:])[1])
    words = b"".join(os.fsencode(word) + b"\0" for word in [sys.executable, "-S", "-c", _REPORTER, name, *folders])
    # Python's own flags have turned faulthandler on already. It goes back on top, and passes each signal down.
    is_on = faulthandler.is_enabled() and bool(
        sys.flags.dev_mode or "faulthandler" in sys._xoptions or os.environ.get("PYTHONFAULTHANDLER")
    )
    if is_on:
        faulthandler.disable()
    faulthandler.register(lib.isolate_stack_signal(), lib.ISOLATE_REPORTER_BOX, all_threads=True)
    try:
        checked(lib.isolate_report_crashes(words, len(words)))
    finally:
        if is_on:
            faulthandler.enable(2)
