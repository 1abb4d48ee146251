"""Brings a sandbox's prints, warnings and log records to the caller, whose streams and handlers may be anything."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import sys
import threading
import time
import warnings
from typing import Any

from isolate._diagnosis.failure import Failure
from isolate._native import lib
from isolate._process import exceptions
from isolate._process.descriptors import close_private
from isolate._process.events import EventWriter
from isolate._process.spool import SpoolEnds

_LONGEST_TEXT = 16_000
_PLAIN = (Failure, str, int, float, bool, type(None))


class _Unbuffered(io.FileIO):
    def write(self, data: Any) -> int:
        """A signal cuts a write to a pipe short, and the text layer would not write the rest."""
        rest = whole = memoryview(memoryview(data).tobytes())
        while rest:
            if (written := super().write(rest)) is None:  # A program has made the pipe non-blocking.
                time.sleep(0.001)
            rest = rest[written or 0 :]
        return len(whole)


def divert(stdout: SpoolEnds, stderr: SpoolEnds, events: EventWriter) -> None:
    """In the sandbox: sends output to the two spools, and warnings and threads' uncaught exceptions to `events`."""
    has_relay = lib.isolate_start_relay(stdout.reader, stdout.file, stderr.reader, stderr.file) == 0  # `ulimit -u`
    for spool, target, name in ((stdout, 1, "stdout"), (stderr, 2, "stderr")):
        os.dup2(spool.writer if has_relay else spool.file, target)
        close_private(spool.writer)
        _replaced.append(getattr(sys, name))
        # Code may have kept the original stream, so it is set up again in place. This drops the caller's unwritten
        # text, and takes no lock that a thread of the caller's might have held.
        stream: Any = getattr(sys, f"__{name}__")
        if type(stream) is not io.TextIOWrapper:
            stream = io.TextIOWrapper.__new__(io.TextIOWrapper)
        with contextlib.suppress(ValueError):
            _replaced.append(stream.buffer)
        stream.__init__(_Unbuffered(target, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
        setattr(sys, name, stream)
    lib.isolate_unbuffer_stdout()

    def show_warning(
        message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None
    ) -> None:
        text = _shortened(str(message))
        if not events.send(("warning", text, category, filename, lineno)):
            sys.stderr.write(warnings.formatwarning(text, category, filename, lineno))

    def thread_died(facts: Any) -> None:
        threading.__excepthook__(facts)
        if facts.exc_value and facts.exc_type is not SystemExit:
            encodings, text, *origin = exceptions.pack(facts.exc_value, events.side)
            for kept in (encodings, encodings[-2:], []):  # fewer and fewer, until the event is small enough
                if events.send(("thread", (kept, text[-_LONGEST_TEXT:], *origin))):
                    break

    warnings.showwarning = show_warning
    threading.excepthook = thread_died


#: Keeps the caller's streams alive in a fork. A stream that was freed would write its buffer a second time.
_replaced: list[Any] = []


def divert_logging(events: EventWriter) -> None:
    """In the sandbox: sends each record to the caller's handlers. Handlers that are added later run here as well."""
    inherited = {id(handler): handler for logger in _loggers() for handler in logger.handlers}

    def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
        handled = False
        one: logging.Logger | None = logger
        while one:
            for handler in one.handlers:
                if id(handler) not in inherited and record.levelno >= handler.level:
                    handler.handle(record)
                    handled = True
            one = one.parent if one.propagate else None
        fields = {name: value if type(value) in _PLAIN else str(value) for name, value in vars(record).items()}
        trace = record.exc_text or (record.exc_info and logging.Formatter().formatException(record.exc_info))
        try:
            message = record.getMessage()
        except (TypeError, ValueError, KeyError):  # A faulty logging call is no reason to lose a sample.
            message = f"{record.msg} {record.args}"
        fields.update(msg=message, args=None, exc_info=None, exc_text=trace or None)
        if events.send(("log", fields, handled)):
            return
        fields = {name: _shortened(value) if type(value) is str else value for name, value in fields.items()}
        if not events.send(("log", fields, handled)):
            print(message, trace or "", file=sys.stderr)

    logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign, assignment]


def _shortened(text: str) -> str:
    excess, half = len(text) - _LONGEST_TEXT, _LONGEST_TEXT // 2
    return f"{text[:half]} [{excess:,} characters left out] {text[-half:]}" if excess > 0 else text


def _loggers() -> list[logging.Logger]:
    return [logging.root, *(one for one in logging.root.manager.loggerDict.values() if isinstance(one, logging.Logger))]


def warning_filters() -> list[Any]:
    """The list of filters that is in force. From Python 3.14, `catch_warnings` may keep it in a context variable."""
    module: Any = warnings
    filters: list[Any] = module._get_filters() if sys.version_info >= (3, 14) else module.filters
    return filters


def show_warning(text: str, category: type[Warning], filename: str, line: int) -> None:
    """In the caller. The sandbox has applied the filters already."""
    message = category.__new__(category, text)
    warnings._showwarnmsg(warnings.WarningMessage(message, category, filename, line))  # type: ignore[attr-defined]


def show_record(fields: dict[str, Any], handled: bool) -> None:
    logger = logging.getLogger(fields["name"])
    if logger.hasHandlers() or not handled:
        logger.callHandlers(logging.makeLogRecord(fields))
