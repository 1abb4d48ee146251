"""isolate's loaders beside the stock one, SPDL and torchdata, with 2 workers: python bench/loaders.py

Every epoch starts and stops its own workers, and that is part of its time.
"""

from functools import partial

import numpy as np
import torch
from loader_peers import SETTINGS
from measure import interleaved, read_arguments, speed_up
from workloads import WORKLOADS

#: What to reach. No workload may be slower than under SPDL or torchdata either.
BARS = {"tiny": "5 of stock", "volume": "4.5 of stock", **dict.fromkeys(["FFT", "cloud", "JPEG"], "0.85 of the limit")}
COLOURS = {"isolate.DataLoader": "#0b5fa5", "isolate.Batcher": "#56a8e8", "SPDL": "#999999", "torchdata": "#cfcfcf"}


def epoch(load, dataset):
    assert load(dataset) == len(dataset)


def compare(dataset, loaders, rounds):
    """For each loader: its quickest setting, and that one's times."""
    contenders = {
        (loader, setting): partial(epoch, load, dataset)
        for loader in loaders
        for setting, load in SETTINGS[loader].items()
    }
    times = interleaved(contenders, rounds)
    quickest = {
        loader: min(SETTINGS[loader], key=lambda setting: np.median(times[loader, setting][:, 0])) for loader in loaders
    }
    return {loader: (setting, times[loader, setting]) for loader, setting in quickest.items()}


def draw(ratios, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.9), layout="constrained")
    for place, (axes, (workload, row)) in enumerate(
        zip(figure.subplots(1, len(ratios), squeeze=False)[0], ratios.items(), strict=True)
    ):
        shown = [loader for loader in COLOURS if loader in row]
        bars = axes.bar(
            shown, [row[loader] for loader in shown], color=[COLOURS[loader] for loader in shown], label=shown
        )
        axes.bar_label(bars, fmt="%.2f", fontsize=8, padding=1, bbox={"color": "white", "pad": 0})
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="torch's DataLoader")
        axes.set(title=workload, xticks=[], yticks=[])
        axes.margins(y=0.12)
        axes.spines[["top", "right", "left"]].set_visible(False)
        if place == 0:
            figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    figure.suptitle("Samples a second, as a multiple of torch's DataLoader (2 workers; higher is better)", fontsize=10)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def add_options(parser):
    parser.add_argument("--chart", metavar="FILE.png", help="also draw the table")
    parser.add_argument("--no-peers", action="store_true", help="leave SPDL and torchdata out")


def main():
    arguments = read_arguments(__doc__, rounds=5, choices=WORKLOADS, extra=add_options)
    loaders = [loader for loader in SETTINGS if not (arguments.no_peers and loader in ("SPDL", "torchdata"))]
    torch.set_num_threads(1)  # as the peers' threads need; workers have it anyway
    ratios = {}
    for name in arguments.only:
        dataset = WORKLOADS[name]()
        results = compare(dataset, loaders, arguments.rounds)
        heads = f"{'samples/s':>10}{'CPU µs':>9}{'/ stock':>9}{'/ limit':>26}"
        print(f"\n{f'{name} (bar: {BARS[name]})':34}{heads}")
        for loader, (setting, taken) in results.items():
            wall, cpu = np.median(taken, axis=0) / len(dataset)
            ratio, spread = speed_up(taken, results["stock"][1])
            ratios.setdefault(name, {})[loader] = ratio
            share, share_spread = speed_up(taken, results["limit"][1])
            ratios_text = f"{ratio:9.2f}  {f'({spread})':18}{share:6.2f}  ({share_spread})"
            print(f"  {loader:20}{setting:12}{1 / wall:10.0f}{cpu * 1e6:9.0f}{ratios_text}", flush=True)
    if arguments.chart:
        draw(ratios, arguments.chart)


if __name__ == "__main__":
    main()
