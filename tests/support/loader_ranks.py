"""One rank of a torchrun job, with samples that crash on rank 1. What it saw goes to <folder>/<rank>.json."""

import importlib.util
import json
import multiprocessing
import os
import sys
import warnings
from pathlib import Path

import torch
from loader_support import Numbers, flat
from torch import distributed
from torch.utils import data

import isolate

RANK = int(os.environ.get("RANK", "0"))
LENGTH, BAD, EPOCHS = 24, range(0, 24, 4), 2
OPTIONS = {"on_crash": "replace", "start": "fork"}


def dataset():
    return Numbers(LENGTH, BAD if RANK == 1 else ())


def fill(record, options, out):
    out.fill_(record)


def loss_of(model, numbers):
    return (model(numbers.float()[:, None] / LENGTH) - 1).square().mean()


def observed(train):
    """`train(seen)` adds each batch to `seen`, and returns the model."""
    seen, before = [], len(isolate.failures())
    weights = [parameter.tolist() for parameter in train(seen).parameters()]
    failures = [(failure.index, failure.rank, str(failure)) for failure in isolate.failures()[before:]]
    return {"steps": len(seen), "samples": flat(seen), "weights": weights, "failures": failures}


def with_ddp(make_loader):
    def train(seen):
        samples = dataset()
        sampler = data.DistributedSampler(samples)
        loader = make_loader(samples, sampler)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in range(EPOCHS):
            sampler.set_epoch(epoch)
            for batch in loader:
                seen.append(getattr(batch, "input", batch))
                optimizer.zero_grad()
                loss_of(model, seen[-1]).backward()
                optimizer.step()
        return model

    return observed(train)


def batcher(samples, sampler, **given):
    return isolate.Batcher(
        samples, fill, shape=(), batch_size=3, sampler=sampler, num_workers=2, **{**OPTIONS, **given}
    )


def warnings_of(loader):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        iter(loader)
    return [str(warning.message) for warning in caught if "isolate" in str(warning.message)]


def plain_torch():
    if not distributed.is_initialized():
        distributed.init_process_group("gloo")
    makers = {
        "loader": lambda samples, sampler: isolate.DataLoader(samples, 3, sampler=sampler, num_workers=2, **OPTIONS),
        "no workers": lambda samples, sampler: isolate.DataLoader(samples, 3, sampler=sampler, **OPTIONS),
        "batcher": batcher,
        "decorator": lambda samples, sampler: data.DataLoader(
            isolate.sandboxed(samples, **OPTIONS), 3, sampler=sampler, num_workers=2
        ),
    }
    found = {name: with_ddp(make) for name, make in makers.items()}
    shard = data.DistributedSampler(range(LENGTH))
    found["warnings"] = {
        "loader": warnings_of(isolate.DataLoader(Numbers(), on_crash="drop")),
        "batcher": warnings_of(batcher(Numbers(LENGTH), shard, on_crash="drop")),
        "replace": warnings_of(batcher(Numbers(LENGTH), shard)),
    }
    return found


def stock():
    distributed.init_process_group("gloo")
    return with_ddp(lambda samples, sampler: data.DataLoader(samples, 3, sampler=sampler, num_workers=1))


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, seen, make_loader):
            super().__init__()
            self.line, self.seen, self.make_loader = torch.nn.Linear(1, 1), seen, make_loader

        def train_dataloader(self):
            return self.make_loader()

        def training_step(self, batch, number):
            self.seen.append(getattr(batch, "input", batch))
            return loss_of(self.line, self.seen[-1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(make_loader, passed=False):
        def train(seen):
            quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
            trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=EPOCHS, **quiet)
            model = Model(seen, None if passed else make_loader)
            trainer.fit(model, make_loader() if passed else None)
            return model

        return observed(train)

    def decorated():
        return isolate.DataLoader(isolate.sandboxed(dataset(), **OPTIONS), batch_size=3, shuffle=True)

    def persistent():
        return isolate.DataLoader(dataset(), 3, shuffle=True, num_workers=2, persistent_workers=True, **OPTIONS)

    return {
        "passed": fit(persistent, passed=True),
        "from the hook": fit(persistent),
        "inherited options": fit(decorated, passed=True),
        "batcher": fit(lambda: batcher(samples := dataset(), data.DistributedSampler(samples))),
    }


def with_accelerate():
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)

    def run(loader):
        def train(seen):
            model = torch.nn.Linear(1, 1)
            model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
            for _ in range(EPOCHS):
                for batch in loader:
                    seen.append(batch)
                    optimizer.zero_grad()
                    accelerator.backward(loss_of(model, batch))
                    optimizer.step()
            return model

        return observed(train)

    def prepared(samples, **given):
        return accelerator.prepare(isolate.DataLoader(samples, 3, shuffle=True, num_workers=2, **given))

    loader = prepared(dataset(), **OPTIONS)
    found = {"prepared": run(prepared(dataset(), **OPTIONS))}
    given = {"num_workers": 2, **OPTIONS}
    loader.base_dataloader = isolate.DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, **given)
    return {**found, "put back": run(loader), "decorated": run(prepared(isolate.sandboxed(dataset(), **OPTIONS)))}


def protected():
    """One job for all three, since starting a job takes longer than training. The first starts the process group."""
    found = {}
    for part, module in [(with_lightning, "lightning"), (with_accelerate, "accelerate"), (plain_torch, "torch")]:
        if importlib.util.find_spec(module):
            found[part.__name__] = part()
    return found


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # not the default from Python 3.14
    Path(sys.argv[2], f"{RANK}.json").write_text(json.dumps(globals()[sys.argv[1]]()))
    distributed.barrier()
    distributed.destroy_process_group()
