"""The main module of a trial's process, which loads the dataset in one way and reports events to the TrialRunner."""

from __future__ import annotations

import sys

from .. import CannotRun
from ..doctor.events import Reporter
from ..factory import load_factory
from . import cures, parallel, serial
from .config import SERIAL, SERIAL_AGAIN, THREAD_SEEDING, THREADS, TrialConfig
from .seeding import SeedTorchOnImport

_TRIALS = {
    SERIAL: serial.record_reference,
    SERIAL_AGAIN: serial.check_repeatability,
    THREAD_SEEDING: serial.check_thread_seeding,
    THREADS: parallel.load_in_threads,
}


def main() -> None:
    reporter, fields = Reporter.begin()
    config = TrialConfig(**fields)
    sys.meta_path.insert(0, SeedTorchOnImport())
    try:
        reporter.send("building")
        factory = load_factory(config.factory)
        reporter.send("done", **_TRIALS.get(config.way, parallel.load_in_workers)(factory, config, reporter))
    except CannotRun as refusal:
        reporter.send("done", refusal=str(refusal))
    except Exception as error:
        parallel.report_and_exit(reporter, error)


if __name__ == "__mp_main__":  # A spawned worker, or a fresh sandbox.
    cures.decorate()

if __name__ == "__main__":
    main()
