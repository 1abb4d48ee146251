"""Datasets for the tests of `python -m isolate check`. Each class, called without arguments, is a factory."""

import ctypes
import itertools
import os
import random
import socket
import sqlite3
import subprocess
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


class KeptAlive(Sound):
    """Its connection to a server is made once. Forked workers take each other's answers."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.connection = socket.create_connection(listener.getsockname())
            with listener.accept()[0] as accepted:
                self.server = subprocess.Popen(["cat"], stdin=accepted, stdout=accepted)

    def __getitem__(self, index):
        self.connection.sendall(bytes([index]))
        time.sleep(0.001 * (index % 4))
        return self.connection.recv(1)


class Piped(Sound):
    """Forked workers take each other's answers from a child process."""

    def __init__(self):
        self.child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def __getitem__(self, index):
        self.child.stdin.write(bytes([index]))
        time.sleep(0.001 * (index % 4))
        return self.child.stdout.read(1)


class ThreadBound(Sound):
    def __init__(self):
        self.database = sqlite3.connect(":memory:")

    def __getitem__(self, index):
        return self.database.execute("select ?", [index]).fetchone()


class OpenMP(Sound):
    """Each sample is a parallel region of two threads, in the system's GNU OpenMP."""

    def __getitem__(self, index):
        ctypes.CDLL("libgomp.so.1").GOMP_parallel(ctypes.CDLL(None).getpid, None, 2, 0)
        return index


class LockedAtFork(Sound):
    """Another thread holds the lock whenever the process forks."""

    def __init__(self):
        self.lock = threading.Lock()
        self.turns = threading.Barrier(2)
        threading.Thread(target=self.hold, name="holder", daemon=True).start()
        os.register_at_fork(before=self.next_turn, after_in_parent=self.next_turn)

    def next_turn(self):
        self.turns.wait()
        self.turns.wait()

    def steps(self):
        return [self.lock.acquire, self.lock.release]

    def hold(self):
        for step in itertools.cycle(self.steps()):
            self.turns.wait()
            step()
            self.turns.wait()

    def __getitem__(self, index):
        with self.lock:
            return index


class JoinsLockedThread(LockedAtFork):
    """A native thread wants a pthread mutex that was held at the fork, and the sample waits in pthread_join."""

    def __init__(self):
        self.libc, self.mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        super().__init__()

    def steps(self):
        return [lambda: self.libc.pthread_mutex_lock(self.mutex), lambda: self.libc.pthread_mutex_unlock(self.mutex)]

    def __getitem__(self, index):
        thread = ctypes.c_void_p()
        self.libc.pthread_create(ctypes.byref(thread), None, self.libc.pthread_mutex_lock, self.mutex)
        self.libc.pthread_join(thread, None)
        self.libc.pthread_mutex_unlock(self.mutex)
        return index


class PooledWithDeadline(Sound):
    """It pickles. In a fork it waits with a deadline, so a sandbox can only suspect the stall."""

    pool = ThreadPoolExecutor(1, "decoder")

    def __getitem__(self, index):
        return self.pool.submit(abs, index).result(timeout=3600)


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
