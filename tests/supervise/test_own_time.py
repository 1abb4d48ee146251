"""A sample is blamed only for its own time."""

import ctypes
import os
import queue
import threading
import time

import pytest
from marks import needs
from scripts import run_script

import isolate

OPTIONS = {"start": "fork", "on_crash": lambda failure: None}


class WarmsUp:
    is_warm = False

    def __len__(self):
        return 6

    def __getitem__(self, index):
        time.sleep(1000 if index == 4 else 0 if self.is_warm else 0.9)
        self.is_warm = True
        return index


@pytest.mark.filterwarnings("ignore:isolate. WarmsUp.is_warm")
@pytest.mark.parametrize("workers", [None, pytest.param(1, marks=needs("torch"))])
def test_a_warm_up_costs_one_sample_once_and_a_hang_is_still_ended(workers, caplog, monkeypatch):
    if workers:  # The trainer then always looks at the worker between receiving a reply and handling it.
        monkeypatch.setattr("isolate._loading.worker_processes.TICK", 1e-4)
    data = isolate.sandboxed(WarmsUp(), timeout=0.5, **OPTIONS)
    loader = workers and isolate.DataLoader(data, None, num_workers=workers, collate_fn=lambda sample: sample)
    passes = [list(loader) if loader else [data[index] for index in range(6)] for _ in range(2)]
    assert passes == [[None, 1, 2, 3, None, 5], [0, 1, 2, 3, None, 5]]
    assert caplog.text.count("taken for a warm-up") == 1


@needs("numba")
def test_importing_and_compiling_are_not_the_samples_time(tmp_path):
    script = """
        import time, isolate

        @isolate.sandboxed(timeout=1, retries=0)
        def kernels():
            began = time.process_time()
            import numba, numpy as np
            while time.process_time() - began < 3:
                numba.njit(lambda values: values[0] + 1)(np.ones(3))
            return "done"

        print(kernels())
    """
    assert run_script(tmp_path, script).stdout == "done\n"


def test_waiting_for_a_core_is_not_the_samples_time(tmp_path):
    script = """
        import os, subprocess, sys, time, isolate
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        hogs = [subprocess.Popen([sys.executable, "-Sc", "while True: pass"]) for _ in range(5)]

        def compute(seconds):
            began, end = time.monotonic(), time.process_time() + seconds
            while time.process_time() < end:
                pass
            return time.monotonic() - began > 0.6

        work = isolate.sandboxed(compute, timeout=0.6, retries=0, on_crash=lambda failure: failure.cause)
        print(work(0.2), work(1000))
        for hog in hogs:
            hog.kill()
    """
    assert run_script(tmp_path, script).stdout == "True timeout\n"


def test_a_deadlock_in_pthread_join_needs_no_timeout():
    def join_a_stuck_thread():
        libc, mutex, thread = ctypes.CDLL(None), ctypes.create_string_buffer(64), ctypes.c_ulong()
        libc.pthread_mutex_lock(mutex)
        libc.pthread_create(ctypes.byref(thread), None, libc.pthread_mutex_lock, mutex)
        libc.pthread_join(thread, None)

    with pytest.raises(isolate.HangError, match="every thread waits for another"):
        isolate.sandboxed(join_a_stuck_thread, retries=0)()


@pytest.mark.parametrize("waker", ["a new timer", "an old scheduler"])
def test_an_old_exception_in_a_thread_does_not_end_a_healthy_wait(waker):
    jobs = queue.Queue()

    def schedule():
        done = jobs.get()
        threading.Event().wait(2.5)
        done.set()

    @isolate.sandboxed(retries=0)
    def work(is_first):
        if is_first:
            threading.Thread(target=schedule, daemon=True).start()
            (helper := threading.Thread(target=lambda: 1 / 0)).start()
            helper.join()
        else:
            done = threading.Event()
            threading.Timer(2.5, done.set).start() if waker == "a new timer" else jobs.put(done)
            done.wait()
        return os.getpid()

    assert work(True) == work(False)
