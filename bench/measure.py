"""Times contenders side by side. They take turns within each round, so a slow minute slows them all."""

import argparse
import contextlib
import os
import platform
import time

import numpy as np
import psutil


def cpu_seconds():
    """Of this process and all its descendants, living or reaped."""
    me = psutil.Process()
    total = time.process_time() + me.cpu_times().children_user + me.cpu_times().children_system
    for process in me.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def interleaved(contenders, rounds, warm_up=True):
    """Each contender's (wall, CPU) seconds in each round, after a round of warming up."""
    times = {name: [] for name in contenders}
    for turn in range(rounds + warm_up):
        for name in list(contenders)[:: 1 if turn % 2 else -1]:
            cpu, wall = cpu_seconds(), time.perf_counter()
            contenders[name]()
            wall = time.perf_counter() - wall
            times[name].append((wall, cpu_seconds() - cpu))
    return {name: np.array(taken[warm_up:]) for name, taken in times.items()}


def speed_up(taken, baseline):
    """The median of the rounds' ratios, and their range."""
    ratios = baseline[:, 0] / taken[:, 0]
    return float(np.median(ratios)), f"{ratios.min():.2f} to {ratios.max():.2f}"


def read_arguments(description, rounds, choices=(), extra=None):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=rounds)
    if choices:
        parser.add_argument("--only", nargs="+", choices=list(choices), default=list(choices))
    if extra:
        extra(parser)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    machine = f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}"
    print(f"Python {platform.python_version()}, {machine}, {arguments.rounds} rounds", flush=True)
    return arguments
