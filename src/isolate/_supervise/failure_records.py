"""Brings the log record of a failure to the trainer's logger.

A sandbox's records reach its caller anyway. A worker of torch's loader has no such channel, so its records ride on the
pickle of its next result, and unpickling logs them in the trainer. No thread or patch is needed there.
"""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Iterable
from typing import Any

from isolate._diagnosis import reportfile
from isolate._diagnosis.failure import Failure
from isolate._process import server
from isolate._supervise.run_log import run_log


def log_failure(level: int, text: str, failure: Failure) -> None:
    """`failure` is one from the run's log, or is as brief."""
    if (outbox := _outbox()) is None:
        logging.getLogger("isolate").log(level, "isolate: %s", text, extra={"failure": failure})
        return
    trainer = getattr(multiprocessing.parent_process(), "pid", None)
    record = [os.urandom(8).hex(), trainer, level, text, reportfile.to_json(failure)]
    run_log().add_record(record)  # for a result that the trainer never takes
    outbox.add(record)


def remind_trainer() -> None:
    """In a worker of torch's loader: has the trainer log what earlier workers could not bring it."""
    if run_log().records and (outbox := _outbox()):
        outbox.add(None)


class _Outbox:
    """Stands in for `put` of the worker's queue of results."""

    def __init__(self, put: Any) -> None:
        self._put = put
        self._records: list[Any] = []

    def add(self, record: Any) -> None:
        self._records.append(record)

    def __call__(self, result: Any, *args: Any, **kwargs: Any) -> Any:
        records, self._records = self._records, []
        return self._put(_WithRecords(result, records) if records else result, *args, **kwargs)


class _WithRecords:
    def __init__(self, result: Any, records: list[Any]) -> None:
        self._arguments = result, list(filter(None, records))

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._arguments


def _arrive(result: Any, records: Iterable[Any]) -> Any:
    with contextlib.suppress(Exception):  # A faulty handler is no reason to lose a batch.
        run_log().log_records(records)
    return result


def _outbox() -> _Outbox | None:
    """None unless this is a worker of torch's loader, or of one that is made after it."""
    if server.current or not multiprocessing.current_process().daemon:
        return None
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    for frame, _ in traceback.walk_stack(main):
        queue = frame.f_locals.get("data_queue") if frame.f_code.co_name == "_worker_loop" else None
        if queue is not None and type(queue).__module__ == "multiprocessing.queues":
            if not isinstance(queue.put, _Outbox):
                queue.put = _Outbox(queue.put)
            return queue.put
    return None
