"""Once crashes recur, the next sandboxes are forked ahead. They are what a new fork would be, or are not used."""

import contextlib
import fcntl
import gc
import os
import random
import signal
import weakref

import faults
import numpy as np
import psutil
import pytest
from processes import is_gone, wait_until

import isolate

pytestmark = pytest.mark.filterwarnings("error:isolate")


class Noisy:
    """Negative indices crash."""

    def __init__(self):
        self.rng, self.offset = np.random.default_rng(0), 0

    def __getitem__(self, index):
        draws = random.random(), np.random.random(), self.rng.random()
        if index < 0:
            faults.library().segfault()
        return index + self.offset, draws, os.getppid()


class Counting(Noisy):
    def __getitem__(self, index):
        self.offset += 1
        return super().__getitem__(index)


def protected(dataset):
    return isolate.sandboxed(dataset, start="fork", on_crash=lambda failure: None, max_failures=None)


def descendants():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def after_crashes(dataset, bad=range(-1, -5, -1)):
    """The last sample."""
    return [(dataset[index], dataset[0]) for index in bad][-1][1]


def test_one_bad_sample_leaves_no_spare():
    before, dataset = descendants(), protected(Noisy())
    assert after_crashes(dataset, [-1])[2] == os.getpid()
    assert len(descendants() - before) == 1


def test_the_samples_are_those_of_a_run_without_the_bad_ones():
    def run(dataset, has_bad):
        random.seed(0)
        np.random.seed(0)
        samples = []
        for step in range(1, 14):
            assert not has_bad or dataset[-step] is None
            samples += [dataset[step][:2], random.random(), dataset.rng.random(), dataset[step][:2]]
            if step == 6:
                dataset.offset = 100
            elif step == 9:
                dataset.rng = np.random.default_rng(step)
        return samples

    assert run(protected(Noisy()), True) == run(Noisy(), False)


def test_a_dataset_that_changes_itself_gets_new_forks():
    with pytest.warns(RuntimeWarning, match="Counting.offset"):
        assert after_crashes(protected(Counting()))[::2] == (1, os.getpid())


def test_a_spare_serves_until_the_caller_changes_the_dataset():
    dataset = protected(Noisy())
    assert after_crashes(dataset)[2] != os.getpid()
    assert dataset[-9] is None
    dataset.offset = 5
    assert dataset[0][::2] == (5, os.getpid())


def test_a_new_global_bit_generator_reaches_the_next_sandbox():
    dataset, original = protected(Noisy()), np.random.get_bit_generator()
    after_crashes(dataset)
    try:
        np.random.set_bit_generator(np.random.PCG64(1))
        twin = np.random.RandomState(np.random.PCG64(1))
        assert [dataset[0][1][1], after_crashes(dataset, [-9])[1][1]] == [twin.random_sample() for _ in range(2)]
    finally:
        np.random.set_bit_generator(original)


@pytest.mark.parametrize("victims", ["template", "spares"])
def test_killing_them_costs_no_sample_and_blames_none(victims, new_failures):
    dataset = protected(Noisy())
    template = psutil.Process(after_crashes(dataset)[2])
    wait_until(lambda: len(template.children()) >= 3)
    for process in [template] if victims == "template" else template.children():
        os.kill(process.pid, signal.SIGKILL)
        wait_until(lambda process=process: is_gone(process.pid))
    assert [dataset[1][0], dataset[-9], dataset[2][0]] == [1, None, 2]
    assert [failure.index for failure in new_failures() if not failure.delivered] == [-1, -2, -3, -4, -9]


def test_they_do_not_keep_a_lock_that_the_caller_has_closed(tmp_path):
    (path := tmp_path / "lock").touch()
    with open(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        dataset = protected(Noisy())
        assert after_crashes(dataset)[2] != os.getpid()
    with open(path) as file:
        wait_until(lambda: is_free(file))


def is_free(file):
    with contextlib.suppress(BlockingIOError):
        return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB) is None


def test_they_go_with_the_dataset():
    before, descriptors = descendants(), len(os.listdir("/proc/self/fd"))
    dataset = protected(original := Noisy())
    assert after_crashes(dataset)[2] != os.getpid()
    reference = weakref.ref(original)
    del dataset, original
    gc.collect()
    assert reference() is None
    assert descendants() <= before and len(os.listdir("/proc/self/fd")) <= descriptors
