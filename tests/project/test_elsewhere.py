"""A shared codebase on macOS and Windows, as far as a child process on Linux can play them."""

import pytest
from sandbox_support import run

import isolate
from isolate._cli.main import COMMANDS

pytestmark = pytest.mark.parametrize("platform", ["darwin", "win32"])

# Other people's modules are imported first: they would look for the real system's libraries.
BECOME = """
        import argparse, concurrent.futures.thread, logging, pickle, runpy, select, tempfile

        library = faults.library()
        for name in [name for name in sys.modules if name.partition(".")[0] == "isolate"]:
            del sys.modules[name]
        sys.modules.update(dict.fromkeys(["isolate._helper", "fcntl", "resource"]))
        for module, names in {
            os: "fork register_at_fork memfd_create geteuid getuid killpg sched_getaffinity O_NONBLOCK O_NOFOLLOW",
            signal: "SIGKILL SIGHUP SIGUSR1 SIGUSR2 SIGPIPE SIGCHLD SIGBUS SIGRTMIN SIGRTMAX pthread_sigmask",
            select: "poll epoll",
        }.items():
            for name in names.split():
                vars(module).pop(name, None)
        sys.platform = sys.argv.pop(1)
        import isolate
"""
WITH_TORCH = """
        import torch.utils.data
"""
LOADERS = {"Batcher", "DataLoader"}


def test_all_but_the_sandbox_works_and_that_names_the_way_out(tmp_path, platform, monkeypatch):
    monkeypatch.delenv("ISOLATE", raising=False)
    code = """
        from concurrent.futures import ThreadPoolExecutor

        for race in isolate.locked("a")(lambda value: library.race(value)), isolate.locked_library(library, "a").race:
            assert list(ThreadPoolExecutor(4).map(race, range(100))) == list(range(100))
        assert isolate.note(file="a.ply") is isolate.refresh([]) is None
        assert isolate.failures() == []
        for kind in isolate.CrashError, isolate.HangError:
            assert isinstance(pickle.loads(pickle.dumps(kind("lost"))), isolate.SandboxError)
        assert all(callable(getattr(isolate, name)) for name in sys.argv[1:])
        sandboxes = lambda: isolate.sandboxed(len), lambda: isolate.sandboxed(timeout=1)
        for attempt in *sandboxes, isolate.lock_fftw_planner, lambda: isolate.lock_module("netCDF4"):
            try:
                attempt()
            except RuntimeError as error:
                print(error)
    """
    said = run(tmp_path, BECOME + code, platform, *set(isolate.__all__) - LOADERS)[0]
    bare, with_options, fftw, module = said.splitlines()
    assert bare == with_options
    assert f"needs Linux, and this is {platform}. Set ISOLATE=off" in bare
    assert "needs Linux" in fftw
    assert "isolate.locked(" in fftw
    assert module.endswith("needs Linux. Put the code that uses it under isolate.locked(...), or in isolate.sandboxed.")


PROGRAM = """
        class Scans:
            def __len__(self):
                return 3

            @isolate.sandboxed(on_crash="replace", timeout=5)
            def __getitem__(self, index):
                isolate.note(file=f"{index}.ply")
                return index, os.getpid()

        @isolate.sandboxed
        class Stream:
            def __iter__(self):
                yield from (Scans()[index] for index in range(3))

        @isolate.sandboxed
        @isolate.locked("a")
        def load(index):
            return index, os.getpid()

        scans = isolate.sandboxed(Scans(), retries=0)
        isolate.refresh(scans)
        for samples in [scans[index] for index in range(len(scans))], list(Stream()), list(map(load, range(3))):
            print(samples == [(index, os.getpid()) for index in range(3)], isolate.failures())
"""


def test_isolate_off_runs_the_same_program_inline(tmp_path, platform, monkeypatch):
    monkeypatch.setenv("ISOLATE", "off")
    here = run(tmp_path, PROGRAM)
    assert run(tmp_path, BECOME + PROGRAM, platform) == here == ("True []\n" * 3, "")


def test_the_loaders_name_the_way_out_and_run_with_it(tmp_path, platform, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.delenv("ISOLATE", raising=False)
    code = """
        def loader():
            return [batch.tolist() for batch in isolate.DataLoader(range(5), 2, on_crash="drop", sample_timeout=5)]

        def batcher():
            batches = isolate.Batcher(range(5), lambda record, _, out: out.fill_(record), shape=(), batch_size=2)
            return [batch.input.int().tolist() for batch in batches]

        for os.environ["ISOLATE"] in "", "off":
            for attempt in loader, batcher:
                try:
                    print(attempt())
                except isolate.SandboxError as error:
                    print(error)
    """
    *refusals, loaded, batched = run(tmp_path, WITH_TORCH + BECOME + code, platform)[0].splitlines()
    assert ["needs Linux" in line and "ISOLATE=off" in line for line in refusals] == [True, True]
    assert loaded == batched == "[[0, 1], [2, 3], [4]]"


def test_each_command_refuses(tmp_path, platform):
    code = """
        for sys.argv[1:] in [[command] for command in sys.argv[1:]]:
            try:
                runpy.run_module("isolate", run_name="__main__")
            except SystemExit as ending:
                print(ending.code)
    """
    statuses, refusals = run(tmp_path, BECOME + code, platform, *COMMANDS)
    assert statuses.split() == ["2"] * len(COMMANDS)
    for command, refusal in zip(COMMANDS, refusals.splitlines(), strict=True):
        assert refusal.startswith(f"isolate {command}: the commands need Linux, and this is {platform}.")
        assert "ISOLATE=off" in refusal
