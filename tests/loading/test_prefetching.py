"""A worker goes on loading while the trainer is busy, whatever it says and however large its batches are."""

import logging
import multiprocessing
import sys
import time
import warnings

import faults
import numpy as np
import pytest
from processes import wait_until

import isolate

torch = pytest.importorskip("torch")
both_loaders = pytest.mark.parametrize(
    "loader", [torch.utils.data.DataLoader, isolate.DataLoader], ids=["torch", "own"]
)
LOG = logging.getLogger("prefetching")


class Counted:
    def __init__(self, load, length):
        self.load, self.length, self.loaded = load, length, multiprocessing.Value("i", 0)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.value += 1
        return self.load(index)


def talk(index):
    print("print", index, file=sys.stderr)
    LOG.warning("record %d", index)
    warnings.warn(f"warning {index}", stacklevel=1)
    return index


def said(count):
    return [f"{kind} {index}" for index in range(count) for kind in ("print", "record", "warning")]


@pytest.fixture
def lines(capfd):
    """Gives what has reached stderr, where records and warnings go too."""
    handler = logging.lastResort  # It writes to what sys.stderr is at the time.
    LOG.addHandler(handler)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "warning ")
        warnings.showwarning = lambda message, *rest: print(message, file=sys.stderr)
        yield lambda: capfd.readouterr().err.splitlines()
    LOG.removeHandler(handler)


@both_loaders
def test_a_worker_that_logs_warns_and_prints_loads_ahead_and_all_comes_in_order(loader, lines):
    dataset = Counted(talk, 2000)
    batches = iter(loader(dataset, 1000, num_workers=1))
    wait_until(lambda: dataset.loaded.value == 2000)
    assert torch.cat(list(batches)).tolist() == list(range(2000))
    assert lines() == said(2000)


def test_what_was_said_before_a_crash_is_kept(lines):
    dataset = Counted(lambda index: faults.library().segfault() if index == 1000 else talk(index), 1001)
    batches = iter(isolate.DataLoader(dataset, 1001, num_workers=1, retries=0))
    wait_until(lambda: dataset.loaded.value == 1001)
    with pytest.raises(isolate.CrashError):
        next(batches)
    assert lines()[:3000] == said(1000)


@both_loaders
@pytest.mark.parametrize("size", [8, 2_000, 40_000, 100_000])
@pytest.mark.parametrize("make", [np.ndarray.tobytes, np.asarray])
def test_two_hundred_batches_can_wait_for_the_trainer(loader, size, make):
    dataset = Counted(lambda index: make(np.full(size, index, np.uint8)), 200)
    batches = iter(loader(dataset, None, num_workers=1, prefetch_factor=200, collate_fn=lambda one: one))
    wait_until(lambda: dataset.loaded.value == 200)
    assert [bytes(batch) for batch in batches] == [bytes([index]) * size for index in range(200)]


def test_unread_records_take_bounded_memory_and_none_is_lost(caplog):
    dataset = Counted(lambda index: LOG.warning("%d %s", index, "x" * 90_000) or index, 900)
    batches = iter(isolate.DataLoader(dataset, 900, num_workers=1))
    wait_until(lambda: dataset.loaded.value > 700)
    time.sleep(0.3)
    assert dataset.loaded.value < 800
    assert len(next(batches)) == 900
    assert [int(message.split()[0]) for message in caplog.messages] == list(range(900))


def test_a_slow_handler_does_not_keep_a_sample_that_logs_for_ever_from_timing_out():
    def log_for_ever():
        while True:
            LOG.warning("again")
            time.sleep(0.0005)

    handler = logging.Handler()
    handler.emit = lambda record: time.sleep(0.002)
    LOG.addHandler(handler)
    try:
        with pytest.raises(isolate.HangError):
            isolate.sandboxed(log_for_ever, timeout=0.3, retries=0)()
    finally:
        LOG.removeHandler(handler)


def test_more_tasks_than_a_socket_holds_all_come_back():
    loader = isolate.DataLoader(range(300_000), 200, num_workers=1, prefetch_factor=1500)
    assert torch.equal(torch.cat(list(loader)), torch.arange(300_000))
