"""What @isolate.sandboxed costs under the stock DataLoader with 2 workers: python bench/decorator.py"""

import os
from functools import partial

import numpy as np
import psutil
from measure import interleaved, read_arguments, speed_up
from torch.utils.data import DataLoader
from workloads import WORKLOADS, Tiny, drain

import isolate

BARS = {"tiny": 0.8, "FFT": 0.97, "cloud": 0.97, "JPEG": 0.97, "volume": 0.95, "names": 0.8}


class ManyNames(Tiny):
    """As large a dataset as ImageNet, for the watch on its state to look after."""

    def __init__(self):
        super().__init__()
        self.names = [f"train/n{number % 1000:08}/{number}.jpeg" for number in range(1_300_000)]


def decorated(kind, **options):
    class Decorated(kind):
        @isolate.sandboxed(**options)
        def __getitem__(self, index):
            return self.make(index)

    return Decorated


def epoch(dataset):
    assert drain(DataLoader(dataset, dataset.batch_size, num_workers=2)) == len(dataset)


def private_memory():
    process_id = isolate.sandboxed(os.getpid)
    own = psutil.Process(process_id()).memory_full_info().uss
    caller = psutil.Process().memory_info().rss
    print(f"\nA new sandbox of a {caller / 1e6:.0f} MB caller has {own / 1e6:.1f} MB of its own (bar: 15).")


def main():
    kinds = {**WORKLOADS, "names": ManyNames}
    arguments = read_arguments(__doc__, rounds=7, choices=kinds)
    print(
        f"\n{'':8}{'plain':>22}{'sandboxed':>22}\n{'':8}{'samples/s  CPU µs':>22}{'samples/s  CPU µs':>22}{'ratio':>8}"
    )
    for name in arguments.only:
        datasets = {"plain": kinds[name](), "sandboxed": decorated(kinds[name])()}
        times = interleaved({way: partial(epoch, dataset) for way, dataset in datasets.items()}, arguments.rounds)
        cells = ""
        for taken in times.values():
            wall, cpu = np.median(taken, axis=0) / len(datasets["plain"])
            cells += f"{1 / wall:14.0f}{cpu * 1e6:8.0f}"
        ratio, spread = speed_up(times["sandboxed"], times["plain"])
        print(f"{name:8}{cells}{ratio:8.2f}  ({spread}; the bar is {BARS[name]})", flush=True)
    del datasets
    private_memory()


if __name__ == "__main__":
    main()
