"""Bad samples of Open3D, numba and libjpeg. Each test is a script of its own."""

import ctypes.util
import importlib.metadata
import json
import re
import subprocess

import numpy as np
import pytest
from marks import needs
from scripts import run_command, run_script

from isolate._diagnosis import reportfile

EPOCH = """
import json, isolate
from real_datasets import *
from torch.utils.data import DataLoader
dataset = isolate.sandboxed({}, on_crash=lambda failure: -1, {})
samples = list(DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="fork"))
print(json.dumps([[isinstance(one, int) and one < 0 for one in samples], [one.report for one in isolate.failures()]]))
"""


def epoch(folder, dataset, options=""):
    """Which samples were replaced, and the reports."""
    replaced, reports = json.loads(run_script(folder, EPOCH.format(dataset, options)).stdout.splitlines()[-1])
    return [index for index, flag in enumerate(replaced) if flag], [reportfile.load(path) for path in reports]


@needs("open3d", "torch")
def test_open3d_on_an_empty_cloud_and_on_identical_points(tmp_path):
    replaced, failures = epoch(tmp_path, "Clouds()", "start='fork'")
    assert replaced == [failure.index for failure in failures] == [1, 2]
    for failure, line in zip(failures, ["select_by_index([0])", "create_from_point_cloud_poisson"], strict=True):
        assert failure.library.startswith("open3d")
        assert (failure.library_version, failure.signal) == (importlib.metadata.version(failure.library), "SIGSEGV")
        assert re.search(rf"your code +real_datasets.py:\d+ in __getitem__: .*{re.escape(line)}", str(failure))


@needs("open3d")
def test_a_triangle_out_of_bounds_gets_no_other_sample_blamed(tmp_path):
    code = """
    import isolate
    from real_datasets import *
    for seed in range(3):
        before = len(isolate.failures())
        assert wrong_meshes(seed) == []
        assert {failure.index for failure in isolate.failures()[before:]} <= {Meshes(seed).guilty}
    """
    assert "isolate: Meshes[" in run_script(tmp_path, code).stderr


@needs("open3d")
@pytest.mark.skipif(not ctypes.util.find_library("c_malloc_debug"), reason="needs glibc's heap checks")
def test_heap_checks_find_the_triangles_sample(tmp_path):
    (tmp_path / "made.py").write_text("from real_datasets import Meshes\ndef make(): return Meshes(1)")
    guilty = np.random.default_rng(1).integers(5, 30)
    result = run_command(tmp_path, "scan", "made:make", "--check-heap", "--workers", 1)
    assert re.search(rf"Meshes: 1 of 60 samples is bad\n.*: {guilty}\n", result.stdout), result.stderr


@needs("numba", "torch")
def test_numba_wrapping_an_infinite_angle(tmp_path):
    code = """
    import isolate
    from real_datasets import *
    from torch.utils.data import DataLoader
    list(DataLoader(isolate.sandboxed(Headings(), timeout=1), num_workers=1, multiprocessing_context="fork"))
    """
    text = run_script(tmp_path, code, status=1).stderr
    assert "isolate.HangError: Headings[2] timed out in code compiled by numba" in text
    assert "in __getitem__: return compiled_wrap()(self.angles[index])" in text


DECODER = """
#include <stdio.h>
#include <jpeglib.h>
int width_of(const char *path) {
    struct jpeg_decompress_struct image;
    struct jpeg_error_mgr errors;
    FILE *file = fopen(path, "rb");
    image.err = jpeg_std_error(&errors);
    jpeg_create_decompress(&image);
    jpeg_stdio_src(&image, file);
    jpeg_read_header(&image, TRUE);
    int width = image.image_width;
    jpeg_destroy_decompress(&image);
    fclose(file);
    return width;
}
"""


@needs("PIL", "torch")
def test_libjpeg_exits_on_a_file_that_is_no_image(tmp_path):
    from PIL import Image

    (tmp_path / "decoder.c").write_text(DECODER)
    if subprocess.run(["cc", "-shared", "-fPIC", "-o", "decoder.so", "decoder.c", "-ljpeg"], cwd=tmp_path).returncode:
        pytest.skip("needs libjpeg's headers")
    Image.new("RGB", (8, 8)).save(tmp_path / "good.jpg")
    (tmp_path / "page.jpg").write_text("<html>404</html>")
    replaced, (failure,) = epoch(
        tmp_path, "Photos('./decoder.so', ['good.jpg', 'page.jpg', 'good.jpg'])", "start='fork'"
    )
    assert (replaced, failure.index, failure.exit_code) == ([1], 1, 1)
    assert failure.library.startswith("libjpeg")
    assert failure.output[-1].startswith("Not a JPEG file")
