"""With num_workers=0 the batches share one sandbox, which lasts from pass to pass."""

import itertools
import os
import threading
import time

import faults
from loader_support import Fault, Numbers, Resumable, Stacked, as_it_is, flat, outcomes
from torch.utils import data

import isolate


def kinds(found):
    return [one if isinstance(one, list) else type(one) for one in found]


class Hungry(Numbers):
    def sample(self, index):
        if index == 2:
            faults.library().leak(85 << 20)
        elif index == 0:
            held = b"x" * (160 << 20)
            time.sleep(0.4)  # for the sandbox's guard to see it
            del held
        return index


def test_the_first_sample_of_a_pass_is_not_blamed_for_what_the_last_pass_leaked():
    loader = isolate.DataLoader(Hungry(3), max_memory="100MiB", on_crash="drop", start="fork")
    assert ([flat(loader) for _ in range(2)], isolate.failures()) == ([[0, 1, 2]] * 2, [])


def test_an_exception_in_setup_costs_one_batch(tmp_path):
    loader = isolate.DataLoader(Numbers(4), 2, setup=Fault("raise", once=tmp_path / "struck"), start="fork")
    assert kinds(outcomes(loader)) == [KeyError, [2, 3]]


def test_a_batch_that_is_killed_is_loaded_again_even_with_no_retries(tmp_path):
    dataset = Stacked(4, [1], Fault("kill", once=tmp_path / "struck"))
    assert flat(isolate.DataLoader(dataset, 2, retries=0, collate_fn=as_it_is)) == [0, 1, 2, 3]


class CannotSeek(Resumable):
    def load_state_dict(self, state):
        raise OSError("cannot seek")


def test_a_dataset_that_cannot_load_its_state_is_replayed(tmp_path):
    loader = isolate.DataLoader(CannotSeek(600, [500], Fault(once=tmp_path / "struck")))
    assert flat(loader) == list(range(600))


class Endless(data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make, None)


def test_passes_that_are_left_unfinished_take_turns_in_two_sandboxes():
    loader, pids = isolate.DataLoader(Endless(os.getpid), None), set()
    for _ in range(6):
        batches = iter(loader)
        pids.add(next(batches))
    assert len(pids) == 2 and os.getpid() not in pids


def test_inside_a_sandbox_an_iterables_items_need_not_pickle():
    @isolate.sandboxed
    def count():
        return len(list(itertools.islice(isolate.DataLoader(Endless(threading.Lock), None), 2)))

    assert count() == 2
