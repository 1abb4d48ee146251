"""Five datasets, from no work at all to real decoding. `make(index)` gives a sample of one shape for each."""

import io

import numpy as np
import open3d
import pyfftw.builders
import torch
from PIL import Image


class Workload(torch.utils.data.Dataset):
    #: A few seconds of an epoch under the stock loader, on two cores.
    length = 0
    batch_size = 32
    shape = ()

    def __init__(self, length=None):
        self.length = length or self.length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Tiny(Workload):
    """784 floats, and no work."""

    length = 64_000
    shape = (784,)

    def __init__(self, length=None):
        super().__init__(length)
        self.rows = np.random.default_rng(0).random((256, 784), np.float32)

    def make(self, index):
        return self.rows[index % 256]


class Spectrogram(Workload):
    """250 kB, through pyFFTW."""

    length = 3200
    shape = (244, 257)

    def __init__(self, length=None):
        super().__init__(length)
        self.sound = np.random.default_rng(0).normal(size=64_000).astype(np.float32)
        self.window = np.hanning(512).astype(np.float32)

    def make(self, index):
        frames = np.lib.stride_tricks.sliding_window_view(self.sound[index % 1000 :], 512)[::256][:244] * self.window
        spectrum = pyfftw.builders.rfft(frames, planner_effort="FFTW_ESTIMATE", threads=1)()
        return np.log1p(np.abs(spectrum))


class Cloud(Workload):
    """25 kB: Open3D thins out 20,000 points and estimates their normals."""

    length = 768
    shape = (1024, 6)

    def __init__(self, length=None):
        super().__init__(length)
        self.points = np.random.default_rng(0).random((20_000, 3))

    def make(self, index):
        cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(self.points + index % 7))
        cloud = cloud.voxel_down_sample(0.1)
        cloud.estimate_normals(open3d.geometry.KDTreeSearchParamKNN(16))
        return np.resize(np.hstack([cloud.points, cloud.normals]), (1024, 6)).astype(np.float32)


class Photo(Workload):
    """A JPEG, decoded to 3 x 224 x 224 floats."""

    length = 1920
    shape = (3, 224, 224)

    def __init__(self, length=None):
        super().__init__(length)
        coarse = np.random.default_rng(0).integers(0, 255, (32, 32, 3), np.uint8)
        file = io.BytesIO()
        Image.fromarray(coarse).resize((256, 256), Image.BICUBIC).save(file, "JPEG", quality=90)
        self.jpeg = file.getvalue()

    def make(self, index):
        corner = index % 32
        image = Image.open(io.BytesIO(self.jpeg)).crop((corner, corner, corner + 224, corner + 224))
        return (np.ascontiguousarray(np.asarray(image).transpose(2, 0, 1), np.float32) / 255 - 0.5) / 0.25


class Volume(Workload):
    """8 MB, scaled."""

    length = 320
    shape = (128, 128, 128)
    batch_size = 2

    def __init__(self, length=None):
        super().__init__(length)
        self.voxels = np.random.default_rng(0).random((128, 128, 128), np.float32)

    def make(self, index):
        return self.voxels * np.float32(index % 7 + 1)


WORKLOADS = {"tiny": Tiny, "FFT": Spectrogram, "cloud": Cloud, "JPEG": Photo, "volume": Volume}


def drain(batches):
    """Reads a value from each sample, as a trainer at least would."""
    count = 0
    for batch in batches:
        tensor = getattr(batch, "input", batch)
        tensor.view(len(tensor), -1)[:, 0].sum()
        count += len(tensor)
    return count
