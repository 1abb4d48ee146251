"""What a dataset's size costs, in a loader's worker and under the decorator: python bench/state.py

Each dataset is compared with a small one of the same kind, in the same process. Every sample takes 1 ms of CPU time by
the clock, so a drift in the machine's speed moves only what is added to that.
"""

import contextlib
import gc
import os
import tempfile
import time
from functools import partial

import numpy as np
import psutil
import torch
from measure import read_arguments

import isolate

SAMPLE_SECONDS = 0.001
BATCH_SIZE = 16
VOLUME = 1 << 20  # float32 values, so 4 MB
LOADERS = {"torch": torch.utils.data.DataLoader, "isolate": isolate.DataLoader}


def names(count):
    return [f"train/{number}.jpeg" for number in range(count)]


def table(count):
    import pandas

    return pandas.DataFrame({"name": names(count), "label": np.arange(count) % 1000, "weight": np.ones(count)})


def volumes(count, size=VOLUME):
    return [np.ones(size, np.float32) for _ in range(count)]


def mapped_file(folder, shape):
    path = os.path.join(folder, f"{shape[0]}.npy")
    np.lib.format.open_memmap(path, "w+", np.float32, shape)  # It is all one hole, so it takes no room on the disk.
    return path


def by_position(records, index):
    return records[index % 8]


def by_name(records, index):
    return f"train/{index % 8}.jpeg" in records


def by_row(records, index):
    return records.iat[index % 8, 1]


def by_volume(records, index):
    return records[index % 8][0]


def entries(large):
    return 5_000_000 if large else 100


def shape(large):
    return (500, VOLUME) if large else (8, 16)


#: How to make each dataset's records, large or small, and how a sample reads them.
CASES = {
    "small": (lambda large, _: names(100), by_position),  # compared with its like, so it shows the noise
    "mid": (
        lambda large, _: {"names": names(200_000 if large else 100), "volumes": volumes(25, shape(large)[1])},
        lambda records, index: (by_position(records["names"], index), by_volume(records["volumes"], index)),
    ),
    "list": (lambda large, _: names(entries(large)), by_position),
    "dict": (lambda large, _: dict.fromkeys(names(entries(large)), 1), by_name),
    "set": (lambda large, _: set(names(entries(large))), by_name),
    "table": (lambda large, _: table(entries(large)), by_row),
    "preloaded": (lambda large, _: volumes(*shape(large)), by_volume),
    "mapped": (lambda large, folder: np.load(mapped_file(folder, shape(large)), mmap_mode="r"), by_volume),
    # Writable, and in many views, as from torch.load(mmap=True).
    "views": (lambda large, folder: list(np.load(mapped_file(folder, shape(large)), mmap_mode="c")), by_volume),
}


class Records(torch.utils.data.Dataset):
    """A sample is the CPU time that its process has used so far."""

    def __init__(self, records, read):
        self.records, self.read = records, read

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        end = time.thread_time() + SAMPLE_SECONDS
        self.read(self.records, index)
        while time.thread_time() < end:
            pass
        return time.process_time()


def resident_megabytes(folder):
    """The most that this process or any descendant has paged in of the folder's files."""
    me, found = psutil.Process(), [0]
    if os.listdir(folder):
        for process in (me, *me.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                found.append(sum(one.rss for one in process.memory_maps() if one.path.startswith(folder)))
    return max(found) / 1e6


def load(loader, make, count, folder):
    began = time.perf_counter()
    batches = iter(loader(make(), batch_size=BATCH_SIZE, num_workers=1))
    first = last = next(batches)
    start = time.perf_counter() - began
    for _ in range(count):
        last = next(batches)
    return {"start": start, "CPU": float(last[-1] - first[-1]) / count, "resident": resident_megabytes(folder)}


def call(make, count, folder):
    cpu, wall = time.process_time(), time.perf_counter()
    dataset = isolate.sandboxed(make())
    for index in range(count):
        in_sandbox = dataset[index]
    cpu, wall = time.process_time() - cpu + in_sandbox, time.perf_counter() - wall
    return {"wall": wall / count, "CPU": cpu / count, "resident": resident_megabytes(folder)}


def take_turns(contenders, rounds):
    """For each contender and each of its figures, the values in all rounds."""
    runs = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            runs[name].append(contenders[name]())
            gc.collect()  # ends the contender's processes
    return {name: {key: np.array([run[key] for run in done]) for key in done[0]} for name, done in runs.items()}


def spread(values, form):
    return f"{np.median(values):{form}} ({values.min():{form}} to {values.max():{form}})"


def compare_loaders(makers, arguments, folder):
    contenders = {
        (name, size): partial(load, loader, make, arguments.batches, folder)
        for name, loader in LOADERS.items()
        for size, make in makers.items()
    }
    runs = take_turns(contenders, arguments.rounds)
    for name in LOADERS:
        small, large = runs[name, "small"], runs[name, "large"]
        added = [np.median(run["CPU"] - BATCH_SIZE * SAMPLE_SECONDS) * 1e3 for run in (large, small)]
        print(
            f"  {name:10}worker's CPU a batch / small: {spread(large['CPU'] / small['CPU'], '.2f')}; "
            f"beyond the samples {added[0]:.2f} ms, small {added[1]:.2f} ms\n"
            f"{'':12}first batch after {np.median(large['start']) * 1e3:.0f} ms; "
            f"mapped and resident {large['resident'].max():.0f} MB"
        )
    delay = runs["isolate", "large"]["start"] - runs["torch", "large"]["start"]
    print(f"{'':12}ms later than torch's: {spread(delay * 1e3, '.0f')}", flush=True)


def compare_calls(makers, arguments, folder):
    contenders = {size: partial(call, make, arguments.calls, folder) for size, make in makers.items()}
    runs = take_turns(contenders, arguments.rounds)
    small, large = runs["small"], runs["large"]
    shares = [f"{key} {spread(1 - small[key] / large[key], '.1%')}" for key in ("CPU", "wall")]
    print(
        f"  {'decorator':10}share of the time that is due to size: {', '.join(shares)}\n"
        f"{'':12}CPU a call {np.median(large['CPU']) * 1e6:.0f} µs, small {np.median(small['CPU']) * 1e6:.0f} µs; "
        f"mapped and resident {large['resident'].max():.0f} MB",
        flush=True,
    )


PARTS = {"loader": compare_loaders, "decorator": compare_calls}


def run_case(name, arguments):
    make_records, read = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        makers = {size: partial(Records, make_records(size == "large", folder), read) for size in ("small", "large")}
        print(f"\n{name}", flush=True)
        for part in arguments.parts:
            PARTS[part](makers, arguments, os.path.realpath(folder))


def add_options(parser):
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--batches", type=int, default=25, help="of each loader in a round, after the first")
    parser.add_argument("--calls", type=int, default=1500, help="of each decorated dataset in a round, from its first")


def main():
    arguments = read_arguments(__doc__, rounds=5, choices=CASES, extra=add_options)
    print("Bars: a worker's CPU 1.2 times the small one's, its start 50 ms after torch's, the decorator's share 2%.")
    make = partial(Records, names(100), by_position)
    with tempfile.TemporaryDirectory() as folder:  # The first use of each imports modules.
        for loader in LOADERS.values():
            load(loader, make, 1, folder)
        call(make, 1, folder)
    for name in arguments.only:
        run_case(name, arguments)


if __name__ == "__main__":
    main()
