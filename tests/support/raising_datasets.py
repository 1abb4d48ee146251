"""Datasets whose samples raise, and each of the ways to load them."""

import contextlib
import errno
import os
import random
import re
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch

import isolate

SIZE, BATCH = 16, 4
WAYS = ["decorator", "stock workers", "no workers", "workers", "install", "batcher"]


class Files:
    """A sample is its index, and a draw from each kind of generator. It notes each load in a file."""

    def __init__(self, folder, bad=(), passing=(), kind=OSError):
        self.log, self.bad, self.passing, self.kind = Path(folder, "loads"), bad, passing, kind
        self.log.write_text("")
        self.rng, self.torch_rng = np.random.default_rng(1), torch.Generator().manual_seed(2)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.load(index)

    def load(self, index):
        if index >= SIZE:
            raise IndexError(index)
        isolate.note(shard=index // 8)
        with self.log.open("a") as log:
            print(index, os.getpid(), file=log)
        draws = [random.gauss(0, 1), np.random.randn(), torch.randn(()).item(), self.rng.random()]
        draws.append(torch.rand((), generator=self.torch_rng).item())
        if index in self.bad or (index in self.passing and self.loads().count(index) <= self.passing[index]):
            raise self.kind(errno.EIO, "cut off", f"{index}.jpg")
        return torch.tensor([index, *draws], dtype=torch.float64)

    def loads(self):
        return [int(line.split()[0]) for line in self.log.read_text().splitlines()]

    def processes(self):
        return {line.split()[1] for line in self.log.read_text().splitlines()}


class ManyFiles(Files):
    def __getitems__(self, indices):
        offset = random.random()  # once for the batch
        return [self.load(index) + torch.tensor([0, offset, 0, 0, 0, 0]) for index in indices]


def describe(dataset, index):
    return f"photo{index}.jpg"


def copy_into(record, options, out):
    out.add_(record)
    out[1] += random.random()


def batches_of(way, dataset, batch_size=BATCH, epochs=1, **options):
    """Seeded, and followed by a draw from each of the trainer's generators."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    options = {"start": "fork", **options}  # A trial in a fresh interpreter takes seconds.
    if way in ("no workers", "workers", "install") and "timeout" in options:
        options["sample_timeout"] = options.pop("timeout")
    if way == "batcher":
        loader = isolate.Batcher(dataset, copy_into, shape=6, dtype=torch.float64, batch_size=batch_size, **options)
    elif way in ("decorator", "stock workers"):
        workers = int(way == "stock workers")
        loader = torch.utils.data.DataLoader(isolate.sandboxed(dataset, **options), batch_size, num_workers=workers)
    elif way == "install":
        with isolate.install(**options):
            loader = torch.utils.data.DataLoader(dataset, batch_size, num_workers=1)
            return _all_of(loader, epochs)
    else:
        loader = isolate.DataLoader(dataset, batch_size, num_workers=int(way == "workers"), **options)
    return _all_of(loader, epochs)


@contextlib.contextmanager
def raises_printing(kind, pattern):
    """As pytest.raises, but the pattern is looked for in the whole traceback."""
    with pytest.raises(kind) as raised:
        yield raised
    assert re.search(pattern, "".join(traceback.format_exception(raised.value)))


def indices_in(batches):
    return [[int(row[0]) for row in batch] for batch in batches[:-1]]


def _all_of(loader, epochs):
    batches = [getattr(batch, "input", batch).tolist() for _ in range(epochs) for batch in loader]
    return [*batches, [random.random(), np.random.rand(), torch.rand(()).item()]]
