"""A worker or a sandbox finishes the work that it has started before it leaves, as torch's workers do."""

import gzip
import logging
import multiprocessing.util
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import wait_until

import isolate
from isolate._process.child import EXIT_SECONDS

torch = pytest.importorskip("torch")
both_loaders = pytest.mark.parametrize(
    "loader", [torch.utils.data.DataLoader, isolate.DataLoader], ids=["torch", "own"]
)
pytestmark = pytest.mark.filterwarnings("ignore:.*is multi-threaded")


class Doing:
    def __init__(self, work, length=2):
        self.work, self.length = work, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.work(index)
        return os.getpid()


def write_later(path):
    time.sleep(0.2)
    path.touch()


def in_thread(path):
    threading.Thread(target=write_later, args=[path]).start()


def in_executor(path):
    executor = ThreadPoolExecutor(1)
    executor.submit(time.sleep, 0.1)
    executor.submit(write_later, path)
    KEPT.append(executor)


def after_main_thread(path):
    threading.Thread(target=lambda: (threading.main_thread().join(), in_thread(path))).start()


def in_finalizer(path):
    done = threading.Event()
    threading.Thread(target=lambda: done.wait() and path.touch()).start()
    multiprocessing.util.Finalize(None, done.set, exitpriority=1)


def in_process(path):
    multiprocessing.Process(target=write_later, args=[path]).start()


KEPT = []
WAYS = [in_thread, in_executor, after_main_thread, in_finalizer]


@both_loaders
@pytest.mark.parametrize("way", WAYS)
def test_a_pass_ends_when_its_workers_have_finished(loader, way, tmp_path):
    list(loader(Doing(lambda index: way(tmp_path / str(index))), num_workers=2))
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


@pytest.mark.parametrize("way", [*WAYS, in_process])
def test_so_does_a_sandbox_that_an_executors_thread_has_forked(way, tmp_path):
    with ThreadPoolExecutor(1) as executor:
        pid = executor.submit(isolate.sandboxed(Doing(way), max_calls=1).__getitem__, tmp_path / "done").result()
    assert pid != os.getpid() and (tmp_path / "done").exists()


def test_what_such_a_thread_logs_arrives(caplog):
    def log_later(index):
        threading.Timer(0.2, logging.getLogger("leaving").warning, ["saved %d", index]).start()

    list(isolate.DataLoader(Doing(log_later), num_workers=2))
    assert sorted(caplog.messages) == ["saved 0", "saved 1"]


@both_loaders
def test_a_worker_finishes_its_batch_when_the_loop_is_left_and_starts_no_other(loader, tmp_path):
    def work(index):
        (tmp_path / f"began {index}").touch()
        time.sleep(1.5)
        (tmp_path / f"ended {index}").touch()

    batches = iter(loader(Doing(work), num_workers=1))
    wait_until((tmp_path / "began 0").exists)
    del batches
    assert sorted(os.listdir(tmp_path)) == ["began 0", "ended 0"]


def test_the_trainers_threads_and_children_and_a_workers_daemons_are_not_waited_for():
    done = threading.Event()
    child = multiprocessing.Process(target=time.sleep, args=[60], daemon=True)
    child.start()
    dataset = Doing(lambda index: threading.Thread(target=time.sleep, args=[60], daemon=True).start())
    with ThreadPoolExecutor(1) as executor:
        executor.submit(done.wait)
        try:
            batches = iter(isolate.DataLoader(dataset, 2, num_workers=1))
            next(batches)
            began = time.monotonic()
            assert list(batches) == [] and time.monotonic() - began < EXIT_SECONDS / 2
            assert child.is_alive()
        finally:
            done.set()
            child.kill()
            child.join()


def test_a_thread_that_never_ends_is_given_up_and_files_are_still_closed(tmp_path):
    def work(index):
        KEPT.append(file := gzip.open(tmp_path / "log.gz", "wt"))  # noqa: SIM115
        file.write("kept")
        threading.Thread(target=threading.Event().wait).start()

    began = time.monotonic()
    (pid,) = isolate.DataLoader(Doing(work, 1), num_workers=1)
    assert EXIT_SECONDS <= time.monotonic() - began < 3 * EXIT_SECONDS
    assert not os.path.exists(f"/proc/{int(pid)}")
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"kept"
