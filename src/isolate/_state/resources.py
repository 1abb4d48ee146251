"""What the kernel shows of the files, ports, threads and children that a constructor leaves behind."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pathlib
import re
import stat
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from isolate._diagnosis import procfs
from isolate._process.existing_files import CLOCK_REALTIME_COARSE, identity

_CHECKED_FOR_REUSE = 64
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)


def _open_numbers() -> set[int]:
    """It runs twice for each of a thousand datasets that may each hold a file, so it looks at no descriptor."""
    with contextlib.suppress(OSError):
        folder = os.open("/proc/self/fd", os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.close(copy := os.dup(folder))  # listdir's own copy will have this number.
            return set(map(int, os.listdir(folder))) - {folder, copy}
        finally:
            os.close(folder)
    return set()


def _statuses(numbers: Iterable[int]) -> dict[int, os.stat_result]:
    found = {}
    for descriptor in numbers:
        with contextlib.suppress(OSError):
            found[descriptor] = os.fstat(descriptor)
    return found


def descriptor_of(thing: Any) -> int | None:
    """For Python's own file objects only, since another's fileno() may do anything."""
    if issubclass(type(thing), _FILES):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            return int(thing.fileno())
    return None


class Resources:
    """Make it before a constructor runs, and call `finish()` after."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._before = _open_numbers()
        # A collection may close a file meanwhile, whose number is then used again.
        self._lowest = _statuses(sorted(self._before)[:_CHECKED_FOR_REUSE])
        self._threads = threading.active_count()
        self._start = 0
        with contextlib.suppress(OSError, AttributeError):
            self._start = time.clock_gettime_ns(CLOCK_REALTIME_COARSE)
        self.opened: dict[int, os.stat_result] = {}
        self.has_threads = False

    def finish(self) -> None:
        earlier, self._lowest = {number: identity(status) for number, status in self._lowest.items()}, {}
        now, self._before = _statuses((_open_numbers() - self._before) | earlier.keys()), set()
        self.opened = {number: status for number, status in now.items() if identity(status) != earlier.get(number)}
        self.has_threads = threading.active_count() > self._threads

    def written_since(self) -> list[str]:
        """The files that the constructor made, and that have been written to since."""
        found = []
        for descriptor, path in self._paths.items():
            with contextlib.suppress(OSError):
                then, now = self.opened[descriptor], os.fstat(descriptor)
                has_changed = (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
                if has_changed and stat.S_ISREG(now.st_mode) and self._is_new(then):
                    found.append(path)
        return found

    def meanings(self, value: Any) -> set[Any]:
        """What a value could stand for. One process's answer proves nothing, since a count may equal a descriptor."""
        if (descriptor := descriptor_of(value)) is not None:
            return self._file_meanings(descriptor)
        if type(value) is int and 0 <= value < 1 << 32:
            return self._file_meanings(value) | self._port_meanings(value) | self._process_meanings(value)
        if issubclass(type(value), str | bytes | pathlib.PurePath) and len(text := os.fspath(value)) < 4096:
            return set(self._text_meanings(os.fsdecode(text)))
        return set()

    def _is_new(self, status: os.stat_result) -> bool:
        is_named = stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR) and status.st_nlink
        return not is_named or status.st_ctime_ns >= self._start

    def _file_meanings(self, descriptor: int) -> set[Any]:
        if (status := self.opened.get(descriptor)) is None:
            return set()
        return {("file", identity(status)), ("new" if self._is_new(status) else "old", stat.S_IFMT(status.st_mode))}

    def _port_meanings(self, number: int) -> set[Any]:
        return {(end,) for end, port in self._ports if port == number}

    def _process_meanings(self, number: int) -> set[Any]:
        if os.path.exists(f"/proc/{self._pid}/task/{number}") or number == self._pid:
            return {("process or thread",)}
        process = procfs.process(number)
        return {("child",)} if process and process.parent == self._pid else set()

    def _text_meanings(self, text: str) -> Iterator[Any]:
        for port in re.findall(r":(\d{1,5})\b", text):
            yield from self._port_meanings(int(port))
        if self._paths and text and "\0" not in text:
            path = os.path.realpath(text)
            for descriptor, opened in self._paths.items():
                if opened == path:
                    yield from self._file_meanings(descriptor)
                elif opened.startswith(path + os.sep) and self._is_new(self.opened[descriptor]):
                    yield ("folder of a new file",)

    @functools.cached_property
    def _paths(self) -> dict[int, str]:
        found = {}
        for descriptor, status in self.opened.items():
            with contextlib.suppress(OSError):
                if identity(os.fstat(descriptor)) == identity(status):
                    found[descriptor] = os.readlink(f"/proc/self/fd/{descriptor}").removesuffix(" (deleted)")
        return found

    @functools.cached_property
    def _ports(self) -> set[tuple[str, int]]:
        """Read from /proc, since a socket object around a descriptor could change whether that blocks."""
        sockets = {str(status.st_ino) for status in self.opened.values() if stat.S_ISSOCK(status.st_mode)}
        found = set()
        for row in procfs.socket_rows("self", "tcp", "tcp6", "udp", "udp6") if sockets else ():
            if row[9] in sockets:
                found |= {("own port", int(row[1][-4:], 16)), ("peer's port", int(row[2][-4:], 16))}
        return {(end, port) for end, port in found if port}


def are_different_files(one: set[Any], other: set[Any]) -> bool:
    """Whether two values' meanings are two files that were there before their constructors ran."""
    return {meaning[0] for meaning in one & other} == {"old"}
