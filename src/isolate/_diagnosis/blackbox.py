"""A small shared file that outlives its sandbox. native/crash.h has the layout, and crash.c writes most of it.

A stray write in the sandbox can damage any of it, so reading checks every size and never raises.
"""

from __future__ import annotations

import contextlib
import faulthandler
import json
import mmap
import os
import struct
import zlib
from typing import Any, NamedTuple

from isolate._diagnosis import procfs
from isolate._diagnosis.text import plain, safe_repr
from isolate._diagnosis.values import jsonable
from isolate._files import forbid_shrinking, nameless_file
from isolate._native import checked, lib

_SIZE: int = lib.ISOLATE_BOX_PYTHON
_RECORD = struct.Struct("6q7Qq")
_THREAD_HEAD = struct.Struct("4Q")
_THREAD_SIZE: int = _THREAD_HEAD.size + 8 * lib.ISOLATE_BOX_MAX_FRAMES
_NOTE_HEAD = struct.Struct("II")  # size and checksum
_NOTE_TEXT: int = lib.ISOLATE_BOX_NOTE + _NOTE_HEAD.size
_NOTE_ROOM: int = lib.ISOLATE_BOX_THREADS - _NOTE_TEXT
_MAX_PYTHON_TEXT = 2 << 20


class Record(NamedTuple):
    ending: int
    signal: int
    code: int
    sent_by_other: int
    sender: int
    exit_code: int
    address: int
    stack_pointer: int
    maps_size: int
    python_done: int
    python_size: int
    serving_thread: int
    unwinding_faulted: int
    printed_before_offer: int


class ThreadRecord(NamedTuple):
    id: int
    python_id: int
    addresses: tuple[int, ...]


class BlackBox:
    """The caller makes one for each sandbox. A fork inherits the object; a fresh interpreter passes its `fd`."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = nameless_file("blackbox") if fd is None else fd
        try:
            if fd is None:
                os.ftruncate(self.fd, _SIZE)
                with contextlib.suppress(OSError):  # only a memfd takes seals
                    forbid_shrinking(self.fd)
            os.set_inheritable(self.fd, False)
            self._memory = mmap.mmap(self.fd, _SIZE)
        except BaseException:
            if fd is None:
                os.close(self.fd)
            raise
        self._noted = False
        #: Eight integers that the sandbox and its caller share. _process/protocol.py names them.
        self.progress = memoryview(self._memory)[: lib.ISOLATE_BOX_RECORD].cast("q")
        self._offered = memoryview(self._memory)[lib.ISOLATE_BOX_OFFERED : lib.ISOLATE_BOX_NOTE].cast("q")
        self.oom_kills_at_start = procfs.oom_kills() if fd is None else None

    def arm(self) -> None:
        """Makes this process record its crash or exit here. Call it in the serving thread, after other signal handlers
        have been installed.
        """
        # A fatal error in the interpreter turns faulthandler off, which would put older handlers back over ours.
        # Turning it off now does the same to a library's handlers.
        lib.isolate_note_handlers()
        faulthandler.disable()
        # Registering exposes faulthandler's dumping function as a signal handler, where the helper picks it up.
        number = lib.isolate_stack_signal()
        faulthandler.unregister(number)
        faulthandler.register(number, self.fd, all_threads=True)
        checked(lib.isolate_arm(self.fd))

    def set_note(self, facts: dict[str, Any]) -> None:
        """Replaces the note. Facts that do not fit are shortened."""
        text = json.dumps(jsonable(facts)).encode()
        if len(text) > _NOTE_ROOM:
            text = _shortened(jsonable(facts))
        self._noted = True
        self._memory[lib.ISOLATE_BOX_NOTE : _NOTE_TEXT + len(text)] = (
            _NOTE_HEAD.pack(len(text), zlib.crc32(text)) + text
        )

    def clear_note(self) -> None:
        """Call it before each sample. It also forgets a fault whose handler has left by longjmp."""
        self._offered[0] = 0
        if self._noted:
            self._noted = False
            _NOTE_HEAD.pack_into(self._memory, lib.ISOLATE_BOX_NOTE, 0, 0)

    def close(self) -> None:
        if self.fd >= 0:
            lib.isolate_disarm(self.fd)
            # If a view of `progress` is still held, the mapping goes when the view does.
            with contextlib.suppress(BufferError):
                self._offered.release()
                self.progress.release()
                self._memory.close()
            descriptor, self.fd = self.fd, -1
            os.close(descriptor)

    def note(self) -> dict[str, Any]:
        size, checksum = _NOTE_HEAD.unpack_from(self._memory, lib.ISOLATE_BOX_NOTE)
        text = self._memory[_NOTE_TEXT : _NOTE_TEXT + min(size, _NOTE_ROOM)]
        if text and zlib.crc32(text) == checksum:
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(facts := json.loads(text), dict):
                    return facts
        return {}

    def record(self) -> Record:
        return Record._make(_RECORD.unpack_from(self._memory, lib.ISOLATE_BOX_RECORD))

    def has_recorded_ending(self) -> bool:
        return self.record().ending in (lib.ISOLATE_BOX_SIGNALLED, lib.ISOLATE_BOX_EXITED)

    def has_offered_fault(self) -> bool:
        """Whether the record is of a fault that went to a library's handler, which has not returned."""
        return bool(self._offered[0] == lib.ISOLATE_BOX_DONE)

    def dying_thread(self) -> ThreadRecord:
        return self._thread(0)

    def stopped_threads(self, asked: int) -> list[ThreadRecord]:
        """The threads that have written their stacks so far, out of the `asked` that were signalled."""
        slots = range(1, min(asked + 1, lib.ISOLATE_BOX_MAX_THREADS))
        return [self._thread(slot) for slot in slots if self._thread_head(slot)[0] == lib.ISOLATE_BOX_DONE]

    def maps_text(self) -> str:
        size = min(self.record().maps_size, _SIZE - lib.ISOLATE_BOX_MAPS)
        return os.fsdecode(self._memory[lib.ISOLATE_BOX_MAPS : lib.ISOLATE_BOX_MAPS + size])

    def python_text(self) -> str:
        size = min(self.record().python_size, _MAX_PYTHON_TEXT)
        return os.pread(self.fd, size, lib.ISOLATE_BOX_PYTHON).decode("ascii", "replace")

    def _thread_head(self, slot: int) -> tuple[int, ...]:
        return _THREAD_HEAD.unpack_from(self._memory, lib.ISOLATE_BOX_THREADS + slot * _THREAD_SIZE)

    def _thread(self, slot: int) -> ThreadRecord:
        _, thread, python_id, depth = self._thread_head(slot)
        start = lib.ISOLATE_BOX_THREADS + slot * _THREAD_SIZE + _THREAD_HEAD.size
        depth = depth if depth <= lib.ISOLATE_BOX_MAX_FRAMES else 0
        return ThreadRecord(thread, python_id, struct.unpack_from(f"{depth}Q", self._memory, start))


def _shortened(facts: dict[str, Any]) -> bytes:
    kept = {}
    for name, value in facts.items():
        if len(json.dumps(value)) > 500:
            value = plain(value if isinstance(value, str) else safe_repr(value), 300)
        kept[name] = value
        if len(json.dumps(kept)) > _NOTE_ROOM:
            del kept[name]
            break
    return json.dumps(kept).encode()
