"""Names the resource limit that an OSError stands for."""

from __future__ import annotations

import errno

_LIMITS: dict[int | None, str] = {
    errno.EMFILE: "open files (ulimit -n)",
    errno.ENFILE: "open files on this machine (fs.file-max)",
    errno.EAGAIN: "processes (ulimit -u, or the cgroup's pids.max)",
    errno.ENOMEM: "memory (ulimit -v, or vm.overcommit_memory)",
    errno.EFBIG: "the size of a file (ulimit -f), which also covers shared memory,",
    errno.ETOOMANYREFS: "open files (ulimit -Hn), which also covers shared blocks that nobody has read yet,",
}


def limit_behind(error: OSError) -> str | None:
    return f"the limit on {_LIMITS[error.errno]} is reached" if error.errno in _LIMITS else None
