"""isolate.install puts torch's own loaders on the engine."""

import contextvars
import copy
import dataclasses
import gc
import inspect
import os
import pickle
import sqlite3
import textwrap
import threading
import weakref

import numpy as np
import pytest
from loader_support import Fault, Noisy, Numbers, Pids, Stream, as_it_is, draws, flat, is_fresh, plain, said
from marks import many_workers, needs, with_and_without_workers
from same_support import seed_everything
from scripts import run_code, run_python, run_script
from torch.utils import data

import isolate
from isolate._state.targets import target_for
from isolate._supervise.avoid_list import AvoidList

pytestmark = many_workers


def pids(loader):
    return {int(pid) for _, pid, _ in loader}


class Doubling(data.DataLoader):
    def _get_iterator(self):
        return (2 * batch for batch in super()._get_iterator())


class Lazy(data.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize("kind", [data.DataLoader, Doubling, Lazy])
def test_a_loader_from_before_the_call_names_its_sample_and_keeps_its_dataset(kind):
    loader = kind(dataset := Numbers(8, [5]), 2, num_workers=2)
    with isolate.install(), pytest.raises(isolate.CrashError, match=r"Numbers\[5\] crashed in libfaults"):
        list(loader)
    with isolate.install(on_crash="drop"):
        assert flat(loader) == [index * (2 if kind is Doubling else 1) for index in (0, 1, 2, 3, 4, 6, 7)]
        assert loader.dataset is dataset


def test_it_undoes_itself():
    code = """
        import sys, isolate
        with isolate.install():
            assert "torch" not in sys.modules
        from torch.utils import data
        class Own(data.DataLoader):
            def __iter__(self): return super().__iter__()
        class Numbers(data.Dataset):
            def __init__(self, length): self.length = length
            def __len__(self): return self.length
            def __getitem__(self, index): return index
        def classes():
            return [dict(vars(one)) for one in (data.DataLoader, data.dataloader._BaseDataLoaderIter, Own, Numbers)]
        def iterator():
            return type(iter(Own(Numbers(2), num_workers=1))).__module__.partition(".")[0]
        Numbers(2).__reduce_ex__(2)  # Pickling adds __slotnames__ to the class, and Python 3.14's workers get a pickle.
        before = classes()
        with isolate.install():
            with isolate.install():
                print(iterator())
            print(iterator())
        print(iterator(), classes() == before)
    """
    assert run_code(code).stdout.split() == ["isolate", "isolate", "torch", "True"]


def test_a_second_call_keeps_the_options_that_it_does_not_give():
    loader = data.DataLoader(Numbers(4, [1]), 4, num_workers=1)
    with isolate.install(on_crash="drop"):
        with isolate.install(retries=2):
            assert flat(loader) == [0, 2, 3]
        with isolate.install(on_crash="raise"), pytest.raises(isolate.CrashError):
            flat(loader)
        assert flat(loader) == [0, 2, 3]


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [({"on_crash": "skip"}, ValueError, "on_crash"), ({"timeout": 3}, TypeError, "Did you mean sample_timeout")],
)
def test_bad_options_are_refused_at_once(given, error, words):
    with pytest.raises(error, match=words):
        isolate.install(**given)
    assert pids(data.DataLoader(Pids())) == {os.getpid()}


def test_with_isolate_off_it_does_nothing(monkeypatch, caplog):
    monkeypatch.setenv("ISOLATE", "off")
    with isolate.install(on_crash="replace"):
        assert (pids(data.DataLoader(Pids())), said(caplog)) == ({os.getpid()}, [])


@with_and_without_workers
def test_it_gives_torchs_batches_and_random_draws(workers):
    def history():
        seed_everything(1)
        loader = data.DataLoader(Noisy(), 5, shuffle=True, num_workers=workers)
        return [(plain(batch), draws()) for _ in range(2) for batch in loader]

    expected = history()
    with isolate.install(on_crash="replace"):
        assert history() == expected


def test_a_decorated_dataset_has_no_second_hop():
    dataset = isolate.sandboxed(Pids)()
    with isolate.install(on_crash="replace"):
        batches = iter(data.DataLoader(dataset, num_workers=2))
        assert pids(batches) == {worker.pid for worker in batches._workers}


def test_what_the_program_has_set_comes_before_what_install_was_given():
    decorated = isolate.sandboxed(Numbers(3, [1]), on_crash=lambda failure: -1)
    with isolate.install(on_crash="drop"):
        assert flat(data.DataLoader(decorated, num_workers=1)) == [0, -1, 2]
        assert flat(isolate.DataLoader(Numbers(3, [1]), num_workers=1, on_crash=lambda failure: -2)) == [0, -2, 2]
        assert flat(isolate.DataLoader(Numbers(3, [1]), num_workers=1)) == [0, 2]


def test_without_workers_it_stays_in_the_process_and_is_named_once(caplog):
    with isolate.install(retries=2):
        assert [pids(data.DataLoader(Pids())) for _ in range(2)] == [{os.getpid()}] * 2
        assert os.getpid() not in pids(data.DataLoader(isolate.sandboxed(Pids()) + isolate.sandboxed(Pids())))
    (message,) = said(caplog)
    assert "the DataLoader of Pids is not protected: it has no workers" in message


@pytest.mark.parametrize("policy", [{"on_crash": "replace"}, {"sample_timeout": 60}, {"max_calls": 100}])
def test_a_policy_moves_it_into_a_sandbox_and_it_still_pickles(policy, caplog):
    with isolate.install(**policy):
        loader = data.DataLoader(Pids())
        assert (os.getpid() in pids(loader), said(caplog)) == (False, [])
        assert b"isolate." not in pickle.dumps(loader)
        assert pids(copy.deepcopy(loader)).isdisjoint({os.getpid(), *pids(loader)})


SCALE = contextvars.ContextVar("scale", default=1)


class Scaled(Numbers):
    def sample(self, index):
        return index * SCALE.get()


def test_a_loader_in_a_sandbox_follows_a_context_variable():
    with isolate.install(on_crash="replace"):
        loader = data.DataLoader(Scaled(2))
        seen, token = flat(loader), SCALE.set(5)
        seen += flat(loader)
        SCALE.reset(token)
        assert seen + flat(loader) == [0, 1, 0, 5, 0, 1]


class WithLock(Noisy):
    def sample(self, index):
        return index, draws(), threading.Lock()


@pytest.mark.parametrize("policy", [{"on_crash": "replace"}, {"sample_timeout": 60}])
def test_a_batch_that_cannot_leave_a_sandbox_keeps_its_loader_in_the_process(policy, caplog):
    def history():
        seed_everything(1)
        loader = data.DataLoader(WithLock(), 5, shuffle=True, collate_fn=as_it_is)
        return [[sample[:2] for sample in batch] for _ in range(2) for batch in loader]

    expected = history()
    with isolate.install(**policy):
        assert history() == expected
    (message,) = said(caplog)
    assert "the DataLoader of WithLock is not protected" in message
    assert "pickle" in message


def test_a_sample_that_has_crashed_is_never_loaded_in_the_trainer():
    def refuse(failure):
        raise ValueError("no substitute")

    dataset = Numbers(4, [0])
    with isolate.install(on_crash=refuse):
        for _ in range(2):  # The second time it is known to be bad.
            with pytest.raises(ValueError, match="no substitute"):
                list(data.DataLoader(dataset))


@with_and_without_workers
def test_an_iterable_does_not_make_on_crash_an_error(workers, tmp_path):
    bad = [3] if workers else []
    with isolate.install(on_crash="replace", avoid=[1]):
        loader = data.DataLoader(Stream(6, bad, Fault(once=tmp_path / "once")), num_workers=workers)
        assert flat(loader) == list(range(6))


@with_and_without_workers
def test_a_stop_iteration_ends_the_pass_as_under_torch_but_not_in_silence(workers, caplog):
    loader = data.DataLoader(Numbers(6, [2], Fault("stop")), 2, num_workers=workers)
    assert flat(loader) == [0, 1]
    with isolate.install(on_crash="replace"):
        assert flat(loader) == [0, 1]
    assert ["raised StopIteration" in message for message in said(caplog)] == [True]


def test_a_scans_list_applies_only_to_its_dataset(tmp_path, caplog):
    listed = AvoidList.for_dataset(train := Numbers(4, [1]))
    listed.add(train, isolate.Failure(cause="signal", target="Numbers", index=1))
    listed.save(tmp_path / "bad.json")
    with isolate.install(on_crash="drop", avoid=tmp_path / "bad.json"):
        assert [flat(data.DataLoader(one, num_workers=1)) for one in (train, Numbers(3))] == [[0, 2, 3], [0, 1, 2]]
    assert sum("does not take avoid=" in message for message in said(caplog)) == 1


def test_a_plain_list_that_reaches_a_second_dataset_says_so(caplog):
    with isolate.install(on_crash="drop", avoid=[1]):
        loaders = [data.DataLoader(Numbers(3), num_workers=1) for _ in range(2)]
        assert (flat(loaders[0]), flat(loaders[0]), said(caplog)) == ([0, 2], [0, 2], [])
        assert flat(loaders[1]) == [0, 2]
    assert ["as another loader has" in message for message in said(caplog)] == [True]


def test_persistent_workers_from_before_the_call_are_named(caplog):
    loader = data.DataLoader(Pids(), num_workers=1, persistent_workers=True)
    before = pids(loader)
    with isolate.install():
        assert pids(loader) == pids(loader) == before
    assert ["persistent workers from before" in message for message in said(caplog)] == [True]


def test_a_start_method_that_the_program_has_chosen_is_kept(tmp_path):
    script = """
        import multiprocessing, isolate, loader_support
        from torch.utils import data

        def collate(samples):
            return loader_support.is_fresh()

        if __name__ == "__main__":
            multiprocessing.set_start_method("spawn")
            isolate.install()
            print(*data.DataLoader([0], num_workers=1, collate_fn=collate))
    """
    assert run_script(tmp_path, script).stdout == "True\n"


def test_what_only_spawn_can_send_still_reaches_its_workers(tmp_path):
    script = """
        import multiprocessing, isolate
        from loader_support import Numbers, data, flat

        if __name__ == "__main__":
            multiprocessing.set_start_method("spawn")
            isolate.install(on_crash="replace")
            dataset = Numbers(4, [2])
            dataset.stop, dataset.log = multiprocessing.Event(), multiprocessing.Queue()
            found = flat(loader := data.DataLoader(dataset, 4, num_workers=1))
            print(len(found), 2 in found, loader.dataset is dataset)
    """
    result = run_script(tmp_path, script)
    assert result.stdout == "4 False True\n"
    assert "only its dataset is sandboxed" in result.stderr


class PlainRows:
    """Its connection does not pickle, and its samples cannot be loaded in a fork."""

    def __init__(self, path, bad=None):
        self.connection, self.bad = sqlite3.connect(path), bad

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == self.bad or not is_fresh():
            Fault()()
        return self.connection.execute("select ? * 10", (index,)).fetchone()[0]


class Rows(PlainRows, data.Dataset):
    pass


@dataclasses.dataclass
class RowsAsDataclass(Rows):
    path: str
    bad: int | None = None

    def __post_init__(self):
        Rows.__init__(self, self.path, self.bad)


@pytest.mark.parametrize("kind", [PlainRows, Rows, RowsAsDataclass])
def test_a_fresh_worker_runs_the_recorded_constructor(kind, tmp_path):
    with isolate.install(on_crash="drop"):
        assert flat(data.DataLoader(kind(str(tmp_path / "db"), bad=2), 2, num_workers=1)) == [0, 10, 30]


def test_control_a_dataset_from_before_the_call_cannot_reach_a_fresh_worker(tmp_path):
    dataset = Rows(str(tmp_path / "db"))
    with isolate.install(), pytest.raises(isolate.CrashError, match=r"(?s)connection.*pickle"):
        list(data.DataLoader(dataset, num_workers=1))


class Summary(data.Dataset):
    def __init__(self, table, scale: int = 1):
        self.size = len(table) * scale


class Table:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return 1


class Keeper(data.Dataset):
    def __init__(self, kept):
        self.kept = kept


def let_go(table):
    return Summary(table)


def replaced(table):
    dataset = Keeper([table])
    dataset.kept = None
    return dataset


def owned(table):
    table.dataset = Keeper(table.__len__)


@pytest.mark.parametrize("build", [let_go, replaced, owned, lambda table: Summary([table])])
def test_a_record_keeps_no_argument_alive(build):
    with isolate.install():
        alive = weakref.ref(table := Table(np.zeros(3)))
        dataset = build(table)
        del table
        gc.collect()
        assert alive() is None
        assert not (dataset is not None and target_for(dataset).construction)


def test_a_record_has_the_arguments_that_are_still_there():
    with isolate.install():
        rows, table = [Table(1)], Table(2)
        datasets = Keeper(rows), Keeper(kept=table), Summary(table, 3)
    found = [(one.args, one.kwargs) for one in (target_for(dataset).construction for dataset in datasets)]
    assert found == [((rows,), {}), ((), {"kept": table}), ((table, 3), {})]


def test_a_decorated_class_keeps_its_whole_record():
    with isolate.install():
        kind = isolate.sandboxed(Pids)
        datasets = [kind(2, fault=Fault(), bad=iter([])) for _ in range(2)]
    assert all(target_for(dataset).construction for dataset in datasets)


@needs("numba", "pydantic")
def test_a_watched_class_is_as_it_was_to_tools_that_look_into_it(tmp_path):
    script = """
        import builtins, warnings, numba, pydantic, torch, isolate
        from isolate._state.targets import target_for

        before = builtins.__build_class__
        with isolate.install():

            class Steps:
                def __init__(self, count): self.count = count
                def __len__(self): return self.count
                def __getitem__(self, index): return index * 2

            class Loud(Steps):
                def __init__(self, count):
                    warnings.warn("built", stacklevel=2)
                    super().__init__(1 // count)

            def model():
                Local = int
                class Model(pydantic.BaseModel):
                    value: "Local"
                return Model(value="3").value

            with warnings.catch_warnings(record=True) as seen:
                warnings.simplefilter("always")
                loud = Loud(1)
                try:
                    Loud(count=0)
                except ZeroDivisionError:
                    print([one.filename for one in seen] == [__file__] * 2, target_for(loud).construction.args)
            compiled = torch.compile(lambda x: x * Steps(3)[2], backend="eager", fullgraph=True)
            jitted = numba.experimental.jitclass([("count", numba.int64)])(Steps)
            print(jitted(3)[2], int(compiled(torch.ones(()))), model())
        print(builtins.__build_class__ is before, target_for(Steps(1)).construction)
    """
    assert run_script(tmp_path, script).stdout == "True (1,)\n4 4 3\nTrue None\n"


@pytest.mark.parametrize("before", [[], ["-m", "isolate", "run"]])
def test_a_dataset_that_is_built_before_torchs_import_is_recorded(tmp_path, before):
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""
            import sqlite3, sys, threading, numpy

            class Rows:
                def __init__(self):
                    thread = threading.Thread(target=self.connect)  # Only that thread may use the connection.
                    thread.start(), thread.join()
                    if __name__ != "__main__":
                        self.connect()
                def connect(self): self.connection = sqlite3.connect(":memory:")
                def __len__(self): return 2
                def __getitem__(self, index): return self.connection.execute("select ?", (index,)).fetchone()[0]

            if __name__ == "__main__":
                if "isolate" not in sys.modules:
                    import isolate
                    isolate.install()
                rows = Rows()
                assert "torch" not in sys.modules
                from torch.utils.data import DataLoader
                print(*DataLoader(rows, None, num_workers=1))
        """)
    )
    assert run_python(tmp_path, *before, "train.py", status=0).stdout == "0 1\n"


def test_a_recorded_class_behaves_as_before():
    class Doubled(Summary):
        def __init__(self, size):
            super().__init__([0] * size, scale=2)

    signature, before = inspect.signature(Summary), dict(vars(Summary))
    with isolate.install():
        summary, scaled = Summary([1, 2]), Doubled(3)
        assert vars(Summary) == before
        assert (inspect.signature(Summary), pickle.loads(pickle.dumps(summary)).size) == (signature, 2)
        assert (scaled.size, target_for(scaled).construction.args) == (6, (3,))
        with pytest.raises(TypeError, match="takes no arguments"):
            data.Dataset(1)
    assert target_for(Summary([1], 2)).construction is None
