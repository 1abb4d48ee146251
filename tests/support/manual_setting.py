"""The things that the manual's examples take for granted. test_manual.py runs each page in this module's namespace."""

import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import cffi
import faults
import numpy as np
import torch
from torch.utils.data import Dataset

import isolate

BAD = 5


class Scans(Dataset):
    def __init__(self, root):
        self.files = [f"{root}/{number}.ply" for number in range(40)]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        if index == BAD:
            faults.library().segfault()
        return np.full(3, index)


def make_dataset():
    return Scans("scans")


def decode(record):
    return torch.full((3, 32, 32), float(record.number))


def fftw_names():
    ffi = cffi.FFI()
    ffi.cdef("void *fftw_plan_dft_1d(int, void *, void *, int, unsigned); void fftw_execute(void *);")
    source, spectrum = np.ones(8, complex), np.zeros(8, complex)
    buffers = {"source": ffi.from_buffer(source), "target": ffi.from_buffer(spectrum), "spectrum": spectrum}
    return {"ffi": ffi, "size": 8, "FORWARD": -1, "ESTIMATE": 64, **buffers}


def write_files(code):
    """Those that the examples name, in the working folder."""
    if "libcodec.so" in code:
        source = b"int codec_version(void) { return 7; }"
        subprocess.run(["cc", "-shared", "-x", "c", "-o", "libcodec.so", "-"], input=source, check=True)
        ctypes.CDLL(os.path.abspath("libcodec.so"))
    if "bad-samples.json" in code:
        subprocess.run([sys.executable, "-m", "isolate", "scan", "manual_setting:make_dataset"], check=False)
        assert len(json.loads(Path("bad-samples.json").read_text())["samples"]) == 1
    for folder in re.findall(r'python="(envs/[^"]+)"', code):
        Path(folder).parent.mkdir(exist_ok=True)
        Path(folder).symlink_to(sys.prefix)


def run_page(path, check):
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", Path(path).read_text(), re.MULTILINE | re.DOTALL))
    write_files(code)
    records = [SimpleNamespace(number=number, name=str(number), is_blank=number == BAD) for number in range(40)]
    names = {**globals(), **fftw_names(), "isolate": isolate, "root": "scans", "records": records, "transform": abs}
    names["dataset"] = make_dataset()
    exec(compile(code, path, "exec"), names)
    assert eval(check, names), check


if __name__ == "__main__":
    run_page(*sys.argv[1:])
