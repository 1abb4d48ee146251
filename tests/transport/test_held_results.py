"""Across a fork a held result is like ordinary memory, whatever the kernel locks or refuses."""

from pathlib import Path

import pytest
from marks import needs_seccomp
from sandbox_support import SECCOMP, run

COMMON = """
    import mmap, resource

    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    SIZE, CURRENT, FUTURE = 100_000, 1, 2
    fill = isolate.sandboxed(lambda value: np.full(SIZE, value, np.uint8))

    def require(code):
        if code:
            sys.exit(print("refused"))

    def lock(array):
        require(libc.mlock(ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)))

    def is_locked(array):
        return libc.msync(ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(1), 2) != 0  # MS_INVALIDATE

    def is_shared(array):
        return any(line.startswith(f"{array.ctypes.data:x}-") and "rw-s" in line for line in open("/proc/self/maps"))

    def hold():
        # The blocks have had other contents before.
        for first in (90, 80, 70):
            held = [fill(first + place) for place in range(3)]
        del held
        return [fill(value) for value in (1, 2, 3)]

    def has(array, value):
        return array.min() == array.max() == value

    def fork_and_check(held, after_fork=bool):
        "Each process writes into one result. The parent drops the third, and its sandbox fills more blocks."
        values = [int(array[0]) for array in held]
        (go_on, tell), (written, confirm) = os.pipe(), os.pipe()
        child = os.fork()
        if child:
            held[0][:] = 50
        after_fork()
        if child == 0:
            held[1][:] = 60
            os.write(confirm, b".")
            os.read(go_on, 1)
            os._exit(not all(map(has, held, [values[0], 60, values[2]])))
        os.close(confirm)
        os.read(written, 1)
        was_shared = is_shared(held[0])
        kept = has(held.pop(), values[2])
        later = [fill(value) for value in range(10, 20)]
        os.write(tell, b".")
        assert os.waitpid(child, 0)[1] == 0, "the child's results have changed"
        assert kept and all(map(has, held, [50, values[1]])), "the parent's results have changed"
        assert all(map(has, later, range(10, 20)))
        print("shared" if was_shared else "moved")
"""


def outcome(folder, code):
    output, errors = run(folder, SECCOMP + COMMON + code)
    if output == "refused\n":
        pytest.skip("this much memory cannot be locked here")
    assert errors == ""
    return output.split()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param("", "", id="control"),
        pytest.param("require(libc.mlockall(FUTURE))", "", id="future"),
        pytest.param("[fill(99) for _ in range(9)]; require(libc.mlockall(CURRENT))", "", id="current, before reuse"),
        pytest.param(
            "[fill(99) for _ in range(9)]; require(libc.mlockall(CURRENT)); libc.munlockall()", "", id="unlocked again"
        ),
        pytest.param("", "require(libc.mlockall(CURRENT | FUTURE)); held[1][:] = 7", id="current, before a write"),
        pytest.param("", "lock(held[0]); lock(held[1][5000:9000])", id="single results"),
    ],
)
def test_locked_memory(tmp_path, before, after):
    code = f"""
    fill(0)
    {before}
    held = hold()
    {after}
    expected, was_locked = [int(array[0]) for array in held], is_locked(held[0])
    if os.fork() == 0:
        os._exit(0)
    os.wait()
    assert all(map(has, held, expected)) and is_locked(held[0]) == was_locked
    fork_and_check(held)
    """
    assert outcome(tmp_path, code) == ["moved"]


@needs_seccomp
@pytest.mark.parametrize(("call", "state"), [("ptrace", "moved"), ("mremap", "shared"), ("madvise", "shared")])
def test_a_refused_system_call(tmp_path, call, state):
    code = f"""
    held = hold()
    refuse({call!r})
    fork_and_check(held)
    held[0][:] = 4
    fork_and_check([*held, fill(5)])
    """
    assert outcome(tmp_path, code) == [state] * 2


@pytest.mark.skipif(int(Path("/proc/sys/vm/max_map_count").read_text()) > 2**21, reason="too many mappings to use up")
@pytest.mark.parametrize(("room", "states"), [(0, {"shared", "moved"}), (2, {"shared", "moved"}), (50, {"moved"})])
def test_at_the_limit_on_mappings(tmp_path, room, states):
    code = f"""
    held = hold()
    # Every change of protection from one page to the next begins a new mapping.
    size = (int(open("/proc/sys/vm/max_map_count").read()) + 2) * mmap.PAGESIZE
    start = libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    singles = [mmap.mmap(-1, 1) for _ in range({room})]
    for page in range(start + mmap.PAGESIZE, start + size, 2 * mmap.PAGESIZE):
        if libc.mprotect(ctypes.c_void_p(page), ctypes.c_size_t(1), mmap.PROT_READ):
            break
    while libc.mmap(None, ctypes.c_size_t(1), 0, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS, -1, 0) < 2**63:
        pass
    del singles
    fork_and_check(held, lambda: libc.munmap(ctypes.c_void_p(start), ctypes.c_size_t(size)))
    """
    assert set(outcome(tmp_path, code)) <= states


def test_a_result_that_arrives_during_a_fork(tmp_path):
    """Hooks that were registered before isolate's run between isolate's and the fork, as another thread may."""
    code = """
    arrived, armed = [], []
    os.register_at_fork(
        before=lambda: armed and arrived.append(fill(3)),
        after_in_parent=lambda: armed and (arrived.clear(), [fill(9) for _ in range(5)]),
        after_in_child=lambda: armed and os.read(go_on, 1),
    )
    fill = isolate.sandboxed(lambda value: np.full(100_000, value))
    fill(0)
    go_on, tell = os.pipe()
    armed.append(True)
    if (child := os.fork()) == 0:
        os._exit(set(arrived[0]) != {3})
    os.write(tell, b".")
    print(os.waitpid(child, 0)[1])
    """
    assert run(tmp_path, code) == ("0\n", "")


def test_the_limit_on_locked_memory_is_named(tmp_path):
    code = """
    large = isolate.sandboxed(np.ones)
    large(1)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (4 << 20, 4 << 20))
    header, rights = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, rights) == 0
    rights[0] &= ~(1 << 14)  # CAP_IPC_LOCK, which lifts the limit
    require(libc.capset(header, rights) or libc.mlockall(FUTURE))
    try:
        large(1 << 20)
    except isolate.SandboxError as error:
        print("ulimit -l" in str(error))
    libc.munlockall()
    print(large(1 << 20).all())
    """
    assert outcome(tmp_path, code) == ["True", "True"]
