"""A new worker takes an IterableDataset up only where it can show that the batches are those of an undisturbed run."""

import functools
import random

import pytest
import stream_support as streams
from loader_support import children, flat, plain
from marks import many_workers
from same_support import seed_everything
from stream_support import Crashes, Log
from torch.utils import data

import isolate

pytestmark = many_workers


def iterable(kind, *args):
    return type(kind.__name__, (kind, data.IterableDataset), {"__module__": __name__})(*args)


def forked(dataset, batch_size=4, **given):
    return isolate.DataLoader(dataset, batch_size, start="fork", **given)


def noisy_collate(samples):
    return data.default_collate(samples), random.random()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "kind",
    [
        streams.Rows,
        streams.Whole,
        streams.Shuffled,
        streams.Counting,
        streams.WithCursor,
        streams.RaisesOnLoad,
        streams.CrashesOnLoad,
        streams.RaisesOnSave,
    ],
)
def test_two_passes_are_those_of_an_undisturbed_run(tmp_path, kind, workers):
    def run(make, read):
        seed_everything(0)
        dataset = iterable(kind, 502, read)
        loader = make(dataset, 4, num_workers=workers, persistent_workers=bool(workers), collate_fn=noisy_collate)
        return [(plain(batch), random.random()) for _ in range(2) for batch in loader]

    crashes = streams.Signals([0, 9, 400, 405, 501], tmp_path)
    assert run(functools.partial(forked, retries=3), crashes) == run(data.DataLoader, int)
    assert crashes.have_struck


@pytest.mark.parametrize("workers", [0, 1])
def test_a_crash_in_a_later_pass_replays_that_pass(tmp_path, workers):
    def run(make, crash):
        seed_everything(0)
        (tmp_path / "struck 30").touch()
        dataset = iterable(streams.Rows, 60, streams.Signals([30], tmp_path))
        loader = make(dataset, 4, num_workers=workers, persistent_workers=bool(workers))
        first = plain(list(loader))
        if crash:
            (tmp_path / "struck 30").unlink()
        return first, plain(list(loader))

    assert run(forked, True) == run(data.DataLoader, False)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_that_raised_is_not_raised_again(tmp_path, workers):
    def collate(samples):
        return 1 // (samples[0] != 4) and samples

    batches = iter(forked(iterable(streams.Whole, 16, Crashes([9], tmp_path)), num_workers=workers, collate_fn=collate))
    assert next(batches) == [0, 1, 2, 3]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [[8, 9, 10, 11], [12, 13, 14, 15]]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (streams.Whole, None),
        (streams.Shuffled, "from its state_dict.*other samples.*over 100,000 samples back"),
        (streams.RaisesOnLoad, "ValueError: no such shard"),
        (streams.CrashesOnLoad, "from its state_dict.*exit"),
        (streams.RaisesOnSave, "state_dict.. gave TypeError"),
    ],
)
def test_far_from_the_start_it_takes_a_whole_state_dict(tmp_path, kind, reason, workers):
    loader = forked(iterable(kind, 120_000, Crashes([110_500], tmp_path)), 1000, num_workers=workers)
    if reason is None:
        assert flat(loader) == list(range(120_000))
        return
    given = []
    with pytest.raises(isolate.CrashError, match=reason) as caught:
        given.extend(loader)
    assert caught.value.failure.signal == "SIGSEGV"
    assert flat(given) == list(kind(120_000))[:110_000]


def test_with_no_retries_the_pass_is_not_replayed(tmp_path):
    log = Log(tmp_path / "log", Crashes([30], tmp_path, "kill"))
    with pytest.raises(isolate.CrashError, match="retries=0"):
        list(forked(iterable(streams.Rows, 60, log), num_workers=1, retries=0))
    assert len(log.rows_by_process()) == 1


def test_a_renewal_resumes_from_a_whole_state_dict(tmp_path):
    log, before = Log(tmp_path / "log"), children()
    loader = forked(iterable(streams.Whole, 300, log), num_workers=1, max_calls=100, persistent_workers=True)
    assert flat(loader) == list(range(300))
    assert [rows[0] for rows in log.rows_by_process().values()][:3] == [0, 64, 164]
    assert len(children() - before) == 2  # the template, and the last worker
    assert flat(loader) == list(range(300))


@pytest.mark.parametrize("kind", [streams.Shuffled, streams.Unrepeatable, streams.RaisesOnLoad, streams.CrashesOnLoad])
def test_a_renewal_waits_if_the_successor_gives_other_rows(tmp_path, kind):
    log = Log(tmp_path / "log")
    batches = list(forked(iterable(kind, 300, log), num_workers=1, max_calls=100, collate_fn=list))
    rows = [row[0] if kind is streams.Unrepeatable else row for batch in batches for row in batch]
    assert rows == list(kind(300) if kind is streams.Shuffled else range(300))
    assert next(iter(log.rows_by_process().values())) == list(range(300))
