"""What a bad sample costs, and what being ready for one costs: python bench/failures.py"""

import logging
import multiprocessing
import tempfile
import time
from functools import partial

import numpy as np
import open3d
import pebble
import psutil
from measure import interleaved, read_arguments, speed_up
from torch.utils.data import DataLoader
from workloads import Cloud, Tiny, drain

import isolate


def crash():
    open3d.geometry.PointCloud().select_by_index([0])


def crash_or_answer(crashes):
    return crash() if crashes else 1


class Scans(Cloud):
    """One in `every` is an empty cloud, on which Open3D crashes."""

    def __init__(self, length, every):
        super().__init__(length)
        self.every = every

    def __getitem__(self, index):
        if self.every and index % self.every == self.every // 2:
            crash()
        return self.make(index)


def recovery(rounds, options):
    """From the call that crashes to the next good result, with the confirming try and the report."""
    sandboxed = isolate.sandboxed(crash_or_answer, on_crash=lambda failure: None, **options)

    def with_isolate():
        assert sandboxed(time.monotonic_ns()) is None
        assert sandboxed(False) == 1

    def with_pebble(pool):
        assert isinstance(pool.schedule(crash_or_answer, (True,)).exception(), pebble.ProcessExpired)
        assert pool.schedule(crash_or_answer, (False,)).result() == 1

    with (
        pebble.ProcessPool(1, context=multiprocessing.get_context("spawn")) as spawned,
        pebble.ProcessPool(1, context=multiprocessing.get_context("fork")) as forked,
    ):
        contenders = {
            "isolate": with_isolate,
            "pebble, forked": partial(with_pebble, forked),
            "pebble, spawned": partial(with_pebble, spawned),
        }
        times = interleaved(contenders, rounds)
    size = psutil.Process().memory_info().rss / 1e6
    print(f"\nFrom a crash to the next good sample, for a caller of {size:.0f} MB (bar: 30 ms)")
    for name, taken in times.items():
        wall, cpu = np.median(taken, axis=0) * 1e3
        print(f"  {name:30}{wall:8.0f} ms{cpu:8.0f} ms of CPU")


def compare(title, makers, rounds):
    """Each epoch gets a new dataset, so that no bad sample is remembered."""

    def epoch(make):
        loader = make()
        assert drain(loader) == len(loader.dataset)

    times = interleaved({name: partial(epoch, make) for name, make in makers.items()}, rounds, warm_up=rounds > 1)
    print(f"\n{title}")
    for name, taken in times.items():
        wall, cpu = np.median(taken, axis=0)
        ratio, spread = speed_up(taken, next(iter(times.values())))
        print(f"  {name:30}{wall:8.2f} s{cpu:8.2f} s of CPU{ratio:8.2f}  ({spread})", flush=True)


def main():
    arguments = read_arguments(
        __doc__,
        rounds=9,
        choices=("recovery", "ready", "epoch"),
        extra=lambda parser: parser.add_argument("--samples", type=int, default=20_000),
    )
    logging.getLogger("isolate").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_failures": None, "report_dir": folder}

        def decorated(dataset, **more):
            return DataLoader(isolate.sandboxed(dataset, **more), 32, num_workers=2)

        if "recovery" in arguments.only:
            recovery(arguments.rounds, options)
        options["on_crash"] = "replace"
        if "ready" in arguments.only:
            makers = {
                "no options": lambda: decorated(Tiny(32_000)),
                "on_crash and timeout": lambda: decorated(Tiny(32_000), timeout=60, **options),
            }
            compare("Tiny samples, none of them bad", makers, arguments.rounds)
        if "epoch" in arguments.only:
            count = arguments.samples
            makers = {
                "clean, decorator": lambda: decorated(Scans(count, 0), **options),
                "0.5% crash, decorator": lambda: decorated(Scans(count, 200), **options),
                "0.5% crash, isolate.DataLoader": lambda: isolate.DataLoader(
                    Scans(count, 200), 32, num_workers=2, **options
                ),
            }
            compare(f"One epoch of {count:,} point clouds (bar: 0.8)", makers, rounds=1)


if __name__ == "__main__":
    main()
