"""Samples that use a GPU which the trainer has started already, and pinned batches. It runs where there is one."""

import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

SCRIPT = """
import ctypes, sys, torch, isolate

class Sums(torch.utils.data.Dataset):
    def __init__(self, on_gpu):
        self.on_gpu = on_gpu
    def __len__(self):
        return 8
    def __getitem__(self, index):
        if not self.on_gpu:
            return ctypes.string_at(0) if index == 3 else torch.tensor(index)
        return torch.full((1,), index, device="cuda").sum().cpu()

if __name__ == "__main__":
    total = torch.ones(1, device="cuda")
    stock = {"num_workers": 2, "multiprocessing_context": "fork"}
    loader = {
        "plain": lambda: torch.utils.data.DataLoader(Sums(True), 2, **stock),
        "decorator": lambda: torch.utils.data.DataLoader(isolate.sandboxed(Sums(True)), 2, **stock),
        "no workers": lambda: torch.utils.data.DataLoader(isolate.sandboxed(Sums(True)), 2),
        "loader": lambda: isolate.DataLoader(Sums(True), 2, num_workers=2, pin_memory=True),
        "crash": lambda: isolate.DataLoader(Sums(False), 2, num_workers=2, pin_memory=True, on_crash="drop"),
    }[sys.argv[1]]()
    for batch in loader:
        total += batch.cuda(non_blocking=True).sum()
    print(int(total) - 1)
"""


def run(way, tmp_path, script=SCRIPT):
    (tmp_path / "train.py").write_text(script)
    return subprocess.run([sys.executable, tmp_path / "train.py", way], capture_output=True, text=True, timeout=170)


def test_forked_workers_cannot_use_cuda(tmp_path):
    assert "Cannot re-initialize CUDA in forked subprocess" in run("plain", tmp_path).stderr


@pytest.mark.parametrize("way", ["decorator", "no workers", "loader"])
def test_samples_that_use_cuda_move_to_a_fresh_interpreter(way, tmp_path):
    done = run(way, tmp_path)
    assert done.stdout == "28\n", done.stderr
    assert done.stderr.count("It works in a fresh interpreter") == 1


def test_a_worker_is_replaced_while_the_trainer_uses_cuda(tmp_path):
    done = run("crash", tmp_path)
    assert done.stdout == "25\n", done.stderr
    assert "Sums[3] crashed" in done.stderr


PINNING = """
import sys, threading, torch, isolate

class Own:
    def __init__(self, samples):
        self.rows = torch.stack(samples)
    def pin_memory(self):
        self.rows, self.device = self.rows.pin_memory(), torch.cuda.current_device()
        self.is_aside = threading.current_thread() is not threading.main_thread()
        return self

def fill(record, options, out):
    out.copy_(record)

if __name__ == "__main__":
    way, last = sys.argv[1], torch.cuda.device_count() - 1
    rows = [torch.full((100_000,), float(index)) for index in range(64)]
    if way == "install":
        isolate.install()
    kind = isolate.DataLoader if way == "loader" else torch.utils.data.DataLoader
    torch.cuda.set_device(last)
    if way == "batcher":
        batches = isolate.Batcher(rows, fill, shape=(100_000,), batch_size=2, num_workers=2, pin_memory=True)
    else:
        batches = kind(rows, 2, num_workers=2, pin_memory=True, collate_fn=Own)
    iterator = iter(batches)
    torch.cuda.set_device(0)
    copies = []
    for batch in iterator:
        tensor = batch.input if way == "batcher" else batch.rows
        assert tensor.is_pinned()
        assert way == "batcher" or (batch.is_aside and batch.device == last)
        copies.append(tensor.cuda(non_blocking=True))  # The batch is freed while this may be under way.
    assert torch.equal(torch.cat(copies).cpu(), torch.stack(rows))
    if way != "plain":  # torch's thread may fail at the exit, when its workers go first.
        next(left_open := iter(batches))
    print(len(copies))
"""


@pytest.mark.parametrize("way", ["plain", "loader", "install", "batcher"])
def test_batches_are_pinned_by_a_thread_and_reach_the_gpu_whole(way, tmp_path):
    done = run(way, tmp_path, PINNING)
    assert (done.stdout, done.returncode) == ("32\n", 0), done.stderr
