"""Files with no name: nothing is left of them, however their process ends."""

from __future__ import annotations

import errno
import os
import tempfile


def nameless_file(label: str) -> int:
    """Returns the descriptor of an empty file: in memory, or in the temporary folder where memfd is refused."""
    # A daemon may have closed its standard streams. Their numbers stay taken, since a sandbox writes over them.
    while (descriptor := _create(f"isolate-{label}")) <= 2:
        os.close(descriptor)
        os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    return descriptor


def _create(name: str) -> int:
    try:
        return os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    except (OSError, AttributeError) as error:
        if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):  # tempfile would say that it has no folder.
            raise
    descriptor, path = tempfile.mkstemp(prefix=name)
    os.unlink(path)
    return descriptor
