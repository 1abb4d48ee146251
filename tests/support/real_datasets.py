"""Bad samples of real libraries. Importing these libraries spoils later forks, so only scripts import this."""

import ctypes
import functools
import math

import numpy as np

import isolate


class Clouds:
    def __init__(self):
        import open3d  # noqa: F401

    def __len__(self):
        return 4

    def __getitem__(self, index):
        import open3d

        points = {1: np.zeros((0, 3)), 2: np.ones((300, 3))}.get(index, np.random.default_rng(index).random((300, 3)))
        cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points))
        if index == 2:
            cloud.estimate_normals()
            open3d.geometry.TriangleMesh.create_from_point_cloud_poisson(cloud, depth=5)
        return np.asarray(cloud.select_by_index([0]).points)


class Meshes:
    """In one mesh, a triangle names the vertex after the last, so its normal is written past the end of a block."""

    def __init__(self, seed):
        import open3d  # noqa: F401

        self.seed = seed
        self.guilty = int(np.random.default_rng(seed).integers(5, 30))

    def __len__(self):
        return 60

    def load(self, index):
        import open3d

        draw = np.random.default_rng([self.seed, index]).integers
        count = draw(50, 2000)
        triangles = draw(0, count, (2 * count, 3), np.int32)
        if index == self.guilty:
            triangles[0, 0] = count
        vertices = open3d.utility.Vector3dVector(draw(0, 1000, (count, 3)) / 1000)
        mesh = open3d.geometry.TriangleMesh(vertices, open3d.utility.Vector3iVector(triangles))
        mesh.compute_vertex_normals()
        return np.asarray(mesh.vertex_normals)

    @isolate.sandboxed(on_crash=lambda failure: None, timeout=20)
    def __getitem__(self, index):
        return self.load(index)


def wrong_meshes(seed):
    """The innocent samples that were replaced or altered."""
    meshes = Meshes(seed)
    samples = [meshes[index] for index in range(len(meshes))]
    innocent = set(range(len(meshes))) - {meshes.guilty}
    return [index for index in innocent if not np.array_equal(samples[index], meshes.load(index))]


@functools.cache
def compiled_wrap():
    import numba

    @numba.njit("float64(float64)")
    def wrap(angle):
        while angle > math.pi:
            angle -= 2 * math.pi
        return angle

    return wrap


class Headings:
    def __init__(self):
        self.angles = [1.0, 7.0, math.inf, 2.0]
        compiled_wrap()

    def __len__(self):
        return len(self.angles)

    def __getitem__(self, index):
        return compiled_wrap()(self.angles[index])


class Photos:
    """libjpeg's default handler of errors prints a line and calls exit(1)."""

    def __init__(self, library, files):
        self.library, self.files = library, files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return ctypes.CDLL(self.library).width_of(self.files[index].encode())
