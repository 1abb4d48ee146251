"""A loader forks the trainer once. Its workers and their successors are forks of that template."""

import os
import signal
import subprocess
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from loader_support import Fault, Numbers, Pids, flat
from marks import many_workers
from processes import PATIENCE, wait_until
from sandbox_support import run

import isolate

pytestmark = many_workers


def forked(dataset, **given):
    return isolate.DataLoader(dataset, start="fork", prefetch_factor=1, **{"num_workers": 2, **given})


COUNTS_FORKS = """
        from loader_support import Fault, Numbers

        forks = []
        os.register_at_fork(before=lambda: forks.append(None))
        dataset = Numbers(40, range(5, 40, 10))
        given = {"num_workers": 3, "on_crash": "drop", "start": "fork", "max_calls": 8}
        loader = isolate.DataLoader(dataset, 2, **given)
        print(sum(map(len, loader)), len(forks))
        dataset.bad.add(0)
        batcher = isolate.Batcher(dataset, lambda record, _, out: None, shape=1, batch_size=2, **given)
        print(sum(len(batch.index) for batch in batcher), len(forks))
"""


def test_crashes_and_renewals_fork_the_trainer_no_further(tmp_path):
    assert run(tmp_path, COUNTS_FORKS)[0] == "36 1\n35 2\n"


def test_a_successor_has_the_dataset_that_its_siblings_have(tmp_path):
    class Scaled(Numbers):
        scale = (1,)

        def sample(self, index):
            return index * self.scale[0]

    dataset = Scaled(12, [8], Fault(once=tmp_path / "struck"))
    batches = iter(forked(dataset))
    dataset.scale = (100,)
    assert flat(batches) == list(range(12))
    assert (tmp_path / "struck").exists()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_template_costs_no_sample(tmp_path, number):
    before, seen = isolate.failures(), []
    for index, _, parent in forked(Pids(20, [12], Fault("kill", once=tmp_path / "struck"))):
        seen.append(index.item())
        if len(seen) == 3:
            template = parent.item()
            assert template != os.getpid()
            os.kill(template, number)
    assert (seen, isolate.failures()) == (list(range(20)), before)
    assert not psutil.pid_exists(template)


def test_a_workers_exit_status_comes_through_the_template():
    with pytest.raises(isolate.CrashError) as caught:
        list(forked(Numbers(2), worker_init_fn=lambda worker: os._exit(7)))
    assert caught.value.failure.exit_code == 7


@pytest.mark.parametrize("fault", ["deadlock", "segfault"])
def test_if_a_fork_hook_fails_in_the_template_the_workers_are_forks_of_the_trainer(tmp_path, fault):
    code = """
        from loader_support import Pids

        trainer, fail = os.getpid(), getattr(faults.library(), sys.argv[1])
        os.register_at_fork(before=lambda: os.getpid() == trainer or fail())
        batches = list(isolate.DataLoader(Pids(4), None, num_workers=2))
        print([index for index, _, _ in batches], {parent for _, _, parent in batches} == {trainer})
    """
    assert run(tmp_path, code, fault)[0] == "[0, 1, 2, 3] True\n"


def test_a_pipe_that_the_trainer_closes_is_held_open_by_neither_template_nor_workers():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        loader = forked(Numbers(4), persistent_workers=True)
        assert flat(loader) == [0, 1, 2, 3]
        assert program.communicate(b"frame", timeout=PATIENCE)[0] == b"frame"


def test_a_worker_that_is_killed_between_epochs_is_reaped_at_once():
    loader = forked(Pids(2), persistent_workers=True)
    pid = flat(pids for _, pids, _ in loader)[0]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not psutil.pid_exists(pid))
    assert flat(indices for indices, _, _ in loader) == [0, 1]


def test_two_threads_can_recover_at_once():
    """Each reaps the other's dead workers, and so reads the other's template."""

    def load(_):
        dataset = Numbers(45, range(1, 45, 3))
        return flat(forked(dataset, num_workers=1, on_crash="drop", max_failures=None, retries=0))

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(load, range(2))) == [[index for index in range(45) if index % 3 != 1]] * 2


def test_a_lock_that_was_held_when_the_template_was_forked_makes_no_sample_bad():
    lock = threading.Lock()

    class Locking(Numbers):
        def sample(self, index):
            with lock:
                return index

    with lock:
        batches = iter(forked(Locking(6), on_crash="drop"))
    assert (flat(batches), isolate.failures()) == (list(range(6)), [])


def test_ctrl_c_while_the_template_forks_does_not_harm_the_next_epoch(tmp_path):
    code = """
        from loader_support import Fault, Numbers, flat

        def interrupt(trainer=os.getpid()):
            if os.path.exists("struck") and not os.path.exists("sent"):
                os.mkdir("sent")
                os.kill(trainer, signal.SIGINT)
                while not os.path.exists("caught"):
                    time.sleep(0.01)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=threading.Event().wait, daemon=True).start()  # It takes the signal.
        os.register_at_fork(before=interrupt)
        dataset = Numbers(6, [2], Fault("kill", once="struck"))
        loader = isolate.DataLoader(dataset, num_workers=1, persistent_workers=True, start="fork")
        try:
            list(loader)
        except KeyboardInterrupt:
            os.mkdir("caught")
            print(flat(loader))
    """
    assert run(tmp_path, code) == ("[0, 1, 2, 3, 4, 5]\n", "")


@pytest.mark.filterwarnings("ignore:.*writable file")
def test_what_the_trainer_has_buffered_is_not_written_again_by_later_workers(tmp_path):
    dataset = Numbers(4)
    loader = forked(dataset, persistent_workers=True, worker_init_fn=Fault("raise", once=tmp_path / "struck"))
    with open(tmp_path / "log", "w") as dataset.log:
        with pytest.raises(KeyError):
            list(loader)
        dataset.log.write("failed\n")
        assert flat(loader) == [0, 1, 2, 3]
        del loader
    assert (tmp_path / "log").read_text() == "failed\n"


def test_a_worker_that_gets_no_batch_is_still_heard(tmp_path):
    def initialise(worker):
        warnings.warn(f"from worker {worker}", stacklevel=1)
        (tmp_path / str(worker)).touch()
        wait_until((tmp_path / "1").exists)

    with pytest.warns(UserWarning, match="from worker") as caught:
        list(forked(Numbers(1), worker_init_fn=initialise))
    assert {"from worker 0", "from worker 1"} <= {str(warning.message) for warning in caught}


BESIDE_BLAS = """
        import faulthandler, numpy as np
        from loader_support import Numbers

        faulthandler.dump_traceback_later(120, exit=True)
        loader = isolate.DataLoader(Numbers(100, range(19, 100, 20)), 4, num_workers=1, on_crash="drop", start="fork")
        batches, seen, square = iter(loader), [], np.ones((400, 400))
        prefetcher = threading.Thread(target=seen.extend, args=[batches])
        prefetcher.start()
        while prefetcher.is_alive():
            square @ square
        print(sum(map(len, seen)))
"""


def test_a_recovery_in_a_prefetching_thread_does_not_hang_a_trainer_that_is_in_blas(tmp_path):
    assert run(tmp_path, BESIDE_BLAS)[0] == "95\n"
