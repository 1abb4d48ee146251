"""A script that knows nothing of isolate. One of its hundred point clouds is missing, and Open3D crashes on that.

python examples/scans.py
python -m isolate run examples/scans.py
python -m isolate run --on-crash replace examples/scans.py

It writes its data to scans/ in the working folder.
"""

import os

import numpy as np
import open3d as o3d
from torch.utils.data import DataLoader, Dataset


class Scans(Dataset):
    def __init__(self, folder):
        self.files = [f"{folder}/{number:04}.ply" for number in range(100)]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        cloud = o3d.io.read_point_cloud(self.files[index])
        return np.asarray(cloud.select_by_index([0]).points)


if __name__ == "__main__":
    scans = Scans("scans")
    os.makedirs("scans", exist_ok=True)
    for file in scans.files[:57] + scans.files[58:]:
        o3d.io.write_point_cloud(file, o3d.geometry.PointCloud(o3d.utility.Vector3dVector(np.eye(3))))
    print(sum(map(len, DataLoader(scans, batch_size=10, num_workers=2))), "samples")
