"""From an offset in a shared library's file to a function's name. The library is read, never loaded."""

from __future__ import annotations

import bisect
import contextlib
import os
import stat
import struct
import sys
from collections.abc import Collection

from isolate._diagnosis.demangle import demangle

_ELF_64 = b"\x7fELF\x02" + (b"\x01" if sys.byteorder == "little" else b"\x02")
_HEADER = struct.Struct("=32xQQ8xH2xH2x")  # where the segments and sections are, and how many
_SEGMENT = struct.Struct("=I4xQQ8xQ16x")  # type, offset, address, size
_SECTION = struct.Struct("=4xI16xQQI20x")  # type, offset, size, linked section
_SYMBOL = struct.Struct("=IB3xQQ")  # name, type, address, size
_LOADED, _ALL_SYMBOLS, _EXPORTED_SYMBOLS, _FUNCTION = 1, 2, 11, 2
_MAX_NAME = 4096
_MAX_CACHED = 50_000

_names: dict[tuple[str, int], str | None] = {}


def function_names(path: str, offsets: Collection[int]) -> dict[int, str | None]:
    """Each offset's function, or None where no symbol covers it: the nearest earlier symbol would mislead."""
    names = {offset: _names.get((path, offset), "") for offset in offsets}
    if missing := [offset for offset, name in names.items() if name == ""]:
        found: dict[int, str] = {}
        with contextlib.suppress(OSError, ValueError, IndexError, OverflowError, struct.error):
            found = _search(path, missing)
        readable = dict(zip(found, demangle(list(found.values())), strict=True))
        if len(_names) > _MAX_CACHED:
            _names.clear()
        for offset in missing:
            names[offset] = _names[path, offset] = readable.get(offset) or None
    return names


def _search(path: str, offsets: list[int]) -> dict[int, str]:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        return {}
    with open(path, "rb", buffering=0) as file:

        def read(start: int, size: int) -> bytes:
            return os.pread(file.fileno(), min(size, status.st_size), start)

        if read(0, len(_ELF_64)) != _ELF_64:
            return {}
        segments_at, sections_at, segment_count, section_count = _HEADER.unpack(read(0, _HEADER.size))
        offset_of = {
            offset - start + address: offset
            for kind, start, address, size in _SEGMENT.iter_unpack(read(segments_at, segment_count * _SEGMENT.size))
            for offset in offsets
            if kind == _LOADED and start <= offset < start + size
        }
        sections = list(_SECTION.iter_unpack(read(sections_at, section_count * _SECTION.size)))
        tables = {section[0]: section for section in sections}
        table = tables.get(_ALL_SYMBOLS) or tables.get(_EXPORTED_SYMBOLS)
        if not table or not offset_of:
            return {}

        # One pass for all addresses, and nothing kept: a large library has hundreds of thousands of symbols.
        wanted = sorted(offset_of)
        aliases: dict[int, list[str]] = {}
        for name, kind, address, size in _SYMBOL.iter_unpack(read(table[1], table[2])):
            position = bisect.bisect_left(wanted, address)
            while position < len(wanted) and wanted[position] < address + size and kind & 0xF == _FUNCTION:
                text = read(sections[table[3]][1] + name, _MAX_NAME).partition(b"\0")[0].decode(errors="replace")
                aliases.setdefault(offset_of[wanted[position]], []).append(text.partition("@")[0])
                position += 1
    # "free" rather than "cfree" or "__libc_free".
    return {offset: min(names, key=lambda name: (len(name), name)) for offset, names in aliases.items()}
