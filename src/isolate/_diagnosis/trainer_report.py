"""The reporter that native/trainer_crash.c starts when a process outside any sandbox crashes under `run`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
from typing import NoReturn

from isolate import _torch_internals
from isolate._diagnosis import python_stacks, reportfile
from isolate._diagnosis.blackbox import BlackBox
from isolate._diagnosis.examine import examine_exit
from isolate._diagnosis.failure import Failure
from isolate._diagnosis.native_stacks import AddressSpace
from isolate._maps import parse_maps
from isolate._native import lib
from isolate._startup.environment import run_options

_SI_TKILL = -6
_IN_LOADER = "a DataLoader with no workers loads in the trainer. Under --on-crash replace it has a sandbox, and goes on"
_ELSEWHERE = (
    "only what a DataLoader loads runs in a sandbox. To contain this code, wrap its function with isolate.sandboxed"
)
_RAISED = "the signal was raised, or passed on by a handler such as faulthandler, so its first cause is not known"


def main(program: str) -> NoReturn:
    try:
        if failure := _examine(BlackBox(lib.ISOLATE_REPORTER_BOX), program):
            failure = reportfile.save(failure, (run_options() or {}).get("report_dir"), lambda: False)
            with contextlib.suppress(OSError):
                os.write(2, f"isolate: {failure}\n".encode(errors="backslashreplace"))
    except Exception as error:
        os.write(2, f"isolate: {program!a} has crashed, and its report has failed too: {error!a}\n".encode())
    finally:
        os._exit(0)  # PYTHONINSPECT would give a prompt.


def _examine(box: BlackBox, program: str) -> Failure | None:
    record, thread = box.record(), box.dying_thread()
    frames = AddressSpace(parse_maps(box.maps_text())).stack(thread.addresses)
    is_raised = record.code == _SI_TKILL and not any("abort" in (frame.function or "") for frame in frames)
    # faulthandler raises again the SIGABRT with which someone asks for the stacks. A crash comes through abort().
    if is_raised and record.signal == signal.SIGABRT and any(frame.function for frame in frames):
        return None
    incident = examine_exit(box, None, b"")
    if incident.hint and "start=" in incident.hint:  # That advice is about sandboxes.
        incident = dataclasses.replace(incident, hint=None)
    own = python_stacks.parse(box.python_text()).get(thread.python_id, ())
    if own != incident.python_stack:  # A pool's thread shows what it ran, and the main thread shows who asked.
        incident = dataclasses.replace(incident, python_stack=(*own, *incident.python_stack))
    calls = "\n".join(own)
    is_in_loader = "/torch/utils/data/_utils/fetch.py:" in calls and "/_utils/worker.py:" not in calls
    remarks = [f"process {os.getppid()} is no sandbox, so nothing could be tried again or replaced"]
    remarks += [_RAISED] * is_raised + [_IN_LOADER if is_in_loader else _ELSEWHERE]
    return Failure(
        **vars(incident),
        target=program,
        stage="trainer",
        remarks=tuple(remarks),
        rank=_torch_internals.rank(),
        replay="no",
    )
