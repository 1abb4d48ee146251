"""The stock DataLoader gives the same batches over several epochs, however its workers and their sandboxes start."""

import functools
import multiprocessing
import random
import warnings

import numpy as np
import pytest
from same_support import observe, plain
from scripts import run_script

import isolate

torch = pytest.importorskip("torch")


class Augmented(torch.utils.data.Dataset):
    def __init__(self, context):
        self.epoch, self.served, self.cache, self.worker = 0, 0, {}, None
        self.shared_epoch = multiprocessing.get_context(context).Value("i")
        self.shared_tensor = torch.zeros(1).share_memory_()
        self.steps = [{"p": 0.5}]
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == 5:
            return self[index + 1]
        self.served += 1
        info = torch.utils.data.get_worker_info()
        return {
            "drawn": [random.gauss(0, 1), np.random.normal(), torch.randn(3), self.rng.random() < self.steps[0]["p"]],
            "kept": self.cache.setdefault(index % 3, random.random()),
            "epoch": [self.epoch, self.shared_epoch.value, self.shared_tensor.clone(), self.served],
            "worker": info and [info.id, info.num_workers, info.seed, info.dataset.worker, self.worker],
        }


def start_worker(number):
    info = torch.utils.data.get_worker_info()
    info.dataset.worker, info.dataset.rng = number, np.random.default_rng(info.seed)


def collate(samples):
    """It draws in the worker, between the sandbox's draws."""
    return samples, random.random(), np.random.random(), torch.rand(1)


def epochs(protect, context="fork", **options):
    data = protect(Augmented)(context)
    if options["num_workers"]:
        options.update(multiprocessing_context=context, worker_init_fn=start_worker)
    loader = torch.utils.data.DataLoader(data, 3, shuffle=True, collate_fn=collate, **options)
    for epoch in range(2 if context != "fork" else 3):
        data.epoch = data.shared_epoch.value = data.shared_tensor[0] = epoch
        data.steps[0]["p"] = epoch / 2
        yield from loader


@pytest.mark.parametrize(
    ("workers", "context", "persistent", "start"),
    [
        (0, "fork", False, "fork"),
        (0, "fork", False, "fresh"),
        (2, "fork", False, "fork"),
        (2, "fork", True, "fork"),
        (2, "fork", False, "fresh"),
        (2, "fork", True, "fresh"),
        (2, "spawn", False, "fork"),
        (2, "spawn", True, "fresh"),
        (2, "forkserver", True, "fork"),
    ],
)
def test_epochs_are_the_same(workers, context, persistent, start):
    story = functools.partial(epochs, num_workers=workers, persistent_workers=persistent)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "isolate")
        got = observe(functools.partial(story, context=context), isolate.sandboxed(start=start))
    assert len(got) >= 8
    assert got == observe(story, plain)[: len(got)]  # How workers start changes nothing in the plain dataset.


def test_a_generator_that_every_worker_copies_earns_one_warning(tmp_path):
    script = """
        import numpy as np, torch, isolate

        class Copied:
            def __init__(self): self.rng = np.random.default_rng(0)
            def __len__(self): return 8
            @isolate.sandboxed
            def __getitem__(self, index): return self.rng.random()

        class Seeded(Copied): pass

        def seed(number):
            info = torch.utils.data.get_worker_info()
            info.dataset.rng = np.random.default_rng(info.seed)

        for data, start in ((Copied(), None), (Seeded(), seed)):
            for epoch in range(2):
                workers = dict(num_workers=2, worker_init_fn=start, multiprocessing_context="fork")
                print(len({float(x) for x in torch.utils.data.DataLoader(data, **workers)}))
    """
    done = run_script(tmp_path, script)
    assert done.stdout.split() == ["4", "4", "8", "8"]
    assert done.stderr.count("every worker has a copy") == 1
    assert "the generator Copied.rng " in done.stderr
