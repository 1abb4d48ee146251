"""Files with no name: nothing is left of them, however their process ends."""

from __future__ import annotations

import os
import tempfile


def nameless_file(label: str) -> int:
    """Returns the descriptor of an empty file: in memory, or in the temporary folder where memfd is refused."""
    try:
        return os.memfd_create(f"isolate-{label}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    except (OSError, AttributeError):
        descriptor, path = tempfile.mkstemp(prefix=f"isolate-{label}")
        os.unlink(path)
        return descriptor
