"""Locks across forks, and between processes."""

import contextlib
import multiprocessing
import os
import pickle
import random
import signal
import threading
import time
from multiprocessing.connection import Pipe

import pytest
from lock_support import every_form, fresh_name, held_elsewhere, in_thread, is_free, until_in
from processes import PATIENCE, wait_until
from scripts import run_code

import isolate
from isolate.locks import LockLostInFork, _machine, _process

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
both_scopes = pytest.mark.parametrize("scope", ["process", "machine"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOLATE_LOCK_DIR", str(tmp_path))
    monkeypatch.setattr(_process, "FORK_WAIT_SECONDS", PATIENCE)
    return tmp_path


@pytest.fixture
def impatient(monkeypatch, folder):
    monkeypatch.setattr(_process, "FORK_WAIT_SECONDS", 0.05)


class Child:
    """Runs a function in a fork. `result` returns or raises what it did."""

    def __init__(self, function, *args):
        self.pipe, theirs = Pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(PATIENCE)
                theirs.send(function(*args))
            except BaseException as error:
                theirs.send(error)
            finally:
                os._exit(0)
        theirs.close()

    def result(self):
        try:
            outcome = self.pipe.recv()
        finally:
            os.waitpid(self.pid, 0)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome


def enter(guard):
    with guard:
        return True


def test_control_a_plain_lock_stays_held_in_a_child():
    lock = threading.RLock()
    with held_elsewhere(lock):
        assert not Child(lock.acquire, False).result()


@both_scopes
def test_a_child_never_sees_a_busy_thread_half_way(scope):
    state, stop = [0, 0], threading.Event()
    outer, inner = isolate.locked(fresh_name(), scope=scope), isolate.locked(fresh_name())

    def churn():
        while not stop.is_set():
            with outer:
                state[0] += 1
                time.sleep(0.001)
                with inner:
                    state[1] += 1

    def look():
        with inner:
            return state[0] == state[1]

    threads = [in_thread(churn) for _ in range(2)]
    wait_until(lambda: state[1])
    try:
        forkers = [in_thread(lambda: [Child(look).result() for _ in range(4)]) for _ in range(2)]
        assert [forker.result(PATIENCE) for forker in forkers] == [[True] * 4] * 2
    finally:
        stop.set()
    assert not any(thread.exception(PATIENCE) for thread in threads)


def test_a_fork_waits_for_the_holder():
    guard = isolate.locked(fresh_name())
    with held_elsewhere(guard) as leave:
        forker = in_thread(Child, enter, guard)
        until_in(forker.thread, "_before_fork")
        leave.set()
    assert forker.result(PATIENCE).result()


def test_the_holder_can_log_and_use_a_pool_while_a_fork_waits_for_it():
    code = """
        import os, threading, isolate
        guard = isolate.locked("a")
        import logging
        from concurrent.futures import ThreadPoolExecutor
        inside = threading.Event()

        @guard
        def work():
            inside.set()
            while not isolate.locks._process._forkers:
                pass
            logging.getLogger("reader")
            ThreadPoolExecutor().submit(int).result()

        threading.Thread(target=work).start()
        inside.wait()
        if not os.fork():
            guard(print)("usable", flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_code(code).stdout == "usable\n"


@every_form
def test_a_lock_that_stays_held_is_lost_in_the_child_only(form, impatient):
    name, other = fresh_name(), isolate.locked(fresh_name())
    call = form(name)(lambda: True)
    with held_elsewhere(isolate.locked(name)):
        # A new thread may get the lost one's identity, and a grandchild inherits the damage.
        for attempt in call, lambda: in_thread(call).result(PATIENCE), lambda: Child(call).result():
            with pytest.raises(LockLostInFork, match=f"{name}.* was held by another thread during the fork"):
                Child(attempt).result()
        assert Child(enter, other).result()
    assert call()


def test_a_machine_lock_is_lost_alike(impatient):
    guard = isolate.locked(fresh_name(), scope="machine")
    with held_elsewhere(guard), pytest.raises(LockLostInFork) as caught:
        Child(enter, guard).result()
    assert b"_process" not in pickle.dumps(caught.value)


def test_a_fork_does_not_wait_for_a_thread_that_waits_for_it(monkeypatch):
    monkeypatch.setattr(_process, "FORK_WAIT_SECONDS", float("inf"))
    mine, theirs = isolate.locked(fresh_name()), isolate.locked(fresh_name())
    with mine:
        waiter = in_thread(theirs(enter), mine)
        until_in(waiter.thread, "_block")
        assert Child(enter, mine).result()
    assert waiter.result(PATIENCE)


@every_form
def test_a_child_forked_by_the_holder_can_use_the_lock_from_any_thread(form):
    name = fresh_name()
    call = form(name)(lambda: not is_free(name))

    def fork():
        return Child(lambda: (call(), in_thread(call).result(PATIENCE))).result(), is_free(name)

    assert form(name)(fork)() == ((True, True), False)
    assert in_thread(form(name)(fork)).result(PATIENCE) == ((True, True), False)


@both_scopes
@pytest.mark.parametrize("count", [1, 2])
def test_a_child_can_leave_the_block_that_it_was_forked_in(scope, count):
    guard = isolate.locked(*(fresh_name() for _ in range(count)), scope=scope)

    def fork_and_return():
        with guard:
            pid = guard(os.fork)()
        if pid == 0:
            os._exit(0 if in_thread(enter, guard).result(PATIENCE) else 1)
        return os.waitpid(pid, 0)[1]

    assert Child(fork_and_return).result() == 0


def test_a_child_is_told_when_its_parent_keeps_the_machine_lock(impatient):
    name = fresh_name()
    guard = isolate.locked(name, scope="machine")
    with guard:
        assert Child(enter, isolate.locked(name)).result()
        with pytest.raises(RuntimeError, match=r"forked inside locked.*one side only"):
            Child(enter, guard).result()
        assert not file_is_free(name)
    assert Child(enter, guard).result()


def file_is_free(name):
    with contextlib.closing(_machine._LockFile(name, ".lock")) as file:
        return file.lock(wait=False)


def add_slowly(guard, counter, barrier):
    barrier.wait(PATIENCE)
    for _ in range(50):
        with guard, guard:
            seen = counter.value
            time.sleep(0.001)
            counter.value = seen + 1


@pytest.mark.parametrize(("scope", "start"), [("process", "fork"), ("machine", "fork"), ("machine", "spawn")])
def test_only_a_machine_lock_works_between_processes(scope, start):
    context = multiprocessing.get_context(start)
    counter = context.RawValue("i")
    arguments = isolate.locked(fresh_name(), scope=scope), counter, context.Barrier(4)
    workers = [context.Process(target=add_slowly, args=arguments) for _ in range(2)]
    for worker in workers:
        worker.start()
    for thread in [in_thread(add_slowly, *arguments) for _ in range(2)]:
        thread.result(PATIENCE)
    for worker in workers:
        worker.join(PATIENCE)
        assert worker.exitcode == 0
    assert (counter.value == 200) == (scope == "machine")


@contextlib.contextmanager
def held_by_a_process(guard, then=lambda: None):
    ours, theirs = Pipe()

    def hold():
        with guard:
            theirs.send(then())
            theirs.recv()

    holder = Child(hold)
    try:
        yield holder.pid, ours.recv()
    finally:
        os.kill(holder.pid, signal.SIGKILL)
        os.waitpid(holder.pid, 0)


def test_a_killed_holder_frees_the_lock_though_its_child_lives():
    name = fresh_name()
    guard = isolate.locked(name, scope="machine")
    with held_by_a_process(guard, then=lambda: Child(signal.pause).pid) as (_, orphan):
        assert not file_is_free(name)
    try:
        assert in_thread(enter, guard).result(PATIENCE / 2)
    finally:
        os.kill(orphan, signal.SIGKILL)


def test_ctrl_c_ends_a_wait_for_another_process():
    name = fresh_name()
    guard = isolate.locked(name, scope="machine")

    def interrupt():
        until_in(threading.main_thread(), "lock")
        time.sleep(0.02)  # Python misses a signal that comes between its last check and the system call
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with held_by_a_process(guard):
        in_thread(interrupt)
        with pytest.raises(KeyboardInterrupt):
            enter(guard)
    assert is_free(name) and file_is_free(name)


@both_scopes
@pytest.mark.parametrize("count", [1, 2])
def test_ctrl_c_at_any_moment_of_a_decorated_call_frees_the_lock(scope, count):
    names = [fresh_name() for _ in range(count)]
    call, delays = isolate.locked(*names, scope=scope)(lambda: None), random.Random(0)

    def count_leaks():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        leaks = 0
        for _ in range(200):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(2e-5, 2e-4))
                for _ in range(10_000):
                    call()
                signal.setitimer(signal.ITIMER_REAL, 0)
            leaks += not all(is_free(name) and file_is_free(name) for name in names)
        return leaks

    assert Child(count_leaks).result() == 0


def test_a_deadlock_between_processes_is_an_error():
    names, barrier = [fresh_name(), fresh_name()], multiprocessing.get_context("fork").Barrier(2)

    def cross(first, second):
        with isolate.locked(first, scope="machine"):
            barrier.wait(PATIENCE)
            try:
                enter(isolate.locked(second, scope="machine"))
            except RuntimeError as error:
                return str(error)
            return ""

    children = Child(cross, *names), Child(cross, *reversed(names))
    errors = "".join(child.result() for child in children)
    assert all(word in errors for word in ["lock-order deadlock", *names])


def test_a_waiter_does_not_settle_for_a_deleted_file(folder):
    name = fresh_name()
    guard = isolate.locked(name, scope="machine")
    with held_by_a_process(guard):
        waiter = in_thread(guard(file_is_free), name)
        wait_until(lambda: _machine._open_files)
        for path in folder.iterdir():
            path.unlink()
    assert waiter.result(PATIENCE) is False


def test_any_name_stays_in_the_folder_and_leaves_no_descriptor(folder):
    before = set(os.listdir("/dev/fd"))
    for name in "../a", "__/a", "a\0b", "é" * 500, "\udcff":
        assert enter(isolate.locked(name, scope="machine"))
    assert len(list(folder.iterdir())) == 5
    assert set(os.listdir("/dev/fd")) <= before


def test_the_default_folder_must_be_private(folder, monkeypatch):
    name = fresh_name()
    monkeypatch.delenv("ISOLATE_LOCK_DIR")
    monkeypatch.setattr(_machine, "_DEFAULT_FOLDER", str(folder / "default"))
    assert enter(isolate.locked(name, scope="machine"))
    (folder / "default").chmod(0o777)
    with pytest.raises(PermissionError, match="ISOLATE_LOCK_DIR"):
        enter(isolate.locked(name, scope="machine"))
    assert is_free(name)
