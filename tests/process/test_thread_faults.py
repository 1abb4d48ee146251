"""Each fault of threads that share a library, first without isolate and then with the bare decorator."""

import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from marks import needs
from processes import is_gone
from scripts import run_script, variables

import isolate


def from_two_threads(data):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(data.__getitem__, (0, 1)))


class Overlapping:
    """Both threads are made to do the first half before either does the second."""

    def __init__(self):
        self.halfway = multiprocessing.Barrier(2)

    def __getitem__(self, index):
        self.prepare(index)
        self.halfway.wait()
        return self.finish()


def test_a_shared_plan(tmp_path):
    pyfftw = pytest.importorskip("pyfftw")

    class Spectra(Overlapping):
        plan = pyfftw.builders.rfft(np.zeros(8), planner_effort="FFTW_ESTIMATE", threads=1)

        def prepare(self, index):
            self.plan.input_array[:] = index

        def finish(self):
            return self.plan()[0].real

    assert from_two_threads(Spectra()) != [0, 8]
    assert from_two_threads(isolate.sandboxed(Spectra())) == [0, 8]


def test_a_shared_handle(tmp_path):
    soundfile = pytest.importorskip("soundfile")
    soundfile.write(tmp_path / "a.wav", np.arange(1000, dtype="i2"), 8000)

    class Clips(Overlapping):
        file = soundfile.SoundFile(tmp_path / "a.wav")

        def prepare(self, index):
            self.file.seek(500 * index)

        def finish(self):
            return self.file.read(1, dtype="int16")[0]

    with Clips.file:
        assert from_two_threads(Clips()) != [0, 500]
        assert from_two_threads(isolate.sandboxed(Clips())) == [0, 500]


@needs("numba")
def test_a_library_that_aborts_when_two_threads_enter(tmp_path):
    script = """
        import os, resource, signal
        from concurrent.futures import ThreadPoolExecutor
        import numba, numpy as np, isolate

        @numba.njit(parallel=True, nogil=True)
        def total(values):
            return np.sin(values).sum()

        def load(index):
            return total(np.full(200_000, float(index)))

        def race(function):
            with ThreadPoolExecutor(4) as pool:
                return list(pool.map(function, range(40)))

        if __name__ == "__main__":
            expected = list(map(load, range(40)))
            if (pid := os.fork()) == 0:
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                while True:
                    race(load)
            print(os.WTERMSIG(os.waitpid(pid, 0)[1]) == signal.SIGABRT, race(isolate.sandboxed(load)) == expected)
    """
    assert run_script(tmp_path, script, env=variables(NUMBA_THREADING_LAYER="workqueue")).stdout == "True True\n"


def test_each_thread_has_a_sandbox_that_ends_with_it():
    where, pids = isolate.sandboxed(lambda: os.getpid()), []
    threads = [threading.Thread(target=lambda: pids.append((where(), where()))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(pids)) == 3
    assert all(first == second and is_gone(first) for first, second in pids)
