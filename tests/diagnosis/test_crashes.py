"""What is learned from a process that has died."""

import ctypes
import faulthandler
import mmap
import os
import random
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faults
import pytest
from diagnosis_support import Victim, death_of, fresh_death_of, report_of

import isolate
from isolate._diagnosis import procfs
from isolate._diagnosis.blackbox import BlackBox
from isolate._diagnosis.examine import examine_exit
from isolate._diagnosis.facts import Incident
from isolate._native import address_of, lib

library = faults.library()
libc = ctypes.CDLL(None)


def segfault(box):
    library.segfault()


@pytest.mark.parametrize(
    ("function", "signal_name", "frame", "detail"),
    [
        ("segfault", "SIGSEGV", "segfault", None),
        ("abort_now", "SIGABRT", "abort_now", None),
        ("overflow_stack", "SIGSEGV", "overflow_stack", "stack overflow"),
        ("smash_stack", "SIGSEGV", "smash_stack", "the stack seems to be overwritten"),
        ("call_null", "SIGSEGV", "call_null", "a call through a null pointer"),
        ("crash_in_thread", "SIGSEGV", "crashing_thread", "in a background thread"),
    ],
)
@pytest.mark.parametrize("hold_gil", [False, True])
def test_a_crash_names_its_library_function_and_line(function, signal_name, frame, detail, hold_gil):
    crash = getattr(faults.library(hold_gil), function)

    def load(box):
        crash()

    with Victim(load) as victim:
        status = victim.wait()
        incident = examine_exit(victim.box, status, b"")
        assert examine_exit(victim.box, None, b"") == incident
    assert os.WTERMSIG(status) == signal.Signals[signal_name]
    assert (incident.cause, incident.signal, incident.detail) == ("signal", signal_name, detail)
    assert incident.library == "libfaults.so"
    assert any(text.startswith(f"{frame} (libfaults.so)") for text in incident.native_stack)
    assert incident.python_stack[0] == f"{__file__}:{load.__code__.co_firstlineno + 1} in load: crash()"
    assert not incident.heap_corruption


def test_a_site_is_the_same_in_any_process_and_differs_between_places(tmp_path):
    forked, fresh = death_of(segfault), fresh_death_of(tmp_path, "faults.library().segfault()")
    assert (forked.address, fresh.address) == (0, 0)
    assert forked.site == fresh.site
    assert len({forked.site, death_of(lambda box: library.call_null()).site, None}) == 3


def test_exit_names_its_caller_and_keeps_buffered_output():
    incident = death_of(lambda box: library.exit_with(3))
    assert (incident.cause, incident.exit_code, incident.library) == ("exit", 3, "libfaults.so")
    assert "exit_with (libfaults.so)" in incident.native_stack
    assert incident.output[-1] == "faults: giving up with code 3"


def test_a_crash_keeps_buffered_output(tmp_path):
    code = "import ctypes; ctypes.CDLL(None).printf(b'half a line'); faults.library().segfault()"
    assert fresh_death_of(tmp_path, code).output == ("half a line",)


def test_exit_does_not_write_the_parents_buffered_files(tmp_path):
    opener = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)(("fopen", libc))
    stream = ctypes.c_void_p(opener(bytes(tmp_path / "log"), b"w"))
    libc.fputs(b"once", stream)
    death_of(lambda box: library.exit_with(1))
    libc.fclose(stream)
    assert (tmp_path / "log").read_text() == "once"


def test_exit_ends_even_if_a_step_would_wait_for_ever():
    def work(box):
        stdout, held = ctypes.c_void_p.in_dll(libc, "stdout"), threading.Event()
        threading.Thread(target=lambda: (libc.flockfile(stdout), held.set(), library.deadlock())).start()
        held.wait()
        libc.exit(7)

    assert death_of(work).exit_code == 7


def test_an_interpreter_that_ends_normally_exits_normally(tmp_path):
    incident = fresh_death_of(tmp_path, "sys.exit(5)")
    assert (incident.cause, incident.exit_code) == ("exit", 5)


def test_the_interpreters_own_fatal_error_keeps_the_python_line(tmp_path):
    incident = fresh_death_of(tmp_path, "import ctypes\nctypes.pythonapi.Py_FatalError(b'no')")
    assert incident.signal == "SIGABRT"
    assert "Py_FatalError" in incident.python_stack[0]


def test_heap_corruption_is_only_noticed():
    incident = death_of(lambda box: (library.damage_heap(), library.use_heap()))
    assert incident.heap_corruption
    assert "heap corruption noticed in libfaults.so" in report_of(incident)
    assert death_of(lambda box: library.damage_heap()).exit_code == 0
    assert death_of(lambda box: library.use_heap()).exit_code == 0


def test_the_status_alone_gives_a_report():
    def unhandled(box):
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        library.segfault()

    assert death_of(unhandled) == Incident(cause="signal", signal="SIGSEGV")
    assert death_of(lambda box: os._exit(9)) == Incident(cause="exit", exit_code=9)


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGHUP", "SIGSEGV", "SIGABRT"])
def test_a_signal_from_outside_blames_no_library(name):
    with Victim(lambda box: library.spin()) as victim:
        victim.wait_until(lambda: victim.box.progress[0])
        os.kill(victim.pid, signal.Signals[name])
        incident = victim.examine_exit()
    assert (incident.cause, incident.signal, incident.library, incident.site) == ("killed", name, None, None)
    if name not in ("SIGKILL", "SIGHUP"):
        assert incident.detail == f"sent by process {os.getpid()}"


def test_a_sigterm_of_its_own_is_a_crash():
    incident = death_of(lambda box: signal.raise_signal(signal.SIGTERM))
    assert (incident.cause, incident.signal) == ("signal", "SIGTERM")


@pytest.mark.skipif(procfs.oom_kills() is None, reason="this kernel does not count OOM kills")
def test_the_oom_killer_is_named_when_its_count_has_risen():
    with Victim(lambda box: os.kill(os.getpid(), signal.SIGKILL)) as victim:
        status = victim.wait()
        victim.box.oom_kills_at_start = procfs.oom_kills()
        assert examine_exit(victim.box, status, b"").detail is None
        victim.box.oom_kills_at_start -= 1
        assert "OOM killer" in examine_exit(victim.box, status, b"").detail


def test_threads_that_crash_together_give_one_story():
    def work(box):
        barrier = threading.Barrier(8)
        for _ in range(8):
            threading.Thread(target=lambda: (barrier.wait(), library.segfault())).start()
        library.deadlock()

    for _ in range(5):
        assert death_of(work).native_stack == ("segfault (libfaults.so)",)


def test_a_crash_in_a_pool_shows_the_line_that_waits_for_it():
    def work(box):
        pool = ThreadPoolExecutor(1)
        pool.submit(int).result()
        pool.submit(library.segfault).result()

    assert "in work: pool.submit(library.segfault)" in report_of(death_of(work))


def test_arming_again_takes_the_signals_back():
    def work(box):
        faulthandler.enable(2)
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        box.set_note({"kept": True})
        box.arm()
        library.segfault()

    incident = death_of(work)
    assert (incident.library, incident.note) == ("libfaults.so", {"kept": True})
    assert incident.python_stack


@pytest.mark.parametrize("own_box", [True, False])
def test_a_fork_of_an_armed_process_leaves_the_first_box_alone(own_box):
    def outer(box):
        incident = death_of(lambda inner: (box.close(), library.abort_now()), arm=own_box)
        os.write(1, f"{incident.signal} {incident.library}".encode())
        os._exit(4)

    expected = "SIGABRT libfaults.so" if own_box else "SIGABRT None"
    assert death_of(outer) == Incident(cause="exit", exit_code=4, output=(expected,))


def test_a_reused_descriptor_is_not_written_to(tmp_path):
    def work(box):
        os.dup2(os.open(tmp_path / "data", os.O_RDWR | os.O_CREAT), box.fd)
        library.segfault()

    assert death_of(work).library == "libfaults.so"
    assert (tmp_path / "data").read_bytes() == b""


def test_a_process_with_no_descriptors_left_is_still_explained():
    def work(box):
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        library.segfault()

    assert death_of(work).library == "libfaults.so"


def test_isolates_frames_and_the_inherited_stack_are_left_out():
    def calling_from(file):
        return eval(compile("lambda call: call()", str(Path(isolate.__file__).parent / file), "eval"))

    def load():
        calling_from("data/wrapper.py")(library.segfault)

    incident = death_of(lambda box: calling_from("_process/server.py")(load))
    assert [" in load: " in frame for frame in incident.python_stack] == [True]


def test_a_path_that_is_not_ascii_keeps_its_source_line(tmp_path):
    incident = fresh_death_of(tmp_path, "faults.library().segfault()", name="nuée 雲.py")
    assert "nuée 雲.py:5 in <module>: faults.library().segfault()" in report_of(incident)


def test_the_note_survives_until_it_is_cleared():
    facts = {"path": Path("/data/a.ply"), "step": 3, "shape": (2, 3), "odd": range(2), "huge": "x" * 100_000}
    note = death_of(lambda box: (box.set_note({"old": 1}), box.set_note(facts), library.segfault())).note
    assert note.pop("huge").startswith("xxx")
    assert note == {"path": "/data/a.ply", "step": 3, "shape": [2, 3], "odd": "range(0, 2)"}
    assert death_of(lambda box: (box.set_note(facts), box.clear_note(), library.segfault())).note == {}


def test_a_scribbled_box_still_takes_a_crash():
    def work(box):
        box.set_note({"lost": True})
        library.scribble(address_of(box.progress), lib.ISOLATE_BOX_PYTHON)
        library.segfault()

    incident = death_of(work)
    assert (incident.native_stack, incident.note) == (("segfault (libfaults.so)",), {})


def test_no_damage_to_the_box_breaks_the_reader():
    rng = random.Random(0)
    with Victim(lambda box: (box.set_note({"a": 1}), library.segfault())) as victim:
        status = victim.wait()
        with mmap.mmap(victim.box.fd, 0) as memory:
            whole = memory[:]
            parts = [(lib.ISOLATE_BOX_RECORD, 104), (lib.ISOLATE_BOX_NOTE, 16), (lib.ISOLATE_BOX_THREADS, 100)]
            parts += [(lib.ISOLATE_BOX_MAPS, 4000), (lib.ISOLATE_BOX_PYTHON, 300)]
            for _ in range(300):
                for start, size in rng.sample(parts, 2):
                    at = start + rng.randrange(size)
                    memory[at : at + 8] = rng.choice([rng.randbytes(8), b"\xff" * 8, bytes(8)])
                assert report_of(examine_exit(victim.box, status, rng.randbytes(50))).startswith("Scans[57] ")
                memory[:] = whole


def test_closing_a_box_frees_its_descriptors():
    before = set(os.listdir("/proc/self/fd"))
    box = BlackBox()
    assert box.progress.tolist() == [0] * 8
    box.close()
    box.close()
    assert set(os.listdir("/proc/self/fd")) <= before


def test_importing_needs_no_numpy_or_torch():
    code = "import sys, isolate._diagnosis.examine, isolate._errors; print({'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
