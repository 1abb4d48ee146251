"""Loads samples while sandboxes are killed, stopped and crash: python bench/stress.py [decorator] [loader] [linear]

Every sample is checked by value and by place. It exits with 1 if one is wrong, if anything leaks, or if a cost grows
faster than its cause. The seed fixes which samples crash and when signals are ordered, but not where they land.
"""

import argparse
import collections
import contextlib
import faulthandler
import gc
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from stress_faults import Saboteur, Treacherous, stand_in

import isolate

BATCH, WORKERS = 64, 2
CHECKPOINTS = 20
HANG_SECONDS = 600
#: How far the highest reading of the second half may lie above that of the first. A batch in flight, a worker's own
#: sandbox or a zombie that is not yet noticed may be in one reading and not in another. A leak for each fault is more.
SLACK = {"MB": 20, "sandbox MB": 40, "descriptors": 8, "mappings": 60, "processes": 2 * WORKERS, "zombies": 2 * WORKERS}
SLACK["descriptors"] += 21  # Two spares and their template come and go with the rate of crashes.
#: Ten times the size may cost this many times as much. A quadratic cost would show as 100.
MAX_GROWTH = 25
#: A sample may meet its own crash, an earlier one's late crash and a crashing start, all in a row.
PATIENT = {"start": "fork", "retries": 4, "max_failures": None}


def by_decorator(dataset, options):
    sandboxed = isolate.sandboxed(dataset, **options)
    for index in dataset.indices():
        yield sandboxed[index]
        if dataset.plan.get(index) == "idle":
            time.sleep(0.01)


def collate(samples):
    from torch.utils.data import default_collate

    return [index for index, _ in samples], default_collate([values for _, values in samples])


def by_loader(dataset, options):
    sampler = type("Sampler", (), {"__iter__": lambda self: dataset.indices(), "__len__": lambda self: len(dataset)})()
    loader = isolate.DataLoader(dataset, BATCH, sampler=sampler, num_workers=WORKERS, collate_fn=collate, **options)
    for indices, values in loader:
        yield from zip(indices, values.numpy(), strict=True)


#: With the sizes of their samples, in 8-byte values. Those of 8,000 and more, and whole batches, use shared memory.
WAYS = {"decorator": (by_decorator, [128] * 13 + [8000, 128, 30_000]), "loader": (by_loader, [128])}


def reading(saboteur):
    trainer, states, sizes = psutil.Process(), [], [0]
    for process in trainer.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.pid != saboteur.pid:
                states.append(process.status())
                sizes.append(process.memory_full_info().uss)
    return {
        "MB": round(trainer.memory_info().rss / 1e6),
        "sandbox MB": round(max(sizes) / 1e6),
        "descriptors": trainer.num_fds(),
        "mappings": Path("/proc/self/maps").read_text().count("\n"),
        "processes": len(states),
        "zombies": states.count(psutil.STATUS_ZOMBIE),
    }


def endure(way, count, faults, seed):
    """Prints the run's figures, and returns what went wrong."""
    load, sizes = WAYS[way]
    strikes = set(random.Random(seed + 1).sample(range(count), faults))
    saboteur, readings, problems, blamed_before = Saboteur(seed), [], [], len(isolate.failures())
    held = collections.deque()  # Each is checked again when it leaves, after its sandbox has moved on or died.
    with tempfile.TemporaryDirectory() as folder:
        dataset = Treacherous(count, faults, sizes, seed, folder)
        options = {"on_crash": partial(stand_in, sizes), "setup": Treacherous.set_up, "report_dir": f"{folder}/reports"}
        began, place = time.monotonic(), -1
        for place, (index, values) in enumerate(load(dataset, {**options, **PATIENT})):
            held.append((index, values))
            if index != place or not dataset.is_right(place, values):
                problems.append(f"sample {place} arrived wrong")
            if len(held) > 200 and not dataset.is_right(*held.popleft()):
                problems.append(f"sample {place - 200} changed while it was held")
            if place in strikes:
                saboteur.strike()
            if place % (count // CHECKPOINTS) == 0:
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
                readings.append(reading(saboteur))
        faulthandler.cancel_dump_traceback_later()
        seconds, signals = time.monotonic() - began, saboteur.finish()
        crashes, starts = dataset.crashes(), Path(folder, "starts").stat().st_size
    blamed, bad = {failure.index for failure in isolate.failures()[blamed_before:]}, dataset.bad
    del dataset, options, held, values
    gc.collect()

    print(f"\n{way}: {place + 1:,} samples in {seconds:.0f} s, {len(problems)} wrong, from {starts:,} processes")
    print("  signals:", ", ".join(f"{number} {name}" for name, number in sorted(signals.items())))
    print("  crashes:", ", ".join(f"{number} {stage}" for stage, number in sorted(crashes.items())))
    print(f"  blamed:  {len(blamed & bad)} of {len(bad)} bad samples, and {len(blamed - bad)} good ones")
    print(f"  {'highest reading':16}{'first half':>12}{'second half':>12}{'afterwards':>12}")
    after, middle = reading(saboteur), len(readings) // 2
    for name, slack in SLACK.items():
        early, late = (max(one[name] for one in half) for half in (readings[:middle], readings[middle:]))
        print(f"  {name:16}{early:12}{late:12}{after[name]:12}")
        problems += [f"{name} grew from {early} to {late}"] * (late > early + slack)
    problems += [f"{place + 1} samples came, not {count}"] * (place + 1 != count)
    problems += [f"the blame is wrong for {sorted(blamed ^ bad)}"] * (blamed != bad)
    return problems + [f"{after['processes']} processes are left"] * bool(after["processes"])


@isolate.sandboxed
def call(function, *args):
    return function(*args)


def nested(depth):
    return [np.ones(8) for _ in range(50)] + ([nested(depth - 1)] if depth else [])


def log(count):
    for number in range(count):
        logging.getLogger("stress").warning("record %d", number)


class Listed:
    def __init__(self, count):
        self.paths = [f"scans/{number}.ply" for number in range(count)]

    def __getitem__(self, index):
        return self.paths[index]


def first_samples(count):
    dataset = isolate.sandboxed(Listed(count))
    return [dataset[index] for index in range(100)]


#: The usual size of each, and the work for a size.
GROWTHS = {
    "bytes in a result": (16_000_000, lambda size: call(np.ones, size, np.uint8)),
    "bytes in an argument": (16_000_000, lambda size: call(np.max, np.ones(size, np.uint8))),
    "arrays in a result": (10_000, lambda size: call(lambda: [np.ones(8) for _ in range(size)])),
    "levels of nesting": (30, lambda size: [call(nested, size) for _ in range(5)]),
    "calls": (2000, lambda size: [call(int, number) for number in range(size)]),
    "results held": (1000, lambda size: [call(np.ones, 7000) for _ in range(size)]),
    "bytes printed": (5_000_000, lambda size: call(lambda: print("x" * size))),
    "log records": (1000, lambda size: call(log, size)),
    "entries in a dataset": (100_000, first_samples),
}


def usage():
    """CPU seconds and peak resident bytes, of this process."""
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return np.array([time.process_time(), int(peak) * 1024])


def cost_of(name, size, answer):
    logging.getLogger("stress").addHandler(logging.NullHandler())
    with open(os.devnull, "w") as sys.stdout:
        before = call(usage) + usage()
        GROWTHS[name][1](size)
        answer.send(call(usage) + usage() - before)


def linear(scale):
    """Each cost is that of caller and sandbox together, in a process of its own."""
    context, problems = multiprocessing.get_context("fork"), []
    print(f"\n{'linear':22}{'size':>12}{'CPU ms':>9}{'at 10x':>9}{'ratio':>7}{'peak MB':>9}{'at 10x':>9}")
    for name, (usual, _) in GROWTHS.items():
        size, costs = max(1, int(usual * scale)), []
        for times in (1, 10):
            ours, theirs = context.Pipe()
            process = context.Process(target=cost_of, args=(name, size * times, theirs))
            process.start()
            theirs.close()
            costs.append(ours.recv() * [1e3, 1e-6])
            process.join()
        (cpu, memory), (more_cpu, more_memory) = costs
        print(f"{name:22}{size:12,}{cpu:9.0f}{more_cpu:9.0f}{more_cpu / cpu:7.1f}{memory:9.0f}{more_memory:9.0f}")
        if more_memory > MAX_GROWTH * max(memory, 1):
            problems.append(f"memory is not linear in the {name}")
        if scale >= 1 and more_cpu > MAX_GROWTH * cpu:  # Shorter times are mostly noise.
            problems.append(f"time is not linear in the {name}")
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["linear", *WAYS], help="all three, if none is named")
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--faults", type=int, default=300, help="this many crashes, and as many orders to signal")
    parser.add_argument("--scale", type=float, default=1, help="of the sizes in the linear part")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if set(given.parts) - {"linear", *WAYS}:
        parser.error(f"the parts are linear, {', '.join(WAYS)}")
    if not 0 <= 2 * given.faults < given.samples or given.samples < CHECKPOINTS:
        parser.error(f"--samples must be at least {CHECKPOINTS}, and more than twice --faults")
    logging.getLogger("isolate").setLevel(logging.ERROR)
    problems = []
    for part in given.parts:
        problems += linear(given.scale) if part == "linear" else endure(part, given.samples, given.faults, given.seed)
    if problems:
        sys.exit("\n".join(["FAILED", *problems[:20]]))


if __name__ == "__main__":
    main()
