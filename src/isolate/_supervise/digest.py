"""A checksum of an item or a batch, which is the same in every process that makes the same values."""

from __future__ import annotations

import pickle
import zlib
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from isolate._transport.codec import Encoder, Side

#: The digest of a value that does not pickle. It matches nothing.
UNKNOWN = -1
#: Without pickle's memo, an object is written once for each reference to it, so that is given up at this size.
_MAX_BYTES_WITHOUT_MEMO = 1 << 22
#: A large buffer is first added up in rows of this many words, which is many times quicker than a CRC. It is a prime,
#: so that the equal parts of a batch do not line up.
_ROW_WORDS = 2039


class Digester:
    """Hashes a value's pickle. Equal values can differ in which parts are one object, so the memo is left out."""

    def __init__(self) -> None:
        self._sum = self._room = 0
        self._pickler = _Pickler(SimpleNamespace(write=self._write), 5, buffer_callback=self._add)

    def digest(self, value: Any) -> int:
        for room in (_MAX_BYTES_WITHOUT_MEMO, 1 << 62):
            self._sum, self._room, self._pickler.fast = 0, room, room == _MAX_BYTES_WITHOUT_MEMO
            try:
                self._pickler.dump(value)
            except Exception:
                continue
            finally:
                self._pickler.memo = {}
            return self._sum
        return UNKNOWN

    def _write(self, chunk: Any) -> None:
        self._room -= len(chunk)
        if self._room < 0:
            raise OverflowError
        self._add(chunk)

    def _add(self, chunk: Any) -> None:
        data = chunk.raw() if type(chunk) is pickle.PickleBuffer else chunk
        if (rows := len(data) // (8 * _ROW_WORDS)) > 1:
            words = np.frombuffer(data, np.uint64, rows * _ROW_WORDS).reshape(rows, _ROW_WORDS)
            self._sum = zlib.crc32(words.sum(axis=0).data, self._sum)
            data = memoryview(data)[words.nbytes :]
        self._sum = zlib.crc32(data, self._sum)


class _Pickler(pickle.Pickler):
    """Reduces arrays and tensors as the channel does. A class or a function counts only by its name."""

    dispatch_table = Encoder.dispatch_table

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._reduce = Encoder(Side(is_caller=False, forked=True)).reducer_override

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is FunctionType or isinstance(thing, type):
            return NotImplemented if thing is str else (str, (thing.__qualname__,))
        if type(thing) is np.ndarray and thing.dtype.kind in "biufc":  # An unpickled dtype would be reduced otherwise.
            thing = thing.view(thing.dtype.str)
        return self._reduce(thing)
