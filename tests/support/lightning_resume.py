"""Fits with Lightning, then resumes from each checkpoint of that run, and writes down whether the batches agree."""

import json
import logging
import os
import pickle
import sys
import warnings
from pathlib import Path

import lightning
import torch
from lightning.pytorch.utilities import CombinedLoader
from loader_support import Noisy, Stream, plain
from resume_support import CountsEpochs, generators, set_generators
from torch.utils import data

import isolate

RANK = int(os.environ.get("RANK", 0))


class Unrepeatable(data.IterableDataset):
    def __iter__(self):
        return (int.from_bytes(os.urandom(4), "little") for _ in range(8))


class Unreadable(Noisy):
    def __getitem__(self, index):
        if index == 3:
            raise OSError("cut off")
        return super().__getitem__(index)


def fill(record, options, out):
    out.copy_(record["noise"])


def shuffled(**options):
    return lambda: isolate.DataLoader(Noisy(12), 2, shuffle=True, **options)


def sharded():
    return isolate.DataLoader(Noisy(12), 3, sampler=data.DistributedSampler(range(12), 1, 0), num_workers=1)


def uneven():
    return CombinedLoader([isolate.DataLoader(Noisy(length), 2) for length in (8, 2)], "max_size")


def batcher():
    return isolate.Batcher(Noisy(8), fill, shape=4, dtype=torch.float64, batch_size=2, sampler="permutation")


#: The loader, the hooks that save a checkpoint, and the trainer's options.
SCENARIOS = {
    "batches": (shuffled(num_workers=2), ["on_train_batch_end"], {"max_epochs": 2}),
    "no workers": (shuffled(), ["on_train_batch_end"], {"max_epochs": 2}),
    "in a step": (shuffled(num_workers=1), ["on_train_batch_start"], {"max_epochs": 1}),
    "validation": (sharded, ["on_validation_end", "on_train_batch_end"], {"max_epochs": 2, "limit_val_batches": 1}),
    "epochs": (sharded, ["on_train_epoch_end"], {"max_epochs": 3}),
    "persistent epochs": (shuffled(num_workers=1, persistent_workers=True), ["on_train_epoch_end"], {"max_epochs": 2}),
    "limited": (
        shuffled(num_workers=1, persistent_workers=True),
        ["on_train_batch_end"],
        {"max_epochs": 2, "limit_train_batches": 2},
    ),
    "stream": (
        lambda: isolate.DataLoader(Stream(8, noisy=True), 2, num_workers=2),
        ["on_train_batch_end"],
        {"max_epochs": 2},
    ),
    "two loaders": (
        lambda: [shuffled()(), shuffled()()],
        ["on_train_batch_end"],
        {"max_epochs": 2, "limit_train_batches": 2},
    ),
    "uneven loaders": (uneven, ["on_train_batch_end"], {"max_epochs": 1}),
    "own sampler": (
        lambda: isolate.DataLoader(Noisy(10), 2, sampler=CountsEpochs(), num_workers=1),
        ["on_train_batch_end", "on_train_epoch_end"],
        {"max_epochs": 2},
    ),
    "bad sample": (
        lambda: isolate.DataLoader(Unreadable(12), 2, num_workers=1, catch=OSError, on_crash="drop"),
        ["on_train_batch_end"],
        {"max_epochs": 1},
    ),
    "batcher": (batcher, ["on_train_batch_end"], {"max_epochs": 2}),
}


class Model(lightning.LightningModule):
    def __init__(self, make_loader):
        super().__init__()
        self.layer, self.make_loader, self.seen = torch.nn.Linear(1, 1), make_loader, []

    def train_dataloader(self):
        return self.make_loader()

    def val_dataloader(self):
        return [torch.ones(1)]

    def transfer_batch_to_device(self, batch, *ignored):
        return batch

    def training_step(self, batch, number):
        self.seen.append(repr(plain(batch)))
        return self.layer(torch.ones(1)).sum()

    def validation_step(self, batch, number):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Saver(lightning.Callback):
    def __init__(self, hooks):
        self.saved = []
        for hook in hooks:
            setattr(self, hook, self.save)

    def save(self, trainer, model, *ignored):
        self.saved.append((f"{len(self.saved)}.ckpt", len(model.seen), pickle.dumps(generators())))
        trainer.save_checkpoint(self.saved[-1][0])


def fit(make_loader, options, callbacks=(), path=None, states=None):
    model = Model(make_loader)
    if states:  # Lightning leaves the trainer's generators to the program.
        model.on_load_checkpoint = lambda checkpoint: set_generators(pickle.loads(states))
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    ranks = {"devices": 2, "strategy": "ddp"} if "RANK" in os.environ else {}
    options = {"limit_val_batches": 0, "num_sanity_val_steps": 0, **quiet, **ranks, **options}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lightning.Trainer(accelerator="cpu", callbacks=list(callbacks), **options).fit(model, ckpt_path=path)
    return model.seen, [str(one.message) for one in caught if str(one.message).startswith("isolate")]


def agreement(name):
    make_loader, hooks, options = SCENARIOS[name]
    torch.manual_seed(RANK)
    seen, said = fit(make_loader, options, [saver := Saver(hooks)])
    found = []
    for path, done, states in saver.saved[:-1]:
        rest, warned = fit(make_loader, options, path=path, states=states)
        found.append(rest == seen[done:])
        said += warned
    return {"agree": found, "said": said, "seen": seen}


def from_second_batch(saving, loading):
    fit(saving, {"max_epochs": 1}, [Saver(["on_train_batch_end"])])
    seen, said = fit(loading, {"max_epochs": 1}, path="1.ckpt")
    return {"steps": len(seen), "said": said}


def stream():
    return isolate.DataLoader(Unrepeatable(), 2, num_workers=1)


def beside_torchdata(kind):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return lambda: [kind(Noisy(12), 2), StatefulDataLoader(Noisy(12), 2)]


OTHERS = {
    "beside torchdata": lambda: from_second_batch(*map(beside_torchdata, (data.DataLoader, isolate.DataLoader))),
    "torch's loader, then ours": lambda: from_second_batch(lambda: data.DataLoader(Noisy(12), 2), shuffled()),
    "other workers": lambda: from_second_batch(shuffled(num_workers=1), shuffled(num_workers=2)),
    "unrepeatable": lambda: from_second_batch(stream, stream),
}

if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    results = {name: OTHERS[name]() if name in OTHERS else agreement(name) for name in sys.argv[1:]}
    Path(f"results-{RANK}.json").write_text(json.dumps(results))
