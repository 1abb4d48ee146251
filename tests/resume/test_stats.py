"""`loader.stats()`."""

import time

import pytest
from loader_support import Fault, Numbers, Stacked, Stream
from marks import with_and_without_workers

import isolate


def counts(loader):
    stats = loader.stats()
    assert {type(value) for value in stats.values()} == {int, float}
    return [stats[name] for name in ("samples", "batches", "bad_samples", "restarts")]


def keep_even(record, options, out):
    return record % 2 == 0


@with_and_without_workers
@pytest.mark.parametrize("dataset", [Numbers, Stream, Stacked])
def test_it_counts_what_was_delivered_over_all_passes(dataset, workers):
    loader = isolate.DataLoader(dataset(10), 4, num_workers=workers, collate_fn=list)
    assert counts(loader) == [0, 0, 0, 0]
    batches = len(list(loader))
    next(iter(loader))
    assert counts(loader) == [14, batches + 1, 0, 0]


@with_and_without_workers
@pytest.mark.parametrize("dataset", [Numbers, Stacked])
def test_a_caught_exception_is_a_bad_sample_and_no_restart(dataset, workers):
    loader = isolate.DataLoader(
        dataset(10, [3], Fault("raise")), 4, num_workers=workers, on_crash="drop", catch=KeyError, collate_fn=list
    )
    assert len([*loader, *loader]) == 6
    assert counts(loader) == [18, 6, 1, 0]


@pytest.mark.parametrize("options", [{"num_workers": 2}, {}, {"sample_timeout": 60}])
def test_a_kill_is_a_restart_and_no_bad_sample(options, tmp_path):
    loader = isolate.DataLoader(Numbers(8, [3], Fault("kill", once=tmp_path / "once")), 2, **options)
    assert len(list(loader)) == 4
    assert counts(loader) == [8, 4, 0, 1]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_renewal_is_a_restart(workers):
    loader = isolate.DataLoader(Numbers(10), 2, num_workers=workers, max_calls=4)
    assert len(list(loader)) == 5
    assert counts(loader) == [10, 5, 0, 2]


@pytest.mark.parametrize("lock", [None, "stats"])
def test_batcher_counts_the_rows_that_are_kept(lock):
    batcher = isolate.Batcher(Numbers(10), keep_even, shape=(), batch_size=4, lock=lock)
    assert len(list(batcher)) == 3
    assert counts(batcher) == [5, 3, 0, 0]


class Slow(Numbers):
    def sample(self, index):
        time.sleep(0.05)
        return index


def test_the_wait_has_the_time_of_loading_and_not_that_of_the_trainer():
    loader, began, in_steps = isolate.DataLoader(Slow(4)), time.perf_counter(), 0.0
    for _ in loader:
        time.sleep(0.1)
        in_steps += 0.1
    assert 0.2 <= loader.stats()["wait_seconds"] <= time.perf_counter() - began - in_steps
