"""A worker of isolate.DataLoader dies or hangs, at each stage and under each policy."""

import itertools
import os
import signal

import faults
import pytest
import torch
from loader_support import Collate, Fault, Noisy, Numbers, Padded, Pids, Stacked, as_it_is, flat, lists, outcomes, plain
from marks import many_workers, with_and_without_workers
from processes import is_gone, wait_until
from same_support import seed_everything
from torch.utils import data

import isolate

pytestmark = many_workers
#: Far more than a good sample takes on a busy machine.
LIMIT = 3.0


def forked(dataset, batch_size=4, **given):
    """The ladder's last step takes seconds, and has tests of its own."""
    return isolate.DataLoader(dataset, batch_size, start="fork", **given)


def seeded(loader, epochs=1):
    seed_everything(0)
    return [plain(batch) for _ in range(epochs) for batch in loader]


def test_control_the_stock_loader_ends_at_a_crash_and_names_no_sample():
    with pytest.raises(RuntimeError, match="DataLoader worker") as caught:
        list(data.DataLoader(Numbers(4, [2]), 4, num_workers=1))
    assert "Numbers" not in str(caught.value)


@with_and_without_workers
@pytest.mark.parametrize("kind", [Numbers, Stacked])
@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [
        ("segfault", isolate.CrashError, "signal"),
        ("exit", isolate.CrashError, "exit"),
        ("deadlock", isolate.HangError, "deadlock"),
    ],
)
def test_raise_names_the_sample_and_the_other_batches_still_come(workers, kind, fault, error, cause):
    collate = as_it_is if kind is Stacked else None
    loader = forked(
        kind(12, [6], Fault(fault)), num_workers=workers, collate_fn=collate, describe=lambda _, i: f"{i}.ply"
    )
    first, raised, last = outcomes(loader)
    assert (first, type(raised), last) == ([0, 1, 2, 3], error, [8, 9, 10, 11])
    assert str(raised).startswith(f"{kind.__name__}[6] (6.ply)")
    assert (raised.failure.cause, raised.failure.stage, raised.failure.worker) == (cause, None, 1 if workers else None)
    assert os.path.exists(raised.failure.report)


@with_and_without_workers
@pytest.mark.parametrize("kind", [Numbers, Stacked])
@pytest.mark.parametrize("policy", ["replace", "drop", "call"])
def test_each_policy_touches_only_the_bad_samples(workers, kind, policy, new_failures):
    bad = [0, 5, 6]
    on_crash = (lambda failure: -100 - failure.index) if policy == "call" else policy
    given = {"collate_fn": as_it_is} if kind is Stacked else {}
    loader = forked(kind(12, bad), num_workers=workers, on_crash=on_crash, **given)
    if policy == "call" and kind is Stacked:
        with pytest.raises(isolate.SandboxError, match="not a list with one sample for each index"):
            list(loader)
        return
    found = flat(loader)
    if policy == "replace":
        assert [one for at, one in enumerate(found) if at not in bad] == [1, 2, 3, 4, 7, 8, 9, 10, 11]
        assert not set(found) & set(bad)
    else:
        assert found == [-100 - n if n in bad else n for n in range(12) if policy == "call" or n not in bad]
    assert flat(loader) == found
    assert sorted(failure.index for failure in new_failures()) == bad


@with_and_without_workers
def test_a_stand_in_takes_its_place_among_what_getitems_returns(workers):
    loader = forked(Padded(4, [1]), num_workers=workers, on_crash=lambda failure: None, collate_fn=as_it_is)
    for _ in range(2):
        assert [one and one["index"] for one in next(iter(loader))] == [0, None, 2, 3]


@with_and_without_workers
@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_batch_whose_samples_are_all_dropped_is_skipped(workers, batch_size):
    loader = forked(Numbers(6, [2, 3]), batch_size, num_workers=workers, on_crash="drop")
    assert [torch.as_tensor(one).tolist() for one in loader] == ([[0, 1], [4, 5]] if batch_size else [0, 1, 4, 5])


@with_and_without_workers
@pytest.mark.parametrize("policy", ["raise", "drop"])
def test_a_sample_that_spins_is_timed_out(workers, policy, new_failures):
    found = outcomes(forked(Numbers(8, [5], Fault("spin")), num_workers=workers, sample_timeout=LIMIT, on_crash=policy))
    assert found[0] == [0, 1, 2, 3]
    assert found[1] == [4, 6, 7] if policy == "drop" else isinstance(found[1], isolate.HangError)
    assert [(failure.index, failure.cause) for failure in new_failures()] == [(5, "timeout")]


def test_getitems_that_spins_is_timed_out_and_its_sample_found(new_failures):
    loader = forked(Stacked(2, [1], Fault("spin")), 2, num_workers=1, sample_timeout=LIMIT / 2, collate_fn=as_it_is)
    with pytest.raises(isolate.HangError, match=r"Stacked\[1\] timed out"):
        list(loader)


@with_and_without_workers
@pytest.mark.parametrize("kind", [Noisy, Padded])
def test_with_a_replacement_the_other_samples_keep_their_draws(workers, kind):
    def run(loader, **given):
        seed_everything(0)
        batches = loader(kind(16, given.pop("bad", ())), 4, num_workers=workers, collate_fn=as_it_is, **given)
        return [plain(sample) for _ in range(2) for batch in batches for sample in batch]

    ours, theirs = run(forked, bad=[5], on_crash="replace"), run(data.DataLoader)
    assert [at for at in range(32) if ours[at] != theirs[at]] == [5, 21]


@with_and_without_workers
@pytest.mark.parametrize("fault", ["segfault", "deadlock", "kill"])
@pytest.mark.parametrize("stage", ["sample", "getitems", "collate_fn"])
def test_after_a_passing_death_every_batch_is_as_without_it(tmp_path, workers, fault, stage, new_failures):
    once = Fault(fault, once=tmp_path / "struck")
    kind = Padded if stage == "getitems" else Noisy
    dataset, collate = kind(24, [] if stage == "collate_fn" else [13], once), Collate(once, 13)
    given = {"num_workers": workers, "collate_fn": collate, "shuffle": True, "persistent_workers": bool(workers)}
    ours = seeded(forked(dataset, **given), epochs=2)
    assert (tmp_path / "struck").exists()
    assert ours == seeded(data.DataLoader(kind(24), 4, **given), epochs=2)
    assert not new_failures()
    reports = list((tmp_path / "cache").rglob("*.json"))
    assert len(reports) == 1 or fault == "deadlock"


@pytest.mark.parametrize("fault", ["segfault", "deadlock", "kill"])
@pytest.mark.parametrize("stage", ["worker_init_fn", "setup"])
def test_a_worker_that_dies_once_before_its_first_sample_is_replaced(tmp_path, fault, stage):
    ours = seeded(forked(Noisy(), num_workers=2, **{stage: Fault(fault, once=tmp_path / "struck")}))
    assert (tmp_path / "struck").exists()
    assert ours == seeded(data.DataLoader(Noisy(), 4, num_workers=2))


@pytest.mark.parametrize("policy", ["raise", "replace", "drop"])
@pytest.mark.parametrize(("fault", "error"), [("segfault", isolate.CrashError), ("deadlock", isolate.HangError)])
@pytest.mark.parametrize(("stage", "workers"), [("worker_init_fn", 2), ("setup", 2), ("setup", 0)])
def test_a_lasting_death_before_the_first_sample_names_the_stage(stage, workers, fault, error, policy, new_failures):
    raised, *rest = outcomes(forked(Numbers(4), num_workers=workers, on_crash=policy, **{stage: Fault(fault)}))
    assert (type(raised), raised.failure.stage, rest) == (error, stage, [])
    assert not new_failures()


@pytest.mark.parametrize("stage", ["worker_init_fn", "setup"])
def test_an_exception_before_the_first_sample_ends_the_pass(stage):
    assert [type(one) for one in outcomes(forked(Numbers(), num_workers=2, **{stage: Fault("raise")}))] == [KeyError]


@with_and_without_workers
@pytest.mark.parametrize(
    ("fault", "policy"), [("segfault", "raise"), ("segfault", "replace"), ("deadlock", "drop"), ("spin", "raise")]
)
def test_a_lasting_death_in_collate_names_the_stage_and_blames_no_sample(workers, fault, policy, new_failures):
    limit = LIMIT / 2 if fault == "spin" else None
    collate = Collate(Fault(fault), 3)
    loader = forked(Numbers(6), 2, num_workers=workers, collate_fn=collate, on_crash=policy, sample_timeout=limit)
    first, raised, last = outcomes(loader)
    assert (first, raised.failure.stage, raised.failure.target, last) == ([0, 1], "collate_fn", "Numbers", [4, 5])
    assert not workers or "with the batch [2, 3]" in str(raised)
    assert not new_failures()


class DiesOnArrival(Numbers):
    def __setstate__(self, state):
        faults.library().segfault()


def test_a_death_while_a_fresh_worker_starts_names_the_stage():
    with pytest.raises(isolate.CrashError, match="while its sandbox was starting"):
        list(isolate.DataLoader(DiesOnArrival(), num_workers=1, start="fresh", retries=0))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_a_worker_that_is_signalled_from_outside_loses_nothing(number, new_failures):
    loader = forked(Pids(40), 2, num_workers=2, persistent_workers=True)
    for _ in range(2):
        seen = []
        for step, (indices, pids, _) in enumerate(loader):
            seen += indices.tolist()
            if step in (3, 19):  # with tasks to do, and idle
                os.kill(pids[0].item(), number)
        assert seen == list(range(40))
    assert not new_failures()


def test_a_slow_trainer_does_not_shift_the_blame(new_failures):
    batches = iter(forked(Pids(8, [2]), 1, num_workers=1, prefetch_factor=4, retries=0, on_crash="drop"))
    _, pid, _ = next(batches)
    wait_until(lambda: is_gone(pid.item()))
    assert flat(index for index, _, _ in batches) == [1, 3, 4, 5, 6, 7]
    assert [failure.index for failure in new_failures()] == [2]


def test_a_death_in_a_batch_that_nobody_waits_for_does_not_harm_the_next_epoch(tmp_path):
    loader = forked(Numbers(12, [3], Fault(once=tmp_path / "struck")), 1, num_workers=2, persistent_workers=True)
    assert lists(itertools.islice(loader, 1)) == [[0]]
    assert flat(loader) == list(range(12))


class Damaging(Numbers):
    def sample(self, index):
        if index in (1, 6):
            getattr(faults.library(), "damage_heap" if index == 1 else "use_heap")()
        return index


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sample_that_dies_of_an_earlier_ones_damage_is_delivered(workers, new_failures):
    assert flat(forked(Damaging(12), num_workers=workers, on_crash="drop")) == list(range(12))
    assert not new_failures()


class DiesInCompany(Stacked):
    def __getitems__(self, indices):
        return super().__getitems__(indices) if len(indices) == 1 else self.fault()


@pytest.mark.parametrize("workers", [0, 1])
def test_getitems_that_dies_only_for_a_whole_batch_is_named(workers):
    with pytest.raises(isolate.CrashError, match=r"(?s)during __getitems__.*\[0, 1, 2, 3\] loads alone"):
        list(forked(DiesInCompany(4), num_workers=workers))


@with_and_without_workers
def test_max_failures_stops_the_run(workers):
    with pytest.raises(isolate.CrashError, match="more than max_failures=2"):
        list(forked(Numbers(12, [1, 5, 9]), num_workers=workers, on_crash="drop", max_failures=2))


class ByList(Numbers):
    def __getitem__(self, indices):
        return [Numbers.__getitem__(self, index) for index in indices]


@with_and_without_workers
def test_where_a_list_is_one_index_its_replacement_is_another_list(workers):
    batches = data.BatchSampler(data.SequentialSampler(range(12)), 4, False)
    first, second, third = forked(ByList(12, [5]), None, sampler=batches, num_workers=workers, on_crash="replace")
    assert (first, third) == ([0, 1, 2, 3], [8, 9, 10, 11])
    assert second in (first, third)


@with_and_without_workers
def test_a_replacement_comes_from_the_sampler_even_for_its_first_index(workers):
    ahead = {"prefetch_factor": 1} if workers else {}
    given = {"sampler": [50, 7, 90, 31], "num_workers": workers, "on_crash": "replace", **ahead}
    for loader in (forked(Numbers(100, [50, 7]), 1, **given), forked(Numbers(100), 1, avoid=[50, 7], **given)):
        found = flat(loader)
        assert (set(found), found[2:]) == ({90, 31}, [90, 31])


@with_and_without_workers
def test_with_no_good_sample_to_take_it_says_so(workers):
    with pytest.raises(isolate.CrashError, match="no good sample was found"):
        list(forked(Numbers(2, [0, 1]), num_workers=workers, on_crash="replace"))


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_batch_that_cannot_be_unpickled_fails_alone():
    loader = forked([torch.tensor(0), Unreadable(), torch.tensor(2)], None, num_workers=1, collate_fn=as_it_is)
    first, raised, last = outcomes(loader)
    assert (first, last) == (0, 2)
    assert "cannot be unpickled" in str(raised)


def test_large_requests_and_replies_cross_while_workers_die(tmp_path):
    size = 25_000  # Each fills most of a packet, so both ends wait to send.
    dataset = Numbers(size * 12, [size * 5], Fault("kill", once=tmp_path / "struck"))
    loader = forked(dataset, size, num_workers=1, prefetch_factor=10, collate_fn=as_it_is, max_calls=size * 3)
    assert [number for batch in loader for number in batch] == list(range(size * 12))
