"""The one list of fork hooks."""

from pathlib import Path

import pytest
from scripts import run_code

from isolate import _atfork


def test_no_other_module_registers_a_hook_with_python():
    package = Path(_atfork.__file__).parent
    assert [path.name for path in package.rglob("*.py") if "register_at_fork" in path.read_text()] == ["_atfork.py"]


def test_a_name_without_a_place_is_refused():
    with pytest.raises(ValueError, match=r"'unlisted' has no place in isolate\._atfork\.ORDER"):
        _atfork.register("unlisted", before=print)


@pytest.mark.parametrize("names", [_atfork.ORDER, _atfork.ORDER[::-1], sorted(_atfork.ORDER)])
def test_hooks_run_in_the_stated_order_even_if_each_raises(names):
    code = """
        import os, sys
        from isolate import _atfork

        calls = []
        sys.unraisablehook = lambda report: calls.append(str(report.exc_value))

        def hook(name):
            def fail():
                raise RuntimeError(name)
            return fail

        for name in sys.argv[1:]:
            _atfork.register(name, before=hook(name), after_in_parent=hook(name), after_in_child=hook(name))
        if os.fork():
            os.wait()
        print(*calls)
    """
    assert run_code(code, *names).stdout.splitlines() == [" ".join(_atfork.ORDER + _atfork.ORDER[::-1])] * 2


def test_nothing_is_registered_before_the_first_use():
    code = """
        import sys
        import isolate

        assert "isolate._atfork" not in sys.modules
        from isolate import _atfork, locked

        assert not _atfork._entries
        from isolate import sandboxed

        assert not {"process_locks", "machine_locks", "openmp", "collector"} & set(_atfork._entries)
    """
    run_code(code)


def test_ctrl_c_during_a_fork_does_not_keep_the_descriptors_lock_held():
    code = """
        import ctypes, functools, os, signal

        signal.signal(signal.SIGINT, signal.default_int_handler)
        # The first hook after the fork. It runs no Python code, so the signal is still pending for the next hook.
        os.register_at_fork(after_in_parent=functools.partial(ctypes.CDLL(None).kill, os.getpid(), int(signal.SIGINT)))
        from isolate._process import descriptors

        try:
            if not os.fork():
                os._exit(0)
        except KeyboardInterrupt:
            print("KeyboardInterrupt")
        os.wait()
        assert not descriptors._lock._is_owned()
    """
    done = run_code(code)
    assert "KeyboardInterrupt" in done.stdout + done.stderr


@pytest.mark.parametrize("lock", ["run_log()._lock", "change_log.lock"])
def test_a_fork_that_frees_another_threads_dataset_and_sandbox_waits_for_no_lock(lock):
    code = f"""
        import os, signal, threading, time
        import isolate
        from isolate._state import change_log
        from isolate._supervise.run_log import run_log

        class Rows:
            def __init__(self): self.rows = list(range(2_000_000))
            def __getitem__(self, index): return self.rows[index]

        own, is_idle, is_held = threading.local(), threading.Event(), threading.Event()
        shared = isolate.sandboxed(Rows(), start="fork")

        def load():
            own.dataset = isolate.sandboxed(Rows(), start="fork")
            for index in range(50):
                own.dataset[index], shared[index]
            shared.rows[1_000_003] = -1  # Closing the sandbox would warn of this.
            is_idle.set()
            time.sleep(60)

        def hold():
            is_idle.wait()
            with {lock}:
                is_held.set()
                time.sleep(60)

        for work in load, hold:
            threading.Thread(target=work, daemon=True).start()
        is_held.wait()
        if not (child := os.fork()):
            os._exit(0)
        threading.Timer(10, os.kill, (child, signal.SIGKILL)).start()
        os._exit(bool(os.waitpid(child, 0)[1]))
    """
    run_code(code)


@pytest.mark.parametrize(("start", "printed"), [("fork", "True"), ("auto", "0")])
def test_no_sample_is_blamed_for_a_fork_that_hangs_in_a_hook(start, printed):
    code = f"""
        import os, threading
        import isolate

        class Numbers:
            def __getitem__(self, index): return index

        (held := threading.Lock()).acquire()
        os.register_at_fork(after_in_child=held.acquire)
        try:
            print(isolate.sandboxed(Numbers(), start={start!r}, on_crash=lambda failure: "bad")[0])
        except isolate.HangError as error:
            print("while its sandbox was starting" in str(error))
    """
    assert run_code(code).stdout.split() == [printed]
