"""What the machine and its container allow this process, and so its children."""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from isolate._diagnosis import procfs


@dataclass(frozen=True)
class Limits:
    """Sizes are in bytes. None stands for no limit, or for no /dev/shm."""

    shm_size: int | None
    shm_free: int | None
    descriptors: int | None
    descriptors_hard: int | None
    memory: int
    cgroup_memory: int | None
    address_space: int | None
    cores: int
    cgroup_cores: float | None
    tasks: int | None


def read_limits() -> Limits:
    shm_size = shm_free = None
    if os.access("/dev/shm", os.W_OK):
        shm = os.statvfs("/dev/shm")
        shm_size, shm_free = shm.f_blocks * shm.f_frsize, shm.f_bavail * shm.f_frsize
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if shm_size == 0:  # A tmpfs that was mounted with no limit.
        shm_size = shm_free = memory
    memory_limits = [*_cgroup_numbers("memory", "memory.max"), *_cgroup_numbers("memory", "memory.limit_in_bytes")]
    quotas = [quota / period for quota, period in _cgroup_numbers("cpu", "cpu.max")]
    quotas += [quota / period for quota, period in _cgroup_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    task_limits = [limit for (limit,) in _cgroup_numbers("pids", "pids.max")]
    return Limits(
        shm_size=shm_size,
        shm_free=shm_free,
        descriptors=_rlimit(resource.RLIMIT_NOFILE),
        descriptors_hard=_rlimit(resource.RLIMIT_NOFILE, hard=True),
        memory=memory,
        cgroup_memory=min((limit for (limit,) in memory_limits if limit < memory), default=None),
        address_space=_rlimit(resource.RLIMIT_AS),
        cores=len(os.sched_getaffinity(0)),
        cgroup_cores=min(quotas, default=None),
        tasks=min(filter(None, [*task_limits, _rlimit(resource.RLIMIT_NPROC)]), default=None),
    )


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def _rlimit(which: int, hard: bool = False) -> int | None:
    limit = resource.getrlimit(which)[hard]
    return None if limit == resource.RLIM_INFINITY else limit


def _cgroup_numbers(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for our cgroup and each above it that sets a limit. Either version of cgroups."""
    for controllers, group in procfs.cgroups():
        if controllers and controller not in controllers.split(","):
            continue
        for level in (Path(group), *Path(group).parents):
            folder = Path("/sys/fs/cgroup", controllers, level.relative_to("/"))
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit.
                numbers = [int(word) for file in files for word in (folder / file).read_text().split()]
                if numbers and min(numbers) > 0:
                    yield numbers
