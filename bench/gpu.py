"""Feeds a GPU beside torch's pinned loader, with a worker for each core: python bench/gpu.py

"copy" only brings each batch to the device. "ResNet-18" also makes a training step with it. Every epoch starts and
stops its own workers, and that is part of its time. The share in next() leaves out the first batch and the end.
"""

import os
import sys
import time
from functools import partial

import numpy as np
import torch
from measure import interleaved, read_arguments, speed_up
from torch import nn
from workloads import Photo, Volume

import isolate

#: The least multiple of torch's speed, and the largest share of a training step that is spent in next().
SPEED, SHARE = 1.0, 0.05
#: For each job: its workload, and its batches in an epoch on a GPU and on a CPU.
JOBS = {"copy-JPEG": (Photo, 400, 30), "copy-volume": (Volume, 400, 30), "ResNet-18": (Photo, 200, 4)}


def convolution(inputs, outputs, size, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.long = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3, 1)
        )
        self.short = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, images):
        return (self.long(images) + self.short(images)).relu()


def training_step(device):
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    model = nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head).to(device)
    assert sum(one.numel() for one in model.parameters()) == 11_689_512  # as ResNet-18 has
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def step(images):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), torch.arange(len(images), device=device))
        loss.backward()
        optimizer.step()
        loss.item()  # The step ends when the device is done, so next() cannot hide behind queued work.

    return step


def copy_into(record, options, out):
    out.copy_(torch.from_numpy(record))


def loaders(dataset, **options):
    return {
        "torch": torch.utils.data.DataLoader(dataset, **options),
        "isolate.DataLoader": isolate.DataLoader(dataset, **options),
        "isolate.Batcher": isolate.Batcher(dataset, copy_into, shape=dataset.shape, **options),
    }


def epoch(loader, device, step, pins, shares):
    iterator, waited, count = iter(loader), 0.0, 0
    for number in range(len(loader)):
        asked = time.perf_counter()
        batch = next(iterator)
        if number == 1:
            began = asked
        if number >= 1:
            waited += time.perf_counter() - asked
        tensor = getattr(batch, "input", batch)
        assert tensor.is_pinned() == pins
        step(tensor.to(device, non_blocking=True, copy=True))
        count += len(tensor)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    shares.append(waited / (time.perf_counter() - began))
    assert (next(iterator, None), count) == (None, len(loader.dataset))


def add_options(parser):
    parser.add_argument("--device", type=torch.device, default="cuda", help="cpu only tries this program out")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))


def main():
    arguments = read_arguments(__doc__, rounds=5, choices=JOBS, extra=add_options)
    device, pins = arguments.device, getattr(torch, "accelerator", torch.cuda).is_available()
    if is_gpu := device.type != "cpu":
        if device.type != "cuda" or not torch.cuda.is_available():
            sys.exit("This benchmark needs a GPU with CUDA, and torch finds none. --device cpu tries it out without.")
        torch.cuda.set_device(device.index or 0)
        print(f"{torch.cuda.get_device_name(device)}, {arguments.workers} workers")
    else:
        print(
            f"No GPU is used{'' if pins else ' and nothing is pinned'}, so these figures say nothing about feeding one."
        )
    for job in arguments.only:
        workload, on_gpu, on_cpu = JOBS[job]
        trains = job == "ResNet-18"
        size = (64 if is_gpu else 2) if trains else workload.batch_size
        dataset, step = workload(size * (on_gpu if is_gpu else on_cpu)), training_step(device) if trains else len
        built = loaders(dataset, batch_size=size, num_workers=arguments.workers, pin_memory=pins)
        shares = {name: [] for name in built}
        contenders = {name: partial(epoch, loader, device, step, pins, shares[name]) for name, loader in built.items()}
        times = interleaved(contenders, arguments.rounds)
        print(f"\n{f'{job}, batches of {size}':30}{'samples/s':>10}{'CPU µs':>9}{'in next()':>11}{'/ torch':>9}")
        for name, taken in times.items():
            wall, cpu = np.median(taken, axis=0) / len(dataset)
            (ratio, spread), share = speed_up(taken, times["torch"]), np.median(shares[name][1:])
            is_met = ratio >= SPEED and (share < SHARE or not trains)
            verdict = "" if name == "torch" or not is_gpu else "  meets the target" if is_met else "  MISSES the target"
            print(
                f"  {name:28}{1 / wall:10.0f}{cpu * 1e6:9.0f}{share:11.1%}{ratio:9.2f}  ({spread}){verdict}", flush=True
            )
    print(
        f"\nTargets on a GPU: {SPEED:g} of torch's speed or more, and under {SHARE:.0%} of a ResNet-18 step in next()."
    )


if __name__ == "__main__":
    main()
