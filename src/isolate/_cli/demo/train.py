"""A training script that knows nothing of isolate. One of its 128 sweeps has a point far outside the grid."""

from __future__ import annotations

import json
import resource
from typing import Any

import numba
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

CELLS = 4096


def splat(grid: Any, cells: Any) -> None:
    for cell in cells:
        grid[cell] += 1


compiled_splat = numba.njit("void(float32[:], int64[:])")(splat)


def cells_of(index: int) -> Any:
    cells = np.random.default_rng(index).integers(0, CELLS, 1000)
    if index == 57:
        cells[0] = 1 << 44
    return cells


class Sweeps(Dataset[Any]):
    def __len__(self) -> int:
        return 128

    def __getitem__(self, index: int) -> Any:
        grid = np.zeros(CELLS, np.float32)
        compiled_splat(grid, cells_of(index))
        return index, grid


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    model = torch.nn.Linear(CELLS, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    steps = in_place = 0
    for indices, grids in DataLoader(Sweeps(), batch_size=16, num_workers=2):
        optimizer.zero_grad()
        model(grids).square().mean().backward()
        optimizer.step()
        for position, (index, grid) in enumerate(zip(indices.tolist(), grids, strict=True), 16 * steps):
            in_place += index == position and np.array_equal(grid, np.bincount(cells_of(index), minlength=CELLS))
        steps += 1
    verdict = "right" if (steps, in_place) == (8, 127) else "wrong"
    print(json.dumps({verdict: f"{steps} of 8 steps; {in_place} of 128 samples are unchanged and in their place"}))
