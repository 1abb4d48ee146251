"""Datasets with bad samples, in a module that spawned workers and the commands can import. It needs no torch."""

import ctypes
import os
import random
import signal
import sys
from pathlib import Path

import faults
import numpy as np

import isolate

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
damaged = []


def misbehave(fault):
    library = faults.library()
    if fault == "damage":
        # So large a block is mapped by itself, and nothing but its own free() reads its header.
        damaged.append(libc.malloc(100 << 20))
        ctypes.c_size_t.from_address(damaged[-1] - 8).value += 16
    elif fault == "overflow":
        library.overflow_block()
        misbehave("damage")
    elif fault == "trip":
        libc.free(ctypes.c_void_p(damaged.pop() if damaged else None))
    elif fault == "exit":
        library.exit_with(3)
    elif fault == "runaway":
        while True:
            library.leak(1 << 20)
    elif fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "raise":
        raise KeyError("no such label")
    elif fault:
        getattr(library, fault)()


class Plain:
    """Sample i is i. `faults` says how some go wrong. Each try leaves a line in `diary`."""

    def __init__(self, length, faults=None, diary=None, offset=0):
        self.files = [f"scans/{number + offset:04}.ply" for number in range(length)]
        self.faults = faults or {}
        self.diary = diary
        self.offset = offset

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        index = int(index)
        if self.diary:
            with open(self.diary, "a") as diary:
                print(index, file=diary)
        isolate.note(file=self.files[index])
        misbehave(self.faults.get(index))
        return index + self.offset


class Batched(Plain):
    def __getitems__(self, indices):
        return [Plain.__getitem__(self, index) for index in indices]


class Scans(Plain):
    @isolate.sandboxed(start="fork")
    def __getitem__(self, index):
        return super().__getitem__(index)


class Unlucky:
    """Crashes in epoch 3, when every generator draws what it would after seed(`seed`)."""

    def __init__(self, seed, folder, limits=()):
        self.own = np.random.default_rng(0)
        self.wanted = [random.Random(seed).random(), np.random.RandomState(seed).rand(), random.random()]
        self.order = random.sample(range(50), 50)
        self.epoch = 0
        assert isinstance(folder, Path) and isinstance(limits, tuple)

    def __len__(self):
        return 50

    @isolate.sandboxed(start="fork")
    def __getitem__(self, index):
        draws = [random.random(), np.random.rand()]
        own = self.own.random() == np.random.default_rng(0).random(2)[1]
        if self.epoch == 3 and draws == self.wanted[:2] and own:
            faults.library().segfault()
        return index


@isolate.sandboxed(start="fork")
def decode(data, *, strict=False):
    if strict and data[0] == 0:
        faults.library().segfault()
    return len(data)


def file_of(dataset, index):
    return dataset.files[index]


def tries(diary):
    return [int(line) for line in Path(diary).read_text().split()]


def spotted():
    return Plain(300, {7: "segfault", 120: "exit", 250: "abort_now"})


def clean():
    return Plain(100)


def hopeless():
    return Plain(5000, dict.fromkeys(range(5000), "segfault"))


def mixed():
    return isolate.sandboxed(Plain(40, {3: "spin", 9: "raise"}), timeout=1, describe=file_of, avoid="bad-samples.json")


def with_setup():
    def arm(dataset):
        dataset.faults = {2: "segfault"}

    return isolate.sandboxed(Plain(5), setup=arm, start="fork")


class Gated(Plain):
    """Sample 200 says so on stderr, and waits until there is a file named "open"."""

    def __getitem__(self, index):
        if index == 200 and not os.path.exists("open"):
            print("at the gate", file=sys.stderr, flush=True)
            faults.library().poll_ms(100_000)
        return super().__getitem__(index)


def gated():
    return isolate.sandboxed(Gated(300, {7: "segfault", 250: "segfault"}, diary="diary"), start="fork")
