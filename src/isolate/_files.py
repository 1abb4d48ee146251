"""Files with no name: nothing is left of them, however their process ends."""

from __future__ import annotations

import errno
import fcntl
import os
import tempfile

# A Python that was built against old headers, as conda's is, has none of these in os and fcntl.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK = 1033, 1, 2

if hasattr(os, "memfd_create"):
    _memfd_create = os.memfd_create
else:
    import ctypes

    _from_libc = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)

    def _memfd_create(name: str, flags: int = 0) -> int:
        descriptor: int = _from_libc(os.fsencode(name), flags) if _from_libc else -1
        if descriptor < 0:
            code = ctypes.get_errno() if _from_libc else errno.ENOSYS
            raise OSError(code, os.strerror(code))
        return descriptor


def memory_file(name: str) -> int:
    """A memfd that can be sealed."""
    return _memfd_create(name, _MFD_CLOEXEC | _MFD_ALLOW_SEALING)


def forbid_shrinking(descriptor: int) -> None:
    """Seals a memfd, so that no mapping of it can lose its pages. Raises OSError for any other file."""
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_SEAL)


def nameless_file(label: str) -> int:
    """Returns the descriptor of an empty file: in memory, or in the temporary folder where memfd is refused."""
    # A daemon may have closed its standard streams. Their numbers stay taken, since a sandbox writes over them.
    while (descriptor := _create(f"isolate-{label}")) <= 2:
        os.close(descriptor)
        os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    return descriptor


def is_nameless_file(name: str) -> bool:
    """`name` is what /proc shows for a descriptor."""
    return name.endswith(" (deleted)") and os.path.basename(name).removeprefix("memfd:").startswith("isolate-")


def _create(name: str) -> int:
    try:
        return memory_file(name)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):  # tempfile would say that it has no folder.
            raise
    descriptor, path = tempfile.mkstemp(prefix=name)
    os.unlink(path)
    return descriptor
