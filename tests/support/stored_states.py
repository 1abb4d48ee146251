"""The loaders whose states tests/formats/loader-states-1.json holds. To add a format, run this file for a new name."""

import itertools
import json
import sys
from pathlib import Path

import torch
from loader_support import Noisy, Resumable, Stream, plain
from resume_support import DrawsAsItGoes, Positioned, seed_all

import isolate


def fill(record, options, out):
    out.copy_(record["noise"])


def listed(**arguments):
    return isolate.DataLoader(Noisy(10), 2, **arguments)


#: Each loader, and the number of batches before its state.
LOADERS = {
    "shuffled": (lambda: listed(shuffle=True, num_workers=1), 2),
    "no workers": (lambda: listed(sampler=DrawsAsItGoes()), 1),
    "own state": (lambda: listed(sampler=Positioned()), 3),
    "stream": (lambda: isolate.DataLoader(Stream(10), 2, num_workers=2), 2),
    "stream with a state": (lambda: isolate.DataLoader(Resumable(200), 20, num_workers=1), 7),
    "batcher": (lambda: isolate.Batcher(Noisy(10), fill, shape=4, dtype=torch.float64, sampler="permutation"), 4),
}


def rest_of(batches):
    seed_all(2)
    return repr([plain(batch) for batch in batches])


if __name__ == "__main__":
    stored = {}
    for name, (make, count) in LOADERS.items():
        seed_all(1)
        batches = iter(loader := make())
        list(itertools.islice(batches, count))
        stored[name] = {"state": loader.state_dict(), "rest": rest_of(batches)}
    Path(sys.argv[1]).write_text(json.dumps(stored, indent=1) + "\n")
