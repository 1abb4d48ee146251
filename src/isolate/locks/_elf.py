"""The shared objects in this process, read from the 64-bit ELF structures that the loader has mapped."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
import sys
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from isolate._native import module_locks

WORD = 8
_SEGMENT = struct.Struct("=II8xQ16xQ8x")  # type, flags, address, size
_SYMBOL = struct.Struct("=IBBHQQ")  # name, type, other, section, value, size
_RELOCATION = struct.Struct("=QII8x")  # address, type, symbol
_UNWIND_INDEX = struct.Struct("=I4xI")  # version and encodings, count
_USUAL_ENCODINGS = 0x3B031B01
_UNWIND_ENTRY = struct.Struct("=i4x")  # a function's distance from the index
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_EH_FRAME, _PT_GNU_RELRO = 1, 2, 0x6474E550, 0x6474E552
_PF_X, _PF_W = 1, 2
_DT_NEEDED, _DT_PLTRELSZ, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ = 1, 2, 4, 5, 6, 7, 8
_DT_JMPREL, _DT_GNU_HASH = 23, 0x6FFFFEF5
STT_FUNC, STT_GNU_IFUNC = 2, 10
#: The types of relocation for a call, and for an address that code takes, on x86-64 and on Arm.
JUMP_SLOT, GLOB_DAT = (7, 1026), (6, 1025)

_loader = ctypes.CDLL(None)
_loader.dlopen.argtypes = ctypes.c_char_p, ctypes.c_int
_loader.dlsym.argtypes = ctypes.c_size_t, ctypes.c_char_p
_loader.dlclose.argtypes = (ctypes.c_size_t,)
_loader.dlopen.restype = _loader.dlsym.restype = ctypes.c_size_t


class Symbol(NamedTuple):
    name: str
    kind: int
    #: Set for a function that has a calling convention of its own, as those for Arm's vectors have.
    is_unusual: bool
    is_defined: bool
    address: int
    size: int
    #: Where the table describes it.
    entry: int


def word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def words_in(span: range) -> list[int]:
    return list((ctypes.c_size_t * (len(span) // WORD)).from_address(span.start)[:])


def _unpack(layout: struct.Struct, address: int, size: int) -> Iterator[tuple[int, ...]]:
    return layout.iter_unpack(ctypes.string_at(address, size))


class SharedObject:
    def __init__(self, name: bytes, handle: int, base: int, segments: Iterable[tuple[int, ...]]) -> None:
        self._name, self.handle, self.base = name, handle, base
        self._segments = [(kind, flags, range(base + at, base + at + size)) for kind, flags, at, size in segments]
        self.path = os.path.realpath(os.fsdecode(name) or sys.executable)
        self.file_name = os.path.basename(self.path)
        loaded = self._spans(_PT_LOAD)
        self.span = range(loaded[0].start, loaded[-1].stop)
        self.code, self.data = self._spans(_PT_LOAD, _PF_X), self._spans(_PT_LOAD, _PF_W)
        #: Constants that hold addresses, such as C++'s virtual tables. Without such a segment they are among the data.
        self.constants = self._spans(_PT_GNU_RELRO) or self.data

    def _spans(self, wanted: int, flag: int = 0) -> list[range]:
        spans = (span for kind, flags, span in self._segments if kind == wanted and flags & flag == flag)
        return [range(span.start - span.start % WORD, span.stop) for span in spans]

    def has_code_at(self, address: int) -> bool:
        return any(address in span for span in self.code)

    @functools.cached_property
    def function_starts(self) -> list[range]:
        """Some linkers put the file's header and its strings in the code's segment, as GNU's does on Arm.

        The sorted index for unwinding then gives the first function and the last. Without one, none is known.
        """
        if not self.has_code_at(self.span.start):
            return self.code
        for kind, _, index in self._segments:
            if kind == _PT_GNU_EH_FRAME and len(index) > _UNWIND_INDEX.size:
                [(encodings, count)] = _unpack(_UNWIND_INDEX, index.start, _UNWIND_INDEX.size)
                if encodings == _USUAL_ENCODINGS and count:
                    starts = list(_unpack(_UNWIND_ENTRY, index.start + _UNWIND_INDEX.size, count * _UNWIND_ENTRY.size))
                    return [range(index.start + starts[0][0], index.start + starts[-1][0] + 1)]
        return []

    def may_have_function_at(self, address: int) -> bool:
        return any(address in span for span in self.function_starts)

    def keep_loaded(self) -> None:
        open_if_loaded(self._name)

    def look_up(self, name: str) -> int:
        """In this object and those that it depends on. 0 if none defines the name."""
        return int(_loader.dlsym(self.handle, os.fsencode(name)))

    @functools.cached_property
    def _dynamic(self) -> list[tuple[int, int]]:
        words = [word for span in self._spans(_PT_DYNAMIC) for word in words_in(span)]
        return list(zip(words[::2], words[1::2], strict=True))

    @functools.cached_property
    def _tags(self) -> dict[int, int]:
        return dict(self._dynamic)

    def _table(self, tag: int) -> int:
        """The loader turns these offsets into addresses, unless their section is read-only."""
        return self._tags[tag] + (0 if self._tags[tag] in self.span else self.base)

    def _text(self, offset: int) -> str:
        return os.fsdecode(ctypes.string_at(self._table(_DT_STRTAB) + offset))

    @property
    def needed(self) -> list[str]:
        return [self._text(value) for tag, value in self._dynamic if tag == _DT_NEEDED]

    def _symbol_count(self) -> int:
        """Only the hash table tells. In GNU's, the last chain ends at the last symbol, with an odd number."""
        if _DT_GNU_HASH not in self._tags:
            return ctypes.c_uint32.from_address(self._table(_DT_HASH) + 4).value
        table = self._table(_DT_GNU_HASH)
        bucket_count, first, filter_words = (ctypes.c_uint32 * 3).from_address(table)
        buckets = table + 16 + WORD * filter_words
        last = max((ctypes.c_uint32 * bucket_count).from_address(buckets))
        while last and not ctypes.c_uint32.from_address(buckets + 4 * (bucket_count + last - first)).value & 1:
            last += 1
        return int(max(last + 1, first))

    @functools.cached_property
    def symbols(self) -> list[Symbol]:
        table = self._table(_DT_SYMTAB)
        rows = _unpack(_SYMBOL, table, self._symbol_count() * _SYMBOL.size)
        return [
            Symbol(self._text(name), kind & 15, other > 3, bool(section), (self.base + value) % 2**64, size, entry)
            for entry, (name, kind, other, section, value, size) in zip(
                range(table, 2**64, _SYMBOL.size), rows, strict=False
            )
        ]

    def relocations(self, kinds: Container[int] | None = None) -> Iterator[tuple[int, Symbol]]:
        """Each word that the loader fills with a symbol's address."""
        for table, size in ((_DT_RELA, _DT_RELASZ), (_DT_JMPREL, _DT_PLTRELSZ)):
            if self._tags.get(size):
                for offset, kind, index in _unpack(_RELOCATION, self._table(table), self._tags[size]):
                    if index and (kinds is None or kind in kinds):
                        yield self.base + offset, self.symbols[index]


def open_if_loaded(name: bytes) -> int:
    """The loader's handle, or 0. The empty name is the program's."""
    return int(_loader.dlopen(name or None, os.RTLD_LAZY | os.RTLD_NOLOAD))


class Process(contextlib.ExitStack):
    """Every shared object that is loaded. None can be unloaded until this is closed."""

    def __init__(self) -> None:
        super().__init__()
        self.objects: list[SharedObject] = []
        for line in module_locks.loaded_objects().split(b"\0")[:-1]:
            *numbers, name = line.split(b" ", 3)
            base, headers, count = map(int, numbers)
            # The base differs if it has been unloaded, and loaded again, since it was listed.
            if (handle := self._open(name)) and word_at(handle) == base:
                self.objects.append(SharedObject(name, handle, base, _unpack(_SEGMENT, headers, count * _SEGMENT.size)))
        self.program = self.objects[0]

    def _open(self, name: bytes) -> int:
        if handle := open_if_loaded(name):
            self.callback(_loader.dlclose, handle)
        return handle

    def at(self, address: int) -> SharedObject | None:
        return next((one for one in self.objects if address in one.span), None)

    def with_handle(self, handle: int) -> SharedObject | None:
        return next((one for one in self.objects if one.handle == handle), None)

    def named(self, name: str) -> SharedObject | None:
        """By a path, or by a name such as libz.so.1."""
        return self.with_handle(self._open(os.fsencode(name)))

    def dependencies(self, objects: Iterable[SharedObject]) -> list[SharedObject]:
        """Direct and indirect, and without `objects` themselves."""
        found = list(objects)
        count = len(found)
        for one in found:
            found += [needed for needed in map(self.named, one.needed) if needed and needed not in found]
        return found[count:]
