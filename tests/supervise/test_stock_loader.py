"""Failures under the stock DataLoader. Each test with workers is a training script of its own."""

import json
import re

import pytest
from failure_datasets import Batched, Plain, tries
from marks import needs
from scripts import run_script

import isolate

pytestmark = [needs("torch"), pytest.mark.filterwarnings("error:isolate")]

HEAD = """
import json, sys
import torch
from torch.utils.data import DataLoader
import isolate
from failure_datasets import *
if __name__ == "__main__":
    workers = dict(num_workers=2, multiprocessing_context=sys.argv[1], batch_size=4)
"""


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_the_report_crosses_the_loader_whole(tmp_path, start):
    code = """
    dataset = isolate.sandboxed(Plain(16, {6: "segfault"}), describe=file_of, start="fork")
    try:
        list(DataLoader(dataset, **workers))
    except isolate.CrashError as error:
        assert str(error.failure) in str(error)
        assert [failure.report for failure in isolate.failures()] == [error.failure.report]
        print(error.failure)
    """
    text = run_script(tmp_path, HEAD + code, words=[start]).stdout
    assert text.startswith("Plain[6] (scans/0006.ply) crashed in libfaults.so: SIGSEGV at address 0x0\n")
    for words in ("your code    failure_datasets.py", "file='scans/0006.ply'", "worker 1; 1 bad sample so far"):
        assert words in text


def test_without_isolate_the_loader_names_nothing(tmp_path):
    code = """
    list(DataLoader(Plain(16, {6: "segfault"}), **workers))
    """
    assert re.search(
        "killed by signal|exited unexpectedly|fault encountered in worker",
        run_script(tmp_path, HEAD + code, words=["fork"], status=1).stderr,
    )


@pytest.mark.parametrize(("start", "persistent"), [("fork", False), ("fork", True), ("spawn", False)])
def test_bad_samples_are_remembered_across_workers_and_epochs(tmp_path, start, persistent):
    code = f"""
    original = Plain(24, {{5: "spin", 14: "segfault"}}, "diary")
    dataset = isolate.sandboxed(original, on_crash="replace", timeout=1, start="fork")
    torch.manual_seed(0)
    loader = DataLoader(dataset, shuffle=True, persistent_workers={persistent}, **workers)
    epochs = [[batch.tolist() for batch in loader] for _ in range(2)]
    print(json.dumps([epochs, sorted(failure.index for failure in isolate.failures())]))
    """
    result = run_script(tmp_path, HEAD + code, words=[start])
    epochs, bad = json.loads(result.stdout)
    assert bad == [5, 14]
    for batches in epochs:
        assert [len(batch) for batch in batches] == [4] * 6
        assert {index for batch in batches for index in batch} == set(range(24)) - {5, 14}
    assert tries(tmp_path / "diary").count(5) == 1
    assert result.stderr.count("Plain[5] timed out") == result.stderr.count("Plain[14] crashed") == 1
    summary = result.stderr[result.stderr.index("isolate: this run met 2 bad samples") :]
    assert "1 x SIGSEGV in libfaults.so: Plain[14]" in summary
    assert result.stderr.count("this run met") == 1


def test_max_failures_counts_over_all_workers(tmp_path):
    code = """
    original = Plain(1000, dict.fromkeys(range(1000), "segfault"), "diary")
    list(DataLoader(isolate.sandboxed(original, on_crash="replace", start="fork"), **workers))
    """
    result = run_script(tmp_path, HEAD + code, words=["fork"], status=1)
    assert "more than max_failures=20. The first was:\nPlain[" in result.stderr
    assert len(set(tries(tmp_path / "diary"))) < 30


def test_a_folder_that_cannot_be_written_loses_no_sample_and_is_told_once(tmp_path):
    code = """
    original = Plain(16, dict.fromkeys([1, 6, 9, 14], "segfault"))
    # A folder's mode does not stop root, and this is read-only for everyone.
    dataset = isolate.sandboxed(original, on_crash="replace", report_dir="/proc/reports", start="fork")
    print(sum(map(len, DataLoader(dataset, **workers))), [failure.report for failure in isolate.failures()])
    """
    result = run_script(tmp_path, HEAD + code, words=["fork"])
    assert result.stdout == "16 [None, None, None, None]\n"
    assert result.stderr.count("Cannot write a report file") == 1


def test_refresh_reaches_spawned_workers(tmp_path):
    code = """
    dataset = isolate.sandboxed(Plain(4, {1: "segfault"}, "diary"), on_crash="replace", retries=0)
    for _ in range(2):
        list(DataLoader(dataset, **workers | {"num_workers": 1}))
        isolate.refresh(dataset)
    """
    run_script(tmp_path, HEAD + code, words=["spawn"])
    assert tries(tmp_path / "diary").count(1) == 2


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def splits():
    import torch
    from torch.utils.data import ConcatDataset, Subset

    train = list(range(0, 200, 10))
    return {
        "subset": lambda data: Subset(data, train),
        "tensor indices": lambda data: Subset(data, torch.tensor(train)),
        "nested": lambda data: Subset(Subset(data, range(0, 200, 5)), range(0, 40, 2)),
        "subset of concat": lambda data: Subset(ConcatDataset([Plain(10), data]), [index + 10 for index in train]),
        "concat of subsets": lambda data: ConcatDataset([Subset(data, train[:10]), Subset(data, train[10:])]),
        "wrapped subset": lambda data: Wrapper(Subset(data, train)),
    }


@pytest.mark.parametrize("kind", [Plain, Batched])
@pytest.mark.parametrize(
    "split", ["subset", "tensor indices", "nested", "subset of concat", "concat of subsets", "wrapped subset"]
)
def test_a_replacement_stays_inside_the_subset(split, kind):
    from torch.utils.data import DataLoader

    bad = [10, 50, 120, 190]
    dataset = isolate.sandboxed(kind(200, dict.fromkeys(bad, "segfault")), on_crash="replace", start="fork")
    loaded = [index for batch in DataLoader(splits()[split](dataset), batch_size=5) for index in batch.tolist()]
    assert len(loaded) == 20
    assert set(loaded) == set(range(0, 200, 10)) - set(bad)
    assert [failure.label for failure in isolate.failures() if failure.index == 190][-1] == f"{kind.__name__}[190]"


def test_a_subset_behind_a_wrapper_is_not_left_in_silence():
    from torch.utils.data import DataLoader, Subset

    kind = type("Hidden", (Plain,), {})
    dataset = isolate.sandboxed(kind(200, {10: "segfault"}), on_crash="replace", start="fork")
    train = Subset(Wrapper(Subset(dataset, range(200))), range(0, 200, 10))
    with pytest.warns(RuntimeWarning, match="which part of Hidden is being loaded"):
        assert sum(map(len, DataLoader(train, batch_size=5))) == 20


def test_a_samplers_split_is_kept():
    from torch.utils.data import DataLoader

    dataset = isolate.sandboxed(Plain(200, {10: "segfault"}), on_crash="replace", start="fork")
    batches = DataLoader(dataset, sampler=range(0, 200, 10), batch_size=5)
    assert {index for batch in batches for index in batch.tolist()} == set(range(0, 200, 10)) - {10}
