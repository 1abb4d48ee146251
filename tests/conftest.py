import multiprocessing

import pytest

import isolate

# Python 3.14's default is forkserver, which takes no local class. Tests of it ask for it by name.
multiprocessing.set_start_method("fork", force=True)


@pytest.fixture(autouse=True)
def own_reports(tmp_path, monkeypatch):
    """Reports go to the test's folder, and stay out of the user's cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def new_failures():
    """A function that gives what isolate.failures() has gained in this test."""
    before = len(isolate.failures())
    return lambda: isolate.failures()[before:]
