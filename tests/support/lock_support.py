"""What the tests of locks share."""

import contextlib
import sys
import threading
import uuid
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
from processes import PATIENCE, wait_until

import isolate
from isolate.locks._process import process_lock


def fresh_name():
    return uuid.uuid4().hex


def in_thread(function, *args):
    """A daemon, so that a test which leaves it stuck fails instead of hanging the run."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    future.thread = threading.Thread(target=run, daemon=True)
    future.thread.start()
    return future


def until_in(thread, function_name):
    wait_until(lambda: sys._current_frames()[thread.ident].f_code.co_name == function_name)


def is_free(name):
    """Whether another thread could take the lock now."""

    def probe():
        if taken := process_lock(name).mutex.acquire(False):
            process_lock(name).mutex.release()
        return taken

    return in_thread(probe).result(PATIENCE)


@contextlib.contextmanager
def held_elsewhere(lock):
    """Another thread holds the lock until the block ends, or until the event is set."""
    inside, leave = threading.Event(), threading.Event()

    def hold():
        with lock:
            inside.set()
            leave.wait()

    holder = in_thread(hold)
    assert inside.wait(PATIENCE)
    try:
        yield leave
    finally:
        leave.set()
        holder.result(PATIENCE)


def wrong_answers(race):
    with ThreadPoolExecutor(4) as pool:
        return sum(answer != value for value, answer in enumerate(pool.map(race, range(200))))


def in_block(guard):
    def wrap(function):
        def call(*args):
            with guard:
                return function(*args)

        return call

    return wrap


def in_exit_stack(guard):
    def wrap(function):
        def call(*args):
            with contextlib.ExitStack() as stack:
                stack.enter_context(guard)
                return function(*args)

        return call

    return wrap


FORMS = {
    "decorator": isolate.locked,
    "decorator of two": lambda name: isolate.locked(name, name + "2"),
    "block": lambda name: in_block(isolate.locked(name)),
    "block of two": lambda name: in_block(isolate.locked(name, name + "2")),
    "exit stack": lambda name: in_exit_stack(isolate.locked(name)),
}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
