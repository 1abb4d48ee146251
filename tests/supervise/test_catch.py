"""catch= makes an exception a bad sample, under every entry point."""

import random
import threading
import time
from pathlib import Path

import pytest
from run_logs import start_new_run
from scripts import run_command, run_script

import isolate
from isolate._supervise import back_off

torch = pytest.importorskip("torch")
import faults  # noqa: E402
import numpy as np  # noqa: E402
from raising_datasets import WAYS, Files, ManyFiles, batches_of, describe, indices_in, raises_printing  # noqa: E402
from torch.utils.data import ConcatDataset, IterableDataset, Subset  # noqa: E402

CASES = [(way, kind) for way in WAYS for kind in (Files, ManyFiles) if (way, kind) != ("batcher", ManyFiles)]
REPLACE = {"catch": OSError, "on_crash": "replace"}
#: The further attempts at a sample that has drawn random numbers, as all of these do.
OTHER_DRAWS = 3


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(back_off, "FIRST_SECONDS", 0.01)


def substitute(failure):
    return torch.tensor([-failure.index, random.random(), 0, 0, 0, 0], dtype=torch.float64)


@pytest.mark.parametrize(("way", "kind"), CASES)
def test_it_is_a_bad_sample_that_is_loaded_no_more(tmp_path, way, kind):
    dataset = kind(tmp_path, bad=[0, 9])
    batches = indices_in(batches_of(way, dataset, epochs=2, describe=describe, **REPLACE))
    assert [len(set(batch) - {0, 9}) for batch in batches] == [4] * 8
    assert [(one.cause, one.index, one.description) for one in isolate.failures()] == [
        ("exception", 0, "photo0.jpg"),
        ("exception", 9, "photo9.jpg"),
    ]
    # isolate's loaders meet 9 alone, as a candidate to replace 0. The decorator first meets it in its batch.
    in_batch = kind is ManyFiles and way in ("decorator", "stock workers")
    assert dataset.loads().count(9) == in_batch + 2 + OTHER_DRAWS


@pytest.mark.parametrize(("way", "kind"), CASES)
def test_it_costs_no_process_and_no_second_load(tmp_path, way, kind):
    dataset = kind(tmp_path, bad=[6])
    batches_of(way, dataset, catch=OSError, on_crash=substitute)
    # Without workers, the samples of a __getitems__ are tried alone in a second sandbox, which the loader then keeps.
    assert len(dataset.processes()) == 1 + ((way, kind) == ("no workers", ManyFiles))
    assert kind is ManyFiles or dataset.loads() == [*range(7), *[6] * OTHER_DRAWS, *range(6, 16)]


@pytest.mark.parametrize("on_crash", ["replace", "drop", substitute])
@pytest.mark.parametrize(("way", "kind"), CASES)
def test_a_sample_that_is_met_and_one_that_is_listed_give_the_same_bits(tmp_path, way, kind, on_crash):
    if on_crash == "drop" and way in ("decorator", "stock workers"):
        pytest.skip("a call has to return something")
    runs = []
    for listed in None, [5], [0, 5, 6, 13]:
        start_new_run()
        dataset = kind(tmp_path, bad=[0, 5, 6, 13])
        runs.append(batches_of(way, dataset, epochs=2, catch=OSError, on_crash=on_crash, avoid=listed))
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize(("way", "kind"), CASES)
def test_an_error_that_passes_changes_nothing(tmp_path, way, kind):
    plain = batches_of(way, kind(tmp_path))
    assert batches_of(way, kind(tmp_path), **REPLACE) == plain
    assert batches_of(way, kind(tmp_path, passing={0: 1, 6: 3}), retries=3, **REPLACE) == plain
    assert not isolate.failures()
    with pytest.raises(OSError, match="cut off"):
        batches_of(way, kind(tmp_path, passing={6: 1}))


@pytest.mark.parametrize(("way", "kind"), CASES)
def test_by_default_the_exception_itself_is_raised_after_the_retries(tmp_path, way, kind):
    dataset = kind(tmp_path, bad=[6])
    with raises_printing(OSError, r"raised by (Many)?Files\[6\].*\nisolate: its report is /") as raised:
        batches_of(way, dataset, catch=OSError, retries=2)
    assert way == "stock workers" or raised.value.filename == "6.jpg"
    assert dataset.loads().count(6) == 3 + OTHER_DRAWS + (kind is ManyFiles)
    assert [one.index for one in isolate.failures()] == [6]


@pytest.mark.parametrize("way", ["decorator", "no workers", "workers"])
def test_the_budget_holds(tmp_path, way):
    with pytest.raises(isolate.CrashError, match=r"(?s)max_failures=1.*Files\[1\] raised an exception: OSError"):
        batches_of(way, Files(tmp_path, bad=[1, 9]), max_failures=1, **REPLACE)


@pytest.mark.parametrize("way", ["no workers", "workers", "batcher"])
def test_it_is_the_part_that_has_the_bad_sample(tmp_path, way):
    dataset = Subset(ConcatDataset([Files(tmp_path), Files(tmp_path, bad=[9])]), [0, 1, 25, 3])
    assert indices_in(batches_of(way, dataset, catch=OSError, on_crash="drop")) == [[0, 1, 3]]
    assert [one.label for one in isolate.failures()] == ["Files[9]"]


@pytest.mark.parametrize("way", ["decorator", "workers"])
def test_the_back_off_waits_and_is_not_timed(tmp_path, way, monkeypatch):
    class Outage(Files):
        def load(self, index):
            if index == 6 and time.monotonic() < vars(self).setdefault("ends", time.monotonic() + 1.5):
                raise ConnectionError
            return super().load(index)

    monkeypatch.setattr(back_off, "FIRST_SECONDS", 1.6)
    assert indices_in(batches_of(way, Outage(tmp_path), timeout=1, **REPLACE))[1] == [4, 5, 6, 7]
    assert not isolate.failures()


def test_waits_that_do_not_help_are_given_up_only_at_their_own_place():
    waits, progress, waited = back_off.BackOff(retries=1), [0] * 8, 0.0
    began = time.monotonic()
    for _ in range(1000):
        waited += (seconds := waits.wait("decode", 0, progress))
        waits.note_wasted("decode", seconds)
    assert 0.049 < waited < 0.07 + 0.05 * (time.monotonic() - began)
    assert [waits.wait("fetch", attempt, progress) for attempt in range(3)] == [0.01, 0.02, 0.04]


@pytest.mark.parametrize("way", ["decorator", "workers"])
def test_a_crash_in_the_same_batch_is_found_too(tmp_path, way):
    class Both(Files):
        def load(self, index):
            return faults.library().segfault() if index == 6 else super().load(index)

    met = batches_of(way, Both(tmp_path, bad=[5, 7]), **REPLACE)
    assert [(one.index, one.cause) for one in isolate.failures()] == [(5, "exception"), (6, "signal"), (7, "exception")]
    start_new_run()
    assert met == batches_of(way, Both(tmp_path), avoid=[5, 6, 7], **REPLACE)


class Lazy(Files):
    own = None

    def load(self, index):
        self.own = self.own or np.random.default_rng(3)
        draw = self.own.random()
        return super().load(index) + draw / 2


@pytest.mark.parametrize("way", ["decorator", "workers"])
def test_a_generator_that_the_first_sample_makes_is_put_back_too(tmp_path, way):
    assert batches_of(way, Lazy(tmp_path, passing={2: 1}), **REPLACE) == batches_of(way, Lazy(tmp_path))


def test_a_generator_that_cannot_be_put_back_is_named(tmp_path):
    with pytest.warns(RuntimeWarning, match="Lazy.own.* was made inside a sample"):
        batches_of("decorator", Lazy(tmp_path, bad=[0]), **REPLACE)


def raiser(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("way", ["decorator", "no workers", "workers"])
@pytest.mark.parametrize(
    "error",
    [isolate.SandboxError("ours"), RuntimeError("Cannot re-initialize CUDA in forked subprocess"), StopIteration()],
    ids=["own", "fork", "stop"],
)
def test_some_exceptions_are_never_caught(tmp_path, way, error):
    dataset = Files(tmp_path, bad=[6], kind=lambda *_: error)
    if way == "decorator" and isinstance(error, StopIteration):  # torch's loader ends the pass.
        assert len(indices_in(batches_of(way, dataset, catch=Exception, on_crash="replace"))) == 1
    else:
        with pytest.raises(RuntimeError, match=r"ours|CUDA|StopIteration"):
            batches_of(way, dataset, catch=Exception, on_crash="replace")
    assert (dataset.loads().count(6), isolate.failures()) == (1, [])


def test_nor_are_those_outside_a_sample(tmp_path):
    options, dataset = {"catch": Exception, "on_crash": "drop", "start": "fork"}, Files(tmp_path)
    for name, workers in ("setup", 0), ("setup", 1), ("worker_init_fn", 1):
        with pytest.raises(OSError, match="no licence"):
            list(isolate.DataLoader(dataset, num_workers=workers, **{name: raiser(OSError("no licence"))}, **options))
    with pytest.raises(IndexError):
        list(isolate.DataLoader(dataset, sampler=[16], num_workers=1, **options))
    with pytest.raises(TypeError, match="the processor returned str"):
        list(isolate.Batcher(dataset, lambda *_: "done", shape=6, batch_size=4, **options))
    assert not isolate.failures()


def test_an_index_error_inside_the_dataset_is_caught(tmp_path):
    dataset = isolate.sandboxed(Files(tmp_path, bad=[6], kind=IndexError), catch=Exception, on_crash=substitute)
    assert [int(sample[0]) for sample in dataset] == [*range(6), -6, *range(7, 16)]


def test_an_exception_that_does_not_pickle_is_caught(tmp_path):
    class Held(Exception):
        def __init__(self, *_):
            super().__init__(threading.Lock())

    batches_of("workers", Files(tmp_path, bad=[6], kind=Held), catch=Held, on_crash="drop")
    batches_of("decorator", Files(tmp_path, bad=[7], kind=Held), catch=Held, on_crash="replace")
    assert [one.detail.partition(":")[0] for one in isolate.failures()] == ["Held", "Held"]


def test_an_iterable_refuses_it_and_points_to_the_manual_unless_it_comes_from_install():
    class Numbers(IterableDataset):
        def __iter__(self):
            yield 1
            raise OSError("cut off")

    for options in {"catch": OSError}, {"on_crash": substitute}:
        for wrap in isolate.sandboxed, isolate.DataLoader:
            with pytest.raises(ValueError, match='"Pass over an item of a stream" in docs/failures') as raised:
                wrap(Numbers(), **options)
    heading = str(raised.value).split('"')[-2]
    assert f"## {heading}" in (Path(__file__).parents[2] / "docs/failures.md").read_text()
    with isolate.install(start="fork", **REPLACE), pytest.raises(OSError, match="cut off"):
        list(torch.utils.data.DataLoader(Numbers(), num_workers=1))
    assert not isolate.failures()


SCRIPT = """
    import io, os, sys
    import numpy as np, torch, isolate
    from PIL import Image

    class Blank(Exception):
        pass

    class Photos:
        def __init__(self, needs_fresh=False):
            self.needs_fresh = needs_fresh

        def __len__(self):
            return 8

        def __getitem__(self, index):
            if self.needs_fresh and sys.modules["__main__"].__name__ == "__main__":
                raise OSError("a handle from before the fork")
            if index == 5:
                raise Blank(index)
            out = io.BytesIO()
            Image.fromarray(np.random.default_rng(index).integers(0, 255, (48, 48, 3), dtype="u1")).save(out, "JPEG")
            isolate.note(size=out.tell() > 0)
            pixels = np.array(Image.open(io.BytesIO(out.getvalue()[: {0: 900, 3: 2}.get(index)])))
            return index
"""


@pytest.mark.parametrize(
    ("dataset", "start", "workers"),
    [("Photos()", "auto", 1), ("Photos(True)", "auto", 1), ("Photos(True)", "auto", 0), ("Photos()", "fresh", 1)],
)
def test_the_first_exception_has_its_trial_and_the_scripts_class_works_there(tmp_path, dataset, start, workers):
    pytest.importorskip("PIL")
    order = [1, 0, *range(2, 8)] if "True" in dataset else None
    main = f"""
    if __name__ == "__main__":
        options = dict(catch=(OSError, Blank), on_crash="drop", start="{start}", num_workers={workers})
        loader = isolate.DataLoader({dataset}, 4, sampler={order}, **options)
        print(torch.cat(list(loader)).tolist(), [one.index for one in isolate.failures()])
    """
    done = run_script(tmp_path, SCRIPT, main)
    assert done.stdout == "[1, 2, 4, 6, 7] [0, 3, 5]\n"
    assert ("It works in a fresh interpreter" in done.stderr) == ("True" in dataset)


def test_run_catches_by_name_and_its_report_is_read_and_replayed(tmp_path):
    pytest.importorskip("PIL")
    main = """
    if __name__ == "__main__":
        loader = torch.utils.data.DataLoader(Photos(), 4, sampler=[1, 2, 3, 4, 5], num_workers=1)
        print(torch.cat(list(loader)).tolist())
    """
    assert "UnidentifiedImageError" in run_script(tmp_path, SCRIPT, main, status=1).stderr
    flags = "--catch", "KeyError,PIL.UnidentifiedImageError", "--catch=__main__.Blank"
    done = run_command(tmp_path, "run", *flags, "--on-crash=drop", "--report-dir=reports", "train.py", status=0)
    assert done.stdout == "[1, 2, 4]\n"
    lines = done.stderr[done.stderr.index("isolate: Photos[3]") :].splitlines()
    assert lines[0].lower().startswith("isolate: photos[3] raised an exception in pillow ")
    assert ": UnidentifiedImageError: cannot identify image file" in lines[0]
    assert lines[1].startswith("  your code    train.py:")
    assert "  note         size=True" in lines
    (report,) = (tmp_path / "reports").glob("*Photos-3*")
    said = run_command(tmp_path, "replay", "--rerun", report, status=1).stdout
    assert "Photos[3] raises again: UnidentifiedImageError" in said


def test_the_report_of_a_worker_is_replayed_with_its_random_draws(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import random\n"
        "class Noisy:\n"
        "    def __len__(self): return 4\n"
        "    def __getitem__(self, index):\n"
        "        draw = random.random()\n"
        "        if index == 2: raise OSError(draw)\n"
        "        return draw\n"
    )
    script = """
        import isolate, noisy
        with isolate.install(catch=OSError, on_crash="drop", report_dir="reports"):
            list(isolate.DataLoader(noisy.Noisy(), 4, num_workers=1))
        print(isolate.failures()[0].detail)
    """
    detail = run_script(tmp_path, script).stdout
    said = run_command(tmp_path, "replay", "--rerun", *(tmp_path / "reports").iterdir(), status=1).stdout
    assert said.endswith(f"Noisy[2] raises again: {detail}")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("OsError", "Did you mean OSError?"),
        ("KeyboardInterrupt", "no built-in subclass of Exception"),
        ("json.Error", "has no attribute 'Error'"),
        ("nowhere.Error", "No module named 'nowhere'"),
        ("json.loads", "not a subclass of Exception"),
        ("train.Blank", "Write __main__.Blank"),
        ("OSError,", "not the name of a class"),
    ],
)
def test_run_refuses_a_wrong_name(tmp_path, name, reason):
    (tmp_path / "train.py").write_text("print('started')")
    done = run_command(tmp_path, "run", "--catch", name, "train.py", status=2)
    assert (done.stdout, reason in done.stderr) == ("", True), done.stderr


def test_run_passes_on_a_share_and_the_file_to_remember(tmp_path):
    (tmp_path / "train.py").write_text("from isolate._startup.environment import run_options\nprint(run_options())")
    said = run_command(tmp_path, "run", "--max-failures", "0.001", "--remember", "bad.json", "train.py", status=0)
    assert said.stdout == f"{ {'max_failures': 0.001, 'remember': str(tmp_path / 'bad.json')} }\n"


def test_run_imports_no_module_for_a_name_before_the_script_does(tmp_path):
    (tmp_path / "errors.py").write_text("import numpy\nprint('imported')\nclass Bad(Exception): pass")
    (tmp_path / "train.py").write_text("import numpy\nprint('started')\nimport errors")
    assert run_command(tmp_path, "run", "--catch", "errors.Bad", "train.py", status=0).stdout == "started\nimported\n"


class RandomCrops:
    """No sample is bad, but one crop in twenty fails."""

    def __len__(self):
        return 200

    def __getitem__(self, index):
        if torch.rand(()) < 0.05:
            raise ValueError("the crop is empty")
        return index


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("policy", ["replace", "drop"])
def test_an_unlucky_draw_makes_no_sample_bad(workers, policy):
    torch.manual_seed(0)
    loader = isolate.DataLoader(RandomCrops(), 10, num_workers=workers, catch=ValueError, on_crash=policy, start="fork")
    with pytest.warns(RuntimeWarning, match="the crop is empty, and then passed with other random draws"):
        assert torch.cat(list(loader)).tolist() == list(range(200))
    assert not isolate.failures()
