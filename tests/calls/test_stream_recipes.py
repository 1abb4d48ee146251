"""The manual's recipes for passing over an item of a stream, run as they are printed."""

import io
import re
import tarfile

import numpy as np
import pytest
from scripts import ROOT, run_script

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("torch")

CUT_OFF, CRASHES = 2, 7
#: A decoder for one more format, which crashes in native code.
SETTING = """
    import sys, faults, isolate, torch
    from PIL import Image

    Image.preinit()
    Image.register_open("CRASH", lambda *_: faults.library().segfault(), lambda start: start.startswith(b"CRASH"))
"""
MAIN = """
    if __name__ == "__main__":
        plain = decode_image.function
        for loader, workers in (torch.utils.data.DataLoader, 2), (isolate.DataLoader, 2), (isolate.DataLoader, 0):
            batches = loader(globals()[sys.argv[1]](sys.argv[2:]), 2, num_workers=workers)
            decoded = [batch for batch in batches if batch["pixels"].shape[1:] == (48, 48, 3)]
            print(sorted(int(key) for batch in decoded for key in batch["key"]))
        print(sorted({one.cause for one in isolate.failures()}))
        decode_image = plain
        try:
            list(isolate.DataLoader(globals()[sys.argv[1]](sys.argv[2:3]), 2, num_workers=1, start="fork"))
        except OSError:
            print("without the sandbox it raises")
"""


def encoded(number):
    out = io.BytesIO()
    Image.fromarray(np.random.default_rng(number).integers(0, 255, (48, 48, 3), dtype="u1")).save(out, "JPEG")
    return b"CRASH" * 9 if number == CRASHES else out.getvalue()[: 900 if number == CUT_OFF else None]


def write_parquet(path, numbers):
    import pyarrow
    import pyarrow.parquet

    images = [{"bytes": encoded(number), "path": f"{number}.jpg"} for number in numbers]
    pyarrow.parquet.write_table(pyarrow.table({"key": list(numbers), "image": images}), path)


def write_tar(path, numbers):
    with tarfile.open(path, "w") as archive:
        for number in numbers:
            entry = tarfile.TarInfo(f"{number}.jpg")
            entry.size = len(data := encoded(number))
            archive.addfile(entry, io.BytesIO(data))


@pytest.mark.parametrize(
    ("library", "recipe", "write", "suffix"),
    [
        ("datasets", "hugging_face_stream", write_parquet, "parquet"),
        ("webdataset", "webdataset_stream", write_tar, "tar"),
    ],
)
def test_a_cut_off_file_and_a_crash_cost_one_item_each(tmp_path, monkeypatch, library, recipe, write, suffix):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    pytest.importorskip(library)
    shards = [tmp_path / f"{shard}.{suffix}" for shard in range(2)]
    for shard, path in enumerate(shards):
        write(path, range(6 * shard, 6 * shard + 6))
    manual = (ROOT / "docs/failures.md").read_text().partition("## Pass over an item of a stream")[2]
    blocks = re.findall(r"```python\n(.*?)```", manual.partition("\n## ")[0], re.DOTALL)
    said = run_script(tmp_path, SETTING, *blocks, MAIN, words=[recipe, *shards]).stdout.splitlines()
    good = [number for number in range(12) if number not in (CUT_OFF, CRASHES)]
    assert said == [*[str(good)] * 3, "['exception', 'signal']", "without the sandbox it raises"]
