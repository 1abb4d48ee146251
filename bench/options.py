"""What the options cost while nothing fails, beside a bare isolate.DataLoader: python bench/options.py"""

import dataclasses
import logging
import random
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measure import interleaved, read_arguments, speed_up
from workloads import Tiny, drain

import isolate
from isolate._supervise import remember_file

#: The samples that a file remembers. They come after those that the sampler draws.
REMEMBERED = 2000


class Plain(Tiny):
    def __init__(self, drawn):
        super().__init__(drawn + REMEMBERED)
        self.drawn = drawn

    def __getitem__(self, index):
        if index >= self.drawn:
            raise OSError("cut off")
        return self.make(index)


class Drawing(Plain):
    def make(self, index):
        return self.rows[(int(random.random() * 99) + int(np.random.random() * 99) + int(torch.rand(()) * 99)) % 256]


def describe(dataset, index):
    return f"{index}.npy"


def fill(path, dataset, options):
    """One sample fails, and the others get copies of its entry."""
    list(isolate.DataLoader(dataset, sampler=[dataset.drawn, 0], remember=path, retries=0, start="fork", **options))
    (entry,) = remember_file.read(str(path)).entries
    others = []
    for index in range(dataset.drawn + 1, len(dataset)):
        failure = dataclasses.replace(entry.failure, index=index, description=describe(dataset, index))
        others.append(dataclasses.replace(entry, index=index, sample=str(index), failure=failure))
    remember_file.append(str(path), others)


def contenders(kind, arguments, folder):
    """Yields each one's name and its epoch. The workers persist, so that their start is not timed."""
    replace = {"on_crash": "replace", "max_failures": 0.5}
    remember = {**replace, "describe": describe, "catch": OSError}
    full = folder / f"{kind.__name__}.json"

    def epoch_of(installs=False, **options):
        dataset = kind(arguments.samples)
        given = {"sampler": range(dataset.drawn), "num_workers": arguments.workers, "persistent_workers": True}
        if not installs:
            loader = isolate.DataLoader(dataset, dataset.batch_size, **given, **options)
            assert loader.stats()["bad_samples"] == (REMEMBERED if options.get("remember") == full else 0)
            return partial(drain, loader)
        loader = torch.utils.data.DataLoader(dataset, dataset.batch_size, **given)
        with isolate.install(**options):  # It acts when the workers start, and takes 30 ms itself.
            drain(loader)
        return partial(drain, loader)

    yield "bare", epoch_of()
    yield "bare again", epoch_of()
    yield "install", epoch_of(installs=True)
    yield "replace", epoch_of(**replace)
    yield "catch", epoch_of(catch=OSError)
    yield "remember none", epoch_of(remember=folder / "empty.json", **replace)
    fill(full, kind(arguments.samples), {**remember, "report_dir": folder})
    # An entry of a caught exception holds only while catch= names that.
    yield "remember many", epoch_of(remember=full, **remember)
    yield "all", epoch_of(installs=True, remember=full, **remember)


def main():
    def more(parser):
        parser.add_argument("--workers", type=int, default=1, choices=range(1, 65), metavar="N")
        parser.add_argument("--samples", type=int, default=16_000)

    kinds = {"tiny": Plain, "drawing": Drawing}
    arguments = read_arguments(__doc__, rounds=9, choices=kinds, extra=more)
    logging.getLogger("isolate").setLevel(logging.ERROR)
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            times = interleaved(dict(contenders(kinds[name], arguments, Path(folder))), arguments.rounds)
        print(f"\n{name:16}{'samples/s':>10}{'CPU µs a batch':>16}{'speed':>8}")
        for way, taken in times.items():
            wall, cpu = np.median(taken[:, 0]), taken[:, 1].mean() * Tiny.batch_size / arguments.samples
            ratio, spread = speed_up(taken, times["bare"])
            print(f"{way:16}{arguments.samples / wall:10.0f}{cpu * 1e6:16.0f}{ratio:8.2f}  ({spread})", flush=True)


if __name__ == "__main__":
    main()
