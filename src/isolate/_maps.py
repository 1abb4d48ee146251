"""What is mapped into a process, as /proc tells it."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

_SHARED_OBJECT = re.compile(r"\.so(\.\w+)*$")


class Mapping(NamedTuple):
    start: int
    end: int
    permissions: str
    offset: int
    path: str  # empty for anonymous memory; "[stack]" and the like for the kernel's own


def parse_maps(text: str) -> list[Mapping]:
    """Reads the text of /proc/PID/maps. A line that makes no sense, as when the text is cut off, is skipped."""
    found = []
    for line in text.split("\n"):
        try:
            span, permissions, offset, _device, _inode, *path = line.split(None, 5)
            start, end = span.split("-")
            found.append(Mapping(int(start, 16), int(end, 16), permissions, int(offset, 16), "".join(path)))
        except ValueError:
            continue
    return found


def mappings(pid: int | str = "self") -> list[Mapping]:
    """The mappings of a process, in order of address; none where /proc does not tell."""
    return parse_maps(os.fsdecode(_read_maps(pid)))


def loaded_libraries(fragment: str = "") -> list[str]:
    """The distinct paths of this process's shared objects whose file name contains `fragment`.

    A library that was deleted or replaced on disk keeps its old path, by which the loader still knows it.
    """
    # This runs before every fork, so it jumps from match to match instead of visiting each line.
    maps = _read_maps("self")
    wanted = os.fsencode(fragment) or b".so"
    files: dict[bytes, None] = {}
    match = maps.find(wanted)
    while match >= 0 and (line_end := maps.find(b"\n", match)) >= 0:
        path_start = maps.find(b"/", maps.rfind(b"\n", 0, match) + 1, line_end)
        if path_start >= 0:
            files[maps[path_start:line_end].removesuffix(b" (deleted)")] = None
        match = maps.find(wanted, line_end + 1)
    paths = map(os.fsdecode, files)
    return [path for path in paths if fragment in os.path.basename(path) and _SHARED_OBJECT.search(path)]


def _read_maps(pid: int | str) -> bytes:
    try:
        with open(f"/proc/{pid}/maps", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
