"""Marks that tests of several modules share."""

import importlib.util
import platform

import pytest

both_starts = pytest.mark.parametrize("start", ["fork", "fresh"])
with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])
many_workers = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*is multi-threaded")
needs_seccomp = pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64"), reason="unknown system calls")


def needs(*modules):
    """Unlike importorskip, it imports nothing: some libraries take seconds, or leave threads that spoil later forks."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")
