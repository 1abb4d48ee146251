"""A library's own handler gets its faults first, and a real crash is reported in full whatever that handler does."""

import ctypes
import faulthandler
import os
import signal

import faults
import pytest
from c_libraries import build_library
from diagnosis_support import death_of
from marks import both_starts, needs
from sandbox_support import run
from scripts import SUPPORT

import isolate
from isolate._process import server

WAYS = [
    "chain",
    "chain the number alone",
    "restore",
    "restore and raise",
    "reset",
    "reset and raise",
    "reset and kill",
    "abort",
    "_exit",
    "return",
]
SIGNALS = [signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP]


@pytest.fixture(scope="module")
def runtimes(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("handlers"), (SUPPORT / "handlers.c").read_text()
    return [build_library(folder, name, source, "-D_GNU_SOURCE") for name in ("first", "second")]


def load(path, way="chain", is_deferred=False):
    runtime = ctypes.CDLL(path)
    runtime.install(way.encode(), is_deferred)
    return runtime


def crash(box):
    box.set_note({"was healthy": True})
    faults.library().segfault()


def assert_is_full(incident):
    assert (incident.cause, incident.signal, incident.address) == ("signal", "SIGSEGV", 0)
    assert incident.native_stack[0] == "segfault (libfaults.so)"
    assert "in crash: faults.library().segfault()" in incident.python_stack[0]
    assert incident.note == {"was healthy": True}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_deferred", [False, True])
@pytest.mark.parametrize("is_loaded_first", [False, True])
def test_a_runtime_recovers_and_a_real_crash_is_still_reported(runtimes, way, is_deferred, is_loaded_first):
    def work(box):
        faulthandler.disable()
        if not is_loaded_first:
            box.arm()
        runtime = load(runtimes[0], way, is_deferred)
        box.arm()
        runtime.touch_guard(3)
        box.arm()
        runtime.touch_guard(3)
        crash(box)

    assert_is_full(death_of(work, arm=False))


@pytest.mark.parametrize("way", ["chain", "restore"])
def test_a_runtime_that_is_loaded_in_the_middle_of_a_sample(runtimes, way):
    assert_is_full(death_of(lambda box: (load(runtimes[0], way).touch_guard(3), crash(box))))


def test_two_runtimes_each_get_their_own_faults(runtimes):
    def work(box):
        loaded = [(load(path), box.arm())[0] for path in runtimes]
        for runtime in loaded * 2:
            runtime.touch_guard(3)
        crash(box)

    assert_is_full(death_of(work))


@pytest.mark.parametrize("way", ["chain", "restore", "restore and raise"])
def test_a_runtime_above_a_crash_printer_that_we_never_saw(runtimes, way):
    def work(box):
        load(runtimes[0], "reset and raise")
        runtime = load(runtimes[1], way)
        box.arm()
        runtime.touch_guard(3)
        crash(box)

    assert_is_full(death_of(work))


@pytest.mark.parametrize("way", ["chain", "restore", "restore and raise"])
def test_a_handler_that_is_its_own_previous_one_does_not_go_round_for_ever(runtimes, way):
    def work(box):
        for _ in range(2):
            load(runtimes[0], way)
            box.arm()
        crash(box)

    assert_is_full(death_of(work))


def test_many_like_faults_that_are_mended_are_no_crash(runtimes):
    assert death_of(lambda box: (runtime := load(runtimes[0]), box.arm(), runtime.touch_guard(110_000))).exit_code == 0


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (lambda box: faults.library().abort_now(), ("SIGABRT", "libfaults.so")),
        (lambda box: faults.library().segfault(), ("SIGSEGV", "libfaults.so")),
        (lambda box: os.kill(os.getpid(), signal.SIGKILL), ("SIGKILL", None)),
        (lambda box: (box.clear_note(), os._exit(3)), (None, None)),
    ],
)
def test_a_fault_that_was_left_by_longjmp_is_not_blamed_for_a_later_death(runtimes, ending, expected):
    def work(box):
        runtime = load(runtimes[0])
        box.arm()
        for number in SIGNALS * 50:
            assert runtime.survive(number) == number
        box.set_note({"was healthy": True})
        ending(box)

    incident = death_of(work)
    assert (incident.signal, incident.library) == expected
    assert incident.output == ()


@pytest.mark.parametrize("order", ["under", "over"])
def test_faulthandler_is_turned_off_without_the_runtime(runtimes, order):
    def work(box):
        faulthandler.disable()
        if order == "under":
            faulthandler.enable(2)
        runtime = load(runtimes[0])
        if order == "over":
            faulthandler.enable(2)
        box.arm()
        runtime.touch_guard(3)
        crash(box)

    incident = death_of(work, arm=False)
    assert_is_full(incident)
    assert incident.output == ()


def test_a_handler_in_python_is_no_runtime():
    assert_is_full(death_of(lambda box: (signal.signal(signal.SIGSEGV, print), box.arm(), crash(box))))


def test_a_stack_overflow_under_a_crash_printer(runtimes):
    incident = death_of(
        lambda box: (load(runtimes[0], "reset and raise"), box.arm(), faults.library().overflow_stack())
    )
    assert (incident.detail, incident.library) == ("stack overflow", "libfaults.so")


def test_a_child_of_the_sandbox_keeps_the_runtime(runtimes):
    def work(box):
        runtime = load(runtimes[0])
        box.arm()
        os._exit(os.waitstatus_to_exitcode(os.wait()[1]) if os.fork() else runtime.touch_guard(3) + 6)

    assert death_of(work).exit_code == 7


@both_starts
@pytest.mark.parametrize("is_loaded_first", [False, True])
def test_in_a_sandbox(tmp_path, runtimes, start, is_loaded_first):
    code = f"""
        import ctypes, functools

        @functools.cache
        def runtime():
            import colorsys  # An import makes the sandbox take the signals back.
            loaded = ctypes.CDLL({runtimes[0]!r})
            loaded.install(b"reset and raise", False)
            return loaded

        @isolate.sandboxed(start={start!r}, retries=0)
        def load(index):
            return runtime().touch_guard(3) if index else faults.library().segfault()

        if {is_loaded_first}:
            runtime()
        if __name__ == "__main__":
            try:
                for index in (3, 2, 1, 0):
                    print(load(index))
            except isolate.CrashError as error:
                print(error.failure.native_stack[0])
    """
    assert run(tmp_path, code)[0] == "1\n1\n1\nsegfault (libfaults.so)\n"


@pytest.mark.parametrize("way", ["chain", "reset", "reset and raise", "abort", "_exit"])
def test_a_crash_printer_does_not_bury_the_last_output(runtimes, way, capsys):
    @isolate.sandboxed(retries=0)
    def talk_and_crash():
        ctypes.c_int.in_dll(load(runtimes[0], way), "lines_to_print").value = 1000
        server.current.box.arm()
        print("last words")
        faults.library().segfault()

    with pytest.raises(isolate.CrashError) as caught:
        talk_and_crash()
    assert caught.value.failure.output == ("last words",)
    assert capsys.readouterr().err.count("a frame") == 1000


@needs("torch")
def test_under_the_handlers_of_torchs_worker(new_failures):
    import torch

    data = isolate.sandboxed(Crashes(), on_crash="replace", retries=0)
    assert len(list(torch.utils.data.DataLoader(data, 2, num_workers=1))) == 1
    (failure,) = new_failures()
    assert (failure.signal, failure.address, failure.native_stack[0]) == ("SIGSEGV", 0, "segfault (libfaults.so)")
    assert "in __getitem__" in failure.python_stack[0]


class Crashes:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return faults.library().segfault() if index else index
