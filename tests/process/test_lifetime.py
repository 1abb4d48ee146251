"""Nothing outlives its caller, and signals from outside cost no sample."""

import gc
import os
import signal
import subprocess
import threading

import faults
import psutil
import pytest
from marks import both_starts
from processes import PATIENCE, is_gone, members, wait_until
from sandbox_support import next_line, program, run
from scripts import variables

import isolate

STUCK = """
    import subprocess

    class Stuck:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            subprocess.Popen(["sleep", "1000"])
            os.mkdir(f"stuck-{os.getpid()}")
            faults.library(hold_gil=True).spin()

    if __name__ == "__main__":
        signal.signal(signal.SIGINT, signal.default_int_handler)
        way = sys.argv[1]
        if way in ("fork", "fresh"):
            isolate.sandboxed(Stuck(), start=way)[0]
        elif way == "thread":
            threading.Thread(target=lambda: isolate.sandboxed(Stuck())[0], daemon=True).start()
            while True:
                time.sleep(0.1)
        elif way == "stock":
            from torch.utils.data import DataLoader
            list(DataLoader(isolate.sandboxed(Stuck()), num_workers=2))
        else:
            list(isolate.DataLoader(Stuck(), num_workers=2))
"""
ENDINGS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT]


def stuck_in(folder, count):
    wait_until(lambda: len(list(folder.glob("stuck-*"))) >= count)
    return [psutil.Process(int(path.name.removeprefix("stuck-"))) for path in folder.glob("stuck-*")]


@pytest.mark.parametrize("number", ENDINGS, ids=lambda number: number.name)
@pytest.mark.parametrize("way", ["fork", "fresh", "thread", "stock", "loader"])
def test_nothing_is_left_of_a_trainer_whose_sandboxes_are_stuck_in_c(tmp_path, way, number):
    count = 2 if way in ("stock", "loader") else 1
    if count == 2:
        pytest.importorskip("torch")
    (temporary := tmp_path / "tmp").mkdir()
    faults_folder = os.path.dirname(faults.library_path())
    (temporary / os.path.basename(faults_folder)).symlink_to(faults_folder)
    with program(tmp_path, STUCK, way, env=variables(TMPDIR=temporary)) as trainer:
        stuck_in(tmp_path, count)
        (os.killpg if number == signal.SIGINT else os.kill)(trainer.pid, number)  # A terminal signals the group.
        assert trainer.wait(PATIENCE) == -number
        wait_until(lambda: not members(trainer))
    assert [path.name for path in temporary.iterdir()] == [os.path.basename(faults_folder)]
    assert not (tmp_path / "cache").exists()


def test_a_stopped_sandbox_dies_with_its_caller(tmp_path):
    with program(tmp_path, STUCK, "fork") as trainer:
        (sandbox,) = stuck_in(tmp_path, 1)
        os.kill(trainer.pid, signal.SIGSTOP)
        sandbox.suspend()
        trainer.kill()
        wait_until(lambda: not members(trainer))


def test_a_killed_worker_takes_its_sandbox_along(tmp_path):
    pytest.importorskip("torch")
    with program(tmp_path, STUCK, "stock") as trainer:
        sandbox, _ = stuck_in(tmp_path, 2)
        sandbox.parent().kill()
        wait_until(lambda: is_gone(sandbox.pid))
        assert trainer.wait(PATIENCE) == 1
        wait_until(lambda: not members(trainer))


@pytest.mark.parametrize("fault", ["segfault", "spin"])
def test_programs_that_a_failed_sample_started_end_with_it(tmp_path, fault):
    @isolate.sandboxed(timeout=2, retries=0)
    def convert():
        (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "1000"], close_fds=False).pid))
        getattr(faults.library(), fault)()

    with pytest.raises(isolate.SandboxError):
        convert()
    wait_until(lambda: is_gone(int((tmp_path / "pid").read_text())))


def test_a_sandbox_is_reaped_when_its_thread_ends():
    where, pids = isolate.sandboxed(lambda: os.getpid()), []
    thread = threading.Thread(target=lambda: pids.append(where()))
    thread.start()
    thread.join()
    wait_until(lambda: not psutil.pid_exists(pids[0]))


def test_a_sandbox_is_reaped_when_its_dataset_is_dropped():
    class Dataset:
        @isolate.sandboxed(max_calls=54321)
        def __getitem__(self, index):
            return os.getpid()

    pid = Dataset()[0]
    gc.collect()
    assert not psutil.pid_exists(pid)


def test_a_crashed_sandbox_with_no_successor_leaves_no_zombie():
    class Dataset:
        @isolate.sandboxed(retries=0, on_crash=lambda failure: failure.note["pid"], max_calls=65432)
        def __getitem__(self, index):
            isolate.note(pid=os.getpid())
            faults.library().segfault()

    pid = Dataset()[0]
    gc.collect()
    assert not psutil.pid_exists(pid)


def test_a_fork_of_the_caller_neither_shares_nor_ends_its_sandbox(tmp_path):
    code = """
        where = isolate.sandboxed(lambda: os.getpid())
        ours = where()
        if os.fork() == 0:
            sys.exit(where() == ours)
        print(os.wait()[1], where() == ours)
    """
    assert run(tmp_path, code)[0] == "0 True\n"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV, signal.SIGSTOP], ids=str)
@pytest.mark.parametrize("when", ["idle", "busy"])
def test_a_signal_from_outside_costs_no_sample(tmp_path, when, number):
    @isolate.sandboxed(max_calls=777)
    def work(index):
        if index == 1 and when == "busy" and not (tmp_path / "done").exists():
            (tmp_path / "done").touch()
            subprocess.run(["sh", "-c", f"kill -{int(number)} $PPID"])
        return index, os.getpid()

    before = isolate.failures()
    _, first = work(0)
    if when == "idle":
        os.kill(first, number)
    index, second = work(1)
    assert index == 1 and (first == second) == (number == signal.SIGSTOP)
    assert isolate.failures() == before


WAITING = """
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, frame: os.write(1, b"checkpoint\\n"))

    @isolate.sandboxed(start=sys.argv[1], retries=0, timeout=float(sys.argv[2]))
    def wait():
        print(os.getpid())
        while not os.path.exists("go"):
            time.sleep(0.01)
        return os.getpid()

    if __name__ == "__main__":
        print(wait(), isolate.failures())
"""


@both_starts
def test_a_schedulers_signal_to_the_whole_job_runs_the_handler_once_and_blames_no_sample(tmp_path, start):
    with program(tmp_path, WAITING, start, PATIENCE) as trainer:
        sandbox = next_line(trainer)
        for number in (signal.SIGUSR1, signal.SIGTERM):
            for process in members(trainer):
                process.send_signal(number)
            assert next_line(trainer) == "checkpoint"
        (tmp_path / "go").touch()
        assert next_line(trainer) == f"{sandbox} []"


def test_a_job_that_is_suspended_and_resumed_has_no_false_timeout(tmp_path):
    with program(tmp_path, WAITING, "fork", 4) as trainer:
        sandbox = next_line(trainer)
        job = [psutil.Process(trainer.pid), psutil.Process(int(sandbox))]
        for process in job:
            process.suspend()
        with pytest.raises(subprocess.TimeoutExpired):
            trainer.wait(4.5)
        job[0].resume()
        with pytest.raises(subprocess.TimeoutExpired):  # The trainer looks at its clock before the sandbox can answer.
            trainer.wait(0.3)
        (tmp_path / "go").touch()
        job[1].resume()
        assert next_line(trainer) == f"{sandbox} []"


def test_programs_and_forks_that_a_sample_starts_obey_the_signals_that_its_sandbox_survives(tmp_path):
    code = """
        import subprocess
        signal.signal(signal.SIGTERM, print)

        @isolate.sandboxed
        def convert(number):
            program = subprocess.Popen(["sleep", "1000"])
            if (fork := os.fork()) == 0:
                time.sleep(1000)
            for pid in (program.pid, fork, os.getpid()):
                os.kill(pid, number)
            return -program.wait(), os.WTERMSIG(os.waitpid(fork, 0)[1])

        print(convert(signal.SIGTERM), convert(signal.SIGINT))
    """
    assert run(tmp_path, code)[0] == "(15, 15) (2, 2)\n"


def test_a_program_that_ignores_sigchld_still_gets_its_report(tmp_path):
    code = """
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        try:
            isolate.sandboxed(lambda: faults.library().segfault(), start="fork")()
        except isolate.CrashError as error:
            print(error.failure.signal, isolate.sandboxed(lambda: os.system("exit 3") >> 8)())
    """
    assert run(tmp_path, code)[0] == "SIGSEGV 3\n"


def test_a_pipe_that_the_caller_closes_is_not_held_open_by_its_sandbox():
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as closed,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as kept,
    ):
        write = isolate.sandboxed(lambda descriptor: os.write(descriptor, b"frame"), max_calls=24680)
        write(closed.stdin.fileno())
        assert closed.communicate(timeout=PATIENCE)[0] == b"frame"
        write(kept.stdin.fileno())
        assert kept.communicate(timeout=PATIENCE)[0] == b"frame"


def test_daemon_threads_may_call_and_end_while_the_program_exits(tmp_path):
    code = """
        import threading

        same = isolate.sandboxed(abs)
        ready = threading.Barrier(5)

        def work(for_ever):
            same(1)
            ready.wait()
            while for_ever:
                same(1)

        for number in range(4):
            threading.Thread(target=work, args=(number % 2,), daemon=True).start()
        ready.wait()
        print("done")
    """
    for _ in range(5):
        assert run(tmp_path, code) == ("done\n", "")


def test_a_lock_that_a_daemon_thread_holds_at_the_exit_stops_no_finaliser(tmp_path):
    code = """
        import threading, time
        from isolate._process import descriptors

        ready = threading.Event()

        def work():
            same(1)
            descriptors.open_private(lambda: ready.set() or time.sleep(600))

        same = isolate.sandboxed(abs)
        threading.Thread(target=work, daemon=True).start()
        ready.wait()
        print("done")
    """
    assert run(tmp_path, code) == ("done\n", "")
