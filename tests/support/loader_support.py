"""Datasets and helpers for the tests of DataLoader and Batcher. A fresh interpreter imports them by name."""

import os
import random
import signal
from pathlib import Path

import faults
import numpy as np
import psutil
import torch
from torch.utils import data


def _command_line():
    return Path("/proc/self/cmdline").read_text().replace("\0", " ")


os.environ.setdefault("LOADER_TESTS_COMMAND", _command_line())


def is_fresh():
    return _command_line() != os.environ["LOADER_TESTS_COMMAND"]


class Fault:
    """Goes wrong when called: always, only the first time (`once` is a file to remember that in), or only in a fork."""

    def __init__(self, kind="segfault", once=None, in_forks_only=False):
        self.kind, self.once, self.in_forks_only = kind, once and str(once), in_forks_only

    def __call__(self, *ignored):
        if self.in_forks_only and is_fresh():
            return
        if self.once:
            try:
                os.close(os.open(self.once, os.O_CREAT | os.O_EXCL))
            except FileExistsError:
                return
        if self.kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif self.kind == "exit":
            faults.library().exit_with(3)
        elif self.kind == "raise":
            raise KeyError("no such record")
        elif self.kind == "stop":
            raise StopIteration
        elif self.kind == "cuda":
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        else:
            getattr(faults.library(), self.kind)()


def draws():
    return [random.random(), float(np.random.normal()), torch.rand((), dtype=torch.float64).item()]


class Numbers(data.Dataset):
    """Sample i is i."""

    def __init__(self, length=12, bad=(), fault=None):
        self.length, self.bad, self.fault = length, set(bad), fault or Fault()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if int(index) in self.bad:
            self.fault()
        return self.sample(int(index))

    def sample(self, index):
        return index


class Noisy(Numbers):
    """Its samples show every generator, the worker, and a count that the dataset keeps."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.own = np.random.default_rng(7)
        self.offset = 0

    def sample(self, index):
        info = data.get_worker_info()
        worker = [info.id, info.num_workers, info.seed] if info else [-1] * 3
        noise = torch.tensor([*draws(), self.own.random()], dtype=torch.float64)
        return {"index": index + self.offset, "noise": noise, "worker": np.array(worker), "name": f"n{index}"}


class Padded(Noisy):
    """__getitems__ gives other samples for a batch than it does for each index alone."""

    def __getitems__(self, indices):
        shared = {"size": len(indices), "shared": random.random(), "form": type(indices).__name__}
        return [{**self[index], **shared} for index in indices]


class Stacked(Numbers):
    """__getitems__ gives a finished batch."""

    def __getitems__(self, indices):
        return torch.tensor([self[index] for index in indices])


class Pids(Numbers):
    def sample(self, index):
        return index, os.getpid(), os.getppid()


class Stream(data.IterableDataset):
    """Each worker gives its share of the numbers."""

    def __init__(self, length=12, bad=(), fault=None, noisy=False):
        self.numbers = (Noisy if noisy else Numbers)(length, bad, fault)

    def share(self):
        info = data.get_worker_info()
        return range(info.id, len(self.numbers), info.num_workers) if info else range(len(self.numbers))

    def __iter__(self):
        return (self.numbers[index] for index in self.share())


class Resumable(Stream):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.state = {"given": 0}

    def __iter__(self):
        for index in self.share()[self.state["given"] :]:
            sample = self.numbers[index]
            self.state["given"] += 1
            yield sample
        self.state["given"] = 0

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


class Collate:
    """Fails in the batch that has the sample `at`."""

    def __init__(self, fault, at):
        self.fault, self.at = fault, at

    def __call__(self, samples):
        if self.at in [sample["index"] if isinstance(sample, dict) else sample for sample in samples]:
            self.fault()
        return data.default_collate(samples)


def as_it_is(samples):
    return samples


def plain(value):
    """A form that == compares in full, with types and shapes."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value).__name__, str(value.dtype), tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, [plain(part) for part in value]
    return value


def lists(batches):
    return [batch.tolist() for batch in batches]


def flat(batches):
    return [number for batch in batches for number in batch.tolist()]


def outcomes(batches):
    """Each batch as a list, or the error that came in its place."""
    found, iterator = [], iter(batches)
    while len(found) < 1000:
        try:
            found.append(next(iterator).tolist())
        except StopIteration:
            return found
        except Exception as error:
            found.append(error.with_traceback(None))
    raise AssertionError("the pass does not end")


def said(caplog):
    return [record.message for record in caplog.records if record.name == "isolate"]


def children():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def holdings():
    """This process's descendants, descriptors and blocks of shared memory."""
    maps = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:isolate" in line]
    return children(), len(os.listdir("/proc/self/fd")), len(maps)
