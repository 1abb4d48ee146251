"""cloud with OpenMP's default settings, against OMP_NUM_THREADS=1: python bench/openmp.py

OpenMP reads its variables when it is loaded, so each setting has an interpreter of its own. It takes Open3D 0.19 to
show a difference, since 0.20 has TBB in place of OpenMP.
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import numpy as np
from measure import interleaved, read_arguments, speed_up

BAR = 0.85
SAMPLES = 256
WAYS = ["torch's loader", "isolate.DataLoader", "isolate.Batcher", "the decorator"]
SETTINGS = {"default": {}, "one thread": {"OMP_NUM_THREADS": "1"}}


def serve(workers):
    """Runs an epoch for each way that is named on the standard input."""
    import open3d
    from decorator import decorated
    from loader_peers import isolate_batcher, isolate_loader, stock
    from workloads import Cloud

    # Declaring a sandbox also ends the pool that importing Open3D 0.19 starts, which would hang torch's own workers.
    plain, sandboxed = Cloud(SAMPLES), decorated(Cloud)(SAMPLES)
    pairs = [(stock, plain), (isolate_loader, plain), (isolate_batcher, plain), (stock, sandboxed)]
    print(open3d.__version__, flush=True)
    for line in sys.stdin:
        load, dataset = pairs[WAYS.index(line.strip())]
        print(load(dataset, workers), flush=True)


def start(setting, workers):
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_", "KMP_"))}
    command = [sys.executable, __file__, "--serve", str(workers)]
    return subprocess.Popen(command, env=variables | setting, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def epoch(trainer, way):
    print(way, file=trainer.stdin, flush=True)
    assert trainer.stdout.readline() == f"{SAMPLES}\n"


def main():
    arguments = read_arguments(__doc__, 5, extra=lambda parser: parser.add_argument("--workers", type=int, default=2))
    with ExitStack() as stack:
        trainers = {name: stack.enter_context(start(setting, arguments.workers)) for name, setting in SETTINGS.items()}
        (version,) = {trainer.stdout.readline().strip() for trainer in trainers.values()}
        contenders = {(way, name): partial(epoch, trainers[name], way) for way in WAYS for name in SETTINGS}
        times = interleaved(contenders, arguments.rounds)
    print(f"\n{f'Open3D {version}':20}{'default':>22}{'OMP_NUM_THREADS=1':>22}")
    print(f"{f'bar {BAR}':20}{'samples/s  CPU µs':>22}{'samples/s  CPU µs':>22}{'ratio':>8}")
    for way in WAYS:
        medians = (np.median(times[way, name], axis=0) / SAMPLES for name in SETTINGS)
        cells = "".join(f"{1 / wall:14.0f}{cpu * 1e6:8.0f}" for wall, cpu in medians)
        ratio, spread = speed_up(times[way, "default"], times[way, "one thread"])
        print(f"{way:20}{cells}{ratio:8.2f}  ({spread})")


if __name__ == "__main__":
    serve(int(sys.argv[2])) if sys.argv[1:2] == ["--serve"] else main()
