"""One call in another process, beside the process pools: python bench/calls.py"""

import contextlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import loky
import numpy as np
import pebble
from measure import interleaved, read_arguments, speed_up
from payloads import answer

import isolate

#: Bytes returned, calls in a round for the pools, and the speed-up to reach.
SIZES = {"nothing": (0, 1500, 5), "600 kB": (600_000, 400, 5), "16 MB": (16_000_000, 8, 10)}


def call_often(call, size, count):
    for _ in range(count):
        result = call(size)
    assert result is None or result[-1] == 1


def main():
    arguments = read_arguments(__doc__, rounds=9, choices=SIZES)
    with contextlib.ExitStack() as stack:
        standard = stack.enter_context(ProcessPoolExecutor(1))
        reusable = stack.enter_context(loky.ProcessPoolExecutor(1))
        stony = stack.enter_context(pebble.ProcessPool(1))
        ways = {
            "ProcessPoolExecutor": lambda size: standard.submit(answer, size).result(),
            "loky": lambda size: reusable.submit(answer, size).result(),
            "pebble": lambda size: stony.schedule(answer, (size,)).result(),
            "isolate": isolate.sandboxed(answer),
        }
        print(f"\n{'returns':9}{'':21}{'wall µs':>10}{'CPU µs':>10}{'speed / best pool':>19}")
        for label in arguments.only:
            size, count, bar = SIZES[label]
            counts = {name: count * (6 if name == "isolate" else 1) for name in ways}
            contenders = {name: partial(call_often, call, size, counts[name]) for name, call in ways.items()}
            times = {name: taken / counts[name] for name, taken in interleaved(contenders, arguments.rounds).items()}
            best = min((times[name] for name in ways if name != "isolate"), key=lambda taken: np.median(taken[:, 0]))
            for name, taken in times.items():
                wall, cpu = np.median(taken, axis=0) * 1e6
                ratio, spread = speed_up(taken, best)
                goal = f"  ({spread}; the bar is {bar})" if name == "isolate" else ""
                print(f"{label:9}{name:21}{wall:10.1f}{cpu:10.1f}{ratio:19.2f}{goal}", flush=True)


if __name__ == "__main__":
    main()
