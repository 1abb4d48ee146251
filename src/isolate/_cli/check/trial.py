"""A trial's process: it loads the dataset in one way, and tells how that went."""

from __future__ import annotations

import sys

from .. import CannotRun
from ..doctor.events import Reporter
from ..factory import load_factory
from . import cures, reference, ways
from .orders import AGAIN, REHEARSAL, SERIAL, THREADS, Orders
from .seeds import SeedTorchOnImport

_TRIALS = {SERIAL: reference.record, AGAIN: reference.repeat, REHEARSAL: reference.rehearse, THREADS: ways.in_threads}


def main() -> None:
    reporter, fields = Reporter.begin()
    orders = Orders(**fields)
    sys.meta_path.insert(0, SeedTorchOnImport())
    try:
        reporter.tell("building")
        factory = load_factory(orders.factory)
        reporter.tell("done", **_TRIALS.get(orders.way, ways.in_workers)(factory, orders, reporter))
    except CannotRun as refusal:
        reporter.tell("done", refusal=str(refusal))
    except Exception as error:
        ways.fail(reporter, error)


if __name__ == "__mp_main__":  # A spawned worker, or a fresh sandbox.
    cures.decorate()

if __name__ == "__main__":
    main()
