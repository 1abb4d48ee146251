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
