"""What the loaders hold, and what they leave behind."""

import contextlib
import gc
import itertools
import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
from loader_support import Fault, Numbers, Pids, Stream, flat, holdings
from marks import many_workers
from processes import is_gone, wait_until
from scripts import variables
from torch.utils import data

import isolate

pytestmark = many_workers
both = pytest.mark.parametrize("face", ["loader", "batcher"])
#: Floats in a sample that is large enough to cross in shared memory.
LARGE = 13_000


class Large(Numbers):
    def sample(self, index):
        return torch.full((LARGE,), float(index))


def copy_into(record, options, out):
    out.copy_(record)


def inputs(face, dataset, batch_size=1, **given):
    if face == "batcher":
        batcher = isolate.Batcher(dataset, copy_into, shape=LARGE, batch_size=batch_size, **given)
        return map(lambda batch: batch.input, batcher)  # noqa: C417
    return iter((data.DataLoader if face == "stock" else isolate.DataLoader)(dataset, batch_size, **given))


@contextlib.contextmanager
def few_descriptors(room):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@both
def test_ten_thousand_batches_can_be_held_with_few_descriptors(face):
    with few_descriptors(64):
        held = list(inputs(face, Large(10_000), num_workers=2))
    assert [(batch[0, 0].item(), batch[0, -1].item()) for batch in held] == [(n, n) for n in range(10_000)]


def in_dev_shm(pid):
    return [line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if " /dev/shm/" in line]


def test_control_the_stock_loader_takes_a_descriptor_and_dev_shm_for_each_batch():
    descriptors, mapped = len(os.listdir("/proc/self/fd")), len(in_dev_shm("self"))
    held = list(inputs("stock", Large(100), num_workers=1))
    assert len(os.listdir("/proc/self/fd")) - descriptors >= len(held) - 10
    assert len(in_dev_shm("self")) - mapped >= len(held) - 10


def stack(samples):
    return {"own": torch.stack(samples), "torchs": data.default_collate([sample.numpy() for sample in samples])}


@pytest.mark.parametrize(("face", "given"), [("loader", {}), ("loader", {"collate_fn": stack}), ("batcher", {})])
def test_nothing_is_put_in_dev_shm(face, given):
    gc.collect()
    before, others = set(in_dev_shm("self")), holdings()[0]
    batches = inputs(face, Large(100), 4, num_workers=2, **given)
    held = list(itertools.islice(batches, 8))
    workers = holdings()[0] - others
    assert len(held) == 8 and len(workers) >= 2
    assert all(set(in_dev_shm(pid)) <= before for pid in ["self", *workers])


@both
def test_blocks_are_recycled(face):
    before = holdings()[2]
    most = max(holdings()[2] for _ in inputs(face, Large(200), num_workers=2, prefetch_factor=2))
    assert most - before <= 40  # Two mappings for each block, and one for each worker.


@both
def test_a_held_batch_outlasts_its_workers_and_can_be_written(face):
    batches = inputs(face, Large(40, [20]), 2, num_workers=2, on_crash="drop", start="fork")
    first = next(batches)
    first += 0.5
    rest = list(batches)
    del batches
    assert first.mean(1).tolist() == [0.5, 1.5]
    assert torch.cat(rest).mean(1).tolist() == [n for n in range(2, 40) if n != 20]


@pytest.fixture
def no_collector():
    """Workers must go with their last reference, and not wait for a collection."""
    list(inputs("loader", Large(1), num_workers=1))
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("ending", ["end", "break", "unused", "crash", "exception", "init"])
@pytest.mark.parametrize("face", ["loader", "persistent", "no workers", "batcher"])
def test_nothing_is_left_behind(face, ending):
    before = holdings()
    given = {"num_workers": 0 if face == "no workers" else 2, "start": "fork"}
    given |= {"persistent_workers": True} if face == "persistent" else {}
    given |= {"setup": Fault()} if ending == "init" else {}
    dataset = Large(
        20, [9] if ending in ("crash", "exception") else [], Fault("raise" if ending == "exception" else "segfault")
    )
    batches = inputs(face, dataset, **given)
    raises = ending in ("crash", "exception", "init")
    try:
        for _ in itertools.islice(batches, {"break": 3, "unused": 0}.get(ending)):
            _ = None
    except (isolate.CrashError, KeyError):
        assert raises
    else:
        assert not raises
    del batches, dataset
    # Sandboxes of earlier tests may have gone meanwhile.
    assert all(now <= then for now, then in zip(holdings(), before, strict=True))


@both
def test_an_early_exit_does_not_wait_for_a_stuck_worker(face):
    before = holdings()[0]
    batches = inputs(face, Large(8, [1], Fault("spin")), num_workers=2)
    next(batches)
    del batches
    assert holdings()[0] <= before


def test_an_iterables_sandbox_goes_with_its_loader():
    gc.collect()
    before = holdings()[0]
    assert flat(isolate.DataLoader(Stream(4), 2)) == [0, 1, 2, 3]
    gc.collect()
    assert holdings()[0] <= before


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pass_can_start_in_a_thread_that_ends_and_two_can_interleave(workers):
    loader = isolate.DataLoader(Numbers(12), 2, num_workers=workers)
    passes = []
    thread = threading.Thread(target=lambda: passes.extend([batches := iter(loader), next(batches)]))
    thread.start()
    thread.join()
    pairs = list(zip(itertools.chain(passes[1:], passes[0]), loader, strict=True))
    assert flat(left for left, _ in pairs) == flat(right for _, right in pairs) == list(range(12))


def test_a_fork_of_the_trainer_gets_workers_of_its_own():
    loader = isolate.DataLoader(Pids(8), 2, num_workers=1, persistent_workers=True)
    batches = iter(loader)
    _, pids, _ = next(batches)
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(isolate.SandboxError, match="another process"):
                next(batches)
            os._exit(pids[0].item() in flat(pids for _, pids, _ in loader))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert flat(indices for indices, _, _ in batches) == [2, 3, 4, 5, 6, 7]


TRAINER = """
import sys, isolate
from loader_support import Fault, Numbers
loader = isolate.DataLoader(Numbers(8, [2, 3], Fault("spin")), num_workers=2, persistent_workers=True)
for batch in loader:
    if batch.item() == 1:
        print(flush=True)
        if sys.stdin.readline() == "exit\\n":
            break
"""


@pytest.mark.parametrize("ending", ["exit", signal.SIGINT, signal.SIGKILL])
def test_stuck_workers_end_with_their_trainer(ending):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", f"import signal; signal.signal(2, signal.default_int_handler)\n{TRAINER}"]
    with subprocess.Popen(command, env=variables(), **pipes) as trainer:
        try:
            trainer.stdout.readline()
            workers = [child.pid for child in psutil.Process(trainer.pid).children(recursive=True)]
            print(ending, file=trainer.stdin, flush=True)
            if ending != "exit":
                trainer.send_signal(ending)
            errors = trainer.communicate(timeout=120)[1]
        finally:
            trainer.kill()
    assert (trainer.returncode, len(workers)) == (0 if ending == "exit" else -ending, 3), errors  # and a template
    wait_until(lambda: all(map(is_gone, workers)))
