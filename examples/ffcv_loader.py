"""FFCV beside PyTorch, on synthetic data: python examples/ffcv_loader.py {beside,typing,sound} [--plain]

beside   Importing FFCV starts numba's OpenMP threads. A PyTorch loader whose dataset and collate_fn use a parallel
         kernel then loses its forked workers. isolate.DataLoader runs it.
typing   A transform fails numba's typing in FFCV's background thread, and the loop waits for ever.
         isolate.sandboxed(loader) raises the TypingError.
sound    A working loader gives the same batches in a sandbox, over two shuffled epochs.

--plain leaves isolate out, so that `beside` dies and `typing` hangs until you press Ctrl-C.

FFCV 1.0.2 builds against Debian's libopencv-dev, libturbojpeg0-dev and pkg-config:

    pip install numba opencv-python-headless pytorch_pfn_extras terminaltables assertpy fastargs tqdm psutil
    pip install --no-deps ffcv==1.0.2
"""

import argparse
import hashlib
import os
import tempfile

# numba picks OpenMP by itself unless TBB is installed.
os.environ.setdefault("NUMBA_THREADING_LAYER", "omp")

import numba
import numpy as np
import torch
from ffcv.fields import IntField, NDArrayField
from ffcv.fields.decoders import IntDecoder, NDArrayDecoder
from ffcv.loader import Loader, OrderOption
from ffcv.pipeline.operation import Operation
from ffcv.transforms import ToTensor
from ffcv.writer import DatasetWriter

import isolate

LENGTH, WIDTH = 64, 16


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return np.arange(index, index + WIDTH, dtype=np.float32), index


@numba.njit(parallel=True)
def doubled(values):
    return values * 2


class DoubledRows(Rows):
    def __getitem__(self, index):
        return doubled(super().__getitem__(index)[0])


def collate_doubled(samples):
    return torch.from_numpy(doubled(np.stack(samples)))


class Untypable(Operation):
    """numba cannot compile this, and finds that out only when FFCV's thread first calls it."""

    def declare_state_and_memory(self, previous_state):
        return previous_state, None

    def generate_code(self):
        def untypable(rows, destination):
            return rows + "one"

        return untypable


def ffcv_loader(folder, *transforms):
    path = os.path.join(folder, "rows.beton")
    fields = {"row": NDArrayField(np.dtype("float32"), (WIDTH,)), "label": IntField()}
    DatasetWriter(path, fields, num_workers=1).from_indexed_dataset(Rows())
    pipelines = {"row": [NDArrayDecoder(), *transforms, ToTensor()], "label": [IntDecoder(), ToTensor()]}
    return Loader(path, batch_size=8, num_workers=1, order=OrderOption.RANDOM, seed=0, pipelines=pipelines)


def beside(folder, plain):
    print("FFCV gave", sum(len(rows) for rows, _ in ffcv_loader(folder)), "rows", flush=True)
    make = torch.utils.data.DataLoader if plain else isolate.DataLoader
    rows = torch.cat(list(make(DoubledRows(), batch_size=8, num_workers=2, collate_fn=collate_doubled)))
    assert rows[:, 0].tolist() == [4 * index for index in range(LENGTH)]
    print("PyTorch gave", len(rows), "rows")


def typing(folder, plain):
    loader = ffcv_loader(folder, Untypable())
    try:
        list(loader if plain else isolate.sandboxed(loader))
    except numba.TypingError as error:
        print("The loop got a TypingError:", str(error).splitlines()[1])


def sound(folder, plain):
    loader = ffcv_loader(folder) if plain else isolate.sandboxed(ffcv_loader(folder))
    for epoch in range(2):
        # FFCV reuses its buffers, so only the sandbox's batches may be kept without a copy.
        batches = [(rows.clone(), labels.clone()) for rows, labels in loader] if plain else list(loader)
        rows, labels = map(torch.cat, zip(*batches, strict=True))
        checksum = hashlib.sha256(rows.numpy().tobytes() + labels.numpy().tobytes()).hexdigest()[:12]
        print(f"epoch {epoch}: {len(batches)} of {len(loader)} batches, checksum {checksum}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scene", choices=["beside", "typing", "sound"])
    parser.add_argument("--plain", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        {"beside": beside, "typing": typing, "sound": sound}[arguments.scene](temporary, arguments.plain)
