"""What native/speedups/series.c needs to know of a sandbox, to loop over a series of calls."""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable
from typing import Any

from isolate._diagnosis.blackbox import BlackBox
from isolate._native import address_of, function_address, lib, series
from isolate._process import files
from isolate._process.inheritance import THOROUGH_CHECKS, Inheritance
from isolate._process.protocol import REQUESTS
from isolate._transport.reply_log import LogWriter
from isolate._transport.simple import TYPES

_FIELDS = struct.Struct("5P4q")


class QuickLoop:
    def __init__(self, box: BlackBox, log: LogWriter, watched: Inheritance | None) -> None:
        start = address_of(box.progress)
        self._log = log
        self._check_files = files.between_calls if watched and watched.has_files else None
        self._addresses = (
            *(start + offset for offset in (8 * REQUESTS, lib.ISOLATE_BOX_OFFERED, lib.ISOLATE_BOX_NOTE)),
            function_address("isolate_output_mark"),
            function_address("isolate_check_connections") if watched and watched.has_connections else 0,
        )

    def run(self, following: list[Any], plan_for: Callable[[Any], Any], number: int, mark: int) -> Any:
        """Logs calls, from the request with that number on, until it returns or raises for the last of `following`.

        It goes on only while the mark of the sandbox's output and events stays as it is.
        """
        fields = _FIELDS.pack(*self._addresses, number, THOROUGH_CHECKS, mark, len(sys.modules))
        return series.serve(
            following, plan_for, self._log.cursor.obj, TYPES, self._log.packing, fields, self._check_files
        )
