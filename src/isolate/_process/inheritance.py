"""What a fork does about the descriptors that it inherits, so that no two processes talk through one in silence.

Sockets, pipes and files hide inside C objects, pools and generators, so this works from the descriptor table.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
from collections.abc import Collection

from isolate._diagnosis import procfs
from isolate._files import is_nameless_file
from isolate._native import lib
from isolate._process import connections, files

#: After so many first requests, and after an exception, every inherited connection is looked at.
THOROUGH_CHECKS = 64
#: The inodes that have been lent to this sandbox. It waits while a sandbox of its own works, so that has them too.
_lent: set[int] = set()


class Inheritance:
    """Made in the caller just before the fork, since the caller may move on right after it.

    The caller keeps the descriptor `witness` open, which proves later that /proc shows the caller.
    """

    #: Whether `before_call()` or `after_call()` has anything to do for either.
    has_files = has_connections = False

    def __init__(self, witness: int) -> None:
        self._caller = os.getpid()
        self._names = procfs.descriptor_names("self")
        self._witness = witness, self._names.get(witness)
        self._offsets: dict[int, int] = {}
        for descriptor, name in self._names.items():
            if name.startswith("/") and not is_nameless_file(name):
                with contextlib.suppress(OSError):
                    self._offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
        self._written_pipes: dict[int, str] = {}

    def take_over(self, own: Collection[int], lent: Collection[int], report: int) -> None:
        """In a sandbox, whose `own` descriptors are left alone. `report` is as for isolate_watch_connections."""
        lib.isolate_reset_connections()
        _lent.update(lent)
        names = self.find_pipes()
        streams = {names.get(descriptor) for descriptor in range(3)}
        offsets, modes, callers = {}, {}, set(self._names.values())
        for descriptor, name in names.items():
            with contextlib.suppress(OSError):
                kind, mode = stat.S_IFMT(os.fstat(descriptor).st_mode), _mode_of(descriptor)
                is_file = kind == stat.S_IFREG
                if descriptor in own or (name in streams and not (is_file and mode == os.O_RDONLY)):
                    continue
                if is_file and descriptor in self._offsets and name == self._names[descriptor]:
                    offsets[descriptor] = self._offsets[descriptor]
                elif kind in (stat.S_IFSOCK, stat.S_IFIFO) and (
                    # If not, a library's fork hook has opened it just now.
                    name in callers or name == procfs.descriptor_name(self._caller, descriptor)
                ):
                    modes[descriptor] = mode
        self.has_connections = connections.guard(modes, _lent, report)
        self.has_files = files.give_own_offsets(offsets, _lent)
        for descriptor in (descriptor for descriptor, name in names.items() if name == "anon_inode:[eventpoll]"):
            connections.give_own_epoll(descriptor)

    def reopen_read_only_files(self) -> None:
        """In a template, which would otherwise keep a lock that the caller has taken with flock and then closes."""
        for descriptor, offset in self._offsets.items():
            with contextlib.suppress(OSError):
                is_same = procfs.descriptor_name("self", descriptor) == self._names[descriptor]
                if is_same and stat.S_ISREG(os.fstat(descriptor).st_mode) and _mode_of(descriptor) == os.O_RDONLY:
                    files.reopen(descriptor, offset)

    def before_call(self) -> None:
        files.before_call()

    def after_call(self, is_thorough: bool) -> None:
        """Call it before the reply. It ends the process if the call has used what cannot be shared."""
        files.after_call()
        if self.has_connections:
            lib.isolate_check_connections(is_thorough)

    def find_pipes(self) -> dict[int, str]:
        """In a fork, for `follow_the_caller`. Returns the names of all descriptors."""
        names = procfs.descriptor_names("self")
        pipes = [(descriptor, name) for descriptor, name in names.items() if name.startswith("pipe:")]
        self._written_pipes = {one: name for one, name in pipes if one > 2 and _mode_of(one) == os.O_WRONLY}
        return names

    def follow_the_caller(self) -> None:
        """A reader sees the end of a pipe only when every writer has closed it, and a fork is one more writer.

        So Popen.communicate() would wait for as long as the sandbox lives. The work here may use such a pipe too, so
        the fork lets go of one only once the caller has.
        """
        pipes = self._written_pipes
        # A caller that is a sandbox itself may have had a substitute there.
        now = {descriptor: procfs.descriptor_name(self._caller, descriptor) for descriptor in pipes}
        closed = [one for one, name in now.items() if name not in (pipes[one], self._names.get(one))]
        if closed and procfs.descriptor_name(self._caller, self._witness[0]) != self._witness[1]:
            pipes.clear()
            return
        for descriptor in closed:
            connections.let_go(descriptor, pipes.pop(descriptor))


def _mode_of(descriptor: int) -> int:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
