"""An IterableDataset is resumed, or raises. It never ends early, or starts again, in silence."""

import os
import signal

import pytest
from loader_support import Collate, Fault, Pids, Resumable, Stream, flat, lists, outcomes, plain
from marks import many_workers, with_and_without_workers
from processes import is_gone, wait_until
from same_support import seed_everything
from stream_support import Log
from torch.utils import data

import isolate

pytestmark = many_workers


def forked(dataset, batch_size=2, **given):
    return isolate.DataLoader(dataset, batch_size, start="fork", **given)


def stock(length, workers):
    return lists(data.DataLoader(Stream(length), 2, num_workers=workers))


def with_pids(kind, length):
    stream = kind()
    stream.numbers = Pids(length)
    return stream


@with_and_without_workers
@pytest.mark.parametrize("fault", ["segfault", "deadlock", "kill"])
@pytest.mark.parametrize("stage", ["sample", "collate_fn"])
def test_with_a_state_dict_it_goes_on_with_the_same_draws(tmp_path, workers, fault, stage):
    def run(loader, bad):
        seed_everything(0)
        once = Fault(fault, once=tmp_path / "struck")
        batches = loader(Resumable(21, bad, once, noisy=True), 2, num_workers=workers, collate_fn=Collate(once, 11))
        return [plain(batch) for _ in range(2) for batch in batches]

    ours = run(forked, [11] if stage == "sample" else [])
    assert (tmp_path / "struck").exists()
    assert ours == run(data.DataLoader, [])


@with_and_without_workers
@pytest.mark.parametrize("bad", [1, 9])
def test_without_one_the_pass_is_replayed(tmp_path, workers, bad):
    loader = forked(Stream(12, [bad], Fault(once=tmp_path / "struck")), num_workers=workers)
    assert lists(loader) == stock(12, workers)


@with_and_without_workers
@pytest.mark.parametrize("stage", ["iteration", "collate_fn"])
def test_without_one_and_with_no_retries_a_death_raises_and_nothing_comes_twice(tmp_path, workers, stage):
    once = Fault(once=tmp_path / "struck")
    dataset = Stream(40, [9] if stage == "iteration" else [], once)
    collate = Collate(once, 9)
    loader = forked(dataset, num_workers=workers, collate_fn=collate, persistent_workers=bool(workers), retries=0)
    *batches, raised = outcomes(loader)
    assert batches == stock(40, workers)[: len(batches)]
    assert isinstance(raised, isolate.CrashError)
    assert "cannot be resumed" in str(raised)
    assert raised.failure.stage == stage or not workers
    assert lists(loader) == stock(40, workers)


@with_and_without_workers
@pytest.mark.parametrize("stage", ["iteration", "collate_fn"])
def test_an_item_that_always_crashes_ends_the_pass_with_an_error(workers, stage):
    loader = forked(Resumable(40, [9] * (stage == "iteration")), num_workers=workers, collate_fn=Collate(Fault(), 9))
    *batches, raised = outcomes(loader)
    assert batches == stock(40, workers)[: len(batches)]
    assert raised.failure.confirmed == "fork"


@with_and_without_workers
def test_an_item_that_spins_is_timed_out(workers):
    with pytest.raises(isolate.HangError, match="timed out during iteration"):
        list(forked(Resumable(12, [7], Fault("spin")), 1, num_workers=workers, sample_timeout=3))


@pytest.mark.parametrize("kind", [Stream, Resumable])
def test_a_worker_that_is_killed_while_idle(tmp_path, kind):
    log, seen = Log(tmp_path / "log"), []
    for batch in forked(kind(12, range(12), lambda: log(0)), num_workers=2, prefetch_factor=1):
        seen += batch.tolist()
        if len(seen) == 4:
            os.kill(pid := min(log.rows_by_process()), signal.SIGKILL)
            wait_until(lambda: is_gone(pid))
    assert sorted(seen) == list(range(12))


@pytest.mark.parametrize("kind", [Stream, Resumable])
def test_a_worker_that_is_replaced_after_its_last_item_does_not_start_again(kind):
    loader = forked(kind(3), 4, num_workers=1, prefetch_factor=3, max_calls=1)
    assert lists(loader) == [[0, 1, 2]]


def test_max_calls_waits_for_the_end_of_a_pass_that_cannot_be_resumed():
    loader = forked(with_pids(Stream, 12), num_workers=1, max_calls=4, persistent_workers=True)
    batches = [*loader, *loader]
    assert flat(indices for indices, _, _ in batches) == list(range(12)) * 2
    assert len(set(flat(pids for _, pids, _ in batches))) == 2


class OtherStateDict(Resumable):
    def state_dict(self, samples_seen):
        return {}


@with_and_without_workers
def test_a_state_dict_that_fails_harms_no_pass_that_goes_well(workers):
    assert lists(forked(OtherStateDict(12), num_workers=workers)) == stock(12, workers)
    with pytest.raises(isolate.CrashError, match="SIGSEGV"):
        list(forked(OtherStateDict(12, [9]), num_workers=workers))


class Counting(data.IterableDataset):
    def __iter__(self):
        return iter(range(6))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("bad", [0, 2])
@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_an_exception_in_one_batch_does_not_end_the_pass(workers, bad, raised, seen):
    def collate(samples):
        if bad in samples:
            raise raised
        return samples

    batches = iter(isolate.DataLoader(Counting(), 2, num_workers=workers, collate_fn=collate))
    for first in (0, 2, 4):
        if first == bad:
            with pytest.raises(seen):
                next(batches)
        else:
            assert next(batches) == [first, first + 1]
    assert list(batches) == []
