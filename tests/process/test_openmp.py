"""OpenMP's pool is ended before a fork, unless an earlier fork may have lost it."""

import pytest
from c_libraries import build_library
from sandbox_support import run

POOL = """
int count(void) {
    int threads = 0;
#pragma omp parallel num_threads(2) reduction(+ : threads)
    threads++;
    return threads;
}
"""
#: /proc/self/stat as gVisor shows it, with no flags.
NO_FLAGS = """
        import ctypes
        from isolate._diagnosis import procfs

        def read_without_flags(path, read=procfs.read):
            name, mark, rest = (text := read(path)).rpartition(") ")
            fields = rest.split()
            return name + mark + " ".join([*fields[:6], "0", *fields[7:]]) if path.endswith("/stat") and text else text

        procfs.read = read_without_flags
        pool = ctypes.CDLL(sys.argv[1])
"""


@pytest.fixture
def library(tmp_path):
    return build_library(tmp_path, "pool", POOL, "-fopenmp")


def test_the_pool_is_ended_in_each_generation(tmp_path, library):
    code = """
        count = isolate.sandboxed(lambda: pool.count(), start="fork", retries=0)
        for _ in range(2):
            print(pool.count(), count(), flush=True)
            if os.fork():
                os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run(tmp_path, NO_FLAGS + code, library)[0] == "2 2\n2 2\n"


@pytest.mark.parametrize("fork", ["os.fork()", "(isolate.sandboxed(abs), ctypes.PyDLL(None).fork())[1]"])
def test_a_pool_that_was_lost_in_a_fork_without_our_hook_is_left_alone(tmp_path, library, fork):
    code = f"""
        pool.count()
        if {fork}:
            os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
        print(isolate.sandboxed(abs)(-1))
    """
    assert run(tmp_path, NO_FLAGS + code, library)[0] == "1\n"


def test_forks_are_counted(tmp_path):
    code = """
        from isolate._native import lib
        print(lib.isolate_forks_since_exec(), isolate.sandboxed(lambda: lib.isolate_forks_since_exec())())
    """
    assert run(tmp_path, code)[0] == "0 1\n"
