"""One of a hundred point clouds is missing, and Open3D crashes on it: python examples/scans.py"""

import os
import tempfile

import numpy as np
import open3d as o3d
from torch.utils.data import DataLoader, Dataset

import isolate


class Scans(Dataset):
    def __init__(self, folder):
        self.files = [f"{folder}/{number:04}.ply" for number in range(100)]

    def __len__(self):
        return len(self.files)

    @isolate.sandboxed(describe=lambda scans, index: scans.files[index])
    def __getitem__(self, index):
        cloud = o3d.io.read_point_cloud(self.files[index])
        return np.asarray(cloud.select_by_index([0]).points)


def write_all_but(missing, files):
    cloud = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(np.eye(3)))
    for file in files[:missing] + files[missing + 1 :]:
        o3d.io.write_point_cloud(file, cloud)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.mkdir("scans")
        scans = Scans("scans")
        write_all_but(57, scans.files)
        try:
            list(DataLoader(scans, batch_size=10, num_workers=2))
        except isolate.CrashError as error:
            print(f"isolate.CrashError: {error.failure}\n")

        batches = isolate.DataLoader(scans, batch_size=10, num_workers=2, on_crash="replace")
        print("With on_crash='replace':", sum(map(len, batches)), "samples")
