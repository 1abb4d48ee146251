"""`python -m isolate doctor`, on real modules that crash, hang and start threads."""

import dataclasses
import json
import os
import resource
import signal
import subprocess
import sys
import time
import venv

import psutil
import pytest
from marks import needs
from processes import is_gone, wait_until
from scripts import run_command, variables

from isolate._cli.doctor.environment import environments
from isolate._cli.doctor.examine import Facts, Library
from isolate._cli.doctor.findings import findings
from isolate._cli.doctor.limits import read_limits
from isolate._cli.doctor.watch import Watch

MODULES = {
    "fine": "import os\nassert 'KMP_DUPLICATE_LIB_OK' not in os.environ\nprint('{ not JSON')",
    "crashes": "import faults\nfaults.library().segfault()",
    "deadlocks": "import faults\nfaults.library(hold_gil=True).deadlock()",
    "spins": "import faults\nfaults.library().spin()",
    "exits": "import os\nos._exit(3)",
    "raises": "raise ValueError('bad \\x1b[2J')",
    "jealous": "import sys, faults\nif 'fine' in sys.modules: faults.library().abort_now()",
    "threaded": "import threading\nthreading.Thread(target=threading.Event().wait, name='prefetcher').start()",
    "openmp": "import ctypes\n"
    "gomp = ctypes.CDLL('libgomp.so.1')\n"
    "gomp.GOMP_parallel(ctypes.CDLL(None).getpid, None, 3, 0)",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    for name, source in MODULES.items():
        (folder / f"{name}.py").write_text(source)
    return folder


def doctor(*words, **options):
    done = run_command(None, "doctor", "--json", *words, **options)
    assert done.stdout, done.stderr
    document = json.loads(done.stdout)
    return done.returncode, *document["environments"]


def finding(report, code):
    (found,) = (entry for entry in report["findings"] if entry["code"] == code)
    return found


def test_each_fatal_import_is_a_finding_and_the_rest_are_still_examined(folder):
    names = ["crashes", "deadlocks", "exits", "fine", "raises", "nowhere", "jealous", "threaded", "openmp"]
    status, report = doctor(*names, cwd=folder, env=variables(KMP_DUPLICATE_LIB_OK=None))
    imports = {entry["module"]: entry for entry in report["imports"]}
    assert status == 1
    assert list(imports) == names
    outcomes = [entry["outcome"] for entry in imports.values()]
    assert outcomes == ["crashed", "hung", "crashed", "ok", "raised", "missing", "crashed", "ok", "ok"]
    assert imports["crashes"]["cause"] == "SIGSEGV in libfaults.so at crashes.py:2"
    assert imports["deadlocks"]["cause"] == "deadlock in libfaults.so at deadlocks.py:2"
    assert "exit status 3" in imports["exits"]["cause"]
    assert [name for name, entry in imports.items() if entry["conflicts_with"]] == ["jealous"]
    assert finding(report, "import-threads")["what"] == "import threaded starts threads (prefetcher)"
    (openmp,) = report["libraries"]
    assert (openmp["name"], openmp["module"], openmp["running"]) == ("GNU OpenMP", "openmp", 2)
    assert "openmp" in finding(report, "openmp-running")["what"]
    assert all(entry["consequence"] and entry["cure"] for entry in report["findings"])


def test_the_text_names_an_endless_import_and_escapes_what_modules_say(folder):
    done = run_command(folder, "doctor", "raises", "spins", "--timeout", 1)
    assert done.returncode == 1
    assert "import spins did not finish: still computing" in done.stdout
    assert "ValueError: bad \\x1b[2J" in done.stdout
    assert "\x1b" not in done.stdout


@needs("pyfftw", "numba", "threadpoolctl")
def test_real_libraries_limits_and_mechanisms(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (300, 900))

    env = variables(NUMBA_THREADING_LAYER="workqueue")
    status, report = doctor("numpy", "pyfftw", "numba", cwd=tmp_path, env=env, preexec_fn=limit)
    brought = {(library["kind"], library["module"]) for library in report["libraries"]}
    assert status == 0
    assert {("BLAS", "numpy"), ("FFTW", "pyfftw"), ("OpenMP", "pyfftw")} <= brought
    assert all(library["version"] for library in report["libraries"] if library["kind"] == "BLAS")
    assert "locked" in finding(report, "numba-workqueue")["cure"]
    assert "ulimit -n 900" in finding(report, "few-descriptors")["cure"]
    assert not any(entry["code"] == "import-threads" for entry in report["findings"])
    assert {name: error for name, error in report["mechanisms"].items() if error} == {}
    assert {"forked sandbox", "fresh sandbox", "FFTW planner lock"} <= set(report["mechanisms"])


@pytest.mark.parametrize(
    ("limits", "code"),
    [
        ({"shm_size": 64 << 20, "shm_free": 64 << 20}, "small-shm"),
        ({"shm_size": None, "shm_free": None}, "small-shm"),
        ({"cgroup_memory": 1 << 30}, "memory-limit"),
        ({"address_space": 8 << 30}, "address-space"),
        ({"cgroup_cores": 2.0}, "cpu-quota"),
        ({"tasks": 100}, "few-tasks"),
    ],
)
def test_each_tight_limit_is_a_finding(limits, code):
    roomy = dataclasses.replace(
        read_limits(),
        **{"shm_size": 8 << 30, "shm_free": 8 << 30, "descriptors": 65536, "cores": 64},
        **dict.fromkeys(["cgroup_memory", "address_space", "cgroup_cores", "tasks"]),
    )
    assert findings(Facts(roomy)) == []
    assert [found.code for found in findings(Facts(dataclasses.replace(roomy, **limits)))] == [code]


def test_intel_and_llvm_openmp_together_are_a_risk():
    copies = [Library("OpenMP", f"{maker} OpenMP", f"/{maker}.so", None, "data") for maker in ("Intel", "LLVM")]
    assert "openmp-clash" in [found.code for found in findings(Facts(read_limits(), libraries=copies))]


def test_an_environment_without_isolate_borrows_it_and_nothing_else(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    done = run_command(None, "doctor", "pytest", "--python", tmp_path / "bare", "--python", sys.executable, "--json")
    document = json.loads(done.stdout)
    bare, ours = document["environments"]
    assert (bare["imports"][0]["outcome"], ours["imports"][0]["outcome"]) == ("missing", "ok")
    assert bare["mechanisms"]["C helper"] is None
    assert document["differences"]["pytest"] == [None, pytest.__version__]
    assert "python" not in document["differences"]


def test_condas_own_packages_are_listed(tmp_path):
    venv.create(tmp_path, symlinks=True)
    (tmp_path / "conda-meta").mkdir()
    (tmp_path / "conda-meta" / "llvm-openmp-19.1.7-h024ca30_0.json").write_text("{}")
    with environments([str(tmp_path)]) as (environment,):
        assert environment.packages["llvm-openmp"] == "19.1.7"


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["--python", "/no/such/python"], "no such interpreter"),
        (["--python", "true"], "does not run as a Python interpreter"),
        (["data.py"], "not a module's name"),
    ],
)
def test_refusals(words, reason):
    done = run_command(None, "doctor", *words)
    assert (done.returncode, done.stdout) == (2, "")
    assert reason in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["SIGINT", "SIGKILL"])
def test_stuck_children_die_with_the_command(tmp_path, number):
    (tmp_path / "forks.py").write_text(
        "import os, faults\nspin = faults.library(hold_gil=True).spin\nif not os.fork(): os.mkdir('stuck')\nspin()"
    )
    words = [sys.executable, "-m", "isolate", "doctor", "forks"]
    with subprocess.Popen(words, cwd=tmp_path, env=variables(TMPDIR=str(tmp_path)), stderr=subprocess.PIPE) as process:
        wait_until(lambda: (tmp_path / "stuck").exists())
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
    assert len(descendants) == 2
    wait_until(lambda: all(is_gone(descendant.pid) for descendant in descendants))


@pytest.mark.parametrize(
    "code",
    [
        "threading.Event().wait(600)",
        "time.sleep(600)",
        "threading.Timer(600, print).start(); threading.Event().wait()",
        "signal.signal(signal.SIGALRM, print); signal.alarm(600); threading.Event().wait()",
        "child = subprocess.Popen(['sleep', '600']); threading.Event().wait()",
        "multiprocessing.get_context('fork').Semaphore(0).acquire()",
    ],
)
def test_a_wait_that_can_end_is_no_deadlock(code):
    def start(code):
        source = f"import multiprocessing, signal, subprocess, threading, time; print(flush=True); {code}"
        process = subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE, start_new_session=True)
        process.stdout.readline()
        return process

    with start(code) as waiting, start("time.sleep(0.2); threading.Event().wait()") as stuck:
        try:
            watches = Watch(waiting.pid), Watch(stuck.pid)
            while not watches[1].look({stuck.pid}):
                assert watches[0].look({waiting.pid}) is None
                time.sleep(0.05)
        finally:
            os.killpg(waiting.pid, signal.SIGKILL)
            stuck.kill()


def test_the_clock_stands_still_for_a_process_that_gets_no_core():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True) as process:
        try:
            process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED)
            watch = Watch(process.pid)
            for _ in range(5):
                watch.look(())
            assert watch.silent_seconds == 0
            process.send_signal(signal.SIGCONT)
            wait_until(lambda: watch.look(()) or watch.silent_seconds > 0)
        finally:
            process.kill()
