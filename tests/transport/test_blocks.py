"""Shared blocks are recycled, and never while anything can still see them."""

import gc
import os
import threading

import faults
import numpy as np
import pytest
from sandbox_support import LARGE, block_of, blocks, run

import isolate
from isolate._transport import blocks as blocks_module


def filled(value, size=LARGE):
    if value < 0:
        faults.library().segfault()
    return np.full(size, value, float)


@pytest.fixture
def fill():
    gc.collect()
    return isolate.sandboxed(filled, start="fork", max_calls=10**9)  # These options give it a sandbox of its own.


def test_a_block_is_used_again_once_its_result_is_dropped(fill):
    assert len({block_of(fill(value)) for value in range(50)} - {None}) == 1


def test_blocks_are_in_memory_even_if_python_was_built_without_memfd(tmp_path):
    code = """
        vars(os).pop("memfd_create", None)  # as in conda's Python
        result = isolate.sandboxed(np.ones)(100_000)
        print({line.split()[5] for line in open("/proc/self/maps") if "isolate-block" in line})
    """
    assert run(tmp_path, code)[0] == "{'/memfd:isolate-block'}\n"


def test_the_blocks_of_arguments_are_used_again():
    where = isolate.sandboxed(block_of)
    assert 1 <= len({where(np.ones(LARGE)) for _ in range(50)} - {None}) <= 2


@pytest.mark.parametrize("keep", [lambda array: array[7:9], memoryview, lambda array: array.reshape(2, -1).T[0]])
def test_any_view_keeps_its_block(fill, keep):
    held = [keep(fill(value)) for value in range(20)]
    assert [view[0] for view in held] == list(range(20))


def test_an_argument_that_the_sandbox_keeps_is_not_overwritten():
    kept = []
    keep = isolate.sandboxed(lambda array: kept.append(array) or [one[-1] for one in kept])
    assert [keep(np.full(LARGE, value)) for value in range(5)][-1] == list(range(5))


def test_a_buffer_that_the_sandbox_reuses_does_not_change_earlier_results():
    class Reuser:
        buffer = np.zeros(LARGE)

        @isolate.sandboxed
        def __getitem__(self, index):
            self.buffer[:] = index
            return self.buffer

    dataset = Reuser()
    held = [dataset[index] for index in range(5)]
    held[-1][:] = 99
    assert [array.mean() for array in held] == [0, 1, 2, 3, 99]


def test_results_outlive_crashes_restarts_and_their_function():
    fill = isolate.sandboxed(filled, start="fork", max_calls=2, retries=0)
    held = [fill(value) for value in range(3)]
    with pytest.raises(isolate.CrashError):
        fill(-1)
    held += [fill(value) for value in range(3, 5)]
    del fill
    gc.collect()
    for array in held:
        array += 1
    assert [set(array) for array in held] == [{value + 1} for value in range(5)]


def test_across_a_fork_a_result_is_like_ordinary_memory(fill):
    ours, theirs, dropped = fill(1), fill(2), fill(3)
    go_on, tell = os.pipe()
    if (child := os.fork()) == 0:
        try:
            theirs[:] = 0
            os.read(go_on, 1)
            os._exit(0 if set(ours) == {1} and set(dropped) == {3} and set(fill(7)) == {7} else 1)
        finally:
            os._exit(2)
    ours[:] = 0
    del dropped
    later = [fill(value) for value in range(4, 10)]
    os.write(tell, b".")
    assert os.waitpid(child, 0)[1] == 0
    assert set(theirs) == {2} and [array[0] for array in later] == list(range(4, 10))
    os.close(go_on)
    os.close(tell)


def test_blocks_are_given_up_after_a_burst_and_when_sizes_move_on(fill):
    before = blocks()
    held = [fill(value) for value in range(40)]
    assert len(blocks() - before) == 40
    del held
    for step in range(400):
        fill(0, LARGE // 10 + min(step, 100) * 2000)
    assert len(blocks() - before) <= 2


def test_nothing_stays_mapped_or_open_once_results_and_function_are_gone():
    isolate.sandboxed(filled, max_calls=1)(0)
    gc.collect()
    before = blocks(), set(os.listdir("/proc/self/fd"))
    fill = isolate.sandboxed(filled, max_calls=12345)
    held = [fill(value) for value in range(5)]
    del fill, held
    gc.collect()
    assert blocks() <= before[0] and len(os.listdir("/proc/self/fd")) <= len(before[1])


def test_beyond_the_limit_on_held_blocks_results_are_copied(fill, monkeypatch):
    monkeypatch.setattr(blocks_module, "MAX_HELD", 10)
    before = blocks()
    held = [fill(value) for value in range(40)]
    assert len(blocks() - before) <= 12 and [array[-1] for array in held] == list(range(40))


def test_results_stay_right_while_other_threads_call_and_fork():
    fill = isolate.sandboxed(filled, max_calls=7)
    held = {}

    def work(first):
        for value in range(first, first + 60):
            held[value] = fill(value, LARGE // 10)
            if value % 3:
                del held[value]

    threads = [threading.Thread(target=work, args=(first,)) for first in range(0, 240, 60)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {value: set(array) for value, array in held.items()} == {value: {value} for value in range(0, 240, 3)}
