"""Whether the loaders' time and memory stay flat with more samples and more workers: python bench/scaling.py"""

import os
from functools import partial

import numpy as np
import psutil
from loader_peers import isolate_batcher, isolate_loader, stock
from measure import interleaved, read_arguments
from workloads import Photo, Volume

import isolate


def time_per_sample(rounds):
    sizes = {"2 workers": (1280, 2), "10 x the samples": (12_800, 2), "and 16 workers": (12_800, 16)}
    loaders = {"stock": stock, "isolate.DataLoader": isolate_loader, "isolate.Batcher": isolate_batcher}
    contenders = {
        (name, size): partial(load, Photo(count), workers)
        for name, load in loaders.items()
        for size, (count, workers) in sizes.items()
    }
    times = interleaved(contenders, rounds, warm_up=False)
    print(f"\n{'µs for a JPEG':20}" + "".join(f"{size:>18}" for size in sizes))
    for name in loaders:
        print(
            f"{name:20}"
            + "".join(f"{np.median(times[name, size][:, 0]) / sizes[size][0] * 1e6:18.0f}" for size in sizes)
        )


def shared_memory():
    """The most that is mapped at any batch, in batches. Two workers with two tasks each, and one batch held."""
    print()
    for count in (100, 1000):
        dataset, most = Volume(count), 0
        for batch in isolate.DataLoader(dataset, dataset.batch_size, num_workers=2):
            blocks = psutil.Process(os.getpid()).memory_maps(grouped=True)
            mapped = sum(block.size for block in blocks if "isolate-block" in block.path) // 2  # Each is mapped twice.
            most = max(most, mapped / batch.nbytes)
        print(f"{count} volumes: shared memory for {most:.1f} batches at most")


if __name__ == "__main__":
    time_per_sample(read_arguments(__doc__, rounds=3).rounds)
    shared_memory()
