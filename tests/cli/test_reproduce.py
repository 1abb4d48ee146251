"""The `reproduce` row of a report works as it is printed: in a shell, in another folder, with no `python` on PATH."""

import re
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest
from marks import needs
from scripts import run_command, run_python, variables

import isolate
from isolate._diagnosis.wording import report_named_in

HEAD = """
import argparse, os, sys, faults, isolate
def fail_at(bad, index): return faults.library().segfault() if index == bad else index
class Plain:
    def __init__(self, settings): self.settings = settings
    def __len__(self): return 8
    def __getitem__(self, index): return fail_at(self.settings.bad, index)
parser = argparse.ArgumentParser()
parser.add_argument("--bad", type=int, required=True)
settings = parser.parse_known_args()[0]
"""
TORCH = "import torch\nfrom torch.utils.data import DataLoader, Subset"
RUN = ["-m", "isolate", "run", "--start", "fork"]


def fail(folder, *parts, before=(), after=()):
    """Returns what an unguarded script has printed as it failed."""
    (folder / "my train.py").write_text("\n".join(map(textwrap.dedent, [HEAD, *parts])))
    return run_python(folder, *before, "my train.py", "--bad", "5", *after, status=1).stderr


def reproduce(errors, more="", status=1):
    line = re.findall(r"  reproduce +(.*)", errors)[-1]
    env = variables(PYTHONPATH=Path(isolate.__file__).parents[1], PATH="/usr/bin")  # The report must find `faults`.
    done = subprocess.run(["/bin/sh", "-c", line + more], cwd="/", env=env, capture_output=True, text=True)
    assert status in (None, done.returncode), done.stdout + done.stderr
    return done


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        ("os.chdir('/'); isolate.sandboxed(Plain(settings), start='fork')[5]", "Plain[5] fails alone."),
        ("isolate.sandboxed(Plain, start='fork')(settings)[5]", "Plain[5] fails alone."),
        ("isolate.sandboxed(fail_at, start='fork')(settings.bad, 5)", "fail_at(5, 5) fails alone."),
        (
            """
            other, bad = (isolate.sandboxed(Plain(one), start="fork") for one in (argparse.Namespace(bad=9), settings))
            other[5], bad[5]
            """,
            "Plain[5] fails alone.",
        ),
    ],
)
def test_a_sandbox_in_an_unguarded_script(tmp_path, code, verdict):
    done = reproduce(fail(tmp_path, code))
    assert done.stdout.endswith(f"{verdict}\n")
    assert f"Starting the script again in {tmp_path}:" in done.stderr
    assert "'my train.py' --bad 5" in done.stderr


def test_a_script_is_not_started_if_the_report_is_enough(tmp_path):
    errors = fail(tmp_path, "import failure_datasets; failure_datasets.Scans(9, {5: 'segfault'})[5]")
    done = reproduce(errors)
    assert "Scans[5] fails alone" in done.stdout
    assert "--rerun" not in errors and "Starting" not in done.stderr


@pytest.mark.parametrize("words", [["--hub-token", "hunter2"], ["db.password=hunter2"], ["s3://me:hunter2@host/x"]])
def test_a_secret_is_not_kept_and_no_command_is_promised(tmp_path, words):
    errors = fail(tmp_path, "isolate.sandboxed(Plain(settings), start='fork')[5]", after=words)
    report = report_named_in(errors)
    assert "reproduce" not in errors
    assert "hunter2" not in Path(report).read_text()
    assert f"since {words[0] if words[1:] else 'an argument'} may hold a secret" in errors
    assert f"-m isolate replay {report} module:factory" in errors
    assert "may hold a secret" in run_command(tmp_path, "replay", "--rerun", report, status=2).stderr


def test_a_tokenizers_token_is_no_secret(tmp_path):
    errors = fail(tmp_path, "isolate.sandboxed(Plain(settings), start='fork')[5]", after=["--pad_token", "[PAD]"])
    assert "Plain[5] fails alone" in reproduce(errors).stdout


@pytest.mark.parametrize("call", ["'a', token='hunter2'", "'a', 'hunter2'", "['s3://u:hunter2@h/x']"])
def test_a_factorys_secret_is_not_kept(tmp_path, call):
    source = "from failure_datasets import *\ndef make(root='', token=None): return Plain(4, {2: 'segfault'})"
    (tmp_path / "made.py").write_text(source)
    errors = run_command(tmp_path, "scan", f"made.py:make({call})", status=1).stderr
    report = report_named_in(errors)
    assert "reproduce" not in errors and "may hold a secret" in errors
    assert "hunter2" not in Path(report).read_text() + (tmp_path / "bad-samples.json").read_text()
    assert "may hold a secret" in run_command(tmp_path, "replay", report, status=2).stderr
    done = run_command(tmp_path, "replay", report, "--timeout", "50", f"made.py:make({call})", status=1)
    assert "Plain[2] fails alone" in done.stdout


def test_a_script_that_no_longer_comes_to_the_dataset(tmp_path):
    errors = fail(tmp_path, "isolate.sandboxed(Plain(settings), start='fork')[5]")
    (tmp_path / "my train.py").write_text("exit(3)")
    assert "the script ended with status 3 before" in reproduce(errors, status=2).stderr


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_gdb_follows_into_the_script(tmp_path):
    errors = fail(tmp_path, "isolate.sandboxed(Plain(settings), start='fork')[5]")
    done = reproduce(errors, " --gdb </dev/null", status=None)
    if "ptrace: Operation not permitted" in done.stderr:
        pytest.skip("ptrace is not allowed here")
    assert "segfault ()" in done.stdout


def test_a_scan_keeps_its_factorys_arguments(tmp_path):
    factory = "failure_datasets:Plain(4, {2: 'segfault'})"
    assert "Plain[2] fails alone" in reproduce(run_command(tmp_path, "scan", factory, status=1).stderr).stdout


LOADERS = {
    "subset": (RUN, "list(DataLoader(Subset(Plain(settings), [7, 5, 1]), 2, num_workers=1))", "Plain[5] fails alone"),
    "own loader": ([], "list(isolate.DataLoader(Plain(settings), 2, start='fork'))", "Plain[5] fails alone"),
    "wrapped in a stock worker": (
        [],
        """
        inner = isolate.sandboxed(Plain(settings), start="fork")
        list(DataLoader(torch.utils.data.StackDataset(inner), num_workers=1))
        """,
        "Plain[5] fails alone",
    ),
    "collate_fn": (
        RUN,
        "list(DataLoader(range(8), 2, num_workers=1, collate_fn=lambda batch: fail_at(settings.bad, batch[1])))",
        "The loader fails again",
    ),
    "batcher": (
        [],
        "list(isolate.Batcher(range(8), lambda i, _, out: out.fill_(fail_at(5, i)), shape=(1,), batch_size=4))",
        "range[5] fails alone",
    ),
    "datasets": (
        RUN,
        """
        import datasets
        table = datasets.Dataset.from_dict({"x": range(8)})
        decoded = table.with_transform(lambda rows: {"x": [fail_at(settings.bad, x) for x in rows["x"]]})
        list(DataLoader(decoded, 2, num_workers=1))
        """,
        "Dataset[5] fails alone",
    ),
    "monai": (
        RUN,
        """
        from monai import data
        list(data.DataLoader(data.Dataset(list(range(8)), lambda x: fail_at(5, x)), batch_size=2, num_workers=1))
        """,
        "Dataset[5] fails alone",
    ),
    "torchrun": (
        [*RUN, "torchrun", "--standalone", "--local-addr=127.0.0.1"],
        """
        torch.distributed.init_process_group("gloo")
        list(DataLoader(Plain(settings), 2, num_workers=1))
        """,
        "Plain[5] fails alone",
    ),
}


@needs("torch")
@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_in_an_unguarded_script(tmp_path, name):
    if name in ("datasets", "monai"):
        pytest.importorskip(name)
    before, code, verdict = LOADERS[name]
    assert verdict in reproduce(fail(tmp_path, TORCH, code, before=before)).stdout


@needs("torch")
@pytest.mark.parametrize(
    ("is_built_early", "training"),
    [
        (True, "torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()"),
        (False, "torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()"),
        (False, "torch.ones(1, requires_grad=True).backward()"),
        (False, "[list(DataLoader(range(3), num_workers=1)) for epoch in range(4)]"),
    ],
)
def test_a_replay_ends_at_a_sign_of_training(tmp_path, is_built_early, training):
    code = f"""
    validation = Plain(settings) if {is_built_early} else None
    {training}
    os.mkdir(f"trained-{{os.getpid()}}")
    list(DataLoader(validation or Plain(settings), num_workers=1))
    """
    done = reproduce(fail(tmp_path, TORCH, code, before=RUN), status=1 if is_built_early else 2)
    assert "Plain[5] fails alone" in done.stdout if is_built_early else "so it was ended" in done.stderr
    assert len(list(tmp_path.glob("trained-*"))) == 1


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


DESTROYER = """
import io, pathlib, shutil
shutil.rmtree("out/plots"); os.mkdir("out/plots")
os.rename("out/events", "out/events.old")
os.remove("out/latest"); os.symlink("log", "out/latest")
os.chmod("out/log", 0o600)
pathlib.Path("out/log").write_text("new")
assert open("out/log").read() == "new"
print("more", file=open("out/metrics", "a"), flush=True)
open("out/table", "r+b", buffering=0).write(b"x")
os.truncate("out/cut", 1)
pathlib.Path("out/best.tmp").write_text("new"); os.replace("out/best.tmp", "out/best")
shutil.copy("my train.py", "out/source")
os.system(sys.executable + " -c \\"open('out/child', 'w')\\"")
try: io.FileIO("out/raw", "w")
except PermissionError: pass
isolate.sandboxed(Plain(settings), start="fork")[5]
"""


def test_a_rerun_leaves_the_files_of_the_dead_run_alone(tmp_path):
    def fill():
        shutil.rmtree(out, ignore_errors=True)
        (out / "plots").mkdir(parents=True)
        for name in ("plots/loss", "events", "log", "metrics", "table", "cut", "best", "source", "child", "raw"):
            (out / name).write_text("a night's work")
        (out / "latest").symlink_to("best")

    out = tmp_path / "out"
    fill()
    errors = fail(tmp_path, DESTROYER)
    fill()
    before, done = contents(out), reproduce(errors)
    assert contents(out) == before
    assert "Plain[5] fails alone" in done.stdout
    for words in ("log is not changed", "loss is not removed", "events is not moved", "best is not replaced"):
        assert words in done.stderr


@needs("torch")
def test_a_rerun_leaves_a_checkpoint_alone(tmp_path):
    code = """
    torch.save(os.getpid(), "last.pt")
    assert torch.load("last.pt") == os.getpid()
    list(DataLoader(Plain(settings), num_workers=1))
    """
    errors = fail(tmp_path, TORCH, code, before=RUN)
    saved = (tmp_path / "last.pt").read_bytes()
    assert "last.pt is not changed" in reproduce(errors).stderr
    assert (tmp_path / "last.pt").read_bytes() == saved


def test_a_script_that_can_be_imported_is_not_started_and_keeps_its_log(tmp_path):
    source = """
    import os, faults, isolate
    log = open("log", "w")
    class Own:
        @isolate.sandboxed(start="fork")
        def __getitem__(self, index): return os.path.exists("corrupt") and faults.library().segfault()
    if __name__ == "__main__":
        print("trained", file=log, flush=True)
        Own()[4]
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    (tmp_path / "corrupt").touch()
    errors = run_python(tmp_path, "train.py", status=1).stderr
    (tmp_path / "corrupt").unlink()
    done = reproduce(errors, " --rerun", status=0)
    assert "Starting" not in done.stderr
    assert (tmp_path / "log").read_text() == "trained\n"


FILES = """
class Files:
    def __init__(self, files, settings=settings): self.files = list(files); self.settings = settings
    def __len__(self): return len(self.files)
    def __getitem__(self, index): return fail_at(5, self.files[index])
"""


@pytest.mark.parametrize(
    ("files", "status", "words"),
    [
        ("7 5 6 4", 1, "Files[1] fails alone"),
        ("4 6 7 5 8", 1, "Files[3] fails alone"),
        ("0 1 2 3 4 5", 1, "The record of Files[3] is now Files[5]"),
        ("1 2 3 4", 2, "index 3 holds another record than it did, and the report's record is at no index"),
        ("5 " * 9, 2, "do not tell that sample from others"),
    ],
)
def test_a_record_is_searched_for(tmp_path, files, status, words):
    (tmp_path / "files").write_text("4 6 7 5")
    code = "isolate.sandboxed(Files(map(int, open('files').read().split())), start='fork')[3]"
    errors = fail(tmp_path, FILES, code)
    (tmp_path / "files").write_text(files)
    done = reproduce(errors, status=status)
    assert words in (done.stdout if status == 1 else done.stderr)


@needs("torch")
def test_data_that_is_split_by_rank(tmp_path):
    code = """
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    list(DataLoader(Files(range(12)[rank::world], settings), num_workers=1))
    """
    before = [*RUN, "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert "Files[2] is now Files[5]" in reproduce(fail(tmp_path, TORCH, FILES, code, before=before)).stdout


@needs("torch")
@pytest.mark.parametrize(
    ("before", "stream", "words"),
    [
        (RUN, "DataLoader(Endless(settings), num_workers=1)", "in 1005 batches. It may be endless"),
        ([], "isolate.sandboxed(Endless(settings), start='fork')", "items. It may be endless"),
    ],
)
def test_an_endless_iterable_that_no_longer_fails(tmp_path, before, stream, words):
    code = f"""
    import itertools
    class Endless(torch.utils.data.IterableDataset):
        def __init__(self, settings): self.settings = settings
        def __iter__(self): return (fail_at(os.path.exists("corrupt") and 5 or -1, i) for i in itertools.count())
    for _ in {stream}: pass
    """
    (tmp_path / "corrupt").touch()
    errors = fail(tmp_path, TORCH, code, before=before)
    (tmp_path / "corrupt").unlink()
    assert words in reproduce(errors, status=0).stdout
