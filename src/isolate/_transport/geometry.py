"""How Open3D's legacy geometry is pickled. Open3D cannot, but each kind is a few lists that can be read and set."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from isolate._transport.arrays import Reduction

_MESH = ("vertices", "vertex_normals", "vertex_colors")
_FIELDS = {
    "PointCloud": ("points", "normals", "colors", "covariances"),
    "LineSet": ("points", "lines", "colors"),
    "TetraMesh": (*_MESH, "tetras"),
    "TriangleMesh": (*_MESH, "triangles", "triangle_normals", "triangle_uvs", "triangle_material_ids"),
}


def is_geometry(kind: type) -> bool:
    module = str(kind.__module__)
    legacy = module.startswith("open3d.") and module.endswith(".geometry") and ".t." not in module
    return legacy and kind.__name__ in (*_FIELDS, "Image")


def reduce_geometry(geometry: Any) -> Reduction:
    name = type(geometry).__name__
    if name == "Image":
        return _image, (None if geometry.is_empty() else np.asarray(geometry),)
    arrays = {field: np.asarray(vector) for field in _FIELDS[name] if len(vector := getattr(geometry, field))}
    lists = {}
    if name == "TriangleMesh":
        lists = {"textures": list(geometry.textures), "adjacency_list": list(geometry.adjacency_list)}
    return _geometry, (name, arrays, lists)


def _image(pixels: Any) -> Any:
    kind = importlib.import_module("open3d").geometry.Image
    return kind() if pixels is None else kind(np.array(pixels))


def _geometry(name: str, arrays: dict[str, Any], lists: dict[str, list[Any]]) -> Any:
    geometry = getattr(importlib.import_module("open3d").geometry, name)()
    for field, array in arrays.items():
        setattr(geometry, field, type(getattr(geometry, field))(np.array(array)))
    for field, items in lists.items():
        if items:
            setattr(geometry, field, items)
    return geometry
