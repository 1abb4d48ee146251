"""The sockets and pipes that a fork has inherited. native/connections.c says how their use is found out."""

from __future__ import annotations

import contextlib
import errno
import logging
import multiprocessing
import os
import re
import select
import socket
import sys
from collections.abc import Container, Iterator
from typing import Any

from isolate._diagnosis import procfs
from isolate._native import checked, lib
from isolate._standard import resource

_REGISTRATION = re.compile(r"^tfd:\s*(\d+)\s+events:\s*(\w+)\s+data:\s*(\w+)", re.MULTILINE)
#: select() takes only the descriptors below this, so those numbers are left to the user's code.
_FD_SETSIZE = 1024
#: The second is a copy of the first, which `datasets` uses.
_PACKAGES = ("multiprocessing", "multiprocess")


def guard(modes: dict[int, int], lent: Container[int], report: int) -> bool:
    """`modes` has the access mode of each socket and pipe, and `lent` the inodes that this process may use.

    Returns whether any has been given a substitute.
    """
    inodes = {descriptor: os.fstat(descriptor).st_ino for descriptor in modes}
    exempt = _of_multiprocessing()
    shared = [one for one in modes if one not in exempt and inodes[one] not in lent and _has_peer(one)]
    read = {inodes[one] for one in shared if modes[one] != os.O_WRONLY}
    # What goes into a pipe can be a request only if its reader is elsewhere, and an answer has a way back.
    shared = [one for one in shared if modes[one] != os.O_WRONLY or (read and inodes[one] not in read)]
    try:
        with room_for(3 * len(shared) + 1) as lowest:
            for descriptor in shared:
                checked(lib.isolate_guard_connection(descriptor, modes[descriptor] != os.O_WRONLY, lowest))
        checked(lib.isolate_watch_connections(report))
    except OSError as error:
        lib.isolate_reset_connections()
        logging.getLogger("isolate").warning(
            "isolate: this sandbox cannot watch the %d sockets and pipes that it shares with its caller (%s), so "
            "samples that use one may take each other's data. Raise ulimit -n and -u, or open it in setup=.",
            len(shared),
            error.strerror,
        )
        return False
    for package in _PACKAGES:
        if module := sys.modules.get(f"{package}.connection"):
            module._ConnectionBase._check_closed = _check_closed
    return bool(shared)


def give_own_epoll(descriptor: int) -> None:
    """An event loop's epoll is shared too, and would go on waiting for the real descriptors."""
    registrations = _REGISTRATION.findall(procfs.read(f"/proc/self/fdinfo/{descriptor}"))
    # A library's fork hook may have started a thread, which is waiting in a new one already.
    if registrations and len(procfs.tasks(os.getpid())) == 1:
        with contextlib.suppress(OSError), select.epoll() as own:
            for number, events, data in registrations:
                lib.isolate_add_to_epoll(own.fileno(), int(number), int(events, 16), int(data, 16))
            os.dup2(own.fileno(), descriptor, os.get_inheritable(descriptor))


def let_go(descriptor: int, name: str) -> None:
    """Closes a pipe that the caller has closed, unless the number has come to mean something else."""
    lib.isolate_release_connection(descriptor)
    if procfs.descriptor_name("self", descriptor) == name:
        # The number stays taken, since an inherited object may yet close it. Writes fail, as in the caller.
        with contextlib.suppress(OSError), open(os.devnull, "rb", buffering=0) as nothing:
            os.dup2(nothing.fileno(), descriptor, inheritable=False)


@contextlib.contextmanager
def room_for(count: int) -> Iterator[int]:
    """Gives the lowest number for that many descriptors of isolate's own: if possible, one beyond the user's limit."""
    limits = soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft <= 2 * _FD_SETSIZE:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        yield _FD_SETSIZE if hard >= 2 * _FD_SETSIZE + count else 3
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@contextlib.contextmanager
def as_socket(descriptor: int) -> Iterator[socket.socket]:
    # Without SOCK_NONBLOCK, a default timeout would have Python make the descriptor non-blocking, in the caller too.
    connection = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        yield connection
    finally:
        connection.detach()


def describe(descriptor: int, inode: int) -> str:
    """In the caller: words for a socket, pipe or file that a fork has inherited from it."""
    name = procfs.descriptor_name("self", descriptor)
    with contextlib.suppress(OSError):
        if os.fstat(descriptor).st_ino == inode:
            if not name.startswith("socket:"):
                return f"the file {name}" if name.startswith("/") else f"a pipe (descriptor {descriptor})"
            peer = _peer_of(descriptor)
            if peer := f"{peer[0]} port {peer[1]}" if isinstance(peer, tuple) else peer:
                return f"the connection to {os.fsdecode(peer)}"
    return f"a connection (descriptor {descriptor})"


def _has_peer(descriptor: int) -> bool:
    """A socket that listens, or is not connected, carries no conversation."""
    try:
        _peer_of(descriptor)
    except OSError as error:
        return error.errno == errno.ENOTSOCK
    return True


def _peer_of(descriptor: int) -> Any:
    with as_socket(descriptor) as connection:
        return connection.getpeername()


def _of_multiprocessing() -> set[int | None]:
    """Those that it uses without a Connection."""
    parent = multiprocessing.parent_process()
    tracker = getattr(sys.modules.get("multiprocessing.resource_tracker"), "_resource_tracker", None)
    return {parent.sentinel if parent else None, getattr(tracker, "_fd", None)}


def _check_closed(connection: Any) -> None:
    """Every use of a multiprocessing Connection begins here. Its queues, and a pipe under its locks, are for sharing.

    A bare pipe that is read is a connection like any other. One that is polled must not seem to have data.
    """
    if connection._handle is None:
        raise OSError("handle is closed")
    method = sys._getframe(1)
    user = method.f_back.f_globals.get("__name__", "") if method.f_back else ""
    if method.f_code.co_name in ("poll", "fileno") or user.partition(".")[0] in _PACKAGES or _holds_lock():
        lib.isolate_release_connection(connection._handle)


def _holds_lock() -> bool:
    registries = (getattr(sys.modules.get(f"{package}.util"), "_afterfork_registry", {}) for package in _PACKAGES)
    locks = [getattr(thing, "_semlock", None) for registry in registries for thing in list(registry.values())]
    return any(lock and lock._is_mine() for lock in locks)
