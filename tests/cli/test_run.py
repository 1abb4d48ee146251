"""`python -m isolate run`: the script runs as under `python`, and its loaders are protected in every process."""

import json
import signal
import socket
import sys
import textwrap
import venv
import zipfile

import pytest
from marks import needs
from scripts import run_command, run_python, start_python, variables

#: Prints what a script can see of how it was started, and ends in a traceback.
OBSERVER = """
import sys
modules = sorted(name for name in sys.modules if not name.startswith(("isolate", "importlib")))
import faulthandler, json, os, signal
main = {name: repr(value).partition(" object at")[0] for name, value in vars(sys.modules["__main__"]).items()}
print(json.dumps({
    "main": {name: value.partition(" at 0x")[0] for name, value in main.items() if name.startswith("__")},
    "argv": sys.argv, "path": sys.path, "flags": repr(sys.flags), "options": [sys.warnoptions, sys._xoptions],
    "handlers": [repr(signal.getsignal(number)) for number in signal.valid_signals()],
    "status": [line for line in open("/proc/self/status") if line.startswith(("SigBlk", "SigIgn", "Threads"))],
    "descriptors": os.listdir("/proc/self/fd"), "faulthandler": faulthandler.is_enabled(), "stdin": input(),
    "variables": {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "ISOLATE_RUN")},
    "modules": modules,
}))
raise KeyError(7)
"""
ARGUMENTS = ["--", "-h", "--timeout", "--on", "-m", "", "a b"]

DATASET = """
import os, sys, faults, torch
class Scans(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index):
        return faults.library().segfault() if index == 5 else index
def make_loader(): return torch.utils.data.DataLoader(Scans(), batch_size=2, num_workers=1)
"""
TRAIN = DATASET + 'if __name__ == "__main__": print("loaded", sum(map(len, make_loader())))'


def write(folder, name, *parts):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("\n".join(map(textwrap.dedent, parts)))


def observe(folder, *words, **changes):
    (folder / "input").write_text("typed\n")
    with open(folder / "input") as stdin:
        done = run_python(folder, *words, *ARGUMENTS, stdin=stdin, env=variables(**changes), status=1)
    return json.loads(done.stdout), done.stderr


@pytest.mark.parametrize(
    ("flags", "program", "changes"),
    [
        ([], ["folder/__main__.py"], {}),
        ([], ["-m", "folder"], {}),
        ([], ["folder"], {"LANG": "C", "LC_ALL": None, "LC_CTYPE": None}),
        (["-uO", "-Wignore", "-X", "faulthandler"], ["app.zip"], {}),
    ],
)
def test_the_script_sees_what_it_sees_under_python(tmp_path, flags, program, changes):
    write(tmp_path, "folder/__main__.py", OBSERVER)
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("__main__.py", OBSERVER)
    plain, plain_errors = observe(tmp_path, *flags, *program, **changes)
    seen, errors = observe(tmp_path, *flags, "-m", "isolate", "run", "--timeout=9", *program, **changes)
    early = set(seen.pop("modules")) - set(plain.pop("modules"))
    assert (seen, errors) == (plain, plain_errors)
    assert not early & {"torch", "numpy", "json", "typing", "re"}


@pytest.mark.parametrize("ending", ["sys.exit(42)", "os.kill(os.getpid(), 15)", "raise KeyboardInterrupt"])
def test_it_ends_as_the_script_does(tmp_path, ending):
    write(tmp_path, "train.py", "import os, sys", ending)
    plain, done = run_python(tmp_path, "train.py"), run_command(tmp_path, "run", "train.py")
    assert (done.returncode, done.stderr) == (plain.returncode, plain.stderr)


def test_the_script_is_the_process_that_was_started(tmp_path):
    write(tmp_path, "train.py", "import os, time; print(os.getpid(), flush=True); time.sleep(60)")
    with start_python(tmp_path, "-m", "isolate", "run", "train.py") as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
        assert process.wait() == -signal.SIGTERM


def test_another_sitecustomize_still_runs(tmp_path):
    write(tmp_path, "site/sitecustomize.py", "print('customized')")
    write(tmp_path, "train.py", "import sitecustomize; print(sitecustomize.__file__)")
    done = run_command(tmp_path, "run", "train.py", env=variables(tmp_path / "site"))
    assert (done.stdout, done.stderr) == (f"customized\ncustomized\n{tmp_path}/site/sitecustomize.py\n", "")


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ([], "name a script"),
        (["missing.py"], "there is no file"),
        (["--on-crash", "skip", "train.py"], "--on-crash skip: it must be one of 'raise', 'replace', 'drop'"),
        (["--timeout", "soon", "train.py"], "--timeout soon: it must be a number of seconds"),
        (["--retries", "-1", "train.py"], "it must be at least 0"),
        (["--max-memory", "500", "train.py"], 'Write "500MB"'),
        (["--avoid", "missing.json", "train.py"], "missing.json cannot be read"),
        (["--report-dir", "train.py/reports", "train.py"], "is not a folder"),
        (["--on=replace", "train.py"], "unrecognized arguments: --on=replace"),
        (["-u", "train.py"], "Python's own flags go before"),
        (["python", "-uI", "train.py"], "under -I, Python skips the start-up hook"),
    ],
)
def test_bad_input_is_refused_before_the_script_starts(tmp_path, words, reason):
    write(tmp_path, "train.py", "print('started')")
    done = run_command(tmp_path, "run", *words, status=2)
    assert reason in done.stderr
    assert not done.stdout


def test_options_reach_children_and_an_inner_run_adds_to_them(tmp_path):
    write(tmp_path, "show.py", "from isolate._startup.environment import run_options; print(run_options())")
    write(tmp_path, "job.sh", '#!/bin/sh\nyes | head -0; cd /; exec "$@"')
    (tmp_path / "job.sh").chmod(0o755)
    outer = ["--retries", "0", "--report-dir", "reports", "--max-failures", "none", "./job.sh"]
    inner = [sys.executable, "-m", "isolate", "run", "--retries", "2", "--avoid", "3,4", "python", tmp_path / "show.py"]
    done = run_command(tmp_path, "run", *outer, *inner, status=0)
    wanted = {"retries": 2, "max_failures": None, "report_dir": str(tmp_path / "reports"), "avoid": [3, 4]}
    assert (done.stdout, done.stderr) == (f"{wanted}\n", "")


def test_another_python_is_left_alone_and_says_so_if_it_loads_torch(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    write(tmp_path, "torch.py", "")
    code = "import sys; print(sys.path, 'isolate' in sys.modules, flush=True); {}"
    write(tmp_path, "train.py", "import subprocess, sys; subprocess.run(sys.argv[1:], check=True)")
    for last, is_told in (("pass", False), ("import torch", True)):
        words = ["train.py", tmp_path / "other" / "bin" / "python", "-c", code.format(last)]
        done = run_command(tmp_path, "run", *words, status=0)
        assert done.stdout == run_python(tmp_path, *words).stdout
        assert ("its loaders are not protected" in done.stderr, bool(done.stderr)) == (is_told, is_told)


@needs("torch")
def test_a_script_that_dies_is_told_its_sample_and_can_go_on(tmp_path):
    write(tmp_path, "train.py", TRAIN)
    # The worker says this. The trainer may get SIGCHLD while it prints its traceback, and then loses that.
    assert "segmentation fault encountered in worker" in run_python(tmp_path, "train.py", status=1).stderr
    assert "Scans[5]" not in run_command(tmp_path, "run", "train.py", env=variables(ISOLATE="off"), status=1).stderr
    errors = run_command(tmp_path, "run", "train.py", status=1).stderr
    assert "Scans[5] crashed in libfaults.so" in errors
    assert "  carry on     --on-crash replace\n" in errors
    done = run_command(tmp_path, "run", "--on-crash", "replace", "python", "train.py", status=0)
    assert done.stdout == "loaded 8\n"
    assert "  policy       --on-crash replace: another" in done.stderr
    assert "outside any sandbox" not in errors + done.stderr


@needs("torchdata")
def test_the_flag_is_advised_only_where_it_would_help(tmp_path):
    code = """
    import isolate
    from torchdata.stateful_dataloader import StatefulDataLoader
    own = isolate.sandboxed(Scans(), start="fork")
    for load in (lambda: own[5], lambda: list(StatefulDataLoader(Scans(), num_workers=1))):
        try:
            load()
        except isolate.CrashError as error:
            print(str(error).strip().rpartition("carry on")[2].strip())
    """
    write(tmp_path, "train.py", DATASET, code)
    done = run_command(tmp_path, "run", "--start=fork", "train.py", status=0)
    assert done.stdout == 'on_crash="replace"\n--on-crash replace\n'


@needs("torch")
def test_the_scripts_own_install_has_the_last_word(tmp_path):
    before = "import isolate, sys; isolate.install(on_crash='drop'); assert 'torch' not in sys.modules"
    write(tmp_path, "train.py", before, TRAIN)
    assert run_command(tmp_path, "run", "--on-crash=replace", "--start=fork", "train.py").stdout == "loaded 7\n"


@needs("torch")
@pytest.mark.parametrize("name", ["DataLoader", "Batcher"])
def test_isolate_itself_may_be_the_first_to_import_torch(tmp_path, name):
    write(tmp_path, "train.py", f"from isolate import {name}", TRAIN)
    assert run_command(tmp_path, "run", "--on-crash=drop", "--start=fork", "train.py").stdout == "loaded 7\n"


@needs("torch")
def test_fresh_workers_write_the_same_report(tmp_path):
    write(tmp_path, "train.py", DATASET, 'if __name__ == "__main__": list(make_loader())')
    errors = run_command(tmp_path, "run", "--start", "fresh", "--report-dir", "r", "train.py", "-x", status=1).stderr
    (report,) = (tmp_path / "r").iterdir()
    assert json.loads(report.read_text())["recipe"]["command"]["words"] == ["train.py", "-x"]
    assert "--on-crash replace" in errors
    assert "outside any sandbox" not in errors


@needs("torch", "hydra")
def test_hydra_finds_its_configuration_and_may_change_the_folder(tmp_path):
    write(tmp_path, "conf/config.yaml", "rate: 1")
    code = """
    import hydra
    @hydra.main(config_path="conf", config_name="config", version_base="1.1")
    def main(config):
        print(config.rate, os.path.basename(os.getcwd()), sum(map(len, make_loader())))
    main()
    """
    write(tmp_path, "train.py", DATASET, code)
    done = run_command(tmp_path, "run", "--on-crash=replace", "--report-dir=r", "train.py", "-m", "rate=2,3", status=0)
    assert {"2 0 8", "3 1 8"} <= set(done.stdout.splitlines())
    assert list((tmp_path / "r").iterdir())


@needs("torch")
def test_a_script_may_have_its_own_resource_module(tmp_path):
    write(tmp_path, "job/resource.py", "MINE = 1")
    write(tmp_path, "job/train.py", TRAIN, "import resource; print(resource.MINE)")
    done = run_command(tmp_path, "run", "--start=fork", "--on-crash=replace", "job/train.py", status=0)
    assert done.stdout == "loaded 8\n1\n"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


RANKS = {
    "accelerate": """
    import accelerate
    accelerator = accelerate.Accelerator(cpu=True)
    count = sum(map(len, accelerator.prepare(make_loader())))
    os.write(1, f"rank {accelerator.process_index} of {accelerator.num_processes}: {count}\\n".encode())
    accelerator.wait_for_everyone()
    accelerator.end_training()
    """,
    "lightning": """
    import lightning
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.count = torch.nn.Parameter(torch.ones(1)), 0
        def training_step(self, batch):
            self.count += len(batch)
            return (self.weight * batch).sum()
        def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True)
    trainer.fit(model := Model(), make_loader())
    os.write(1, f"rank {trainer.global_rank} of {trainer.world_size}: {model.count}\\n".encode())
    """,
}


@needs("torch", "accelerate", "lightning")
@pytest.mark.parametrize("launcher", RANKS)
def test_every_rank_of_a_launcher_is_protected(tmp_path, launcher):
    # Samples 2 and 5 go to different ranks under Accelerate, and 4 and 5 under a DistributedSampler.
    write(tmp_path, "train.py", DATASET.replace("index == 5", "index in (2, 4, 5)"), RANKS[launcher])
    port = free_port()
    # `--multi_gpu` is what makes Accelerate start the ranks itself. They still use the CPU.
    launch = ["accelerate", "launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={port}"]
    env = variables(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo", HF_HOME=tmp_path)
    words = ["--on-crash=replace", "--start=fork", *launch * (launcher == "accelerate"), "train.py"]
    done = run_command(tmp_path, "run", *words, env=env, status=0)
    assert {"rank 0 of 2: 4", "rank 1 of 2: 4"} <= set(done.stdout.splitlines())
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("cache/isolate/reports/*.json")]
    assert {report["rank"] for report in reports} == {0, 1}
