"""The file of `remember=`: a line that names the format, and then one entry to a line.

NFS cannot append atomically, and flock() may fail there or hold on one machine only. Creating a file exclusively does
work. So writers take turns through a lock file, and each opens the file after it has the lock and closes it before it
lets go, which is when NFS brings a client up to date. A writer that is killed leaves the lock, which others remove once
it has stood still, and perhaps half a line, which readers skip and the next writer cuts off.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from isolate._supervise.bad_entry import Entry

FORMAT = "isolate-remember"
VERSION = 1
HEADER = json.dumps({"format": FORMAT, "version": VERSION}) + "\n"
#: Seconds after which a lock is taken for that of a killed writer. Writing takes milliseconds.
STALE_AFTER = 3.0
_LONGEST_WAIT = 60.0


class Contents(NamedTuple):
    entries: list[Entry]
    #: For each line that cannot be read, its number and the reason.
    damage: list[str]
    #: How many whole lines there are, and their bytes.
    lines: int = 0
    data: bytes = b""


#: By path. A file is parsed only from where it was last left.
_read: dict[str, Contents] = {}


def text_of(entries: Iterable[Entry]) -> str:
    return "".join(json.dumps(entry.to_json()) + "\n" for entry in entries)


def parse(data: bytes, name: str, earlier: Contents | None = None) -> Contents:
    """Raises ValueError if this is another kind of file, or of a later version."""
    if not (earlier and data.startswith(earlier.data)):
        earlier = Contents([], [])
    data = data[: _end_of_whole_lines(data)]
    entries, damage, number = list(earlier.entries), list(earlier.damage), earlier.lines
    has_header = bool(earlier.data.strip())
    for number, line in enumerate(data[len(earlier.data) :].splitlines(), earlier.lines + 1):
        if line.strip() and not has_header:
            has_header = _check_header(line, name)
        elif line.strip() and line.strip() != HEADER.strip().encode():  # Files may have been joined with cat.
            try:
                entries.append(Entry.from_json(json.loads(line)))
            except (ValueError, RecursionError) as error:
                reason = "it is not JSON" if hasattr(error, "pos") else str(error).removeprefix("it is damaged: ")
                damage.append(f"line {number}: {reason}")
    return Contents(entries, damage, number, data)


def read(path: str, only_new: bool = False) -> Contents:
    """A file that is missing is empty. Raises ValueError for one that is something else, and OSError.

    With `only_new`, what was read before is not read again, as long as its end is still in place.
    """
    earlier = _read.get(path)
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError(f"remember= needs the name of a file, and {path} is a folder, a pipe or a device")
        with open(path, "rb") as file:
            if (first := file.readline(4096)).strip() and not HEADER.encode().startswith(first):
                _check_header(first, path)  # before a large file of another kind is read
            known = earlier.data if earlier and only_new else first
            file.seek(max(0, len(known) - 4096))
            if file.read(min(len(known), 4096)) != known[-4096:]:
                known = b""
            file.seek(len(known))
            data = known + file.read()
    except (FileNotFoundError, NotADirectoryError):
        data = b""
    _read[path] = contents = earlier if earlier and earlier.data == data else parse(data, path, earlier)
    return contents


def append(path: str, entries: Iterable[Entry]) -> None:
    """Creates the file if it is missing. Raises as `read` does, and changes no file of another kind."""
    path, text = os.path.realpath(path), text_of(entries).encode()
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with _lock(path), open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.seek(0)
        first = next(filter(bytes.strip, iter(lambda: file.readline(4096), b"")), b"")
        if first != HEADER.encode() and HEADER.encode().startswith(first):
            file.truncate(0)
            text = HEADER.encode() + text
        else:
            _check_header(first, path)
            size = file.seek(-1, os.SEEK_END) + 1
            if file.read() != b"\n":
                start = file.seek(max(0, size - (1 << 20)))
                if (end := start + _end_of_whole_lines(file.read())) < size:
                    file.truncate(end)
                else:  # An editor has left the last line open.
                    text = b"\n" + text
        file.write(text)


def _end_of_whole_lines(data: bytes) -> int:
    """A last line without its line break is whole only if it is JSON."""
    start = data.rfind(b"\n") + 1
    start = max(start, data.rfind(b"\r", start) + 1)
    try:
        json.loads(data[start:])
    except (ValueError, RecursionError):
        return start
    return len(data)


def _check_header(line: bytes, name: str) -> bool:
    try:
        header = json.loads(line.partition(b"\r")[0].decode("utf-8-sig"))
    except (ValueError, RecursionError):
        header = None
    if not (isinstance(header, dict) and header.get("format") == FORMAT and type(header.get("version")) is int):
        raise ValueError(
            f"{name} is not a file that remember= has written, and is left as it is: its first line is not "
            f"{HEADER.strip()}. Give remember= a new name. The list from `scan`, reports and indices go to avoid=."
        )
    if header["version"] > VERSION:
        newer = f"has version {header['version']}, and this isolate reads up to {VERSION}"
        raise ValueError(f"{name} {newer}. Upgrade isolate-native.")
    return True


@contextlib.contextmanager
def _lock(path: str) -> Iterator[None]:
    folder, name = os.path.split(path)
    lock = os.path.join(folder, f".{name[:200]}.isolate-lock")
    holder, since, deadline = None, 0.0, time.monotonic() + _LONGEST_WAIT
    while True:
        with contextlib.suppress(FileExistsError):
            os.close(os.open(lock, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644))
            break
        if time.monotonic() > deadline:
            raise TimeoutError(f"its lock {lock} has not become free")
        with contextlib.suppress(FileNotFoundError):
            with open(lock, "rb") as file:  # stat() alone may answer from a cache.
                status = os.fstat(file.fileno())
            # Machines' clocks differ, so the lock's age is measured here.
            if (status.st_ino, status.st_ctime_ns) != holder:
                holder, since = (status.st_ino, status.st_ctime_ns), time.monotonic()
            elif time.monotonic() - since > STALE_AFTER:
                os.unlink(lock)
        time.sleep(0.002 + os.urandom(1)[0] / 25000)  # Waiters fall out of step, and use no generator of the user's.
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(lock)
