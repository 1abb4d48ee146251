"""What a state costs, beside torchdata's StatefulDataLoader, with 2 workers: python bench/resume.py"""

import io
import itertools
import random
import time
from functools import partial

import numpy as np
import torch
from measure import interleaved, read_arguments, speed_up
from torchdata.stateful_dataloader import StatefulDataLoader

import isolate

BATCH = 32


class Noise(torch.utils.data.Dataset):
    """Each sample draws from all three global generators, so each batch changes all of its worker's state."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.rand(4) + random.random() + np.random.rand()


class NoiseStream(torch.utils.data.IterableDataset):
    def __init__(self, length):
        self.samples = Noise(length)

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


def fill(record, options, out):
    out.copy_(record)


LOADERS = {
    "isolate.DataLoader": lambda length: isolate.DataLoader(Noise(length), BATCH, shuffle=True, num_workers=2),
    "  no workers": lambda length: isolate.DataLoader(Noise(length), BATCH, shuffle=True),
    "  an iterable": lambda length: isolate.DataLoader(NoiseStream(length), BATCH, num_workers=2),
    "isolate.Batcher": lambda length: isolate.Batcher(
        Noise(length), fill, shape=4, batch_size=BATCH, sampler="permutation", num_workers=2
    ),
    "torchdata": lambda length: StatefulDataLoader(Noise(length), BATCH, shuffle=True, num_workers=2),
}


def cost_of_a_state(loader, batches=300):
    """The median microseconds when one is taken after each batch, and the kilobytes of the last."""
    seconds = []
    for _ in itertools.islice(loader, batches):
        began = time.perf_counter()
        state = loader.state_dict()
        seconds.append(time.perf_counter() - began)
    torch.save(state, file := io.BytesIO())
    return 1e6 * np.median(seconds), file.tell() / 1000


def epoch(loader):
    for _ in loader:
        loader.state_dict()


if __name__ == "__main__":
    arguments = read_arguments(__doc__, rounds=7)
    lengths = 10_000, 10_000_000
    print(f"{'':20}" + "".join(f"{length:>14,} samples" for length in lengths))
    for name, make in LOADERS.items():
        costs = [cost_of_a_state(make(length)) for length in lengths]
        print(f"{name:20}" + "".join(f"{micros:10.0f} µs {size:5.0f} kB" for micros, size in costs), flush=True)
    print("An epoch with a state after each batch, as a multiple of torchdata's speed")
    names = "isolate.DataLoader", "isolate.Batcher", "torchdata"
    times = interleaved({name: partial(epoch, LOADERS[name](20_000)) for name in names}, arguments.rounds)
    for name in names[:-1]:
        print("{:20}{:.2f} ({})".format(name, *speed_up(times[name], times["torchdata"])))
