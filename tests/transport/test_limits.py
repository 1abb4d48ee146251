"""With no room, or with huge results, a call works or is refused with the limit's name. Afterwards calls work."""

import os
import pickle
import sys

import faults
import numpy as np
import psutil
import pytest
from sandbox_support import blocks, run

import isolate

LIMITED = """
    import contextlib, resource

    @contextlib.contextmanager
    def limit(which, value):
        before = resource.getrlimit(which)
        resource.setrlimit(which, (value, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(which, before)

    def outcome(function, *args):
        try:
            return function(*args)
        except isolate.SandboxError as error:
            return str(error)

    def used_space():
        return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()

    @isolate.sandboxed
    def call(function, *args):
        return function(*args)

    def arrays():
        return [np.ones(10_000) for _ in range(8)]
"""


def test_too_few_descriptors_at_any_step(tmp_path):
    code = """
    isolate.sandboxed(arrays, max_calls=1)()
    first = len(os.listdir("/proc/self/fd"))
    for room in range(-1, 28):
        function = isolate.sandboxed(arrays, max_calls=1)
        with limit(resource.RLIMIT_NOFILE, first + room):
            got = outcome(function)
        print(got if isinstance(got, str) else sum(map(sum, got)))
        assert len(os.listdir("/proc/self/fd")) == first
    """
    lines = run(tmp_path, LIMITED + code)[0].splitlines()
    assert "ulimit -n" in lines[0] and lines[-1] == "80000.0"
    assert [line for line in lines if line != "80000.0" and "ulimit -n" not in line] == []


def test_descriptors_that_run_out_later_on_either_side(tmp_path):
    code = """
    call(int)
    with limit(resource.RLIMIT_NOFILE, 3):
        print(outcome(call, len, arrays()))
        print(outcome(call, arrays))
    call(resource.setrlimit, resource.RLIMIT_NOFILE, (3, 3))
    print(outcome(call, arrays))
    print(call(len, arrays()))
    """
    *refusals, last = run(tmp_path, LIMITED + code)[0].splitlines()
    assert ["ulimit -n" in line for line in refusals] == [True] * 3 and last == "8"


def test_held_results_cost_no_descriptors(tmp_path):
    code = """
    with limit(resource.RLIMIT_NOFILE, 40):
        held = [call(np.full, 7000, value) for value in range(9000)]
    print([array[-1] for array in held] == list(range(9000)))
    """
    assert run(tmp_path, LIMITED + code)[0] == "True\n"


def test_too_many_processes_and_unread_descriptors(tmp_path):
    code = """
    import socket
    isolate.sandboxed(arrays, max_calls=1)()
    if os.getuid() == 0:  # These limits do not bind root.
        os.setuid(65534)
    with limit(resource.RLIMIT_NPROC, 0):
        print(outcome(call, int))
    ends = socket.socketpair()
    socket.send_fds(ends[0], [b"."], [0] * 100)
    with limit(resource.RLIMIT_NOFILE, 50):
        print(call(lambda given: [*given, *arrays()], arrays())[-1].sum())
    """
    refusal, total = run(tmp_path, LIMITED + code)[0].splitlines()
    assert "ulimit -u" in refusal and total == "10000.0"


def test_too_little_address_space_or_file_size(tmp_path):
    code = """
    large = np.zeros(200 << 20, np.uint8)
    with limit(resource.RLIMIT_FSIZE, 1000):
        print(outcome(call, int))
    call(int)
    with limit(resource.RLIMIT_FSIZE, 1 << 20):
        print(outcome(call, len, large))
    with limit(resource.RLIMIT_AS, used_space() + (100 << 20)):
        print(outcome(call, len, large))
        print(outcome(call, lambda: large))
        print(outcome(call, lambda: large))
    print(len(call(lambda: large)))
    """
    *refusals, last = run(tmp_path, LIMITED + code)[0].splitlines()
    assert [line.partition("ulimit -")[2][:1] for line in refusals] == list("ffvvv") and int(last) == 200 << 20


@pytest.mark.skipif(psutil.virtual_memory().available < 8 << 30, reason="needs 8 GiB of free memory")
def test_a_sample_of_3_gb():
    @isolate.sandboxed(max_calls=1)
    def volume():
        array = np.zeros(3 * 10**9, np.uint8)
        array[:: 10**8] = np.arange(1, 31)
        return array

    got = volume()
    assert got.shape == (3 * 10**9,) and got[:: 10**8].tolist() == list(range(1, 31))


def test_100_000_arrays_in_one_result():
    before = blocks()
    got = isolate.sandboxed(lambda: [np.full(4, value) for value in range(100_000)])()
    assert np.array_equal(np.array(got)[:, -1], np.arange(100_000))
    assert len(blocks() - before) <= 1


def nested(depth):
    value = np.ones(10_000)
    for _ in range(depth):
        value = [value]
    return value


def test_deep_nesting_works_or_names_the_recursion_limit():
    make = isolate.sandboxed(nested)
    with pytest.raises(pickle.PicklingError, match=f"recursion limit of {sys.getrecursionlimit()}"):
        make(1_000_000)
    got = make(200)
    for _ in range(200):
        (got,) = got
    assert got.sum() == 10_000


def test_max_calls_and_max_memory_renew_a_leaking_sandbox():
    def leaky():
        faults.library().leak(12 << 20)
        return os.getpid()

    for options in ({"max_calls": 3}, {"max_memory": "30MB"}):
        sandboxed = isolate.sandboxed(leaky, **options)
        pids = [sandboxed() for _ in range(9)]
        assert len(set(pids)) >= 3 and pids[0] == pids[1]


def test_a_sample_that_takes_memory_without_end_is_stopped():
    @isolate.sandboxed(max_memory="30MB")
    def runaway():
        for _ in range(2000):
            faults.library().leak(1 << 20)
            faults.library().poll_ms(2)

    with pytest.raises(isolate.CrashError, match="max_memory"):
        runaway()


def test_a_thread_keeps_eight_sandboxes():
    functions = [isolate.sandboxed(lambda: os.getpid(), max_calls=1000 + number) for number in range(12)]
    assert sum(map(psutil.pid_exists, [function() for function in functions])) == 8
