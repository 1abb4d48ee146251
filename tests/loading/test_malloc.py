"""A worker keeps the memory that it frees, unless the user has told malloc otherwise."""

import platform

import pytest
from scripts import run_code, variables

pytest.importorskip("torch")

KEPT = """
    import ctypes, psutil, isolate
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p

    def is_kept(_):
        blocks = [ctypes.c_void_p(libc.malloc(20 << 20)) for _ in range(5)]
        before = psutil.Process().memory_info().vms
        for block in blocks:
            libc.free(block)
        return psutil.Process().memory_info().vms > before - (20 << 20)

    print(*isolate.DataLoader([0], num_workers=1, collate_fn=is_kept))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(
    ("name", "value", "is_kept"),
    [
        ("MALLOC_ARENA_MAX", "2", True),
        ("MALLOC_TRIM_THRESHOLD_", "131072", False),
        ("GLIBC_TUNABLES", "glibc.malloc.arena_max=2:glibc.malloc.mmap_threshold=131072", False),
    ],
)
def test_the_users_settings_stand(name, value, is_kept):
    assert run_code(KEPT, env=variables(**{name: value})).stdout == f"{is_kept}\n"
