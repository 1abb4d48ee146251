"""`locked` within one process."""

import contextlib
import ctypes
import functools
import inspect
import itertools
import os
import signal
import threading
import time

import faults
import pytest
from lock_support import FORMS, every_form, fresh_name, held_elsewhere, in_thread, is_free, until_in, wrong_answers
from processes import PATIENCE
from scripts import run_code

import isolate


def test_control_the_library_races():
    assert wrong_answers(faults.library().race) > 0


@every_form
def test_cures_a_race(form):
    race = faults.library().race
    assert wrong_answers(form(fresh_name())(lambda value: race(value))) == 0


@every_form
def test_is_reentrant_and_freed_by_an_exception(form):
    name = fresh_name()

    @form(name)
    def descend(depth):
        if depth:
            with pytest.raises(KeyError):
                descend(depth - 1)
        assert not is_free(name)
        raise KeyError(depth)

    with pytest.raises(KeyError):
        descend(3)
    assert is_free(name)


def test_no_update_is_lost_when_all_forms_contend():
    name, total = fresh_name(), [0]

    def add():
        seen = total[0]
        if seen % 8 == 0:
            time.sleep(0)
        total[0] = seen + 1

    threads = [in_thread(lambda call: [call() for _ in range(1000)], form(name)(add)) for form in FORMS.values()]
    assert sum(len(thread.result(PATIENCE)) for thread in threads) == total[0]


def test_names_are_independent():
    with held_elsewhere(isolate.locked(fresh_name())):
        assert in_thread(isolate.locked(fresh_name())(lambda: 7)).result(PATIENCE) == 7


def test_keeps_methods_and_signatures():
    name = fresh_name()
    guard = isolate.locked(name)

    class Scans:
        @guard
        def __getitem__(self, index, *, scale=1):
            """One scan."""
            return index, is_free(name)

        @guard
        @classmethod
        def kind(cls):
            return cls, is_free(name)

        @guard
        @staticmethod
        def size():
            return 3, is_free(name)

        @guard
        @functools.lru_cache  # noqa: B019
        def cached(self):
            return self, is_free(name)

    scans = Scans()
    results = scans[5], Scans.kind(), scans.size(), scans.cached()
    assert results == ((5, False), (Scans, False), (3, False), (scans, False))
    assert str(inspect.signature(scans.__getitem__)) == "(index, *, scale=1)"
    assert Scans.__getitem__.__doc__ == "One scan."
    assert Scans.cached.cache_info().misses == 1


def test_a_generator_holds_the_lock_during_each_step_only():
    name, free_inside = fresh_name(), []

    @isolate.locked(name)
    def steps():
        try:
            while (yield free_inside.append(is_free(name))) != "stop":
                with contextlib.suppress(KeyError):
                    yield free_inside.append(is_free(name))
            return "done"
        finally:
            free_inside.append(is_free(name))

    assert inspect.isgeneratorfunction(steps)
    generator = steps()
    for step in (generator.__next__, lambda: generator.send(1), lambda: generator.throw(KeyError()), generator.close):
        in_thread(step).result(PATIENCE)
        assert is_free(name)
    assert free_inside == [False] * 4
    generator = steps()
    next(generator)
    with pytest.raises(StopIteration, match="done"):
        generator.send("stop")


def test_several_locks_are_taken_in_one_order():
    race = faults.library().race
    calls = [isolate.locked(*names)(race) for names in itertools.permutations([fresh_name() for _ in range(3)])]
    assert wrong_answers(lambda value: calls[value % 6](value)) == 0


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("form", ["decorator", "block"])
def test_a_deadlock_is_an_error_that_names_the_locks(form, size):
    names, barrier = [fresh_name() for _ in range(size)], threading.Barrier(size)

    def cross(position):
        with isolate.locked(names[position - 1]):
            barrier.wait(PATIENCE)
            FORMS[form](names[position])(lambda: None)()

    threads = [in_thread(cross, position) for position in range(size)]
    errors = [str(error) for thread in threads if (error := thread.exception(PATIENCE))]
    assert errors
    assert all(word in error for error in errors for word in ["lock-order deadlock", *names])
    assert all(map(is_free, names))


def test_nesting_in_one_order_is_never_called_a_deadlock():
    guards = [isolate.locked(fresh_name()) for _ in range(4)]
    race = guards[3](faults.library().race)
    calls = [outer(inner(race)) for outer, inner in itertools.combinations(guards, 2)]
    assert wrong_answers(lambda value: calls[value % 6](value)) == 0


@every_form
def test_ctrl_c_ends_a_wait(form):
    name = fresh_name()
    awaited = name + "2" if form in (FORMS["decorator of two"], FORMS["block of two"]) else name

    def interrupt():
        until_in(threading.main_thread(), "_block")
        time.sleep(0.02)  # Python misses a signal that comes between its last check and the system call
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with held_elsewhere(isolate.locked(awaited)):
        in_thread(interrupt)
        with pytest.raises(KeyboardInterrupt):
            form(name)(lambda: pytest.fail("ran without the lock"))()
    assert is_free(name) and is_free(awaited)


@pytest.mark.parametrize("form", ["decorator", "decorator of two", "block"])
def test_ctrl_c_during_native_indexing_frees_the_lock(form):
    class Variable:
        """Indexing runs only C, as in a compiled extension, and gets a signal meanwhile."""

        __getitem__ = ctypes.CDLL(None)["raise"]

    name, variable = fresh_name(), Variable()

    def in_a_block():
        with isolate.locked(name):
            return variable[signal.SIGINT]

    read = in_a_block if form == "block" else FORMS[form](name)(lambda: variable[signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        read()
        os.getpid()
    assert is_free(name)


async def coroutine():
    pass


async def stream():
    yield


@pytest.mark.parametrize(
    ("attempt", "error", "words"),
    [
        (isolate.locked, TypeError, "needs the name"),
        (lambda: isolate.locked(len), TypeError, "needs the name"),
        (lambda: isolate.locked(["a", "b"]), TypeError, "strings.*not list"),
        (lambda: isolate.locked(""), ValueError, "cannot be empty"),
        (lambda: isolate.locked("a", scope="host"), ValueError, "not 'host'"),
        (lambda: isolate.locked("a")(dict), TypeError, "decorate its methods"),
        (lambda: isolate.locked("a")(property(len)), TypeError, "right above the def"),
        (lambda: isolate.locked("a")(coroutine), TypeError, "coroutine.*to_thread"),
        (lambda: isolate.locked("a")(stream), TypeError, "coroutine stream"),
    ],
)
def test_refusals(attempt, error, words):
    with pytest.raises(error, match=words):
        attempt()


def test_works_with_no_helper_fcntl_or_fork():
    code = """
        import ctypes, os, sys
        from concurrent.futures import ThreadPoolExecutor
        sys.modules.update(dict.fromkeys(["isolate._helper", "_cffi_backend", "cffi", "fcntl", "numpy"]))
        del os.fork, os.register_at_fork, os.geteuid
        sys.platform = "win32"
        import isolate

        library = isolate.locked_library(ctypes.CDLL(sys.argv[1]), "a")
        for race in library.race, isolate.locked("a")(lambda value: library.race(value)):
            assert list(ThreadPoolExecutor(4).map(race, range(100))) == list(range(100))
        for sys.platform, attempt in [
            ("win32", lambda: isolate.locked("a", scope="machine")),
            ("win32", isolate.lock_fftw_planner),
            ("linux", isolate.lock_fftw_planner),
        ]:
            try:
                attempt()
            except RuntimeError as error:
                print(error)
    """
    refusals = run_code(code, faults.library_path()).stdout.splitlines()
    for refusal, cause in zip(refusals, ["needs flock", "needs Linux", "C helper"], strict=True):
        assert cause in refusal
