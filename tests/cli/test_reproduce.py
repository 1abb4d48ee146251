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
    assert "may hold a secret" in run_command(tmp_path, "replay", "--rerun", report, status=2).stderr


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
@pytest.mark.parametrize("is_built_early", [True, False])
def test_a_replay_never_trains(tmp_path, is_built_early):
    code = f"""
    validation = Plain(settings) if {is_built_early} else None
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    print("trained", file=open("checkpoint", "a"))
    list(DataLoader(validation or Plain(settings), num_workers=1))
    """
    done = reproduce(fail(tmp_path, TORCH, code, before=RUN), status=1 if is_built_early else 2)
    assert "Plain[5] fails alone" in done.stdout if is_built_early else "a replay never trains" in done.stderr
    assert (tmp_path / "checkpoint").read_text() == "trained\n"
