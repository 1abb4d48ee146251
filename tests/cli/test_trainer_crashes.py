"""Under `run`, a native crash outside any sandbox is reported, and the process ends as it would have."""

import os
import signal
import textwrap

import pytest
from c_libraries import build_library
from marks import needs
from scripts import SUPPORT, run_command, run_python, start_python

from isolate._diagnosis import reportfile
from isolate._diagnosis.wording import report_named_in


def write(folder, code):
    (folder / "train.py").write_text("import os, faults\nlibrary = faults.library()\n" + textwrap.dedent(code))


def crash(folder, code, *flags):
    """Returns the report and all of stderr, once the ending has been compared with that under `python`."""
    write(folder, code)
    plain = run_python(folder, *flags, "train.py")
    done = run_python(folder, *flags, "-m", "isolate", "run", "--report-dir", "reports", "train.py")
    assert (done.returncode, done.stdout) == (plain.returncode, plain.stdout)
    reports = list(folder.glob("reports/*"))
    assert list(map(str, reports)) == list(filter(None, [report_named_in(done.stderr)])), done.stderr
    return reports and reportfile.load(reports[0]), done.stderr


@pytest.mark.parametrize(
    ("call", "name", "detail"),
    [
        ("segfault", "SIGSEGV", None),
        ("abort_now", "SIGABRT", None),
        ("overflow_stack", "SIGSEGV", "stack overflow"),
        ("call_null", "SIGSEGV", "a call through a null pointer"),
        ("crash_in_thread", "SIGSEGV", "in a background thread"),
    ],
)
def test_the_library_and_both_stacks_are_named(tmp_path, call, name, detail):
    failure, errors = crash(tmp_path, f"library.{call}()")
    assert errors.startswith(f"isolate: train.py crashed outside any sandbox, in libfaults.so: {name}")
    assert f"your code    train.py:3 in <module>: library.{call}()" in errors
    assert (failure.detail, failure.index) == (detail, None)
    assert "reproduce" not in errors and "carry on" not in errors


@pytest.mark.parametrize(
    "before",
    [
        "os.closerange(3, 1000)",
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32)); [os.dup2(0, n) for n in range(3, 32)]",
        "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')",
        "library.damage_heap(); library.use_heap()",
        "if os.fork(): print(os.wait()[1] & 127); exit()",
    ],
)
def test_the_state_of_the_process_does_not_matter(tmp_path, before):
    failure, _ = crash(tmp_path, f"{before}\nlibrary.segfault()")
    assert failure.library == "libfaults.so"
    assert "train.py:" in failure.python_stack[0]


def test_other_threads_do_not_go_on_while_the_report_is_made(tmp_path):
    code = """
    import threading, time
    for _ in range(4):
        threading.Thread(target=library.segfault, daemon=True).start()
    time.sleep(0.05)
    os._exit(0)
    """
    assert crash(tmp_path, code)[0].signal == "SIGSEGV"


@pytest.mark.parametrize(("flags", "code"), [(["-Xfaulthandler"], ""), ([], "import faulthandler as f; f.enable()")])
def test_faulthandler_still_prints(tmp_path, flags, code):
    failure, errors = crash(tmp_path, f"{code}\nlibrary.segfault()", *flags)
    assert errors.startswith("Fatal Python error: Segmentation fault")
    assert failure.library == "libfaults.so"


def test_exit_is_no_crash(tmp_path):
    assert crash(tmp_path, "library.exit_with(3)") == ([], "")


@pytest.mark.parametrize(("flags", "number"), [([], signal.SIGSEGV), (["-Xfaulthandler"], signal.SIGABRT)])
def test_a_kill_from_outside_is_no_crash(tmp_path, flags, number):
    write(tmp_path, "print(flush=True); library.spin()")
    with start_python(tmp_path, *flags, "-m", "isolate", "run", "train.py", text=True) as process:
        process.stdout.readline()
        os.kill(process.pid, number)
        assert "isolate:" not in process.communicate()[1]
        assert process.returncode == -number


@pytest.mark.parametrize("way", ["chain", "chain the number alone", "restore", "restore and raise", "abort"])
def test_a_runtime_recovers_from_its_own_faults_and_passes_others_on(tmp_path, way):
    path = build_library(tmp_path, "handlers", (SUPPORT / "handlers.c").read_text(), "-D_GNU_SOURCE", "-w")
    code = f"""
    import ctypes
    runtime = ctypes.CDLL({path!r})
    runtime.install({way.encode()!r}, 0)
    print(runtime.touch_guard(100), flush=True)
    library.segfault()
    """
    failure, _ = crash(tmp_path, code)
    assert any("segfault" in frame for frame in failure.native_stack)


def test_a_sandbox_is_reported_by_its_caller_alone(tmp_path):
    code = """
    import faulthandler, isolate
    faulthandler.enable()
    try:
        isolate.sandboxed(lambda: faults.library().segfault())()
    except isolate.CrashError as error:
        print(error.failure.library, error.failure.address, error.failure.confirmed, error.failure.under_run)
    """
    write(tmp_path, code)
    done = run_command(tmp_path, "run", "train.py", status=0)
    assert (done.stdout, done.stderr) == ("libfaults.so 0 fresh False\n", "")


def test_replay_says_why_it_cannot_help(tmp_path):
    failure, _ = crash(tmp_path, "library.segfault()")
    assert "names no sample" in run_command(tmp_path, "replay", failure.report, status=2).stderr


@needs("torch")
def test_a_loader_with_no_workers_is_told_the_flag(tmp_path):
    code = """
    import torch
    class Scans:
        def __len__(self): return 4
        def __getitem__(self, index): return library.segfault()
    list(torch.utils.data.DataLoader(Scans()))
    """
    assert "Under --on-crash replace it has a sandbox" in crash(tmp_path, code)[1]


@needs("monai")
def test_monai_filling_its_cache(tmp_path):
    code = """
    from monai import data, transforms
    def decode(index): return library.segfault() if index == 5 else index
    data.CacheDataset(list(range(8)), transforms.Compose([transforms.Lambda(decode)]), num_workers=2, progress=False)
    """
    write(tmp_path, code)
    errors = run_command(tmp_path, "run", "train.py", status=-signal.SIGSEGV).stderr
    assert "in libfaults.so: SIGSEGV at address 0x0, in a background thread" in errors
    assert "your code    train.py:5 in decode" in errors
