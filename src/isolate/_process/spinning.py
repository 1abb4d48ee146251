"""Keeps OpenMP's idle threads in one worker from spinning on the cores of the others."""

from __future__ import annotations

from isolate import _torch_internals
from isolate._native import lib


def stop_among_workers() -> None:
    """Call it in a sandbox, once that knows whether it is a loader's worker or serves one.

    A worker that is alone keeps spinning, which makes a series of short parallel regions over twice as quick.
    """
    if (worker := _torch_internals.worker_info()) and worker.num_workers > 1:
        lib.isolate_stop_spinning()
