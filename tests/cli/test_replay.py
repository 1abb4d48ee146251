"""`python -m isolate replay`, and the recipe that a report keeps for it."""

import ctypes.util
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from failure_datasets import Batched, Plain, Scans, Unlucky, decode
from hypothesis import given, settings
from hypothesis import strategies as st
from marks import needs
from scripts import FORMATS, run_command, run_script

import isolate
from isolate._diagnosis import reportfile
from isolate._diagnosis.wording import report_named_in
from isolate._supervise import recipe


def report_of(call):
    with pytest.raises(isolate.SandboxError) as caught:
        call()
    return caught.value.failure.report


def replay(folder, report, *words, status=1, **options):
    result = run_command(folder, "replay", report, *words, **options)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout if status < 2 else result.stderr


def test_a_decorated_dataset_is_rebuilt_from_its_report(tmp_path):
    text = replay(tmp_path, report_of(lambda: Scans(9, {5: "segfault"}, offset=100)[5]))
    assert text.startswith("Scans[5] crashed in libfaults.so: SIGSEGV")
    assert "file='scans/0105.ply'" in text
    assert text.endswith("Scans[5] fails alone.\n")


def test_generators_epoch_and_the_constructors_draws_are_restored(tmp_path):
    dataset = Unlucky(7, tmp_path, limits=(1, float("inf")))
    dataset.epoch = 3
    assert dataset[0] == 0
    random.seed(7)
    np.random.seed(7)
    report = report_of(lambda: dataset[1])
    assert "Unlucky[1] fails alone" in replay(tmp_path, report)
    for part in ("random", "numbers", "generators"):
        data = json.loads(Path(report).read_text())
        data["recipe"][part] = {}
        (tmp_path / "less.json").write_text(json.dumps(data))
        assert replay(tmp_path, "less.json", status=0) == "Unlucky[1] does not fail this time.\n"


def test_late_damage_is_narrowed_to_its_sample(tmp_path, caplog):
    dataset = Scans(60, {17: "damage", 50: "trip"})
    assert [dataset[index] for index in range(60)] == list(range(60))
    text = replay(tmp_path, report_named_in(caplog.messages[0]))
    assert text.endswith("The guilty sample is Scans[17]: Scans[50] fails after it, and passes without it.\n")


@pytest.mark.skipif(not ctypes.util.find_library("c_malloc_debug"), reason="needs glibc's heap checks")
def test_an_overflow_is_caught_in_its_own_sample(tmp_path, caplog):
    dataset = Scans(30, {4: "overflow", 20: "trip"})
    assert [dataset[index] for index in range(30)] == list(range(30))
    text = replay(tmp_path, report_named_in(caplog.messages[0]))
    assert text.endswith("The guilty sample is Scans[4]: under glibc's heap checks, it fails alone.\n")


def test_late_damage_in_batches_is_narrowed_too(tmp_path, caplog):
    (tmp_path / "made.py").write_text(
        "from failure_datasets import *\ndef make(): return Batched(12, {2: 'damage', 9: 'trip'})"
    )
    dataset = isolate.sandboxed(Batched(12, {2: "damage", 9: "trip"}))
    for start in (0, 4, 8):
        dataset.__getitems__(list(range(start, start + 4)))
    assert "The guilty sample is Batched[2]" in replay(tmp_path, report_named_in(caplog.messages[0]), "made.py:make")


def test_a_hang_is_replayed_with_its_timeout(tmp_path):
    (tmp_path / "made.py").write_text("from failure_datasets import *\ndef make(): return Plain(3, {1: 'spin'})")
    report = report_of(lambda: isolate.sandboxed(Plain(3, {1: "spin"}), timeout=0.3)[1])
    assert "Plain[1] timed out in libfaults.so: no result after 0.3 s" in replay(tmp_path, report, "made:make")


def test_a_function_gets_its_arguments_back(tmp_path):
    report = report_of(lambda: decode(np.zeros(3, "u1"), strict=True))
    assert "decode(<ndarray 3>) fails alone" in replay(tmp_path, report)
    report = report_of(lambda: decode(np.zeros(1 << 20), strict=True))
    assert "its argument 'data' is too large to keep" in replay(tmp_path, report, status=2)


def test_it_asks_for_a_factory_and_runs_its_setup(tmp_path):
    report = report_of(lambda: isolate.sandboxed(Plain(5, {2: "segfault"}), start="fork")[2])
    refusal = replay(tmp_path, report, status=2)
    assert f"python -m isolate replay {report} module:factory" in refusal
    assert "Plain[2] fails alone" in replay(tmp_path, report, "failure_datasets:with_setup")
    assert "and the report is of a Plain" in replay(tmp_path, report, "failure_datasets:gated", status=2)


SCRIPT = """
import sys, faults, isolate
class Own:
    def __init__(self, bad): self.bad = bad
    @isolate.sandboxed(start="fork")
    def __getitem__(self, index):
        return faults.library().segfault() if index == self.bad else index
{}
    print("training", file=open("started", "a"))
    Own(int(sys.argv[1]))[4]
"""


@pytest.mark.parametrize(
    ("guard", "status", "words"),
    [('if __name__ == "__main__":', 1, "Own[4] fails alone"), ("if True:", 2, "would start the whole run")],
)
def test_a_script_is_imported_only_if_it_is_guarded(tmp_path, guard, status, words):
    report = report_named_in(run_script(tmp_path, SCRIPT.format(guard), words=[4], status=1).stderr)
    assert words in replay(tmp_path, report, status=status, cwd="/")
    (tmp_path / "train.py").write_text(SCRIPT.format("if True:"))
    assert "would start the whole run" in replay(tmp_path, report, status=2)
    assert (tmp_path / "started").read_text() == "training\n"


@pytest.mark.parametrize(
    "arguments",
    [{"api_key": "hunter2"}, {"url": "db://me:hunter2@host/x"}, {"url": {"password": "hunter2"}}, {"url": object()}],
)
def test_secrets_and_objects_stay_out_of_a_report(arguments):
    class Remote(Scans):
        def __init__(self, url=None, api_key=None):
            super().__init__(2, {1: "segfault"})

    report = report_of(lambda: Remote(**arguments)[1])
    assert "hunter2" not in Path(report).read_text()
    assert repr(*arguments) in reportfile.load(report).recipe["constructor"]["missing"]


plain_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.binary(max_size=9) | st.text("ab/é", max_size=9),
    lambda parts: st.lists(parts, max_size=3) | st.tuples(parts, parts) | st.dictionaries(st.integers(), parts),
    max_leaves=5,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(plain_values)
def test_values_come_back_as_they_were(value):
    assert repr(recipe.decode(json.loads(json.dumps(recipe.encode(value), allow_nan=False)))) == repr(value)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data.update(version=2), "upgrade isolate-native"),
        (lambda data: data.update(index={"repr": "<Key>"}), "only the text of its index"),
        (lambda data: data["recipe"].update(random={"random": {"tuple": [1]}}), "is damaged"),
        (lambda data: data["recipe"].update(constructor={"args": 3}), "is damaged"),
        (lambda data: data["recipe"].update(length=4, record="another"), "the report's had 4"),
        (lambda data: data["recipe"].update(module="fractions", name="Fraction"), "is not a dataset's class"),
    ],
)
def test_a_report_that_cannot_be_replayed_is_refused(tmp_path, change, words):
    data = json.loads(Path(report_of(lambda: Scans(3, {1: "exit"})[1])).read_text())
    change(data)
    (tmp_path / "changed.json").write_text(json.dumps(data))
    assert words in replay(tmp_path, "changed.json", status=2)


def test_a_report_of_version_1_still_replays(tmp_path):
    report = FORMATS / "report-1.json"
    assert reportfile.load(report).label == "Scans[5]"
    assert "Scans[5] fails alone" in replay(tmp_path, report)


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
@pytest.mark.parametrize(("fault", "frame"), [("segfault", "segfault ()"), ("exit", "exit_with (code=3)")])
def test_gdb_stops_at_the_fault(tmp_path, fault, frame):
    result = run_command(tmp_path, "replay", report_of(lambda: Scans(3, {1: fault})[1]), "--gdb")
    if "ptrace: Operation not permitted" in result.stderr:
        pytest.skip("ptrace is not allowed here")
    assert frame in result.stdout


@needs("torch")
def test_a_workers_report_is_replayed_with_torchs_generator(tmp_path):
    code = """
    import faults, isolate, torch
    class Own(torch.utils.data.Dataset):
        def __len__(self): return 4000
        @isolate.sandboxed(start="fork")
        def __getitem__(self, index):
            return faults.library().segfault() if torch.rand(1) < 0.005 else 0
    if __name__ == "__main__":
        torch.manual_seed(0)
        shuffled = torch.utils.data.Subset(Own(), torch.randperm(4000))
        list(torch.utils.data.DataLoader(shuffled, num_workers=1, multiprocessing_context="fork"))
    """
    assert "fails alone" in replay(tmp_path, report_named_in(run_script(tmp_path, code, status=1).stderr))


@needs("torch")
def test_a_batchers_processor_is_replayed_and_scanned(tmp_path):
    code = """
    import faults, isolate
    def processor(record, options, out):
        if record == 5:
            faults.library().segfault()
    def make():
        return isolate.Batcher(list(range(8)), processor, shape=(2,), batch_size=4, start="fork")
    if __name__ == "__main__":
        list(make())
    """
    report = report_named_in(run_script(tmp_path, code, status=1).stderr)
    assert "returns the Batcher" in replay(tmp_path, report, status=2)
    assert "list[5] fails alone" in replay(tmp_path, report, "train.py:make")
    assert "1 x SIGSEGV in libfaults.so: 5" in run_command(tmp_path, "scan", "train.py:make").stdout
