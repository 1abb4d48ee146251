"""Each fault of a fork, first without isolate and then with the bare decorator."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import faults
import pytest
from marks import needs
from scripts import run_script, variables

import isolate
from isolate._diagnosis import procfs
from isolate._process import deadlock

PREAMBLE = """
    import gc, multiprocessing, os, threading, time
    import numpy as np

    def in_worker(work, patience=None):
        \"""What a forked, daemonic worker makes of it. Only a control is given up on.\"""
        ours, theirs = multiprocessing.Pipe()
        worker = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(work()), daemon=True)
        worker.start()
        theirs.close()
        try:
            return ours.recv() if ours.poll(patience) else "hung"
        except EOFError:
            return "died"
        finally:
            worker.kill()
"""
CONTROL_AND_CURE = """
    if __name__ == "__main__":
        data = Data()
        expected = data[1]
        print(in_worker(lambda: data[1], patience=1))
        import isolate
        safe = isolate.sandboxed(Data)()
        data[1]
        print(in_worker(lambda: np.allclose(safe[1], expected)), np.allclose(safe[1], expected))
"""
POOLS = {
    "pyfftw": """
        import pyfftw
        class Data:
            def __getitem__(self, index):
                values = np.random.default_rng(index).random((256, 256))
                return pyfftw.interfaces.numpy_fft.fft2(values, threads=2, planner_effort="FFTW_ESTIMATE")[0, :4]
    """,
    "sklearn": """
        from sklearn.cluster import KMeans
        class Data:
            def __init__(self):
                self.model = KMeans(4, n_init=1, random_state=0).fit(np.random.default_rng(0).random((2000, 4)))
            def __getitem__(self, index):
                return self.model.predict(np.random.default_rng(index).random((2000, 4)))
    """,
    "torch": """
        import torch
        torch.set_num_threads(2)
        class Data:
            def __getitem__(self, index):
                return float((torch.ones(1 << 20) + index).sum())
    """,
    "numba": """
        import numba
        @numba.njit("f8[:](f8[:])", parallel=True)
        def doubled(values):
            return values * 2
        class Data:
            def __getitem__(self, index):
                return doubled(np.arange(100.0) + index)
    """,
    "open3d": """
        import open3d
        class Data:
            def __getitem__(self, index):
                points = open3d.utility.Vector3dVector(np.random.default_rng(index).random((500, 3)))
                cloud = open3d.geometry.PointCloud(points)
                cloud.estimate_normals()
                return np.array(cloud.normals)
    """,
    "polars": """
        import polars
        class Data:
            def __init__(self):
                self.table = polars.DataFrame({"key": np.arange(20000) % 16, "row": np.arange(20000)})
            def __getitem__(self, index):
                return self.table.sort("row").filter(polars.col("key") == index)["row"].to_list()
    """,
    "concurrent": """
        from concurrent.futures import ThreadPoolExecutor
        class Data:
            def __init__(self):
                self.pool = ThreadPoolExecutor(1)
                self.pool.submit(int).result()
            def __getitem__(self, index):
                return self.pool.submit(abs, index).result()
    """,
}
#: OpenMP keeps its own way of waiting, in which a deadlock must be noticed.
TWO_THREADS = {
    "OMP_WAIT_POLICY": None,
    "OMP_NUM_THREADS": "2",
    "NUMBA_THREADING_LAYER": "omp",
    "NUMBA_NUM_THREADS": "2",
}


@pytest.mark.parametrize("library", [pytest.param(name, marks=needs(name)) for name in POOLS])
def test_a_pool_of_threads_is_lost(library, tmp_path):
    done = run_script(tmp_path, PREAMBLE, POOLS[library], CONTROL_AND_CURE, env=variables(**TWO_THREADS))
    control, cure = done.stdout.splitlines()[0], done.stdout.splitlines()[-1]
    assert cure == "True True"
    if library == "open3d" and control not in ("hung", "died"):
        pytest.skip("this Open3D does not use GNU OpenMP")
    assert control in ("hung", "died")
    assert done.stderr.count("It works in a fresh interpreter") == (library in ("polars", "concurrent"))


@needs("pyfftw")
def test_isolate_is_first_imported_in_a_worker(tmp_path):
    script = """
        def late():
            import isolate
            return np.allclose(isolate.sandboxed(Data)()[1], expected)

        if __name__ == "__main__":
            expected = Data()[1]
            print(in_worker(late))
    """
    assert run_script(tmp_path, PREAMBLE, POOLS["pyfftw"], script, env=variables(**TWO_THREADS)).stdout == "True\n"


def test_a_lock_is_held_during_the_fork(tmp_path):
    script = """
        LOCK = threading.Lock()
        class Data:
            def __getitem__(self, index):
                with LOCK:
                    return index

        if __name__ == "__main__":
            import isolate
            LOCK.acquire()
            print(in_worker(lambda: Data()[1], patience=0.5), in_worker(lambda: isolate.sandboxed(Data)()[1]))
    """
    assert run_script(tmp_path, PREAMBLE, script).stdout == "hung 1\n"


def test_a_file_offset_is_shared(tmp_path):
    script = """
        import isolate
        np.arange(8, dtype="u1").tofile("rows")
        class Data:
            def __init__(self):
                self.file = open("rows", "rb", buffering=0)
                self.file.seek(2)
            def __getitem__(self, index):
                return self.file.read(1)[0]

        for data in (Data(), isolate.sandboxed(Data)()):
            print(in_worker(lambda: data[0]), in_worker(lambda: data[0]), data.file.tell())
    """
    assert run_script(tmp_path, PREAMBLE, script).stdout == "2 3 4\n2 2 2\n"


def test_a_files_buffer_is_written_once(tmp_path):
    class Data:
        @isolate.sandboxed
        def __getitem__(self, index):
            return self.log.write("sample\n")

    data = Data()
    with open(tmp_path / "log", "a") as data.log:
        data.log.write("header\n")
        data[0]
        del data
    assert (tmp_path / "log").read_text() == "header\nsample\n"


def test_the_parents_garbage_is_finalised_neither_in_a_sandbox_nor_in_its_worker(tmp_path):
    script = """
        finalised = []
        class Decoder:
            def __init__(self): self.cycle = self
            def __del__(self): finalised.append(os.getpid())

        def collect():
            gc.collect()
            return len(finalised)

        gc.disable()
        Decoder()
        print(in_worker(collect))
        import isolate
        safe = isolate.sandboxed(collect)
        print(in_worker(lambda: (collect(), safe())), safe(), gc.isenabled(), collect())
    """
    assert run_script(tmp_path, PREAMBLE, script).stdout == "1\n(0, 0) 0 False 1\n"


@pytest.mark.parametrize("options", [{}, {"max_memory": "1GB"}])
def test_a_deadlock_is_noticed_with_no_timeout(options):
    stuck = isolate.sandboxed(lambda: faults.library().deadlock(), start="fork", retries=0, **options)
    with pytest.raises(isolate.HangError, match="every thread waits for another"):
        stuck()


def test_where_proc_does_not_tell_it_says_so_and_the_timeout_ends_it(monkeypatch, caplog):
    read = procfs.read
    monkeypatch.setattr(procfs, "read", lambda path: "" if path.endswith("/syscall") else read(path))
    monkeypatch.setattr(deadlock, "_has_warned", False)
    with pytest.raises(isolate.HangError, match="no result after 1 s"):
        isolate.sandboxed(lambda: threading.Event().wait(), timeout=1)()
    assert caplog.text.count("only end through timeout=") == 1


PAUSE = 1.2


def woken_by(number, arm):
    def wait():
        woken = threading.Lock()
        woken.acquire()
        signal.signal(number, lambda *_: woken.release())
        held = arm()
        woken.acquire()
        return held is not None

    return wait


def waits_for_a_thread(seconds=PAUSE):
    return ThreadPoolExecutor(1).submit(time.sleep, seconds).result()


def waits_for_a_thread_after_another_died():
    threading.Thread(target=lambda: 1 / 0).start()
    return waits_for_a_thread(3)


def test_a_patient_sample_is_never_taken_for_a_deadlock():
    semaphore = multiprocessing.Semaphore(0)
    others = [
        lambda: time.sleep(PAUSE),
        lambda: threading.Event().wait(PAUSE),
        waits_for_a_thread,
        waits_for_a_thread_after_another_died,
        woken_by(signal.SIGALRM, lambda: signal.setitimer(signal.ITIMER_REAL, PAUSE)),
        woken_by(signal.SIGCHLD, lambda: subprocess.Popen([sys.executable, "-c", f"import time; time.sleep({PAUSE})"])),
    ]

    def run(work):
        return isolate.sandboxed(lambda: (work(), os.getpid()), retries=0)()[1]

    with ThreadPoolExecutor(len(others) + 1) as pool:
        on_another_process = pool.submit(run, semaphore.acquire)
        try:
            pids = list(pool.map(run, others))
        finally:
            semaphore.release()
        assert os.getpid() not in [*pids, on_another_process.result()]
