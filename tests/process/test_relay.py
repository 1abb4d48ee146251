"""Exceptions, prints, warnings and log records reach the caller."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings

import pytest
from marks import both_starts
from sandbox_support import run

import isolate


class Unusual(Exception):
    def __init__(self, path, *, line):
        super().__init__(f"{path} is bad at line {line}")
        self.line = line


class Holding(Exception):
    def __init__(self, message):
        super().__init__(message)
        self.code, self.handle = 7, threading.Lock()


def throw(make):
    raise make()


@isolate.sandboxed
def call(function, *args):
    return function(*args)


@pytest.mark.parametrize(
    "make",
    [
        lambda: KeyError("name"),
        lambda: FileNotFoundError(2, "No such file", "a.ply"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        lambda: json.JSONDecodeError("bad", "{", 1),
        lambda: subprocess.CalledProcessError(3, ["ffmpeg"], stderr=b"x" * 500_000),
        lambda: Unusual("a.ply", line=3),
        lambda: StopIteration(5),
        lambda: MemoryError("large"),
        lambda: EOFError("short file"),
        lambda: KeyboardInterrupt(),
    ],
)
def test_an_exception_keeps_its_type_text_and_attributes_and_the_sandbox_goes_on(make):
    wanted, pid = make(), call(os.getpid)
    with pytest.raises(type(wanted)) as caught:
        call(throw, make)
    error = caught.value
    assert (type(error), str(error), error.args, vars(error)) == (type(wanted), str(wanted), wanted.args, vars(wanted))
    assert call(os.getpid) == pid


@both_starts
def test_the_traceback_shows_the_sandboxs_lines_and_causes(start):
    @isolate.sandboxed(start=start)
    def parse():
        try:
            int("seven")
        except ValueError as error:
            raise LookupError("no number") from error

    with pytest.raises(LookupError) as caught:
        parse()
    text = "".join(traceback.format_exception(caught.value))
    assert 'int("seven")' in text and "ValueError: invalid literal" in text and "in parse" in text


def test_an_exception_that_does_not_pickle_keeps_what_does():
    with pytest.raises(Holding, match=r"^busy$") as caught:
        call(throw, lambda: Holding("busy"))
    assert caught.value.code == 7
    with pytest.raises(ValueError, match="lock object"):
        call(throw, lambda: ValueError(threading.Lock()))


def test_an_exception_of_a_class_that_only_the_sandbox_has():
    def fail():
        sys.modules["only_here"] = module = type(sys)("only_here")
        module.Odd = type("Odd", (KeyError,), {"__module__": "only_here"})
        raise module.Odd("name")

    with pytest.raises(KeyError, match=r"Odd.*name"):
        call(fail)


def test_prints_go_to_whatever_the_callers_streams_are_now(capsys):
    call(print, "é" * 1_500_000)
    call(os.write, 2, b"native \xff\n")
    call(os.system, "echo child")
    assert capsys.readouterr() == ("é" * 1_500_000 + "\nchild\n", "native \\xff\n")


@both_starts
def test_output_comes_once_and_in_order_even_before_a_crash(tmp_path, start):
    code = """
        import ctypes
        libc = ctypes.CDLL(None)

        @isolate.sandboxed(start=sys.argv[1], retries=0)
        def talk(crash, kept=sys.stdout):
            print("python")
            print("kept", file=kept)
            ctypes.CDLL(None).printf(b"native\\n")
            if crash:
                faults.library().segfault()

        if __name__ == "__main__":
            print("before")
            talk(False)
            print("between")
            try:
                talk(True)
            except isolate.CrashError:
                print("after")
    """
    said = ["python", "kept", "native"]
    assert run(tmp_path, code, start)[0].split() == ["before", *said, "between", *said, "after"]


def test_forwarded_output_is_not_kept_in_memory(monkeypatch):
    with open(os.devnull, "w") as nowhere:
        monkeypatch.setattr(sys, "stdout", nowhere)
        for _ in range(30):
            call(os.write, 1, bytes(1 << 20))
        assert call(os.fstat, 1).st_blocks * 512 < 4 << 20


@both_starts
def test_warnings_keep_their_category_and_line_and_obey_the_filters(start):
    def complain():
        warnings.warn("old format", FutureWarning, stacklevel=1)

    sandboxed = isolate.sandboxed(complain, start=start)
    with pytest.warns(FutureWarning, match="old format") as seen:
        sandboxed()
    assert [(one.filename, one.lineno) for one in seen] == [(__file__, complain.__code__.co_firstlineno + 1)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(FutureWarning):
            sandboxed()


@both_starts
def test_log_records_reach_the_callers_handlers_once(start, caplog):
    @isolate.sandboxed(start=start)
    def work():
        log = logging.getLogger("scans")
        log.debug("hidden")
        log.info("read %d points", 3, extra={"handle": threading.Lock()})
        try:
            raise OSError("truncated")
        except OSError:
            log.exception("failed")

    with caplog.at_level(logging.INFO, "scans"):
        work()
    assert caplog.record_tuples == [("scans", logging.INFO, "read 3 points"), ("scans", logging.ERROR, "failed")]
    assert "OSError: truncated" in caplog.text


def test_a_flood_of_log_records_and_a_huge_one_are_not_lost(caplog):
    def work():
        for number in range(3000):
            logging.getLogger("scans").warning("%d", number)
        logging.getLogger("scans").warning("x" * 300_000)

    call(work)
    *small, huge = caplog.messages
    assert small == list(map(str, range(3000))) and "x [284,000 characters left out] x" in huge


def test_files_that_the_sandbox_wrote_are_flushed_when_it_stops(tmp_path):
    code = """
        import atexit
        atexit.register(print, "the caller's exit handler")
        files = []

        @isolate.sandboxed
        def write():
            files.append(open("log.txt", "w"))
            files[0].write("unflushed")

        write()
    """
    assert run(tmp_path, code)[0] == "the caller's exit handler\n"
    assert (tmp_path / "log.txt").read_text() == "unflushed"


@both_starts
def test_opening_a_standard_stream_by_its_path_loses_nothing(start, capsys):
    @isolate.sandboxed(start=start)
    def talk(name, number):
        os.write(number, b"before\n")
        os.system(f"echo shell > /dev/{name}; echo tee | tee /dev/fd/3 3>&{number} > /dev/null")
        with open(f"/dev/{name}", "w") as file:
            file.write("opened\n")
        os.write(number, b"after\n")

    for _ in range(2):
        talk("stdout", 1)
        talk("stderr", 2)
    assert capsys.readouterr() == ("before\nshell\ntee\nopened\nafter\n" * 2,) * 2


@pytest.mark.parametrize("ending", [lambda: os._exit(3), lambda: os.kill(os.getpid(), signal.SIGKILL), os.abort])
def test_the_last_words_reach_the_report_however_sudden_the_end(ending, capsys):
    @isolate.sandboxed(retries=0)
    def die(number):
        os.write(2, b"x" * 200_000 + b"\nlast %d\n" % number)
        ending()

    for number in range(10):
        with pytest.raises(isolate.CrashError) as caught:
            die(number)
        assert caught.value.failure.output[-1] == f"last {number}"
        assert capsys.readouterr().err.startswith("x" * 200_000 + f"\nlast {number}\n")


def test_a_library_that_holds_the_gil_can_write_any_amount_while_the_caller_does_not_read(tmp_path):
    code = """
        import ctypes

        @isolate.sandboxed
        def flood():
            os.kill(os.getppid(), signal.SIGSTOP)
            try:
                return ctypes.PyDLL(None).write(1, b"x" * 20_000_000, 20_000_000)
            finally:
                os.kill(os.getppid(), signal.SIGCONT)

        assert flood() == 20_000_000
    """
    assert len(run(tmp_path, code)[0]) == 20_000_000


def test_signals_cut_no_print_short(capsys):
    @isolate.sandboxed
    def talk():
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
        print("x" * 20_000_000)
        signal.setitimer(signal.ITIMER_REAL, 0)

    talk()
    assert len(capsys.readouterr().out) == 20_000_001


def test_output_goes_on_after_the_sandbox_has_been_idle(capsys):
    call(print, "before")
    time.sleep(0.4)  # An idle sandbox closes the inherited pipes that its caller has closed.
    call(print, "after")
    assert capsys.readouterr().out == "before\nafter\n"
