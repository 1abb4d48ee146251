"""Datasets of named records, some of which crash. Each try at a bad one leaves a line in the file `tries`."""

import os
import signal
from pathlib import Path


def crash(name):
    with open("tries", "a") as file:
        print(name, file=file)
    os.kill(os.getpid(), signal.SIGSEGV)


def tried():
    """The bad records that were loaded since the last call."""
    path = Path("tries")
    names = set(path.read_text().split()) if path.exists() else set()
    path.unlink(missing_ok=True)
    return names


class Files:
    """The sample of `train/7.jpg` is 7, and that of `val/7.jpg` too."""

    def __init__(self, length=8, bad=(), split="train"):
        self.files = [f"{split}/{number}.jpg" for number in range(length)]
        self.labels = [0] * length
        self.bad = {f"{split}/{number}.jpg" for number in bad}

    def __len__(self):
        return len(self.labels)

    def name(self, index):
        return self.files[index]

    def __getitem__(self, index):
        if (name := self.name(index)) in self.bad:
            crash(name)
        return int(Path(name).stem)


class Counted:
    """It has no lists. The samples are the numbers from `start` on."""

    def __init__(self, length=8, bad=(), start=0):
        self.length, self.bad, self.start = length, set(bad), start

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index + self.start in self.bad:
            crash(index + self.start)
        return index + self.start


def name_of(dataset, index):
    return dataset.name(index)


def missing(failure):
    return -1


def samples(dataset):
    return [dataset[index] for index in range(len(dataset))]


def flat(loader):
    return [int(number) for batch in loader for number in batch]
