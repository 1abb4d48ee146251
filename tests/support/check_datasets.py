"""Datasets for the tests of `python -m isolate check`. Each class, called without arguments, is a factory."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import faults
import numpy as np


class Sound:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return {"x": np.arange(index, index + 4.0), "label": index}


class Augmented(Sound):
    """Sound, and draws from all three global generators. Its factory is the first to import torch."""

    def __init__(self):
        import torch

        self.order = torch.randperm(len(self)).tolist()
        self.transform = lambda x: x + np.random.normal(size=4)

    def __getitem__(self, index):
        import torch

        noise = self.transform(self.order[index])
        time.sleep(0.0002)  # Other threads draw in between.
        return noise, torch.rand(2), torch.empty(1).uniform_().item(), random.random()


class Racy(Sound):
    def __getitem__(self, index):
        return faults.library().race(index)


class CrashesInThreads(Sound):
    def __getitem__(self, index):
        if faults.library().race(index) != index:
            faults.library().segfault()
        return index


class AugmentedAndRacy(Sound):
    def __getitem__(self, index):
        return faults.library().race(index) + np.random.random()


class Reseeding(Sound):
    def __getitem__(self, index):
        np.random.seed(index)
        time.sleep(0.0002)
        return np.random.random()


class Unseeded(Sound):
    def __getitem__(self, index):
        return np.random.default_rng().random(3), index


class UnseededAndRacy(Sound):
    def __getitem__(self, index):
        return np.random.default_rng().random(3), faults.library().race(index)


class OwnGenerator(Sound):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.generator.random(3)


class SharedOffset(Sound):
    """Forked workers move each other's place in the file."""

    def __init__(self):
        self.descriptor = os.open(__file__, os.O_RDONLY)
        self.lock = threading.Lock()

    def __getitem__(self, index):
        with self.lock:
            os.lseek(self.descriptor, 20 * index, os.SEEK_SET)
            time.sleep(0.001)
            return os.read(self.descriptor, 20)


class Pooled(Sound):
    """Its pool starts at the first use, and is dead in a fork."""

    def __init__(self):
        self.pool = ThreadPoolExecutor(1)

    def __getitem__(self, index):
        return self.pool.submit(abs, index).result()


class BadSample(Sound):
    def __getitem__(self, index):
        if index == 5:
            faults.library().segfault()
        return index


class Raising(Sound):
    def __getitem__(self, index):
        raise ValueError("no such \x1b[2J file")


class CrashesInFork(Sound):
    def __init__(self):
        self.pid = os.getpid()

    def __getitem__(self, index):
        if os.getpid() != self.pid:
            faults.library().segfault()
        return index


class SpinsInFork(CrashesInFork):
    def __getitem__(self, index):
        if os.getpid() != self.pid:
            faults.library().spin()
        return index


class Lines:
    def __iter__(self):
        return iter(range(30))


def needs_arguments(path):
    return Sound()


def no_dataset():
    return 7


def empty():
    return []
