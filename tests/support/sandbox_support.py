"""What the tests of a sandbox's process and transport share."""

import contextlib
import os
import select
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import isolate

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
#: Only a test that has failed waits this long.
PATIENCE = 120
PRELUDE = "import os, signal, sys, threading, time\nimport numpy as np\nimport faults, isolate\n"
#: Elements of float64 that go through the socket, and through shared memory.
SMALL, LARGE = 100, 100_000

both_starts = pytest.mark.parametrize("start", ["fork", "fresh"])


def variables(folder):
    path = os.pathsep.join([str(SUPPORT), str(Path(isolate.__file__).parent.parent)])
    return {**os.environ, "PYTHONPATH": path, "XDG_CACHE_HOME": str(folder / "cache")}


@contextlib.contextmanager
def program(folder, code, *words, before=(), **options):
    """A running script, in a session of its own. Whatever is left of it at the end is killed."""
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(code))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": variables(folder), **options}
    command = [*before, sys.executable, "train.py", *map(str, words)]
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            for member in members(process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


def run(folder, code, *words, **options):
    """Runs a script, which must succeed and leave no process behind. Returns its output and its errors."""
    with program(folder, code, *words, **options) as process:
        output, errors = (text.decode() for text in process.communicate(timeout=PATIENCE))
        assert process.returncode == 0, output + errors
        wait_until(lambda: not members(process))
    return output, errors


def members(leader):
    """The living processes of the session that `program` began."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.NoSuchProcess):
            if os.getsid(process.pid) == leader.pid and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def next_line(process):
    line = b""
    while not line.endswith(b"\n"):
        assert select.select([process.stdout], [], [], PATIENCE)[0], "the script is silent"
        byte = os.read(process.stdout.fileno(), 1)
        assert byte, process.stderr.read().decode()
        line += byte
    return line.decode().strip()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def mappings(pid="self"):
    """(start, end, permissions, inode, name) of each."""
    rows = (line.split(maxsplit=5) for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
    return [(*(int(end, 16) for end in row[0].split("-")), row[1], int(row[4]), "".join(row[5:])) for row in rows]


def blocks():
    """The inodes of the shared blocks that this process has mapped."""
    return {inode for *_, inode, name in mappings() if "isolate-block" in name}


def block_of(array):
    """The inode of the shared block that holds an array or a tensor, or None."""
    address = array.data_ptr() if hasattr(array, "data_ptr") else array.ctypes.data
    found = [inode for start, end, _, inode, name in mappings() if start <= address < end and "isolate-block" in name]
    return found[0] if found else None
