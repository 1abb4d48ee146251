"""What is learned from a process that is stuck, or merely slow."""

import ctypes
import functools
import os
import signal
import threading

import faults
import pytest
from diagnosis_support import Victim, report_of

from isolate._diagnosis.slow import describe_slow
from isolate._native import address_of, lib

library = faults.library()
holding_gil = faults.library(hold_gil=True)
libc = ctypes.CDLL(None)


def wait_for(victim, *phrases):
    victim.wait_until(lambda: victim.box.progress[0] and all(text in describe_slow(victim.pid) for text in phrases))


def start_poller(name):
    def poll():
        libc.prctl(15, name)  # PR_SET_NAME
        library.poll_ms(-1)

    threading.Thread(target=poll).start()


def test_every_thread_gives_both_stacks_while_the_gil_is_held():
    def load(box):
        for name in (b"isolate-guard", b"reader", b"reader"):
            start_poller(name)
        while box.progress[1] == 0:
            library.poll_ms(1)
        box.set_note({"file": "a.ply"})
        box.progress[0] = 2
        holding_gil.spin()

    with Victim(load) as victim:
        wait_for(victim, "other threads: 2 waiting in poll or select;")
        victim.box.progress[1] = 1
        victim.wait_until_spinning(step=2)
        incident = victim.examine_stuck()
    assert (incident.cause, incident.library, incident.note) == ("timeout", "libfaults.so", {"file": "a.ply"})
    assert incident.native_stack == ("spin (libfaults.so)",)
    assert incident.python_stack[0].endswith("in load: holding_gil.spin()")
    assert len(incident.other_threads) == 2
    for thread in incident.other_threads:
        assert thread.name.startswith("reader")
        assert thread.native_stack[-1] == "poll_ms (libfaults.so)"
        assert thread.python_stack[0].endswith("in poll: library.poll_ms(-1)")
    assert "and 1 alike" in report_of(incident)


def test_a_deadlock_has_one_site_even_with_a_scribbled_box():
    def load(box, scribbled):
        library.scribble(address_of(box.progress), scribbled)
        holding_gil.deadlock()

    sites = set()
    for size in (0, lib.ISOLATE_BOX_PYTHON):
        with Victim(functools.partial(load, scribbled=size)) as victim:
            wait_for(victim, "waiting for a lock")
            incident = victim.examine_stuck("deadlock")
        assert incident.native_stack[-1] == "deadlock (libfaults.so)"
        assert incident.python_stack[0].endswith("holding_gil.deadlock()")
        sites.add(incident.site)
    assert len(sites) == 1


def test_a_loop_in_python_blames_no_library():
    def load(box):
        while True:
            pass

    with Victim(load) as victim:
        victim.wait_until_spinning()
        incident = victim.examine_stuck()
    assert incident.library is None
    assert " in load" in incident.python_stack[0]


def test_an_examined_process_does_not_run_on():
    def load(box):
        library.poll_ms(-1)
        os._exit(1)

    with Victim(load) as victim:
        wait_for(victim, "poll")
        assert victim.examine_stuck().library == "libfaults.so"
        # pause() is a system call of its own on x86-64, and ppoll elsewhere.
        wait_for(victim, "sleeping" if os.uname().machine == "x86_64" else "poll")


@pytest.mark.parametrize("obstacle", ["unarmed", "blocked"])
def test_a_process_that_cannot_answer_is_not_harmed(obstacle):
    def load(box):
        if obstacle == "blocked":
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        library.poll_ms(-1)

    with Victim(load, arm=obstacle != "unarmed") as victim:
        wait_for(victim, "poll")
        incident = victim.examine_stuck()
        assert "waiting in poll" in describe_slow(victim.pid)
    assert [frame.count("libc") for frame in incident.native_stack] == [1]
    assert (incident.python_stack, incident.library) == ((), None)


def test_a_stopped_or_dead_process_gives_what_there_is():
    with Victim(lambda box: library.spin()) as victim:
        victim.wait_until_spinning()
        os.kill(victim.pid, signal.SIGSTOP)
        wait_for(victim, "stopped")
        assert victim.examine_stuck("memory").native_stack == ("spin (libfaults.so)",)
        os.kill(victim.pid, signal.SIGKILL)
        os.waitid(os.P_PID, victim.pid, os.WEXITED | os.WNOWAIT)
        assert victim.examine_stuck().native_stack == ()
        assert "has ended" in describe_slow(victim.pid)


def test_a_slow_read_is_described_with_its_file_and_not_cut_short(tmp_path):
    path = tmp_path / "slow\n.ply"
    os.mkfifo(path)
    pipe = os.open(path, os.O_RDWR)
    with Victim(lambda box: os._exit(libc.read(pipe, ctypes.create_string_buffer(9), 9))) as victim:
        wait_for(victim, f"is reading {tmp_path}/slow\\n.ply; it has used")
        os.write(pipe, b"abc")
        assert victim.examine_exit().exit_code == 3
    os.close(pipe)
