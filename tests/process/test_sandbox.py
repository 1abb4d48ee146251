"""What can be sandboxed, what is refused, and what a crash or a hang becomes."""

import functools
import logging
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import faults
import pytest
from marks import both_starts
from processes import is_gone
from sandbox_support import run

import isolate


class Scans:
    """Index 3 does what `fault` names."""

    def __init__(self, fault, *args):
        self.fault, self.args = fault, args

    def __getitem__(self, index):
        if index == 3:
            {"sys.exit": sys.exit, "os._exit": os._exit}.get(self.fault, self.in_c)(*self.args)
        return index

    def in_c(self, *args):
        getattr(faults.library(hold_gil=True), self.fault)(*args)  # the fault's line


@both_starts
def test_functions_and_methods_run_in_another_process(start):
    sandboxed = isolate.sandboxed(start=start)

    class Thing:
        scale = 2

        @sandboxed
        def __getitem__(self, index):
            return os.getpid(), self.scale * index

        @sandboxed
        def method(self, first, *, second):
            return os.getpid(), self.scale * first + second

        @classmethod
        @sandboxed
        def of_class(cls):
            return os.getpid(), cls.scale * 3

        @sandboxed
        @staticmethod
        def static(value):
            return os.getpid(), value

    thing, closed_over = Thing(), 6
    functions = sandboxed(lambda: (os.getpid(), closed_over)), sandboxed(functools.partial(Thing.static, 6))
    answers = [thing[3], thing.method(1, second=4), Thing.of_class(), thing.static(6), *(one() for one in functions)]
    assert {value for _, value in answers} == {6}
    assert os.getpid() not in {pid for pid, _ in answers}


def test_the_wrapper_looks_like_the_function():
    @isolate.sandboxed
    def decode(path):
        """Reads a file."""

    assert (decode.__name__, decode.__doc__) == ("decode", "Reads a file.")


def test_one_sandbox_serves_call_after_call_and_runs_inner_calls_inline():
    inner = isolate.sandboxed(lambda: os.getpid())
    outer = isolate.sandboxed(lambda: (os.getpid(), inner()))
    assert len({pid for _ in range(5) for pid in outer()}) == 1


def test_it_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("ISOLATE", "off")
    assert isolate.sandboxed(lambda: os.getpid())() == os.getpid()


def test_each_thread_has_a_sandbox_and_they_work_at_once(tmp_path):
    @isolate.sandboxed
    def meet(number):
        (tmp_path / str(number)).touch()
        while len(list(tmp_path.glob("[0-9]"))) < 4:
            faults.library().poll_ms(5)
        return os.getpid()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(meet, range(4)))) == 4


def test_many_threads_get_their_own_answers_while_some_crash():
    dataset = isolate.sandboxed(Scans("segfault"), start="fork", on_crash=lambda failure: "bad")
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(dataset.__getitem__, range(2000))) == [0, 1, 2, "bad", *range(4, 2000)]


@both_starts
def test_functions_and_classes_of_the_main_script(tmp_path, start):
    code = """
        class Point:
            pass

        @isolate.sandboxed(start=sys.argv[1])
        def make(given):
            return Point(), isinstance(given, Point), os.getpid()

        point, was_point, pid = make(Point())
        print(type(point) is Point, was_point, pid != os.getpid())
    """
    assert run(tmp_path, code, start)[0] == "True True True\n"


@pytest.mark.parametrize(
    ("fault", "signal", "exit_code"),
    [
        (["segfault"], "SIGSEGV", None),
        (["abort_now"], "SIGABRT", None),
        (["overflow_stack"], "SIGSEGV", None),
        (["crash_in_thread"], "SIGSEGV", None),
        (["exit_with", 7], None, 7),
        (["exit_with", 0], None, 0),
        (["sys.exit", 4], None, 4),
        (["os._exit", 5], None, 5),
    ],
    ids=str,
)
def test_a_signal_or_an_exit_is_a_crash_error_and_the_next_call_works(fault, signal, exit_code):
    dataset = isolate.sandboxed(Scans(*fault), start="fork")
    assert dataset[2] == 2
    with pytest.raises(isolate.CrashError, match=r"Scans\[3\]") as caught:
        dataset[3]
    failure = caught.value.failure
    assert (failure.index, failure.signal, failure.exit_code) == (3, signal, exit_code)
    if fault[0] != "os._exit":  # It leaves no chance to look.
        assert ("in __getitem__" if fault[0] == "sys.exit" else "the fault's line") in str(caught.value)
    assert dataset[4] == 4


def test_a_timeout_is_a_hang_error_and_the_next_call_works():
    dataset = isolate.sandboxed(Scans("spin"), timeout=2)
    with pytest.raises(isolate.HangError, match=r"(?s)Scans\[3\].*the fault's line"):
        dataset[3]
    assert dataset[4] == 4


def test_one_crash_at_start_up_during_a_retry_does_not_end_the_run(tmp_path):
    def set_up():
        (tmp_path / f"start-{os.getpid()}").touch()
        if len(list(tmp_path.glob("start-*"))) == 2:
            faults.library().abort_now()

    dataset = isolate.sandboxed(Scans("segfault"), start="fork", setup=set_up, on_crash=lambda failure: failure.signal)
    assert dataset[3] == "SIGSEGV"


def test_a_deadlock_needs_no_timeout():
    with pytest.raises(isolate.HangError) as caught:
        isolate.sandboxed(Scans("deadlock"), start="fork", retries=0)[3]
    assert caught.value.failure.cause == "deadlock"


def test_a_timeout_holds_against_a_sample_that_logs_and_prints_without_end(caplog, capsys):
    @isolate.sandboxed(timeout=1)
    def chatter():
        while True:
            print(os.getpid())
            logging.getLogger("chatter").warning("still here")

    with pytest.raises(isolate.HangError):
        chatter()
    assert is_gone(int(capsys.readouterr().out.split()[0])) and caplog.messages[0] == "still here"


def test_setup_does_not_count_against_the_timeout():
    slow = isolate.sandboxed(lambda: "done", timeout=2, setup=lambda: threading.Event().wait(2.5))
    assert slow() == "done"


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"timout": 1}, TypeError, "Did you mean timeout="),
        ({"timeout": 0}, ValueError, "more than 0 seconds"),
        ({"timeout": float("nan")}, ValueError, "more than 0 seconds"),
        ({"timeout": "5"}, TypeError, "number of seconds"),
        ({"timeout": True}, TypeError, "number of seconds"),
        ({"retries": -1}, ValueError, "at least 0"),
        ({"retries": None}, TypeError, "whole number"),
        ({"max_failures": 1.5}, TypeError, "whole number"),
        ({"max_calls": 0}, ValueError, "at least 1"),
        ({"on_crash": "skip"}, ValueError, "'raise', 'replace'"),
        ({"on_crash": "drop"}, ValueError, "needs isolate.DataLoader"),
        ({"on_crash": "replace"}, ValueError, "needs __getitem__"),
        ({"on_crash": lambda: None}, TypeError, r"\(failure\) -> sample"),
        ({"describe": lambda index: ""}, TypeError, r"\(dataset, index\)"),
        ({"start": "spawn"}, ValueError, "'auto', 'fork', 'fresh'"),
        ({"setup": "init"}, TypeError, "must be a function"),
        ({"env": {"THREADS": 1}}, TypeError, "names to strings"),
        ({"env": {"A=B": "1"}}, ValueError, "cannot be set"),
        ({"python": "/no/such/python"}, ValueError, "interpreter"),
        ({"python": sys.executable, "start": "fork"}, ValueError, "new interpreter"),
        ({"max_memory": 500}, ValueError, '"500MB"'),
        ({"max_memory": "lots"}, ValueError, "number of bytes"),
        ({"max_memory": 10**30}, ValueError, "max_memory"),
        ({"report_dir": 3}, TypeError, "must be a path"),
        ({"report_dir": "a\0b"}, ValueError, "report_dir"),
    ],
    ids=lambda value: "".join(value) if isinstance(value, dict) else "",
)
def test_wrong_options_are_refused_when_decorating(options, kind, words):
    with pytest.raises(kind, match=words):
        isolate.sandboxed(**options)(os.getpid)


def test_targets_that_cannot_work_are_refused_when_decorating():
    async def coroutine(*args):
        pass

    async def stream():
        yield

    for target in (coroutine, stream, functools.partial(coroutine, 1)):
        with pytest.raises(TypeError, match="coroutine"):
            isolate.sandboxed(target)
    with pytest.raises(TypeError, match="already running"):
        isolate.sandboxed(number for number in range(3))
    with pytest.raises(TypeError, match=r"isolate\.locked"):
        isolate.sandboxed("fftw")
    for option in ("setup", "on_crash", "describe"):
        with pytest.raises(TypeError, match="coroutine"):
            isolate.sandboxed(**{option: coroutine})
