"""Keeps a forked sandbox from holding its caller's pipes open.

A reader sees the end of a pipe only when every writer has closed it, and a fork is one more writer. So
Popen.communicate() would wait for as long as the sandbox lives. The work here may use such a pipe too, so the sandbox
lets go of one only once the caller has.
"""

from __future__ import annotations

import contextlib
import fcntl
import os


class InheritedPipes:
    """Made in the caller, which keeps the descriptor `witness` open. That proves later that /proc shows the caller."""

    def __init__(self, witness: int) -> None:
        self._caller = os.getpid()
        self._witness = witness, _name_of(witness)
        self._pipes: dict[int, str] = {}

    def find(self) -> None:
        """In the fork."""
        self._pipes = {}
        with contextlib.suppress(OSError):
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                name = _name_of(descriptor)
                if name.startswith("pipe:") and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:
                    self._pipes[descriptor] = name

    def follow_the_caller(self) -> None:
        closed = [number for number, name in self._pipes.items() if _name_of(number, self._caller) != name]
        if closed and _name_of(self._witness[0], self._caller) != self._witness[1]:
            self._pipes.clear()
            return
        for descriptor in closed:
            if self._pipes.pop(descriptor) == _name_of(descriptor):
                # The number stays taken, since an inherited object may yet close it. Writes fail, as in the caller.
                with contextlib.suppress(OSError), open(os.devnull, "rb", buffering=0) as nothing:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _name_of(descriptor: int, pid: int | str = "self") -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    except OSError:
        return ""
