"""A container's conditions, other users, and other programs' event loops. Each limit binds only the test's script."""

import asyncio
import os
import pty
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import faults
import pytest
from marks import needs_seccomp
from sandbox_support import SECCOMP, run
from scripts import run_python, variables

import isolate

#: It defines `work`, which prints "fine" if results, crashes, hangs and a stop from outside are all dealt with.
WORK = """
    faults.library(hold_gil=True)

    def load(index):
        if index == "crash":
            faults.library(hold_gil=True).segfault()
        if index == "hang":
            faults.library(hold_gil=True).deadlock()
        return np.full(1_000_000, index, float), os.getpid()

    def work(other_start="fresh"):
        sandboxed = isolate.sandboxed(load, timeout=2, start="fork")
        held = [sandboxed(1)]
        os.kill(held[0][1], signal.SIGSTOP)
        held.append(sandboxed(2))
        errors = []
        for index in ("crash", "hang"):
            try:
                sandboxed(index)
            except isolate.SandboxError as error:
                errors.append(error)
        held.append(isolate.sandboxed(load, start=other_start)(3))
        assert [(array.min(), array.max()) for array, _ in held] == [(1, 1), (2, 2), (3, 3)]
        assert [type(error) for error in errors] == [isolate.CrashError, isolate.HangError], errors
        assert errors[0].failure.signal == "SIGSEGV" and "segfault()" in str(errors[0]), errors[0]
        print("fine")
"""


def with_mounts(*commands):
    """The start of a command line that runs the rest in a mount namespace of its own."""
    unshare = ["unshare", "--mount", "--propagation=private", *["--map-root-user"] * (os.getuid() != 0)]
    before = [*unshare, "sh", "-ec", "; ".join([*commands, 'exec "$@"']), "sh"]
    if not shutil.which("unshare") or subprocess.run([*before, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    return before


@pytest.mark.skipif(os.getuid() != 0, reason="every other test is run by such a user")
@pytest.mark.parametrize("traceable", [True, False])
def test_a_user_other_than_root_with_no_home(traceable):
    # Python may be installed where only root can read. Then all is imported beforehand, and nothing starts fresh.
    probe = ["test", "-r", isolate.__file__, "-a", "-x", sys.executable]
    is_readable = not subprocess.run(probe, user=65534, group=65534, extra_groups=[]).returncode
    code = f"""
    if __name__ == "__main__":
        import contextlib, ctypes
        if not {is_readable}:
            with contextlib.suppress(isolate.CrashError):
                isolate.sandboxed(load, start="fork", report_dir="reports")("crash")
        os.setgid(65534)
        os.setuid(65534)
        ctypes.CDLL(None).prctl(4, {int(traceable)}, 0, 0, 0)  # PR_SET_DUMPABLE: without it, /proc hides much.
        work("fresh" if {is_readable} else "fork")
    """
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "tmp").mkdir()
        (folder / "tmp").chmod(0o1777)
        library = f"\n    faults.library_path = lambda: {shutil.copy(faults.library_path(), folder)!r}"
        env = variables(HOME="/nonexistent", XDG_CACHE_HOME="", TMPDIR=folder / "tmp")
        output, errors = run(folder, library + WORK + code, env=env)
    assert output == "fine\n" and (traceable or "only end through timeout=" in errors)


def test_a_tiny_dev_shm_and_a_read_only_home(tmp_path):
    pytest.importorskip("torch")
    code = """
    if __name__ == "__main__":
        work()
        import torch
        images = [torch.full((500_000,), value) for value in range(8)]
        print([batch.unique().tolist() for batch in isolate.DataLoader(images, 4, num_workers=2)])
        try:
            images[0].share_memory_()
        except RuntimeError:
            print("torch's own way has no room")
    """
    (tmp_path / "cache").mkdir()
    before = with_mounts("mount -t tmpfs -o size=64k tmpfs /dev/shm", f"mount -t tmpfs -o ro tmpfs '{tmp_path}/cache'")
    output, _ = run(tmp_path, WORK + code, before=before, env=variables(HOME=tmp_path / "cache"))
    assert output == "fine\n[[0, 1, 2, 3], [4, 5, 6, 7]]\ntorch's own way has no room\n"


@needs_seccomp
def test_memfd_pidfd_and_ptrace_are_refused(tmp_path):
    code = """
    if __name__ == "__main__":
        os.environ["TMPDIR"] = os.path.abspath("tmp")
        sys.modules["tempfile"].tempdir = None
        refuse("memfd_create", "pidfd_open", "ptrace", "process_vm_readv")
        work()
        held = isolate.sandboxed(load)(1)
        print(os.environ["TMPDIR"] + "/isolate-block" in open("/proc/self/maps").read())
    """
    (tmp_path / "tmp").mkdir()
    assert run(tmp_path, WORK + SECCOMP + code)[0] == "fine\nTrue\n"
    assert not list((tmp_path / "tmp").glob("isolate-block*"))


@needs_seccomp
def test_without_memfd_a_full_temporary_folder_is_an_error_and_no_sigbus(tmp_path):
    code = """
    refuse("memfd_create")
    call = isolate.sandboxed(lambda function, *args: function(*args))
    for arguments in [(np.ones, 5_000_000), (len, np.ones(5_000_000))]:
        try:
            call(*arguments)
        except isolate.SandboxError as error:
            print(type(error).__name__, "Set TMPDIR" in str(error))
    print(call(np.ones, 50_000).sum())
    """
    (tmp_path / "tmp").mkdir()
    before = with_mounts(f"mount -t tmpfs -o size=8m tmpfs '{tmp_path}/tmp'")
    output, _ = run(tmp_path, SECCOMP + code, before=before, env=variables(TMPDIR=tmp_path / "tmp"))
    assert output == "SandboxError True\n" * 2 + "50000.0\n"


def test_proc_is_hidden(tmp_path):
    code = """
    if __name__ == "__main__":
        work()
        try:
            isolate.sandboxed(load, max_memory="1GB")(1)
        except isolate.SandboxError as error:
            print("/proc" in str(error))
    """
    work = WORK.replace("timeout=2", "timeout=4")  # A stopped sandbox looks like a slow one until it is resumed.
    assert run(tmp_path, work + code, before=with_mounts("mount -t tmpfs tmpfs /proc"))[0] == "fine\nTrue\n"


def test_a_daemon_that_has_closed_its_standard_streams(tmp_path):
    code = """
    if __name__ == "__main__":
        sys.stdout = sys.stderr = open("log.txt", "w")
        os.closerange(0, 3)
        work()
        isolate.sandboxed(os.write)(1, b"native")
    """
    run(tmp_path, WORK + code)
    assert (tmp_path / "log.txt").read_text() == "fine\nnative"


def test_a_program_that_a_sample_starts_may_set_up_the_terminal(tmp_path):
    code = """
        import fcntl, termios
        os.dup2(int(sys.argv[1]), 0)
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        print(isolate.sandboxed(os.system, timeout=60)("stty -echo"))
    """
    ends = pty.openpty()
    try:
        assert run(tmp_path, code, ends[1], pass_fds=ends[1:])[0] == "0\n"
    finally:
        for end in ends:
            os.close(end)


def test_a_default_socket_timeout_and_high_descriptors(tmp_path):
    code = """
    if __name__ == "__main__":
        import resource, socket
        socket.setdefaulttimeout(0.001)
        resource.setrlimit(resource.RLIMIT_NOFILE, (2000, 2000))
        while os.dup(0) < 1100:  # select() ends at 1024.
            pass
        work()
    """
    assert run(tmp_path, WORK + code)[0] == "fine\n"


def test_under_asyncio():
    @isolate.sandboxed(start="fork")
    def load(index):
        if index == 3:
            faults.library().segfault()
        return asyncio.run(asyncio.sleep(0, index))  # The caller's running loop is not the sandbox's.

    async def main():
        calls = [asyncio.to_thread(load, index) for index in range(6)]
        child = await asyncio.create_subprocess_exec("sh", "-c", "exit 5")
        return load(9), await asyncio.gather(*calls, return_exceptions=True), await child.wait()

    direct, results, status = asyncio.run(main())
    assert isinstance(results.pop(3), isolate.CrashError)
    assert (direct, results, status) == (9, [0, 1, 2, 4, 5], 5)


def python(folder, *words):
    outer_coverage = [name for name in os.environ if name.startswith("COVERAGE")]
    return run_python(folder, *words, env=variables(**dict.fromkeys(outer_coverage)))


def test_under_pytest_a_crash_fails_one_test_and_shows_its_output_once(tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        "import faults, isolate\n"
        "load = isolate.sandboxed(lambda crash: print('reading', 57) or crash and faults.library().segfault())\n"
        "def test_first(): assert not load(False)\n"
        "def test_crash(): load(True)\n"
        "def test_last(capfd): load(False); assert capfd.readouterr().out == 'reading 57\\n'\n"
    )
    result = python(tmp_path, "-m", "pytest", "-q", "-p", "no:hypothesispytest", "-W", "error")
    assert "1 failed, 2 passed" in result.stdout and "CrashError" in result.stdout, result.stdout
    assert "Fatal Python error" not in result.stdout + result.stderr


def test_coverage_counts_the_lines_that_run_in_a_sandbox(tmp_path):
    pytest.importorskip("coverage", minversion="7.10")
    (tmp_path / ".coveragerc").write_text("[run]\npatch = _exit, subprocess\ninclude = train.py\n")
    (tmp_path / "train.py").write_text(
        "import isolate\n"
        "@isolate.sandboxed\n"
        "def forked():\n"
        "    return 1\n"
        "@isolate.sandboxed(start='fresh')\n"
        "def fresh():\n"
        "    return 2\n"
        "if __name__ == '__main__':\n"
        "    print(forked() + fresh())\n"
    )
    assert python(tmp_path, "-m", "coverage", "run", "train.py").stdout == "3\n"
    python(tmp_path, "-m", "coverage", "combine")
    assert python(tmp_path, "-m", "coverage", "report", "--format=total").stdout == "100\n"
