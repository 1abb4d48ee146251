"""Copies a sample into plain values, and says how two such copies differ."""

from __future__ import annotations

import dataclasses
import pickle
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

#: Paths and values. A value is an array, a string, bytes, an int or None.
Leaves = list[tuple[str, Any]]
#: A sample's parts, such as "[0]" and "[1]" for an image and its label. A sample without parts is one field, named "".
Fields = dict[str, Leaves]

_MAX_DEPTH = 8
_MAX_FIELDS = 16
# Relative to an array's largest value. Another number of threads sums in another order, and that is no fault.
_TOLERANCE = 1e-4
_HALF_TOLERANCE = 1e-2


def snapshot(sample: Any) -> Fields:
    parts = _parts(sample)
    if parts is None or (len(parts) > _MAX_FIELDS and not isinstance(sample, Mapping)):
        return {"": list(_leaves(sample, "", ()))}
    return {name: list(_leaves(part, name, (id(sample),))) for name, part in parts}


def approximate_bytes(fields: Fields) -> int:
    leaves = (value for leaves in fields.values() for _, value in leaves)
    return sum(100 + (value.nbytes if isinstance(value, np.ndarray) else sys.getsizeof(value)) for value in leaves)


def differences(expected: Fields, got: Fields, ignored: Collection[str] = ()) -> dict[str, str]:
    """For each field that differs, a few words on how. Ignoring "" ignores everything."""
    if "" in ignored:
        return {}
    if expected.keys() != got.keys():
        return {"": f"has the parts {''.join(got) or 'of one value'}, not {''.join(expected) or 'of one value'}"}
    found = {}
    for name in (name for name in expected if name not in ignored):
        if [path for path, _ in expected[name]] != [path for path, _ in got[name]]:
            found[name] = f"{name} has other items".strip()
            continue
        for (path, right), (_, value) in zip(expected[name], got[name], strict=True):
            if how := _difference(right, value):
                found[name] = f"{path} {how}".strip()
                break
    return found


def _difference(right: Any, value: Any) -> str | None:
    if not (isinstance(right, np.ndarray) and isinstance(value, np.ndarray)):
        return None if type(right) is type(value) and right == value else f"is {value!r:.40}, not {right!r:.40}"
    if (right.shape, right.dtype) != (value.shape, value.dtype):
        return f"is {value.dtype}{list(value.shape)}, not {right.dtype}{list(right.shape)}"
    if right.tobytes() == value.tobytes():
        return None
    if right.dtype.kind in "fc":
        tolerance = _HALF_TOLERANCE if right.dtype.itemsize == 2 else _TOLERANCE
        with np.errstate(all="ignore"):
            scale = float(np.abs(right[np.isfinite(right)]).max(initial=0))
            wrong = ~np.isclose(value, right, rtol=0, atol=tolerance * scale, equal_nan=True)
    else:
        wrong = right != value
    if not wrong.any():
        return None
    if right.size == 1:
        return f"is {value.item()!r:.40}, not {right.item()!r:.40}"
    return f"differs in {np.count_nonzero(wrong)} of {right.size} values"


def _parts(value: Any) -> list[tuple[str, Any]] | None:
    if isinstance(value, Mapping):
        return sorted(((f"[{key!r}]", item) for key, item in value.items()), key=lambda part: part[0])
    if isinstance(value, list | tuple):
        return [(f"[{position}]", item) for position, item in enumerate(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


def _leaves(value: Any, path: str, ancestors: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if value is None or type(value) in (str, bytes, int):
        yield path, value
    elif isinstance(value, bytearray | memoryview):
        yield path, bytes(value)
    elif isinstance(value, set | frozenset):
        yield path, repr(sorted(map(repr, value)))
    elif id(value) in ancestors or len(ancestors) > _MAX_DEPTH:
        yield path, type(value).__name__
    elif (array := _array(value)) is not None and not array.dtype.hasobject:
        yield path, array
    else:
        parts = _parts(value if array is None else list(array.flat) if not array.dtype.names else array.tolist())
        if parts is None and not callable(value) and getattr(value, "__dict__", None):
            parts = [(f".{name}", item) for name, item in sorted(vars(value).items())]
        if parts is None:
            yield path, _opaque(value)
        for name, part in parts or ():
            yield from _leaves(part, path + name, (*ancestors, id(value)))


def _array(value: Any) -> np.ndarray[Any, Any] | None:
    """Always a copy, since a dataset may hand out the same buffer each time."""
    torch = sys.modules.get("torch")
    try:
        if torch and isinstance(value, torch.Tensor):
            tensor = value.detach().cpu().to_dense().resolve_conj()
            return np.array((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy())
        is_number = isinstance(value, bool | float | complex)
        if is_number or hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
            array = np.asarray(value)
            return array.astype(array.dtype.newbyteorder("="))  # Pickling converts to the native byte order too.
        if isinstance(value, list) and len(value) > _MAX_FIELDS and set(map(type, value)) in ({int}, {float}):
            return np.array(value)
    except Exception:  # Not every kind of tensor or table converts.
        pass
    return None


def _opaque(value: Any) -> bytes | str:
    try:
        # An object may pickle differently once it has been unpickled, as every sample from a worker has been.
        return pickle.dumps(pickle.loads(pickle.dumps(value)))
    except Exception:
        return type(value).__name__
