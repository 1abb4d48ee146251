"""What the scripts in this folder share. Like them, it knows nothing of isolate."""

import json
import os
import random

import faults
import numpy as np
import torch

LENGTH, BAD, EPOCHS = 16, 5, 2


def decode(index, is_damaged):
    """The index, and a draw from each global generator."""
    if is_damaged and index == BAD:
        faults.library().segfault()
    return torch.tensor([float(index), random.random(), np.random.random(), torch.rand(()).item()])


class Records(torch.utils.data.Dataset):
    def __init__(self, is_damaged):
        self.is_damaged = is_damaged

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return decode(index, self.is_damaged)


def main(train):
    """`train(is_damaged)` returns the batches that its model saw. It runs on sound data, and then on damaged data."""
    for name in ("sound", "damaged"):
        torch.manual_seed(1)
        batches = [batch.tolist() for batch in train(name == "damaged")]
        with open(f"{name}-{os.environ.get('RANK', 0)}.json", "w") as file:
            json.dump(batches, file)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
