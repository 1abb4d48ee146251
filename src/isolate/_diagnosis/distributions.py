"""Which installed distribution a file belongs to.

It reads the installer's records beside the file, since the sandbox may run in another environment than the caller.
importlib.metadata would also take a second to list every distribution's files.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from pathlib import Path


@functools.lru_cache(maxsize=256)
def distribution_of(path: str) -> tuple[str, str] | None:
    """The name and version of the distribution that installed this file."""
    for folder in Path(path).parents:
        with contextlib.suppress(OSError, ValueError):
            records = [name for name in os.listdir(folder) if name.endswith(".dist-info")]
            relative = os.path.relpath(path, folder)
            # The likely owner first: open3d_cpu-0.19.0.dist-info for open3d/.
            records.sort(key=lambda name: relative[:4].lower() not in name.lower())
            entry = b"\n" + os.fsencode(relative) + b","
            for record in records:
                if entry in b"\n" + _read(folder / record / "RECORD"):
                    return _identity(folder / record)
    return None


def _identity(record: Path) -> tuple[str, str]:
    name, _, version = record.name.removesuffix(".dist-info").partition("-")
    # The folder's name has lost the distribution's hyphens.
    declared = re.search(rb"^Name: *([\w.-]+)", _read(record / "METADATA"), re.MULTILINE)
    return declared[1].decode() if declared else name, version


def _read(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        if path.is_file():
            return path.read_bytes()
    return b""
