"""Trains on JPEGs of which some are bad, and goes on from its checkpoint however often it is killed.

    python examples/preempted_training.py FOLDER

It fills an empty folder with photos: four are cut off, and one makes libjpeg end the process. Kill it at any moment
and start it again. The checksum of the weights at the end is that of an unbroken run.
"""

import ctypes
import io
import os
import random
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image, _imaging, features

import isolate

EPOCHS = 4
libjpeg = ctypes.CDLL(_imaging.__file__)  # Pillow's own copy


def width_of(data):
    """Reads the header as a hasty binding does: with libjpeg's default handler of errors, which calls exit()."""
    version, size = {"6.2": (62, 632), "8.0": (80, 656), "9.0": (90, 664)}[features.version_codec("jpg")]
    decoder, errors = (ctypes.c_void_p * (size // 8))(), ctypes.create_string_buffer(1024)
    libjpeg.jpeg_std_error(errors)
    decoder[0] = ctypes.addressof(errors)
    libjpeg.jpeg_CreateDecompress(decoder, version, ctypes.c_size_t(size))
    libjpeg.jpeg_mem_src(decoder, data, ctypes.c_ulong(len(data)))
    libjpeg.jpeg_read_header(decoder, True)
    width = ctypes.c_uint.from_buffer(decoder, 48).value
    libjpeg.jpeg_destroy_decompress(decoder)
    return width


class Photos(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.files = sorted(map(str, folder.glob("*.jpg")))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        data = Path(self.files[index]).read_bytes()
        left = random.randrange(width_of(data) - 32)
        pixels = np.asarray(Image.open(io.BytesIO(data)).crop((left, 0, left + 32, 32)), np.float32) / 255
        pixels = torch.from_numpy(pixels * np.random.uniform(0.8, 1.2)).permute(2, 0, 1)
        return pixels + 0.05 * torch.randn(3, 32, 32), index % 3


def make_photos(folder):
    folder.mkdir(parents=True)
    for number in range(120):
        pixels = np.random.default_rng(number).integers(0, 128, (48, 48, 3), dtype=np.uint8)
        pixels[..., number % 3] += 100
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
        data = bytearray(file.getvalue())
        if number in (7, 40, 41, 99):
            del data[len(data) // 2 :]
        if number == 57:
            data[data.index(b"\xff\xc0") + 9] = 0  # Its header now says that it has no colour components.
        (folder / f"{number:03}.jpg").write_bytes(data)


def generators():
    name, words, *rest = np.random.get_state()
    return random.getstate(), (name, words.tolist(), *rest), torch.get_rng_state()


def main(folder):
    if not (folder / "photos").exists():
        make_photos(scratch := folder / f"photos-{os.getpid()}")
        scratch.rename(folder / "photos")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    layers = (
        torch.nn.Conv2d(3, 8, 5, 3),
        torch.nn.ReLU(),
        torch.nn.Flatten(),
        torch.nn.Dropout(),
        torch.nn.Linear(800, 3),
    )
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    loader = isolate.DataLoader(
        Photos(folder / "photos"),
        batch_size=8,
        shuffle=True,
        num_workers=2,
        on_crash="replace",
        catch=OSError,
        max_failures=0.05,
        remember=folder / "bad.json",
        describe=lambda photos, index: photos.files[index],
    )
    parts, first_epoch = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if (folder / "checkpoint.pt").exists():
        saved = torch.load(folder / "checkpoint.pt", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        first_epoch, (of_python, of_numpy, of_torch) = saved["epoch"], saved["generators"]
        random.setstate(of_python), np.random.set_state(of_numpy), torch.set_rng_state(of_torch)

    for epoch in range(first_epoch, EPOCHS):
        for pixels, labels in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(pixels), labels)
            loss.backward()
            optimizer.step()
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**states, "epoch": epoch, "generators": generators()}, folder / "checkpoint.tmp")
            os.replace(folder / "checkpoint.tmp", folder / "checkpoint.pt")
            print(f"epoch {epoch} batch {states['loader']['batches']} loss {loss.item():.4f}", flush=True)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print(f"weights {zlib.crc32(weights):08x}, bad samples {loader.stats()['bad_samples']}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
