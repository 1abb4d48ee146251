"""isolate.DataLoader with the ladder, the other options, and datasets that are decorated or made of others."""

import os
import sys
import threading

import faults
import psutil
import pytest
from loader_support import Collate, Fault, Numbers, Pids, Resumable, Stacked, as_it_is, flat, is_fresh, outcomes
from marks import many_workers, with_and_without_workers
from torch.utils import data

import isolate

pytestmark = many_workers


def said_fresh(caplog):
    return sum("It works in a fresh interpreter" in record.getMessage() for record in caplog.records)


class Where(Numbers):
    def sample(self, index):
        return index, is_fresh(), os.environ.get("LOADER_TEST_VARIABLE", "")


@pytest.mark.parametrize(
    "given", [{"start": "fresh"}, {"env": {"LOADER_TEST_VARIABLE": "x"}, "python": sys.executable, "num_workers": 1}]
)
def test_a_fresh_interpreter_can_be_asked_for(given):
    variable = "x" if "env" in given else ""
    assert list(isolate.DataLoader(Where(2), 2, collate_fn=as_it_is, **given)) == [
        [(0, True, variable), (1, True, variable)]
    ]


@pytest.mark.parametrize(
    ("stage", "fault", "workers"),
    [
        ("sample", "deadlock", 2),
        ("sample", "cuda", 1),
        ("sample", "segfault", 0),
        ("collate_fn", "deadlock", 0),
        ("collate_fn", "segfault", 1),
        ("worker_init_fn", "deadlock", 1),
        ("iteration", "deadlock", 1),
    ],
)
def test_what_fails_only_in_a_fork_moves_to_a_fresh_interpreter(stage, fault, workers, caplog, tmp_path, new_failures):
    fails = Fault(fault, in_forks_only=True)
    if stage == "iteration":
        dataset = Resumable(8, [4], fails)
    else:
        dataset = data.Subset(Numbers(8, range(2, 8) if stage == "sample" else (), fails), range(8))
    given = {"collate_fn": {"collate_fn": Collate(fails, 3)}, "worker_init_fn": {"worker_init_fn": fails}}.get(
        stage, {}
    )
    assert flat(isolate.DataLoader(dataset, 2, num_workers=workers, **given)) == list(range(8))
    assert said_fresh(caplog) == 1
    assert flat(isolate.DataLoader(data.Subset(Where(1), [0]), collate_fn=fresh_flags)) == [False]
    assert not new_failures()
    assert not list((tmp_path / "cache").rglob("*.json"))


def test_a_sample_that_crashes_in_a_fresh_interpreter_too_is_bad_and_workers_stay_forks():
    found = outcomes(isolate.DataLoader(Where(3, [1]), num_workers=1, collate_fn=fresh_flags))
    assert (found[0], found[1].failure.confirmed, found[2]) == ([False], "fresh", [False])


def fresh_flags(samples):
    return data.default_collate([sample[1] for sample in samples])


class Handle(Numbers):
    """It does not pickle."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.open()

    def open(self):
        self.local = threading.local()
        self.local.offset = 100

    def sample(self, index):
        return index + self.local.offset


class DecoratedHandle(Handle):
    @isolate.sandboxed
    def __getitem__(self, index):
        return super().__getitem__(index)


def test_a_decorated_dataset_lends_its_constructor_to_the_ladder():
    dataset = data.Subset(DecoratedHandle(4, [1], Fault("deadlock", in_forks_only=True)), [0, 1, 2, 3])
    assert flat(isolate.DataLoader(dataset, num_workers=1)) == [100, 101, 102, 103]


def test_a_dataset_that_cannot_reach_a_fresh_worker_is_explained():
    with pytest.raises(isolate.SandboxError, match=r"(?s)\.local .*does not pickle.*setup="):
        list(isolate.DataLoader(Handle(), num_workers=1, start="fresh"))
    fails = Fault(in_forks_only=True)
    with pytest.raises(isolate.CrashError, match="a fresh interpreter could not be tried"):
        list(isolate.DataLoader(Handle(), num_workers=1, worker_init_fn=fails))


class Logging(Numbers):
    def sample(self, index):
        return self.log.write("sample\n")


@with_and_without_workers
@pytest.mark.filterwarnings("error:isolate")
def test_a_log_is_written_as_under_the_decorator(tmp_path, workers):
    dataset = Logging(2)
    with open(tmp_path / "log", "a") as dataset.log:
        dataset.log.write("header\n")
        for _ in range(2):
            list(isolate.DataLoader(dataset, num_workers=workers))
    assert (tmp_path / "log").read_text() == "header\n" + "sample\n" * 4


def shift(dataset):
    dataset.local.offset = 200


@with_and_without_workers
def test_setup_gets_each_part_and_leaves_the_trainers_alone(workers):
    first, second = Handle(2), Handle(3, [2])
    given = {"num_workers": workers, "setup": shift, "on_crash": "drop", "start": "fork"}
    assert flat(isolate.DataLoader(first + second, 2, **given)) == [200, 201, 200, 201]
    assert first[0] == 100


class Decorated(Pids):
    @isolate.sandboxed(on_crash="replace", start="fork")
    def __getitem__(self, index):
        return super().__getitem__(index)


@with_and_without_workers
@pytest.mark.parametrize("how", ["method", "object", "subset"])
def test_a_decorated_dataset_gets_no_second_hop_and_passes_its_options_on(workers, how):
    def make(bad):
        dataset = (
            Decorated(8, bad) if how == "method" else isolate.sandboxed(Pids(8, bad), on_crash="replace", start="fork")
        )
        return data.Subset(dataset, range(8)) if how == "subset" else dataset

    batches = isolate.DataLoader(make([]), 2, num_workers=workers)
    stands_between = "numba.np.ufunc.omppool" in sys.modules
    for parent in (parent for _, _, parents in batches for parent in parents.tolist()):
        assert psutil.Process(parent).ppid() == os.getpid() if workers else parent == os.getpid() or stands_between
    assert len(flat(indices for indices, _, _ in isolate.DataLoader(make([3]), 2, num_workers=workers))) == 8
    dropping = isolate.DataLoader(make([3]), 2, num_workers=workers, on_crash="drop")
    assert flat(indices for indices, _, _ in dropping) == [0, 1, 2, 4, 5, 6, 7]


@with_and_without_workers
def test_a_part_with_other_options_keeps_them(workers):
    first = isolate.sandboxed(Numbers(2, [1]), on_crash=lambda failure: -1, start="fork")
    second = isolate.sandboxed(Numbers(3, [0]), on_crash=lambda failure: -2, start="fork", avoid=[2])
    assert flat(isolate.DataLoader(first + second, 5, num_workers=workers)) == [0, -1, -2, 1, -2]


class Other(Numbers):
    pass


@with_and_without_workers
def test_a_report_speaks_of_the_part_that_holds_the_sample(workers):
    dataset = data.Subset(Numbers(5) + data.Subset(Other(9, [7]), [8, 7]), [6, 0])
    loader = isolate.DataLoader(dataset, 2, num_workers=workers, start="fork", describe=lambda part, _: len(part))
    with pytest.raises(isolate.CrashError, match=r"^Other\[7\] \(9\)"):
        list(loader)


@with_and_without_workers
@pytest.mark.parametrize("kind", [Numbers, Stacked])
def test_a_replacement_never_comes_from_another_split(workers, kind):
    given = {"num_workers": workers, "on_crash": "replace", "start": "fork", "collate_fn": data.default_convert}
    dataset, train = kind(1000, [10, 20]), [10, 20, 30, 40]
    for loader in (
        isolate.DataLoader(data.Subset(dataset, train), 2, shuffle=True, **given),
        isolate.DataLoader(dataset, 2, sampler=data.SubsetRandomSampler(train), **given),
    ):
        found = [int(number) for batch in loader for number in batch]
        assert (len(found), set(found)) == (4, {30, 40})


@with_and_without_workers
@pytest.mark.parametrize("kind", [Numbers, Stacked])
def test_avoid_passes_samples_over_without_loading_them(workers, kind):
    dataset = kind(6, [1, 4], Fault("raise"))
    given = {"num_workers": workers, "collate_fn": data.default_convert if kind is Stacked else None}
    assert flat(isolate.DataLoader(dataset, 3, avoid=iter([1, 4]), on_crash="drop", **given)) == [0, 2, 3, 5]
    with pytest.raises(isolate.SandboxError, match=r"\[1\] is listed as bad"):
        list(isolate.DataLoader(dataset, 3, avoid=[1], **given))


@with_and_without_workers
def test_avoid_counts_in_the_dataset_that_it_was_given_to(workers):
    given = {"num_workers": workers, "on_crash": "drop"}
    assert flat(isolate.DataLoader(data.Subset(Numbers(), [5, 0, 7]), avoid=[0], **given)) == [0, 7]
    decorated = isolate.sandboxed(Numbers(), avoid=[0])
    assert flat(isolate.DataLoader(data.Subset(decorated, [5, 0, 7]), **given)) == [5, 7]
    assert flat(isolate.DataLoader(Other(2) + decorated, **given)) == [0, 1, *range(1, 12)]


def test_avoid_takes_a_scans_list_and_refuses_another_datasets(tmp_path):
    from isolate._supervise.avoid_list import AvoidList

    dataset = Other(6, [4], Fault("raise"))
    listed = AvoidList.for_dataset(dataset)
    listed.add(dataset, isolate.Failure(cause="signal", target="Other", index=4))
    listed.save(path := tmp_path / "avoid.json")
    loader = isolate.DataLoader(data.Subset(dataset, [4, 5, 0]), num_workers=1, avoid=path, on_crash="drop")
    assert flat(loader) == [5, 0]
    with pytest.raises(ValueError, match="belongs to another dataset"):
        isolate.DataLoader(Other(7), avoid=path)


@pytest.mark.parametrize("workers", [0, 1])
def test_max_calls_renews_the_process_between_batches(workers):
    batches = list(isolate.DataLoader(Pids(24), 2, num_workers=workers, max_calls=6))
    pids = flat(pids for _, pids, _ in batches)
    assert flat(indices for indices, _, _ in batches) == list(range(24))
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [6] * 4


class Leaky(Pids):
    def sample(self, index):
        faults.library().leak(8_000_000)
        return super().sample(index)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("batch_size", [1, 24])
def test_max_memory_renews_a_leaking_process_and_blames_nothing(workers, batch_size, new_failures):
    batches = list(isolate.DataLoader(Leaky(24), batch_size, num_workers=workers, max_memory="40MB"))
    assert flat(indices for indices, _, _ in batches) == list(range(24))
    assert len(set(flat(pids for _, pids, _ in batches))) >= 3 or batch_size > 1
    assert not new_failures()


def test_report_dir(tmp_path):
    for given in ({}, {"worker_init_fn": Fault()}):
        with pytest.raises(isolate.CrashError) as caught:
            list(
                isolate.DataLoader(Numbers(2, [1]), num_workers=1, start="fork", report_dir=tmp_path / "mine", **given)
            )
        assert caught.value.failure.report.startswith(str(tmp_path / "mine"))
