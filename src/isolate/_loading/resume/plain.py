"""Turns the parts of a loader's state into strings, and back.

Each string is a pickle, one character to a byte, because that is the quickest copy. It must not get around
`torch.load(weights_only=True)`, so it is read with a list of harmless classes.
"""

from __future__ import annotations

import enum
import io
import pickle
import sys
from typing import Any

import numpy as np
import torch

_PROTOCOL = 4
#: A larger value, or one of more objects than this apart from built-in ones, is not worth copying for each pass.
_MAX_BYTES, _MAX_OBJECTS = 64 << 20, 100_000
_HARMLESS = {
    "builtins": "Ellipsis bool bytearray complex dict float frozenset int list range set slice str tuple",
    "array": "array _array_reconstructor",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime timedelta timezone",
    "pathlib": "Path PosixPath PurePosixPath",
    "random": "Random",
    "numpy": "dtype ndarray _frombuffer _reconstruct scalar Generator RandomState SeedSequence MT19937 PCG64 PCG64DXSM "
    "Philox SFC64 __bit_generator_ctor __generator_ctor __randomstate_ctor __pyx_unpickle_SeedSequence",
    "torch": "Generator Size Tensor TypedStorage device _load_from_bytes _rebuild_tensor_v2",
    "isolate": "Unbound",
}
_NAMES = {(package, name) for package, names in _HARMLESS.items() for name in names.split()}


def as_text(data: Any) -> str:
    return str(data, "latin-1")


def as_bytes(text: str) -> bytes:
    return text.encode("latin-1")


def encode(value: Any) -> str:
    return as_text(pickle.dumps(value, _PROTOCOL))


def decode(text: str) -> Any:
    return loads(as_bytes(text))


def loads(data: bytes) -> Any:
    """Raises UnpicklingError for a class that is not known to be harmless."""
    return _Unpickler(io.BytesIO(data)).load()


def checked_rng_states(states: dict[Any, bytes]) -> dict[Any, bytes]:
    """A generator's state is a pickle too, which is loaded later with no check."""
    for state in states.values():
        loads(state)
    return states


def decode_rng_states(text: str) -> dict[Any, bytes]:
    return checked_rng_states(decode(text))


def encode_if_plain(value: Any) -> str | None:
    """None for a value that is large, or that `decode` would refuse. It runs none of the user's code."""
    file = _LimitedFile()
    try:
        _Pickler(file, _PROTOCOL).dump(value)
    except (pickle.PicklingError, RecursionError, RuntimeError, TypeError):
        return None
    return as_text(file.getbuffer())


def _is_listed(module: str, name: str) -> bool:
    return (module.partition(".")[0], name) in _NAMES


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):  # torch's own would load anything.
            return lambda data: torch.load(io.BytesIO(data), weights_only=True)
        if _is_listed(module, name) and name != "_load_from_bytes":
            return super().find_class(module, name)
        found = super().find_class(module, name) if module in sys.modules and "." not in name else None
        allowed = (one[0] if isinstance(one, tuple) else one for one in torch.serialization.get_safe_globals())
        if found is not None and (
            isinstance(found, torch.dtype | enum.EnumMeta) or any(found is one for one in allowed)
        ):
            return found
        raise pickle.UnpicklingError(
            f"it holds a {module}.{name}. If you trust the state, allow that with torch.serialization.add_safe_globals"
        )


class _Pickler(pickle.Pickler):
    _objects = 0

    def reducer_override(self, thing: Any) -> Any:
        self._objects += 1
        named = thing if callable(thing) else type(thing)
        is_listed = _is_listed(str(getattr(named, "__module__", "")), getattr(named, "__name__", ""))
        if not (is_listed or isinstance(thing, np.generic | np.dtype | torch.dtype)) or self._objects > _MAX_OBJECTS:
            raise pickle.PicklingError
        is_tensor = isinstance(thing, torch.Tensor)
        size = thing.untyped_storage().nbytes() if is_tensor else thing.nbytes if type(thing) is np.ndarray else 0
        if size > _MAX_BYTES or (is_tensor and not thing.is_cpu):
            raise pickle.PicklingError
        return NotImplemented


class _LimitedFile(io.BytesIO):
    def write(self, data: Any, /) -> int:
        if self.tell() > _MAX_BYTES:
            raise pickle.PicklingError
        return super().write(data)
