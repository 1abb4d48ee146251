import compileall
import gc
import importlib
import multiprocessing
import signal
import sys
import threading
from pathlib import Path

import pytest
from run_logs import start_new_run

import isolate
from isolate._supervise import run_log

TESTS = Path(__file__).parent
#: What --quick runs: some modules of every package, which start few interpreters and wait for few timeouts.
QUICK = [
    "calls/test_wrappers.py",
    "cli/test_main.py",
    "diagnosis/test_crashes.py",
    "diagnosis/test_hangs.py",
    "loading/test_batcher_order.py",
    "locks/test_locked.py",
    "locks/test_pickling.py",
    "process/test_sandbox.py",
    "project/test_released.py",
    "project/test_structure.py",
    "resume/test_stats.py",
    "state/test_changes.py",
    "supervise/test_failures.py",
    "supervise/test_retry.py",
    "transport/test_arrays.py",
    "transport/test_tensors.py",
]
#: These hold the longest tests. They start first, so that no core is left waiting for one at the end.
LONGEST = [
    "test_ranks.py",
    "test_lightning.py",
    "test_preempted_job.py",
    "test_unedited_scripts.py",
    "test_demo.py",
    "test_check.py",
    "test_workers.py",
    "test_stress.py",
    "test_packaging.py",
]

# Python 3.14's default is forkserver, which takes no local class. Tests of it ask for it by name.
multiprocessing.set_start_method("fork", force=True)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only a part of each package's tests, within a minute")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell has a job in the background ignore Ctrl-C.
    if config.getoption("quick"):
        config.args = [str(TESTS / name) for name in QUICK]
        config.option.markexpr = config.option.markexpr or "not slow"
    # Under PYTHONDONTWRITEBYTECODE, each of the tests' hundreds of interpreters would compile isolate again.
    sys.dont_write_bytecode = False
    if not hasattr(config, "workerinput"):
        for folder in (Path(isolate.__file__).parent, TESTS):
            compileall.compile_dir(folder, quiet=2)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: LONGEST.index(item.path.name) if item.path.name in LONGEST else len(LONGEST))


def pytest_collection_finish():
    # With torch imported, a full collection of garbage takes a third of a second, and many tests ask for one.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_reports(tmp_path, monkeypatch):
    """Reports go to the test's folder, and stay out of the user's cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def own_run_log():
    """No test sees what isolate has learned in another: bad samples, crash sites, and the warnings already given."""
    run_log.run_log()
    yield
    start_new_run()


@pytest.fixture
def only_thread():
    """Threads that earlier tests have left with a sandbox would keep this one from the quickest ways."""
    tracker = importlib.import_module("isolate._state.tracker")
    for thread in set(tracker._thread_marks) - {threading.get_ident()}:
        tracker._thread_marks.pop(thread, None)


@pytest.fixture
def new_failures():
    """A function that gives what isolate.failures() has gained in this test."""
    before = len(isolate.failures())
    return lambda: isolate.failures()[before:]
