"""Gives each function of a library a stub, and points its callers at the stubs. native/module_lock has the other half.

The library itself keeps the real addresses, so what it does inside is as before. Its virtual tables get the stubs, and
so does its table of symbols, for the code that is loaded later and the functions that are looked up later.
"""

from __future__ import annotations

import bisect
import mmap
import os
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import isolate
from isolate._maps import Mapping, mappings
from isolate._native import module_locks
from isolate.locks._elf import (
    GLOB_DAT,
    JUMP_SLOT,
    STT_FUNC,
    STT_GNU_IFUNC,
    WORD,
    Process,
    SharedObject,
    Symbol,
    word_at,
    words_in,
)
from isolate.locks._references import stored_addresses

_EXPORTED_FUNCTION, _VIRTUAL_FUNCTION, _LONGJMP = range(3)
_JUMPS = ("longjmp", "_longjmp", "siglongjmp", "__longjmp_chk")
#: What a library exports of the C and C++ runtimes that were linked into it.
_OF_A_RUNTIME = re.compile(
    r"_Z(N?K?S[tasiod]|N?K?(9__gnu_cxx|10__cxxabiv1)|n[wa]|d[la])|__(cxa|gxx)_|_Unwind_"
    r"|(_init|_fini|malloc|calloc|realloc|free)$"
)
_KEEPS_REAL_ADDRESSES = re.compile(r"(ld|lib(c|[alt]san|ubsan))[-.]")
_PROTECTIONS = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}


class Function(NamedTuple):
    names: list[str]
    stub: int


class Memory:
    def __init__(self) -> None:
        self._mappings = mappings()
        self._starts = [mapping.start for mapping in self._mappings]
        if not self._mappings:
            raise OSError("/proc/self/maps cannot be read")

    def _mapping_at(self, address: int) -> Mapping | None:
        mapping = self._mappings[bisect.bisect(self._starts, address) - 1]
        return mapping if mapping.start <= address < mapping.end else None

    def is_readable(self, address: int) -> bool:
        mapping = self._mapping_at(address)
        return mapping is not None and "r" in mapping.permissions and address % WORD == 0

    def data_of(self, shared: SharedObject) -> Iterator[range]:
        """A program may have put guard pages among its variables."""
        for span in shared.data:
            first, last = bisect.bisect(self._starts, span.start) - 1, bisect.bisect_left(self._starts, span.stop)
            for mapping in self._mappings[max(first, 0) : last]:
                if "r" in mapping.permissions:
                    yield range(max(span.start, mapping.start), min(span.stop, mapping.end))

    def replace(self, address: int, old: int, new: int) -> None:
        """Does nothing if another thread has changed the word meanwhile."""
        mapping = self._mapping_at(address)
        protection = sum(_PROTECTIONS.get(letter, 0) for letter in (mapping.permissions if mapping else "rw"))
        module_locks.replace_word(address, old, new, protection)


class Library:
    """One whose functions have stubs. Nothing leads to those until `publish`."""

    def __init__(self, shared: SharedObject) -> None:
        shared.keep_loaded()
        self.path, self.file_name, self.span = shared.path, shared.file_name, shared.span
        self.functions: list[Function] = []
        self._changes: list[tuple[int, int, int]] = []
        self._exported: dict[int, Function] = {}
        self._has_virtual_functions = False
        self._base = shared.base
        tables = [span for span in shared.data if span.start <= shared.constants[0].start < span.stop]
        code, data = (max(spans, key=len, default=range(0)) for spans in (shared.function_starts, tables))
        self._layout = [(span.start, len(span)) for span in (shared.span, code, data)]

    def _new_function(self, target: int, kind: int, names: list[str]) -> Function:
        name = os.fsencode(names[0] if names else "a virtual function")
        self.functions.append(Function(names, module_locks.new_stub(target, kind, name, *self._layout)))
        return self.functions[-1]

    def add_exports(self, shared: SharedObject) -> None:
        for symbol in shared.symbols:
            if symbol.is_defined and not symbol.is_unusual and not _OF_A_RUNTIME.match(symbol.name):
                self._add_export(shared, symbol, _EXPORTED_FUNCTION)

    def add_jumps(self, shared: SharedObject) -> None:
        for symbol in shared.symbols:
            if symbol.is_defined and symbol.name in _JUMPS:
                self._add_export(shared, symbol, _LONGJMP)

    def _add_export(self, shared: SharedObject, symbol: Symbol, kind: int) -> None:
        # The symbol of an indirect function leads to code that chooses the function for this processor.
        target = shared.look_up(symbol.name) if symbol.kind == STT_GNU_IFUNC else symbol.address
        if symbol.kind not in (STT_FUNC, STT_GNU_IFUNC) or not shared.has_code_at(target):
            return
        if target in self._exported:
            self._exported[target].names.append(symbol.name)
        else:
            self._exported[target] = self._new_function(target, kind, [symbol.name])
        if symbol.kind == STT_GNU_IFUNC:
            head = word_at(symbol.entry)
            self._changes.append((symbol.entry, head, head ^ (STT_GNU_IFUNC ^ STT_FUNC) << 32))
        offset = (self._exported[target].stub - self._base) % 2**64
        self._changes.append((symbol.entry + WORD, symbol.address - self._base, offset))

    def add_virtual_functions(self, shared: SharedObject) -> None:
        """C++ calls these through the library's own tables, and not by name."""
        if self._has_virtual_functions:
            return
        self._has_virtual_functions = True
        stubs: dict[int, int] = {}
        for slot in _virtual_slots(shared):
            if (target := word_at(slot)) not in stubs:
                names = self._exported[target].names if target in self._exported else []
                stubs[target] = self._new_function(target, _VIRTUAL_FUNCTION, names).stub
            self._changes.append((slot, target, stubs[target]))

    def publish(self, memory: Memory) -> None:
        for change in self._changes:
            memory.replace(*change)
        self._changes.clear()


def _virtual_slots(shared: SharedObject) -> list[int]:
    """A table is known by its symbol, or else by its start: an offset, and a pointer to the class's type_info."""
    relocations = dict(shared.relocations())
    type_infos = {slot for slot, symbol in relocations.items() if symbol.name.startswith("_ZTVN10__cxxabiv1")}
    slots = {
        slot
        for symbol in shared.symbols
        if symbol.is_defined and symbol.name.startswith("_ZTV")
        for slot in range(symbol.address, symbol.address + symbol.size, WORD)
    }
    for span in shared.constants if type_infos else ():
        is_in_table, previous = False, 1
        for slot, word in zip(span[::WORD], words_in(span), strict=False):
            if word in type_infos:
                is_in_table = -previous % 2**64 < 2**24
            elif is_in_table and (shared.may_have_function_at(word) or _is_imported_method(relocations.get(slot))):
                slots.add(slot)
            else:
                is_in_table = False
            previous = word
    return sorted(slot for slot in slots if shared.has_code_at(word_at(slot)))


def _is_imported_method(symbol: Symbol | None) -> bool:
    return symbol is not None and symbol.kind == STT_FUNC


def stub_jumps(process: Process) -> list[Library]:
    """A longjmp out of a library has to free its lock."""
    owners = filter(None, {process.at(process.program.look_up(name)) for name in _JUMPS})
    found = []
    for owner in owners:
        found.append(Library(owner))
        found[-1].add_jumps(owner)
    return found


def redirect_callers(process: Process, memory: Memory, group: Collection[Library], jumps: Collection[Library]) -> None:
    """Wherever another object's data, or a Python object, holds the address of one of the group's functions.

    That covers tables of imports, and variables that point to functions. The addresses are 64 bits long and random, so
    nothing else is taken for one.
    """

    def redirect(spans: Iterable[range], libraries: Collection[Library]) -> dict[int, int]:
        found = {}
        for address, target, stub in _pointers(spans, libraries):
            memory.replace(address, target, stub)
            found[address] = target
        return found

    inside = {library.span: library for library in group}
    taken = set(redirect(stored_addresses(memory.is_readable), group).values())
    for one in process.objects:
        if not _KEEPS_REAL_ADDRESSES.match(one.file_name) and not _is_ours(one):
            redirect(memory.data_of(one), jumps)
            if one.span not in inside and (found := redirect(memory.data_of(one), group)):
                taken.update(found[slot] for slot in found.keys() - dict(one.relocations(JUMP_SLOT)).keys())
    for one in process.objects:
        if one.span in inside:
            _share_addresses(one, inside[one.span], taken, memory)


def _pointers(spans: Iterable[range], libraries: Collection[Library]) -> Iterator[tuple[int, int, int]]:
    low, high = min(one.span.start for one in libraries), max(one.span.stop for one in libraries)
    for span in spans:
        for address, target, stub in module_locks.find_pointers(span.start, len(span), low, high):
            if any(target in library.span for library in libraries):
                yield address, target, stub


def _share_addresses(shared: SharedObject, library: Library, taken: set[int], memory: Memory) -> None:
    """If both a caller and the library take a function's address, the two may be compared, and must stay equal.

    It is not done for the other functions, since the library may have copies of their addresses on its heap.
    """
    calls = dict(shared.relocations(JUMP_SLOT))
    if not calls:  # It was built with -fno-plt, so its calls look like addresses.
        return
    both = taken.intersection(word_at(slot) for slot, _ in shared.relocations(GLOB_DAT))
    for address, target, stub in _pointers(memory.data_of(shared), [library]):
        if target in both and address not in calls:
            module_locks.use_one_address(stub)
            memory.replace(address, target, stub)


def holds_table_of(binding: SharedObject, library: SharedObject, memory: Memory) -> bool:
    """Whether it points to a struct of the library's that begins with functions. entering.c has the same rule."""
    pointers = {word for span in memory.data_of(binding) for word in words_in(span) if word in library.span}
    return any(
        sum(map(library.may_have_function_at, words_in(range(pointer, min(pointer + 4 * WORD, span.stop))))) > 1
        for pointer in pointers
        for span in library.data
        if pointer in span and pointer % WORD == 0
    )


def _is_ours(one: SharedObject) -> bool:
    return os.path.dirname(one.path) == os.path.realpath(isolate.__path__[0])
