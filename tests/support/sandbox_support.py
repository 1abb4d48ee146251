"""What the tests of a sandbox's process and transport share."""

import os
import select
import textwrap
from pathlib import Path

from processes import PATIENCE, members, wait_until
from scripts import start_python

PRELUDE = "import os, signal, sys, threading, time\nimport numpy as np\nimport faults, isolate\n"
#: Elements of float64 that go through the socket, and through shared memory.
SMALL, LARGE = 100, 100_000
#: It defines `refuse`, which fails system calls as a container's seccomp profile does.
SECCOMP = """
    import ctypes, errno, platform, struct

    def refuse(*names):
        column = ["x86_64", "aarch64"].index(platform.machine())
        numbers = {"memfd_create": (319, 279), "pidfd_open": (434, 434), "ptrace": (101, 117)}
        numbers |= {"process_vm_readv": (310, 270), "mremap": (25, 216), "madvise": (28, 233)}
        steps = [(0x20, 0, 0, 0)]  # Load the call's number.
        for name in names:
            steps += [(0x15, 0, 1, numbers[name][column]), (0x06, 0, 0, 0x50000 | errno.EPERM)]
        steps.append((0x06, 0, 0, 0x7FFF0000))  # Allow the rest.
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        prctl = ctypes.CDLL(None).prctl
        assert prctl(38, 1, 0, 0, 0) == 0  # PR_SET_NO_NEW_PRIVS
        assert prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0  # PR_SET_SECCOMP
"""


def program(folder, code, *words, **options):
    """A running script that begins with PRELUDE."""
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(code))
    return start_python(folder, "train.py", *words, **options)


def run(folder, code, *words, **options):
    """Runs a script, which must succeed and leave no process behind. Returns its output and its errors."""
    with program(folder, code, *words, **options) as process:
        output, errors = (text.decode() for text in process.communicate(timeout=PATIENCE))
        assert process.returncode == 0, output + errors
        wait_until(lambda: not members(process))
    return output, errors


def next_line(process):
    line = b""
    while not line.endswith(b"\n"):
        assert select.select([process.stdout], [], [], PATIENCE)[0], "the script is silent"
        byte = os.read(process.stdout.fileno(), 1)
        assert byte, process.stderr.read().decode()
        line += byte
    return line.decode().strip()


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
