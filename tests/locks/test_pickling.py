"""Whatever is locked still pickles, and is still locked afterwards."""

import copy
import functools
import pickle
import threading

import cloudpickle
import pytest
from lock_support import is_free
from scripts import run_code

import isolate

NAME = "pickled"
guard = isolate.locked(NAME)


def probe(*_):
    return is_free(NAME)


@guard
def decorated():
    return probe()


@guard
@functools.lru_cache(maxsize=0)
def cached():
    return probe()


def rebound():
    return probe()


rebound = guard(rebound)


class Transform:
    def __call__(self):
        return probe()

    @guard
    def method(self):
        return probe()

    borrowed = guard(probe)

    @staticmethod
    def static():
        return probe()


TARGETS = {
    "decorated": decorated,
    "decorated cache": cached,
    "rebound": rebound,
    "wrapped function": guard(probe),
    "wrapped static method": guard(Transform.static),
    "wrapped object": guard(Transform()),
    "wrapped bound method": guard(Transform().__call__),
    "wrapped partial": guard(functools.partial(probe, 1)),
    "wrapped twice": isolate.locked("other")(guard(probe)),
    "method": Transform().method,
}


def test_control_a_plain_lock_does_not_pickle():
    lock = threading.RLock()
    with pytest.raises(TypeError, match="RLock"):
        cloudpickle.dumps(lambda: lock)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_copies_share_the_lock(target):
    assert probe()
    with guard:
        pickles = pickle.dumps(target), pickle.dumps(target), cloudpickle.dumps(target)
    for again in [*map(pickle.loads, pickles), copy.copy(target), copy.deepcopy(target)]:
        assert again() is False


def test_a_decorated_function_goes_by_reference():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert pickle.loads(pickle.dumps(Transform())).borrowed() is False


def test_a_notebooks_classes_go_by_value(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOLATE_LOCK_DIR", str(tmp_path))
    notebook = """
        import sys, cloudpickle, isolate

        def rebound(look, depth=2):
            return rebound(look, depth - 1) if depth else look()

        rebound = isolate.locked("pickled")(rebound)

        class Scans:
            guard = isolate.locked("pickled")

            @isolate.locked("pickled")
            def __getitem__(self, look):
                return look()

            @isolate.locked("pickled", "other", scope="machine")
            def everywhere(self, look):
                return look()

            @isolate.locked("pickled")
            def steps(self, look):
                yield look()

            def block(self, look):
                with self.guard:
                    return look()

        with isolate.locked("pickled"):
            print(cloudpickle.dumps((Scans(), rebound)).hex())
    """
    scans, function = pickle.loads(bytes.fromhex(run_code(notebook).stdout))
    free = [scans[probe], scans.everywhere(probe), *scans.steps(probe), scans.block(probe), function(probe)]
    assert free == [False] * 5
    assert probe()
