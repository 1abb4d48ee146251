"""`lock_module` adds no fault of its own, or says that it has met one."""

import glob
import os
import signal
import textwrap

import pytest
from c_libraries import build_library
from marks import needs
from scripts import start_python
from toy_modules import PRELUDE, lockable_system, run_with_toy, toy_variables

pytestmark = lockable_system

LOCKED = "import by_hand; isolate.lock_module(by_hand)\n"
LLVM_UNWINDER = next(iter(glob.glob("/usr/lib/llvm-*/lib/libunwind.so.1")), None)


def run_locked(code, *words, **options):
    return run_with_toy(LOCKED + textwrap.dedent(code), *words, **options)


def printed(code, *words, **options):
    """Of a program about which isolate has nothing to say."""
    done = run_locked(code, *words, **options)
    assert "isolate" not in done.stderr
    return done.stdout.strip()


def test_every_kind_of_argument_and_result_gets_through_also_after_a_wait():
    code = """
        stop = threading.Event()
        def keep_busy():
            while not stop.is_set():
                toy.toy_sleep(1)
        alone = by_hand.arguments_arrive(None)
        busy = enter(keep_busy)
        after_waits = ThreadPoolExecutor(3).map(by_hand.arguments_arrive, range(600))
        print(alone, all(after_waits), by_hand.addresses_agree(None))
        stop.set()
    """
    assert printed(code) == "1 True True"


CLOSE_FROM_TWO_THREADS = """
    by_hand.reopen(None)
    closers = ThreadPoolExecutor(2)
    holder = enter(*eval(sys.argv[1]))
    list(closers.map(by_hand.close_once, range(2)))
    holder.result()
    print("closed once")
"""


def test_code_that_relies_on_the_gil_keeps_it_while_it_waits():
    assert printed(CLOSE_FROM_TWO_THREADS, "toy.toy_sleep, 1500") == "closed once"


def test_a_subinterpreter_does_not_confuse_it():
    code = """
        try:
            import _interpreters as interpreters
        except ImportError:
            import _xxsubinterpreters as interpreters
        other = interpreters.create()
        print(wrong_answers(lambda value: by_hand.call(lambda _: time.sleep(0.0001) or value)), overlaps.value)
        interpreters.destroy(other)
    """
    assert printed(code) == "0 0"


def test_it_says_when_a_waiter_has_had_to_give_the_gil_up():
    code = """
        by_hand.reopen(None)
        holder = enter(by_hand.call, lambda value: time.sleep(0.3) or 0 * gc.collect() + value)
        by_hand.close_once(None)
        print(holder.result())
    """
    done = run_locked(code)
    assert done.stdout == "7\n"
    assert done.stderr.startswith("isolate: toy_close() had to let other Python threads run while it waited for libtoy")
    assert "since toy_call() needed them" in done.stderr


CALLBACKS = {
    "without the GIL": "by_hand.call(lambda _: work(value))",
    "with the GIL": "by_hand.call_with_gil(lambda _: work(value))",
    "from ctypes": "toy.toy_call(Callback(work), value)",
    "from a thread of the library's": "toy.toy_call_in_thread(Callback(work), value)",
}


@pytest.mark.parametrize("call", CALLBACKS.values(), ids=CALLBACKS)
def test_callbacks_into_python_beside_callers_that_hold_the_gil(call):
    code = f"""
        def work(value):
            time.sleep(0.0001)
            gc.collect(0)
            return by_hand.race_with_gil(value)
        print(wrong_answers(lambda value: {call} if value % 2 else by_hand.race_with_gil(value)), overlaps.value)
    """
    done = run_locked(code)
    assert done.stdout == "0 0\n"
    assert "NOT protected" not in done.stderr


def test_an_exception_in_a_callback_leaves_it_free():
    code = """
        try:
            by_hand.call_with_gil(lambda value: value / 0)
        except ZeroDivisionError:
            print(in_thread(by_hand.race, 3).result())
    """
    assert printed(code) == "3"


@pytest.mark.parametrize(
    ("holder", "release"),
    [
        ("toy.toy_read, reader", "os.write(writer, b'x')"),
        pytest.param("toy.toy_spin_until_set, 0", "flag.value = 120", marks=pytest.mark.slow),
    ],
)
def test_a_holder_that_waits_for_a_python_thread_gets_it(holder, release):
    code = f"""
        reader, writer = os.pipe()
        holder, waiter = enter({holder}), in_thread(by_hand.race_with_gil, 3)
        time.sleep(0.2)
        {release}
        print(holder.result(), waiter.result(), overlaps.value)
    """
    done = run_locked(code)
    assert done.stdout == "120 3 0\n"


@pytest.mark.parametrize(
    "way", ["catch_exception", "throw_through", "jump_from_library", "jump_from_callback", "end_a_thread_inside"]
)
def test_leaving_without_a_return_frees_it(way):
    code = f"""
        print(wrong_answers(lambda value: by_hand.race(by_hand.{way}(value))), overlaps.value)
        print(by_hand.{way}(3), in_thread(by_hand.race, 4).result())
    """
    assert printed(code) == "0 0\n3 4"


@pytest.mark.skipif(not LLVM_UNWINDER, reason="needs LLVM's libunwind")
def test_so_does_an_exception_under_llvms_unwinder(monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", f"{os.environ.get('LD_PRELOAD', '')} {LLVM_UNWINDER}")
    code = "print(wrong_answers(lambda value: by_hand.race(by_hand.catch_exception(by_hand.throw_through(value)))))"
    assert printed(code) == "0"


def test_a_jump_within_the_library_does_not():
    assert printed("print(wrong_answers(toy.toy_jump_within), overlaps.value)") == "0 0"


@pytest.mark.parametrize("module", ["with_cython", "with_pybind11", "with_nanobind"])
def test_a_cpp_exception_becomes_pythons(module):
    code = f"""
        import {module} as module
        def catch(value):
            try:
                module.throw_(value)
            except RuntimeError as error:
                return module.race(int(str(error)))
        print(wrong_answers(catch), overlaps.value)
    """
    assert printed(code, modules=["by_hand", module]) == "0 0"


@pytest.mark.parametrize(
    "call",
    [
        "by_hand.through_thread(value) - 1",
        "by_hand.through_openmp(50) - 1275 + value",
        "toy.toy_run_cpp_thread(value)",
    ],
)
def test_the_librarys_own_threads_are_part_of_the_call(call):
    assert printed(f"print(wrong_answers(lambda value: {call}), overlaps.value)") == "0 0"


def test_a_thread_that_outlives_its_call_takes_turns():
    code = """
        by_hand.start_thread(300)
        print(wrong_answers(by_hand.race), toy.toy_join_thread(0), overlaps.value)
    """
    assert printed(code) == "0 0 0"


def test_a_long_call_does_not_let_that_thread_in():
    code = """
        by_hand.start_thread(3000)
        toy.toy_sleep(1300)
        print(wrong_answers(by_hand.race), toy.toy_join_thread(0), overlaps.value)
    """
    assert printed(code) == "0 0 0"


def test_an_address_that_is_looked_up_later_is_the_librarys_own():
    code = """
        isolate.lock_module(toy)
        toy.toy_get_race.restype = ctypes.c_void_p
        print(toy.toy_is_race(toy.toy_race), toy.toy_get_race() == ctypes.cast(toy.toy_race, ctypes.c_void_p).value)
    """
    assert run_with_toy(code).stdout == "1 True\n"


@needs("greenlet")
def test_greenlets_may_leave_two_libraries_in_any_order(tmp_path):
    code = """
        from greenlet import getcurrent, greenlet
        other, main = ctypes.CDLL(sys.argv[1]), getcurrent()
        isolate.lock_module(other)
        pause = Callback(lambda value: main.switch() or value)
        for value in range(100):
            first, second = greenlet(toy.toy_call), greenlet(other.call)
            first.switch(pause, value), second.switch(pause, value)
            assert first.switch(0) == by_hand.race(value) == second.switch(0) - 1
        print(in_thread(lambda: other.call(Callback(by_hand.race), 3)).result())
    """
    assert printed(code, build_library(tmp_path, "other", "int call(int f(int), int x) { return f(x) + 1; }")) == "4"


def test_a_busy_thread_starves_no_other():
    code = """
        stop = threading.Event()
        def keep_busy():
            while not stop.is_set():
                by_hand.call_with_gil(lambda value: time.sleep(0.002) or value)
        enter(keep_busy)
        print([race(3) for race in [by_hand.race, by_hand.race_with_gil] * 10] == [3] * 20, overlaps.value)
        stop.set()
    """
    assert run_locked(code).stdout == "True 0\n"


@pytest.mark.parametrize("kind", ["CDLL", "PyDLL"])
def test_a_call_that_waits_for_another_call_is_reported_and_ends(kind):
    code = f"""
        for value in range(20):
            popper = enter(toy.toy_pop, 0)
            ctypes.{kind}(PATH).toy_push(value)
            assert popper.result() == value
        overlaps.value = 0
        print(wrong_answers(by_hand.race), overlaps.value)
    """
    done = run_locked(code)
    assert done.stdout == "0 0\n"
    (said,) = done.stderr.splitlines()
    assert said.startswith("isolate: deadlock in libtoy.so: toy_pop() waits for another thread, while toy_push() waits")
    assert printed("isolate.lock_module(by_hand, exempt='toy_pop')\n" + textwrap.dedent(code)) == "0 0"


@pytest.mark.slow
def test_that_ends_also_beside_a_thread_that_never_sleeps_for_long():
    code = """
        in_thread(lambda: [time.sleep(0.1) for _ in iter(int, 1)])
        popper = enter(toy.toy_pop, 0)
        toy.toy_push(3)
        print(popper.result())
    """
    done = run_locked(code)
    first, second = done.stderr.splitlines()
    assert first.startswith("isolate: toy_push() has waited 3 s to enter libtoy.so, where another thread is in toy_pop")
    assert (done.stdout, second.startswith("isolate: probable deadlock in libtoy.so")) == ("3\n", True)


def test_a_slow_callback_is_no_deadlock():
    code = """
        go = threading.Event()
        holder, waiter = enter(by_hand.call, lambda value: go.wait() and value), in_thread(by_hand.race, 3)
        time.sleep(1.5)
        print(waiter.done())
        go.set()
        print(holder.result(), waiter.result(), overlaps.value)
    """
    done = run_locked(code)
    assert (done.stdout, "NOT protected" in done.stderr) == ("False\n7 3 0\n", False)


def test_it_nests_with_locked_in_both_orders_of_threads():
    code = """
        under_lock = isolate.locked("by_hand")(by_hand.race)
        print(wrong_answers(lambda value: [under_lock, by_hand.race, by_hand.race_with_gil][value % 3](value)))
    """
    assert printed(code) == "0"


@pytest.mark.parametrize("scope", ["process", "machine"])
@pytest.mark.parametrize("last", ["callback", "caller"])
def test_a_cycle_with_locked_is_raised_in_the_callback(tmp_path, scope, last):
    code = """
        os.environ["ISOLATE_LOCK_DIR"], scope, last = sys.argv[1:]
        lock = isolate.locked("files", scope=scope)
        def callback(value):
            time.sleep(0.3 * (last == "callback"))
            with lock:
                return value
        with lock:
            holder = enter(by_hand.call, callback)
            time.sleep(0.3 * (last == "caller"))
            print(by_hand.race(3), overlaps.value, holder.exception())
    """
    said = printed(code, tmp_path, scope, last)
    assert said.startswith("3 0 lock-order deadlock: this thread is in a callback from libtoy.so")
    assert "Take isolate.locked('files') around the call" in said


FORK = """
def in_child(work):
    warnings.simplefilter("ignore", DeprecationWarning)
    if not (child := os.fork()):
        os._exit(work())
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
"""


@pytest.mark.parametrize(
    "busy", ["toy.toy_sleep(3)", "by_hand.race_with_gil(1)", "by_hand.call_with_gil(lambda _: time.sleep(0.002) or 1)"]
)
def test_a_fork_waits_until_the_library_is_free(busy):
    code = f"""
        stop = threading.Event()
        def keep_busy():
            while not stop.is_set():
                {busy}
        threads = [in_thread(keep_busy) for _ in range(2)]
        print({{in_child(lambda: inside.value + by_hand.race(3)) for _ in range(30)}})
        stop.set()
    """
    assert printed(FORK + textwrap.dedent(code)) == "{3}"


def test_control_without_it_a_fork_copies_a_call_in_progress():
    code = "enter(toy.toy_read, os.pipe()[0]); print(in_child(lambda: inside.value))"
    assert run_with_toy(FORK + code).stdout == "1\n"


def test_a_lock_that_stays_held_is_lost_in_the_child():
    code = """
        def work():
            try:
                isolate.lock_module(by_hand)
            except isolate.locks.LockLostInFork:
                return by_hand.race(3)
        reader, writer = os.pipe()
        holder = enter(toy.toy_read, reader)
        print(in_child(work))
        os.write(writer, b"x")
        print(holder.result(), by_hand.race(3))
    """
    done = run_locked(FORK + textwrap.dedent(code))
    assert done.stdout == f"{-signal.SIGABRT}\n120 3\n"
    in_parent, in_child = done.stderr.splitlines()
    assert in_parent.startswith("isolate: a fork has waited 5 s")
    assert in_child.startswith("isolate: another thread was in libtoy.so during the fork that made this process")


def test_a_fork_in_a_callback_leaves_the_child_a_free_lock():
    code = "print(by_hand.call(lambda _: in_child(lambda: in_thread(by_hand.race, 3).result())), by_hand.race(4))"
    assert printed(FORK + code) == "3 4"


def test_another_fork_hook_may_need_a_lock_that_a_caller_holds():
    code = """
        own, stop = threading.Lock(), threading.Event()
        os.register_at_fork(before=own.acquire, after_in_parent=own.release)
        import by_hand; isolate.lock_module(by_hand)
        def keep_busy():
            while not stop.wait(0.0001):
                with own:
                    toy.toy_sleep(1), toy.toy_sleep(1)
        enter(keep_busy)
        print({in_child(lambda: inside.value + by_hand.race(3)) for _ in range(4)})
        stop.set()
    """
    assert run_with_toy(FORK + textwrap.dedent(code)).stdout == "{3}\n"


def test_a_fork_also_waits_for_a_callback_that_starts_during_the_other_hooks():
    code = """
        go = threading.Event()
        os.register_at_fork(before=lambda: (go.set(), wait_until(lambda: inside.value)))
        import by_hand; isolate.lock_module(by_hand)
        in_thread(lambda: go.wait() and by_hand.call_with_gil(lambda _: time.sleep(0.2) or 1))
        print(in_child(lambda: inside.value + by_hand.race(3)))
    """
    assert run_with_toy(FORK + textwrap.dedent(code)).stdout == "3\n"


@pytest.mark.parametrize("holder", ["by_hand.call, lambda _: time.sleep(1e4)", "toy.toy_read, os.pipe()[0]"])
def test_a_daemon_thread_in_the_library_does_not_hold_up_the_exit(holder):
    code = f"""
        class Closer:
            def __del__(self, race=by_hand.race_with_gil, write=os.write):
                write(1, b"%d" % race(3))
        sys.closer = Closer()
        enter({holder})
    """
    assert printed(code) == "3"


WAITS_IN_MAIN = """
    holder = enter(toy.toy_read, 0)
    handler = signal.getsignal(signal.SIGINT)
    try:
        print("waiting", flush=True)
        by_hand.race(3)
        time.sleep(100)
    except KeyboardInterrupt:
        print(overlaps.value, in_thread(by_hand.race, 4).result(), flush=True)
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        print("as before")
"""


def waiting_in_main():
    code = PRELUDE + LOCKED + textwrap.dedent(WAITS_IN_MAIN)
    return start_python(None, "-c", code, env=toy_variables("by_hand"), text=True)


def interrupt_once(process):
    assert process.stdout.readline() == "waiting\n"
    assert "has waited 3 s" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert "Press it again to end the process now" in process.stderr.readline()


def test_ctrl_c_in_a_waiter_is_raised_after_its_call():
    with waiting_in_main() as process:
        interrupt_once(process)
        assert process.communicate("x")[0] == "0 4\nas before\n"


def test_a_second_ctrl_c_ends_a_wait_that_would_not_end():
    with waiting_in_main() as process:
        interrupt_once(process)
        process.send_signal(signal.SIGINT)
        assert process.wait() == -signal.SIGINT


def test_ctrl_c_at_any_moment_leaves_it_free():
    code = """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        other = ThreadPoolExecutor(1)  # Python would swallow an interrupt in the clean-up of an ended thread.
        for turn in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 * (1 + turn % 40))
                while True:
                    by_hand.race(1), by_hand.call_with_gil(lambda value: value)
            except KeyboardInterrupt:
                pass
            assert other.submit(by_hand.race, turn).result() == turn
        print(overlaps.value)
    """
    assert printed(code) == "0"
